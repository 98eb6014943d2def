"""Control groups, v2 or v1, always beneath the agent's own:

anyq-ID/         all of one agent's tasks
anyq-ID/CELL/    one spawner, and so its task: what is forked there needs no moving, which is slow
anyq-ID.agent/   processes of ours that must stay out of those
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
import re
import signal
from collections.abc import Iterable, Mapping

from anyq.agent import processes

Folders = dict[str, tuple[str, int]]  # For each controller, its folder and the version of its hierarchy.
Settings = Mapping[str, object]

_DELEGATED = ("memory", "cpu", "cpuset", "pids")  # In v2 these must be handed down...
_BUILT_IN = ("freezer", "cpuacct")  # ...and every cgroup can do what these do.
_ASIDE = ".agent"
_PERIOD_US = 100_000


class Cgroup:
    def __init__(self, folders: Folders) -> None:
        self.folders = folders
        self.places = dict(folders.values())

    def child(self, name: str) -> Cgroup:
        return Cgroup({each: (f"{path}/{name}", version) for each, (path, version) in self.folders.items()})

    def create(self) -> None:
        for path in self.places:
            os.mkdir(path, 0o755)
            os.chmod(path, 0o755)  # Whatever the umask: runtimes read their limits here.
        self.inherit_cores()

    def inherit_cores(self) -> None:
        """A new v1 cpuset has none, and takes no process."""
        path, version = self.folders.get("cpuset", ("", 2))
        for name in ("cpuset.cpus", "cpuset.mems") if version == 1 else ():
            _write(f"{path}/{name}", _read(f"{os.path.dirname(path)}/{name}"))

    def join(self) -> None:
        """For a process with one thread, which v1 can then move without its global lock."""
        for path, version in self.places.items():
            _write(f"{path}/{'tasks' if version == 1 else 'cgroup.procs'}", 0)

    def limit_memory(self, mib: int | None) -> None:
        """Swap is no way round it."""
        v1, v2 = (-1, "max") if mib is None else (mib << 20, mib << 20)
        with contextlib.suppress(FileNotFoundError):  # It may never be below the other limit.
            self._set("memory", {"memory.memsw.limit_in_bytes": -1}, {})
        self._set("memory", {"memory.limit_in_bytes": v1}, {"memory.max": v2})
        with contextlib.suppress(FileNotFoundError):
            self._set("memory", {"memory.memsw.limit_in_bytes": v1}, {"memory.swap.max": "max" if mib is None else 0})

    def favour_memory(self, mib: int) -> None:
        """When the host is short, what is above this goes first."""
        self._set("memory", {"memory.soft_limit_in_bytes": mib << 20}, {"memory.low": mib << 20})

    def weigh(self, cpus: int) -> None:
        """With 0, it gets only the time that nobody else wants."""
        with contextlib.suppress(FileNotFoundError):  # Before Linux 5.15 the least weight has to do.
            self._set("cpu", {"cpu.idle": int(not cpus)}, {"cpu.idle": int(not cpus)})
            if not cpus:
                return
        shares, weight = min(max(2, 1024 * cpus), 2**18), min(max(1, 100 * cpus), 10_000)
        self._set("cpu", {"cpu.shares": shares}, {"cpu.weight": weight})

    def limit_cpus(self, cpus: int | None) -> None:
        quota = cpus and cpus * _PERIOD_US
        v1 = {"cpu.cfs_period_us": _PERIOD_US, "cpu.cfs_quota_us": quota or -1}
        self._set("cpu", v1, {"cpu.max": f"{quota or 'max'} {_PERIOD_US}"})

    def pin(self, cores: Iterable[int]) -> None:
        setting = {"cpuset.cpus": ",".join(map(str, cores))}
        self._set("cpuset", setting, setting)

    def limit_processes(self, count: int) -> None:
        self._set("pids", {"pids.max": count}, {"pids.max": count})

    def freeze(self, sparing: int) -> None:
        with contextlib.suppress(OSError):  # The task has been stopped by signals too.
            self.release(sparing, "freezer")
            self._set("freezer", {"freezer.state": "FROZEN"}, {"cgroup.freeze": 1})

    def release(self, pid: int, controller: str) -> None:
        """Take a spawner that will start nothing more out of this controller's reach."""
        if controller in self.folders and pid in self.members():
            _write(f"{os.path.dirname(self.folders[controller][0])}{_ASIDE}/cgroup.procs", pid)

    def thaw(self) -> None:
        with contextlib.suppress(OSError):
            self._set("freezer", {"freezer.state": "THAWED"}, {"cgroup.freeze": 0})

    def members(self) -> set[int]:
        found: set[int] = set()
        for path in self.places:
            for folder, _, _ in os.walk(path):
                with contextlib.suppress(OSError):
                    found.update(map(int, _read(f"{folder}/cgroup.procs").split()))
        return found - {0}  # Which stands for those in other namespaces.

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._set("freezer", {"freezer.state": "FROZEN"}, {"cgroup.kill": 1})  # Either way, no fork escapes.
        for pid in self.members():
            with contextlib.suppress(PermissionError):
                processes.send_one(pid, signal.SIGKILL)
        self.thaw()

    def remove(self) -> bool:
        """Say whether it is gone, which it is only if it was empty."""
        return all([_remove(path) for path in self.places])  # noqa: C419

    def memory_events(self) -> int | None:
        """A descriptor for `oom_kills`."""
        path = self._path("memory", "memory.oom_control", "memory.events")
        with contextlib.suppress(OSError):
            return os.open(path, os.O_RDONLY)
        return None

    def peak_mib(self) -> float:
        with contextlib.suppress(OSError):
            return int(_read(self._path("memory", "memory.max_usage_in_bytes", "memory.peak"))) / 2**20
        return 0

    def files_in_memory_mib(self) -> float:
        """As in /dev/shm. They stay charged here when their task is over."""
        return self._count(self._path("memory", "memory.stat", "memory.stat"), "shmem ") / 2**20

    def cpu_s(self) -> float:
        if self.folders["cpuacct"][1] == 1:
            return self._count(self._path("cpuacct", "cpuacct.usage", ""), "") / 1e9
        return self._count(self._path("cpuacct", "", "cpu.stat"), "usage_usec ") / 1e6

    def pressure_file(self, resource: str) -> str | None:
        paths = (f"{path}/{resource}.pressure" for path, version in self.places.items() if version == 2)
        return next(filter(os.path.exists, paths), None)

    def _count(self, path: str, label: str) -> int:
        with contextlib.suppress(OSError):
            if found := re.search(rf"^{label}(\d+)", _read(path), re.MULTILINE):
                return int(found[1])
        return 0

    def _path(self, controller: str, v1: str, v2: str) -> str:
        if controller not in self.folders:
            return ""
        path, version = self.folders[controller]
        return f"{path}/{v1 if version == 1 else v2}"

    def _set(self, controller: str, v1: Settings, v2: Settings) -> None:
        if controller in self.folders:
            path, version = self.folders[controller]
            for name, value in (v1 if version == 1 else v2).items():
                _write(f"{path}/{name}", value)


