"""The agent's main loop: it takes orders, reports in batches, and keeps each result until the server has stored it."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import select
import signal
import time
from collections import deque

from anyq.agent import facts, processes
from anyq.agent.link import Link
from anyq.agent.recipe import Json, Site
from anyq.agent.slots import Slots
from anyq.agent.supervisor import End

PROTOCOL = 1
REPORT_EVERY_S = 0.05
RETRY_S = 0.2
TIDY_AFTER_S = 60.0


class Service:
    def __init__(self, address: str, folder: str, instance: str, pool: str, node: str) -> None:
        self.address = address
        self.poller = select.epoll()
        journals = os.path.join(folder, "journals")
        os.makedirs(journals, exist_ok=True)
        self.slots = Slots(Site(instance, pool, node, os.path.join(folder, "scripts")), journals, self.poller)
        self.facts = facts.describe()
        self.link: Link | None = None
        self.epoch = 0
        self.sequence = 0
        self.unconfirmed: deque[tuple[int, list[End], list[str]]] = deque()
        self.reported_at = self.retry_at = 0.0

    def run(self) -> None:
        """Return when there is neither a server nor a running task. The journals keep what is unconfirmed."""
        slots = self.slots
        slots.recover()
        gc.freeze()
        while True:
            now = time.monotonic()
            wait_s = RETRY_S if self.link is None or slots.adopted else TIDY_AFTER_S
            try:
                if self.link is None and now >= self.retry_at:
                    self.retry_at = now + RETRY_S
                    self._connect()
                elif self.link is not None and (slots.started or slots.ended or slots.closed or slots.returned):
                    wait_s = self.reported_at + REPORT_EVERY_S - now
                    if slots.closed or slots.returned or wait_s <= 0:
                        self._report(self.link, now)
                        continue
            except OSError:
                self._hang_up()
                if not slots.busy:
                    return
            events = self.poller.poll(wait_s)
            for spawner in [slots.by_pipe[descriptor] for descriptor, _ in events if descriptor in slots.by_pipe]:
                slots.collect(spawner)
            if self.link is not None and any(descriptor == self.link.descriptor for descriptor, _ in events):
                self._listen(self.link)
            if slots.adopted:
                slots.check_adopted()
            if not events and wait_s == TIDY_AFTER_S:
                slots.tidy()

    def _connect(self) -> None:
        self.link = Link(self.address, self.poller)
        self._seal()
        site = self.slots.site
        holdings = {
            **self.slots.holdings(),
            "ended": [end for _, ended, _ in self.unconfirmed for end in ended],
            "booted_at": time.time() - processes.uptime_s(),
        }
        identity = {"protocol": PROTOCOL, "instance": site.instance, "pool": site.pool, "node": site.node}
        self.link.send(
            {**identity, "pid": os.getpid(), "facts": self.facts, "sequence": self.sequence, "holdings": holdings}
        )

    def _seal(self) -> list[End]:
        """Close a batch of results under the next sequence number."""
        slots = self.slots
        self.sequence += 1
        ended, spent, slots.ended, slots.spent_journals = slots.ended, slots.spent_journals, [], []
        self.unconfirmed.append((self.sequence, ended, spent))
        return ended

    def _report(self, link: Link, now: float) -> None:
        slots = self.slots
        report = {"started": list(slots.started.items()), "returned": slots.returned, "closed": slots.closed}
        slots.started, slots.returned, slots.closed, self.reported_at = {}, [], {}, now
        link.send({"report": {**report, "ended": self._seal()}, "sequence": self.sequence})

    def _listen(self, link: Link) -> None:
        try:
            link.flush()
            messages = link.receive()
        except OSError:
            self._hang_up()
            return
        for message in messages:
            self._obey(message)

    def _obey(self, message: Json) -> None:
        if "refused" in message:
            raise SystemExit(f"anyq agent: the server refused this agent: {message['refused']}")
        if message["epoch"] < self.epoch:
            return
        self.epoch = message["epoch"]
        self.slots.gpus = message.get("gpus", self.slots.gpus)
        while self.unconfirmed and self.unconfirmed[0][0] <= message["confirmed"]:
            for path in self.unconfirmed.popleft()[2]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
        self.slots.obey(message)

    def _hang_up(self) -> None:
        if self.link is not None:
            self.link.close()
            self.link = None


def serve(address: str, folder: str, instance: str, pool: str, node: str) -> None:
    """Return at once if another agent is using `folder`."""
    os.makedirs(folder, exist_ok=True)
    lock = os.open(os.path.join(folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, this is not inherited by spawners.
    except OSError:
        return
    service = Service(address, folder, instance, pool, node)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Spawners are known by their pipes, and need no waiting for.
    service.run()
