"""Where the configuration and the state are."""

import os

from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

BEAT_S = 2  # How often the server shows other hosts that it is alive...
DEAD_S = 20  # ...and how long after that they may take over.
OUTAGE_S = 60  # How long a server waits for its database, and its callers for it.
SHARED_SOCKET = "/run/anyq/server.sock"


class Paths:
    def __init__(self) -> None:
        if home := os.environ.get("ANYQ_HOME"):
            home = os.path.abspath(os.path.expanduser(home))
            self.config, self.state = os.path.join(home, "anyq.toml"), os.path.join(home, "state")
        else:
            self.config = os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "anyq", "anyq.toml")
            self.state = os.path.join(_xdg("XDG_STATE_HOME", "~/.local/state"), "anyq")
        self.log = os.path.join(self.state, "server.log")
        self.owner = os.path.join(self.state, "owner")
        self.heartbeat = os.path.join(self.state, "heartbeat")
        self.knock = os.path.join(self.state, "knock")  # A client on another host asks the server to listen...
        self.contact = os.path.join(self.state, "contact")  # ...and learns where it does.
        self.residence = os.path.join(self.state, "residence")  # Present while the server lives in a batch job.
        self.audit = os.path.join(self.state, "audit.log")
        self.shared_mark = os.path.join(self.state, "is-shared")
        self.credentials = os.path.join(self.state, "credentials")
        self.secrets = os.path.join(self.state, "secrets")
        self.database = os.path.join(self.state, "anyq.db")
        self.store_mark = os.path.join(self.state, "store-in-postgresql")  # It names that store's instance.
        self.store_record = os.path.join(self.state, "store-record")  # How far the store has got.
        self.taken_over = os.path.join(self.state, "taken-over")  # Another host's server may have the store open.
        self.spare = os.path.join(self.state, "spare")  # Room that is kept for a full disk.
        self.logs = os.path.join(self.state, "logs")

    def create(self) -> None:
        """Only its owner may enter the state folder: it holds captured environments, and the server's sockets."""
        try:
            os.makedirs(self.state, 0o700, exist_ok=True)
            status = os.stat(self.state)
            if status.st_uid != os.geteuid():
                raise InputError(f"the state folder {self.state} belongs to another user; set ANYQ_HOME to your own")
            if status.st_mode & 0o077:
                os.chmod(self.state, 0o700)
        except OSError as error:
            raise InputError(f"cannot use {self.state} as the state folder: {error.strerror}") from error

    def owning_host(self) -> str | None:
        try:
            return os.readlink(self.owner)
        except FileNotFoundError:
            return None

    def watch_owner(self) -> "Callable[[], bool]":
        """What tells whether another server has taken over since now, on any host."""
        first = self._owner_stamp()
        return lambda: self._owner_stamp() not in (None, first)

    def _owner_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.lstat(self.owner)
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def marked_instance(self) -> str | None:
        try:
            with open(self.store_mark) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def mark_instance(self, instance: str) -> None:
        if self.marked_instance() != instance:
            with open(f"{self.store_mark}.new", "w") as file:
                file.write(instance)
                file.flush()
                os.fsync(file)
            os.replace(file.name, self.store_mark)

    def last_beat(self) -> tuple[int, float]:
        """Its time, and its age in seconds by the file system's own clock, since hosts' clocks may differ."""
        times: list[int] = []
        for path in (self.heartbeat, os.path.join(self.state, f"clock.{os.uname().nodename}")):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)  # Opening makes NFS look afresh.
            if times:
                os.utime(descriptor)
            times.append(os.fstat(descriptor).st_mtime_ns)
            os.close(descriptor)
        return times[0], (times[1] - times[0]) / 1e9

    def logs_of(self, job: int) -> str:
        return os.path.join(self.logs, str(job))


def short_path(folder_descriptor: int, name: str) -> str:
    """A socket's path may have 107 bytes at most, and the state folder's may have more."""
    return f"/proc/self/fd/{folder_descriptor}/{name}"


def _xdg(variable: str, default: str) -> str:
    value = os.environ.get(variable, "")
    return value if os.path.isabs(value) else os.path.expanduser(default)