class Tree(Cgroup):
    """One agent's. It has only the controllers that could be had, which may be none."""

    def __init__(self, identity: str, own: Folders) -> None:
        name = "anyq-" + hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
        self._locks: list[int] = []
        self._asides: list[str] = []
        self._vacated: tuple[str, list[str]] | None = None  # Our own v2 cgroup, and the controllers that we enabled.
        folders: Folders = {}
        for home, version in dict(own.values()).items():
            controllers, path = [each for each in own if own[each][0] == home], f"{home}/{name}"
            with contextlib.suppress(OSError):
                if not os.access(f"{home}/cgroup.procs", os.W_OK):
                    continue
                self._claim(path)
                if version == 2 or "freezer" in controllers or "cpu" in controllers:
                    self._claim(path + _ASIDE)
                    self._asides.append(path + _ASIDE)
                    Cgroup(dict.fromkeys(controllers, (path + _ASIDE, version))).inherit_cores()
                sweep(home)
                if version == 2:
                    if _read(f"{path}/cgroup.type").strip() != "domain":  # It would take no process.
                        _remove(path)
                        continue
                    handed = self._hand_down(home, path, [each for each in controllers if each in _DELEGATED])
                    controllers = [each for each in controllers if each in _BUILT_IN or each in handed]
                found = dict.fromkeys(controllers, (path, version))
                Cgroup(found).inherit_cores()
                folders |= found
        super().__init__(folders)

    def leave(self) -> None:
        """What still has processes stays, for the next agent."""
        if self.remove() and self._vacated:
            home, controllers = self._vacated
            with contextlib.suppress(OSError):
                _write(f"{home}/cgroup.subtree_control", " ".join(f"-{each}" for each in controllers))
                _write(f"{home}/cgroup.procs", 0)
        for path in self._asides:
            _remove(path)
        while self._locks:
            os.close(self._locks.pop())

    def _claim(self, path: str) -> None:
        """The lock keeps other agents from sweeping it away, and the mode keeps users from taking the lock."""
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o711)
            with contextlib.suppress(FileNotFoundError):
                os.chmod(path, 0o711)
                self._locks.append(lock := os.open(path, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(lock), os.stat(path)):
                    return

    def _hand_down(self, home: str, path: str, controllers: list[str]) -> list[str]:
        """Only a cgroup without processes can, so we step aside if we are alone. Others are not ours to move."""
        enabling = " ".join(f"+{each}" for each in controllers)
        try:
            if controllers:
                if _read(f"{home}/cgroup.procs").split() == [str(os.getpid())]:
                    _write(f"{path}{_ASIDE}/cgroup.procs", 0)
                    self._vacated = (home, controllers)
                elif os.path.exists(f"{home}/cgroup.type"):  # Only the root, which has none, is exempt.
                    return []
                _write(f"{home}/cgroup.subtree_control", enabling)
                _write(f"{path}/cgroup.subtree_control", enabling)
        except OSError:
            return []
        return controllers


def own_folders(versions: tuple[int, ...] = (1, 2)) -> Folders:
    """This process's cgroups. Where both versions can freeze v2 does, since there a frozen process can be killed."""
    found: Folders = {}
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in _read("/proc/self/cgroup").splitlines()]
        own = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
        for line in _read("/proc/self/mountinfo").splitlines():
            words = line.split()
            root, point, version = words[3], words[4], {"cgroup": 1, "cgroup2": 2}.get(words[words.index("-") + 1])
            for controller in words[-1].split(",") if version == 1 else [""]:
                inside = os.path.relpath(own.get(controller, root), root)
                if version not in versions or controller not in own or ".." in (inside + own[controller]):
                    continue
                folder = os.path.normpath(os.path.join(point, inside))
                if version == 1 and controller in _DELEGATED + _BUILT_IN:
                    found.setdefault(controller, (folder, 1))
                elif version == 2 and os.path.exists(f"{folder}/cgroup.controllers"):
                    offered = set(_read(f"{folder}/cgroup.controllers").split()).intersection(_DELEGATED)
                    can_freeze = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 2)
                    found |= dict.fromkeys((*sorted(offered), *_BUILT_IN * can_freeze), (folder, 2))
    return found


def sweep(home: str) -> None:
    """Remove the empty cgroups of agents that were killed."""
    for path in glob.glob(f"{glob.escape(home)}/anyq-{'[0-9a-f]' * 12}*"):
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)
            finally:
                os.close(lock)


def oom_kills(events: int) -> int:
    found = re.search(rb"oom_kill (\d+)", os.pread(events, 512, 0))
    return int(found[1]) if found else 0


def _remove(path: str) -> bool:
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not os.path.exists(path)


def _read(path: str) -> str:
    with open(path, errors="surrogateescape") as file:
        return file.read()


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
