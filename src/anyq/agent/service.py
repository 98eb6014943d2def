"""The agent's main loop: it takes orders, reports in batches, and keeps each result until the server has stored it."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
import time
from collections import deque

from anyq.agent import cgroups, dial, facts, processes, shortage
from anyq.agent.confinement import Confiner
from anyq.agent.launcher import explain
from anyq.agent.link import Link
from anyq.agent.posts import Post
from anyq.agent.recipe import Json
from anyq.agent.scavenger import Scavenger
from anyq.agent.slots import Slots
from anyq.agent.supervisor import INTERRUPTED, End

PROTOCOL = 2
REPORT_EVERY_S = 0.05
HEARTBEAT_S = 10.0
QUICK_HEARTBEAT_S = 4.0  # So that we follow a standby that takes over from a frozen server.
SILENCE_S = 45.0  # After which either side takes the connection for dead.
FIRST_RETRY_S, LAST_RETRY_S = 0.2, 3.0
TIDY_AFTER_S = 60.0
PATROL_EVERY_S = 0.5
CUT_OFF_S = 50 * 60  # Beyond a task's time limit. Ten minutes later, the server takes the task for lost.


class Service:
    def __init__(self, post: Post) -> None:
        self.post, self.poller = post, select.epoll()
        journals = os.path.join(post.folder, "journals")
        os.makedirs(journals, exist_ok=True)
        tree = cgroups.Tree(post.folder, {} if post.site.is_pilot else cgroups.own_folders())
        site = post.site._replace(open_files=shortage.raise_open_files())
        self.slots = Slots(site, journals, self.poller, Confiner(tree, site.node, post.is_shared))
        self.facts = facts.describe() | {"cgroups": sorted(tree.folders)} | post.facts
        self.scavenger: Scavenger | None = None
        self.link: Link | None = None
        self.epoch = self.sequence = 0
        self.unconfirmed: deque[tuple[int, list[End], list[str]]] = deque()
        self.heard_at = self.busy_at = self.linked_at = time.monotonic()
        self.contact_s = processes.uptime_s()  # When the server was last there, by a clock that counts sleep.
        self.told_cause: str | None = None
        self.reported_at = self.retry_at = self.patrol_at = 0.0
        self.probe: tuple[int, float] | None = None  # A report whose answer we are timing.
        self.lag_s: float | None = None
        self.grace_s: float | None = None
        self.is_draining = self.must_say_so = self.may_leave = False
        self.problem = self.flaw = ""
        self.has_standby, self.doubted_at = False, 0.0

    def run(self) -> int:
        """Return an exit status when there is nothing to stay for. The journals keep what is unconfirmed."""
        try:
            return self._serve()
        finally:
            self.slots.leave()

    def _serve(self) -> int:
        slots, signals = self.slots, self._watch_signals()
        slots.recover()
        gc.freeze()
        while True:
            now = time.monotonic()
            if now >= self.patrol_at:
                self._patrol(now)
            wait_s = self._talk(now)
            if wait_s > PATROL_EVERY_S and (self.scavenger or self.post.attributes or slots.needs_patrol()):
                wait_s = PATROL_EVERY_S
            if not slots.busy and (status := self._reason_to_leave(now)) is not None:
                return status
            ready = [descriptor for descriptor, _ in self.poller.poll(min(wait_s, 0.2) if slots.adopted else wait_s)]
            if signals in ready:
                for number in os.read(signals, 64):
                    self._signalled(number)
            for spawner in [slots.by_pipe[descriptor] for descriptor in ready if descriptor in slots.by_pipe]:
                slots.collect(spawner)
            if self.link is not None and self.link.descriptor in ready:
                self._listen(self.link)
            if slots.adopted:
                slots.check_adopted()
            if slots.waiting:
                slots.admit()
            if slots.busy:
                self.busy_at = now
            elif now - self.busy_at > TIDY_AFTER_S:
                slots.tidy()

    def _patrol(self, now: float) -> None:
        self.patrol_at = now + PATROL_EVERY_S / 2
        self._restate()
        self._abandon_if_cut_off()
        if self.scavenger:
            self.scavenger.look(now)
        else:
            self.slots.give_way(None)
        self.slots.patrol()

    def _abandon_if_cut_off(self) -> None:
        """A task that was suspended, or whose machine slept, must not go on once the server has given it up."""
        if self.link is not None and not self.post.is_remote:  # The server sleeps when we do.
            self.contact_s = processes.uptime_s()
        excess_s = processes.uptime_s() - self.contact_s - CUT_OFF_S
        if excess_s > 0 and not self.slots.site.is_pilot:
            self.slots.abandon(below_s=excess_s)

    def _note_cause(self) -> None:
        cause = self.slots.busy_cause
        if cause != self.told_cause:
            self.told_cause = cause
            self.must_say_so = True
            self.post.tell(f"taking no tasks for now: {cause}" if cause else "taking tasks again")

    def _restate(self) -> None:
        if self.post.attributes is None:
            return
        try:
            changed = self.post.attributes.refresh()
            if self.link and changed is None:
                self.link.close()  # A greeting says everything afresh.
                self.link = None
            elif self.link and changed:
                self.link.send({"changed": changed})
        except ValueError as error:
            if str(error) != self.flaw:
                self.post.tell(f"{error}; the attributes stay as they were")
            self.flaw = str(error)
        except OSError as error:
            self._hang_up(error)

    def _accept(self, terms: Json) -> None:
        self.has_standby = terms.get("has_standby", False)
        try:
            self.slots.confiner.accept(terms)
        except OSError as error:
            raise SystemExit(f"anyq agent: cannot set the ceiling for its tasks: {explain(error)}") from error
        if not (policy := terms.get("scavenge")):
            self.scavenger = None
        elif self.scavenger:
            self.scavenger.mood.policy = policy
        else:
            self.scavenger = Scavenger(self.slots, policy)

    def _talk(self, now: float) -> float:
        """Do what is due, and say how long nothing more is."""
        slots = self.slots
        self._note_cause()
        if self.post.left_s() <= 0:
            self._drain()
        if self.grace_s is not None and now - self.heard_at > self.grace_s:
            slots.abandon()
        try:
            if self.link is None:
                if now >= self.retry_at:
                    self.retry_at = now + min(LAST_RETRY_S, FIRST_RETRY_S + (now - self.heard_at) / 10)
                    self._connect()
                    return 0
                return self.retry_at - now
            if self.post.is_remote and now - max(self.heard_at, self.linked_at) > SILENCE_S:
                raise TimeoutError("the server has gone silent")
            heartbeat_s = (
                min(HEARTBEAT_S, (self.grace_s or HEARTBEAT_S * 4) / 4) if self.post.is_remote else TIDY_AFTER_S
            )
            if self.has_standby:
                heartbeat_s = min(heartbeat_s, QUICK_HEARTBEAT_S)
                self._look_for_successor(self.link, now)
            due_at = self.reported_at + (REPORT_EVERY_S if slots.started or slots.ended else heartbeat_s)
            if slots.closed or slots.returned or slots.suspended or self.must_say_so or now >= due_at:
                self._report(self.link, now)
                return min(heartbeat_s, 1) if self.has_standby else heartbeat_s
            return min(due_at - now, 1 if self.post.is_remote else heartbeat_s)
        except OSError as error:
            self._hang_up(error)
            return 0

    def _look_for_successor(self, link: Link, now: float) -> None:
        """A server that is only slow keeps its agents."""
        if self.probe and now - max(self.probe[1], self.heard_at) > dial.DOUBT_S and now - self.doubted_at > 1:
            if dial.Whereabouts.of(self.post.way_home()).has_left(link.socket.getpeername()):
                raise ConnectionError("another server has taken over")
            self.doubted_at = time.monotonic()

    def _reason_to_leave(self, now: float) -> int | None:
        if self.link is not None:
            return 0 if self.may_leave and not self.slots.queues and not self._has_results() else None
        if (self.post.is_disposable or self.slots.has_unjournalled) and self._has_results() and self.post.left_s() > 0:
            return None
        if self.is_draining or self.may_leave:
            return 0
        if now - self.heard_at < (self.post.patience_s if self.epoch else self.post.first_patience_s):
            return None
        if self.post.is_remote:
            print(f"anyq agent: cannot reach the server: {self.problem}", file=sys.stderr)
        return int(self.post.is_remote)

    def _has_results(self) -> bool:
        return bool(self.slots.ended) or any(each[1] for each in self.unconfirmed)

    def _watch_signals(self) -> int:
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable)
        for number in (*self.post.warnings, *self.post.terminations):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Spawners are known by their pipes, and need no waiting for.
        self.poller.register(readable, select.EPOLLIN)
        return readable

    def _signalled(self, number: int) -> None:
        if number in self.post.terminations and (self.is_draining or number not in self.post.warnings):
            self.slots.abandon()
        elif not self.is_draining:
            self.post.tell("finishing the running tasks; interrupt again to end them")
        self._drain()

    def _drain(self) -> None:
        self.must_say_so |= not self.is_draining
        self.is_draining = self.slots.is_draining = True
        self.slots.return_queues()

    def _connect(self) -> None:
        self.link, self.linked_at = Link(self.post.dial(), self.poller), time.monotonic()
        self._seal()
        site, left_s = self.slots.site, self.post.left_s()
        holdings = {
            **self.slots.holdings(),
            "ended": [end for _, ended, _ in self.unconfirmed for end in ended],
            "booted_at": time.time() - processes.uptime_s(),
            "is_draining": self.is_draining,
            "host_busy": self.slots.busy_cause,
            **({"life_s": left_s, "age_s": time.time() - self.post.born_at} if left_s < float("inf") else {}),
        }
        hello = {"protocol": PROTOCOL, "instance": site.instance, "pool": site.pool, "node": self.post.name}
        stated = self.facts | {"attributes": self.post.attributes.values if self.post.attributes else {}}
        hello |= {"pid": os.getpid(), "facts": stated, "sequence": self.sequence, "holdings": holdings}
        hello["bundle"] = os.path.basename(sys.argv[0])
        self.link.send(hello)
        self.probe, self.reported_at = (self.sequence, time.monotonic()), time.monotonic()

    def _seal(self) -> list[End]:
        """Close a batch of results under the next sequence number."""
        slots = self.slots
        self.sequence += 1
        ended, spent, slots.ended, slots.spent_journals = slots.ended, slots.spent_journals, [], []
        self.unconfirmed.append((self.sequence, ended, spent))
        return ended

    def _report(self, link: Link, now: float) -> None:
        slots = self.slots
        if slots.site.is_pilot and any(end[1] == "lost" and end[6].startswith(INTERRUPTED) for end in slots.ended):
            self._drain()  # The pool signals one process after another, and our turn is coming.
        report: Json = {"started": list(slots.started.items()), "returned": slots.returned, "closed": slots.closed}
        report["suspended"], slots.suspended = sorted(slots.suspended), set()
        report["ended"] = self._seal()
        message: Json = {"sequence": self.sequence}
        if self.must_say_so or any(report.values()):
            report |= {"is_draining": self.is_draining, "host_busy": slots.busy_cause, "lag_s": self.lag_s}
            message["report"] = {name: value for name, value in report.items() if value}
        slots.started, slots.returned, slots.closed, self.reported_at, self.must_say_so = {}, [], {}, now, False
        self.probe = self.probe or (self.sequence, now)
        link.send(message)

    def _listen(self, link: Link) -> None:
        try:
            link.flush()
            messages = link.receive()
        except OSError as error:
            self._hang_up(error)
            return
        for message in messages:
            self._obey(message)

    def _obey(self, message: Json) -> None:
        if "refused" in message:
            if self.post.is_remote:  # At home, the server's own agent will adopt the tasks.
                self.slots.abandon()
            raise SystemExit(f"anyq agent: the server refused this agent: {message['refused']}")
        if message["epoch"] < self.epoch:
            return
        self._abandon_if_cut_off()
        self.epoch, self.heard_at = message["epoch"], time.monotonic()
        self.contact_s = processes.uptime_s()
        if "gpus" in message:
            self.slots.gpus, self.grace_s = message["gpus"], message["grace_s"]
            self.post.tell(f"connected to pool {self.slots.site.pool}")
        if "terms" in message:
            self._accept(message["terms"])
        if "dial" in message:
            self.post.open_depot(message["dial"])
        if self.probe and message["received"] >= self.probe[0]:
            lag_s = min(self.heard_at - self.probe[1], 2)
            self.lag_s, self.probe = lag_s if self.lag_s is None else (3 * self.lag_s + lag_s) / 4, None
        while self.unconfirmed and self.unconfirmed[0][0] <= message["confirmed"]:
            for path in self.unconfirmed.popleft()[2]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
        self.may_leave |= message.get("leave", False)
        self.slots.obey(message)

    def _hang_up(self, error: OSError) -> None:
        if str(error) != self.problem:
            self.post.tell(f"no contact with the server ({error}); trying again")
        self.problem = str(error)
        if self.link is not None:
            self.link.close()
            self.link = None
