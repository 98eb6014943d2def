"""Where an agent serves: beside its server, in a pilot, and wherever a person has started it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import signal
import socket
import sys
import time

from anyq.agent import accounts, dial, processes
from anyq.agent.attributes import AttributeFile
from anyq.agent.recipe import Json, Site
from anyq.agent.spool import Spool


class Post:
    is_remote = True
    attributes: AttributeFile | None = None
    is_shared = False  # Then no recipe can say otherwise.
    is_disposable = False  # Then its journals go when it does, so it stays until it has delivered them.
    first_patience_s = patience_s = math.inf  # How long it idles without a server, before and after the first contact.
    warnings: tuple[int, ...] = ()  # Signals that make it take nothing more...
    terminations: tuple[
        int, ...
    ] = ()  # ...and those that end its tasks too. One that is both does that the second time.

    def __init__(self, folder: str, name: str, site: Site) -> None:
        self.folder, self.name, self.site = folder, name, site
        self.facts: Json = {}
        self.born_at, self.life_s = time.time(), math.inf

    def dial(self) -> socket.socket:
        return dial.from_afar(self.way_home())

    def way_home(self) -> Json:
        """An invitation, as `dial` takes it."""
        raise NotImplementedError

    def left_s(self) -> float:
        """Less a margin, since the pool's clock started a little before ours."""
        return self.born_at + 0.98 * self.life_s - 2 - time.time()

    def tell(self, news: str) -> None:
        """If a person is watching."""

    def open_depot(self, ticket: str) -> None:
        """If the server has no other way to our files."""

    def take_folder(self) -> bool:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        lock = os.open(os.path.join(self.folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, this is not inherited by spawners.
        except OSError:
            return False
        return True


class AtHome(Post):
    is_remote = False
    first_patience_s = patience_s = 0  # The next server starts another.

    def __init__(self, address: str, folder: str, instance: str, pool: str, node: str) -> None:
        way_home = os.path.join(os.path.dirname(address), "server.sock")
        super().__init__(folder, node, Site(instance, pool, node, os.path.join(folder, "scripts"), way_home=way_home))
        self.address = address

    def dial(self) -> socket.socket:
        return dial.at_home(self.address)


class InPilot(Post):
    warnings = (signal.SIGUSR1, signal.SIGUSR2)
    terminations = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def __init__(self, folder: str, attempt: int) -> None:
        self.spool = Spool(folder)
        order = self.spool.read("orders", attempt)
        node = os.environ.get(order["node_variable"] or "") or os.uname().nodename
        own = os.path.join(self.spool.path("pilots", attempt), node)
        scripts, way_home = os.path.join(own, "scripts"), self.spool.path("server", "addresses")
        site = Site(order["instance"], order["pool"], node, scripts, is_pilot=True, way_home=way_home)
        super().__init__(own, f"{node}#{attempt}", site)
        self.credentials = order["pilot"]["credentials"]
        self.first_patience_s, self.patience_s = order["pilot"]["patience_s"]
        self.born_at = json.loads(os.readlink(self.spool.path("claims", attempt)))[3]
        self.life_s = order["recipe"].get("time_s", math.inf)
        os.dup2(os.open(self.spool.path("logs", attempt), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        processes.end_with_parent()

    def way_home(self) -> Json:
        """The server leaves word in the spool of where it is now."""
        return {**self.credentials, "addresses": self.spool.read("server", "addresses") or []}

    def take_folder(self) -> bool:
        return True  # Nobody else has it, and the cluster's file system may have no locks.


class ByHand(Post):
    warnings: tuple[int, ...] = (signal.SIGTERM, signal.SIGINT)
    terminations = warnings

    def __init__(self, invitation: Json, name: str, folder: str | None, facts: Json, life_s: float | None) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        root = os.path.abspath(folder or os.path.join(state, "anyq-agent"))
        own = os.path.join(root, invitation["instance"], invitation["pool"], name)
        os.makedirs(own, 0o700, exist_ok=True)
        if not os.path.islink(identity := os.path.join(own, "identity")):  # Its name alone might be another's too.
            os.symlink(os.urandom(4).hex(), identity)
        scripts, way_home = os.path.join(own, "scripts"), json.dumps(invitation["addresses"])
        site = Site(invitation["instance"], invitation["pool"], name, scripts, way_home=way_home)
        super().__init__(own, f"{name}#{os.readlink(identity)}", site)
        self.invitation, self.life_s = invitation, life_s or math.inf
        boot, servers_file = invitation["home"]
        is_at_home = boot == processes.boot_id() and os.path.exists(servers_file)
        self.is_shared, self.owner = invitation.get("is_shared", False), None
        depot = None if is_at_home or self.is_shared else os.path.join(own, "depot")
        if depot and (owner := accounts.switch_for(invitation.get("owner"), False, name)):
            self.owner, depot = owner, f"/var/tmp/anyq-depot-{invitation['instance']}-{os.readlink(identity)}"
            accounts.provide_folder(depot, owner)  # His tasks cannot reach our own folder.
        self.facts = {**facts, "depot": depot}

    def way_home(self) -> Json:
        return self.invitation

    def tell(self, news: str) -> None:
        with contextlib.suppress(OSError):  # Our own log may be on the disk that is full.
            print(f"anyq agent: {news}", file=sys.stderr, flush=True)

    def open_depot(self, ticket: str) -> None:
        from anyq.agent.depot import Depot

        if self.facts["depot"] and os.fork() == 0:
            try:
                os.setsid()
                os.closerange(3, 2**16)
                with dial.from_afar(self.invitation, ticket=ticket) as connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    if self.owner:
                        accounts.provide_folder(self.facts["depot"], self.owner)
                        accounts.become(self.owner)
                    Depot(self.facts["depot"], connection.makefile("rb"), connection.makefile("wb")).serve()
            finally:
                os._exit(0)
