"""The thread that talks to the server: it asks for workers, takes their calls, and finds out how they have ended."""

import contextlib
import logging
import math
import select
import time
from collections import Counter
from dataclasses import dataclass, field

from anyq.agent.link import Link
from anyq.agent.recipe import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.client.handing import hand_in
from anyq.client.output import Reader
from anyq.errors import AnyqError, UnavailableError
from anyq.executor import script
from anyq.executor.dispatcher import Bell, Dispatcher, Hand
from anyq.executor.wire import await_answer
from anyq.spec import JobSpec

SURVEY_EVERY_S, HASTY_SURVEY_S = 1.0, 0.1
CLOSE_LOOK_EVERY_S = 5.0  # At the tasks of a job whose counts are the same.
GROW_EVERY_S = 0.25
WITHDRAW_AFTER_S = 3.0
FAREWELL_S = 60.0
MAX_FALSE_STARTS = 5  # In a row, in a pool whose workers have started before.
_NOT_ITS_FAULT = ("lost", "evicted", "cancelled")
_ALIVE = ("assigned", "running", "suspended", "out of contact")

log = logging.getLogger("anyq")


@dataclass
class Gang:
    """The workers of one job."""

    live: dict[int, Json]  # The tasks that have not ended, by index.
    counts: dict[str, int] = field(default_factory=dict)
    looked_at: float = -math.inf
    withdrawn: set[int] = field(default_factory=set)

    def strength(self) -> int:
        return len(self.live.keys() - self.withdrawn)


class Foreman:
    def __init__(self, client: Client, credentials: Json, spec: JobSpec, max_workers: int, patience_s: float) -> None:
        self._client = client
        self._credentials, self._spec, self._max_workers, self._patience_s = credentials, spec, max_workers, patience_s
        self.bell, self._poller = Bell(), select.epoll()
        self.jobs: list[int] = []
        self._gangs: dict[int, Gang] = {}
        self._link: Link | None = None
        self._absent_since: dict[int, float] = {}  # By attempt.
        self._false_starts = Counter[str]()  # By pool, as are the next two.
        self._proven: set[str] = set()
        self._shunned: dict[str, str] = {}
        self._obstacle: str | None = None  # Why no more workers can be had.
        self._was_away: set[int] = set()  # Jobs whose workers the server may have ended, taking us for dead.
        self._surveyed_at = self._grown_at = self._needed_at = self._hasty_until = -math.inf

    def run(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._poller.register(self.bell, select.EPOLLIN)
        try:
            self._work()
            self._wind_up()
        except Exception as error:
            dispatcher.post(dispatcher.break_down, str(error), error)
        finally:
            with contextlib.suppress(AnyqError):
                for job in self._gangs:
                    self._client.act("cancel", job)
            self._hang_up()
            self._poller.close()
            self.bell.close()

    def _work(self) -> None:
        reached_at = time.monotonic()
        while not (self._dispatcher.is_finished or self._dispatcher.error):
            self._client.may_start = bool(self._dispatcher.wanted)  # Idle workers are no reason to start a server.
            try:
                self._turn()
                reached_at = time.monotonic()
            except (OSError, UnavailableError) as error:
                self._hang_up()
                was_idle = not self._dispatcher.wanted
                if not was_idle and time.monotonic() > reached_at + self._patience_s:
                    raise UnavailableError(f"it cannot reach the server: {error}") from error
                self._listen(SURVEY_EVERY_S / 2)
                reached_at = time.monotonic() if was_idle else reached_at
                if was_idle and self._dispatcher.wanted:  # Like a command, a new call starts a server that was stopped.
                    self._client.afresh()

    def _turn(self) -> None:
        for hand in list(self._dispatcher.hands.values()):
            if hand.job not in self._gangs:  # It came and went while we looked.
                self._dispatcher.post(self._dispatcher.dismiss, hand)
        if not self._gangs and not self._dispatcher.wanted:
            self._hang_up()
            self._client.afresh()
            self._listen(None)
            return
        if self._link is None:
            self._link = Link(await_answer(self._client.line(self._credentials)), self._poller)
            self._link.send({"jobs": list(self._gangs)})
            self._answer(self._link)
        self._survey()
        wait_s = self._resize(self._link)
        self._listen(min(wait_s, HASTY_SURVEY_S if time.monotonic() < self._hasty_until else SURVEY_EVERY_S))

    def _wind_up(self) -> None:
        """Workers that leave by themselves send home the files that they have made."""
        if self._dispatcher.error or self._link is None:
            return
        give_up_at = self._hasty_until = time.monotonic() + FAREWELL_S
        self._withdraw()
        self._dispatcher.post(self._dispatcher.dismiss_all)
        while self._gangs and time.monotonic() < give_up_at and not self._dispatcher.error:
            self._listen(HASTY_SURVEY_S / 2)
            self._withdraw()

    def _hang_up(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link, self._was_away = None, set(self._gangs)
        self._client.close()

    def _listen(self, timeout_s: float | None) -> None:
        for descriptor, _ in self._poller.poll(timeout_s):
            if descriptor == self.bell.fileno():
                self.bell.reset()
            elif self._link is not None:
                self._answer(self._link)

    def _answer(self, link: Link) -> None:
        link.flush()
        for message in link.receive():
            with contextlib.suppress(ConnectionError):  # That worker has hung up.
                line = await_answer(self._client.line({**self._credentials, "ticket": message["ring"]}))
                self._dispatcher.post(self._dispatcher.take_line, line)

    def _resize(self, link: Link) -> float:
        """Say how soon it should be done again."""
        now, wanted = time.monotonic(), min(self._dispatcher.wanted, self._max_workers)
        strength = sum(gang.strength() for gang in self._gangs.values())
        if wanted > len(self._dispatcher.hands):
            self._needed_at = now
        elif now > self._needed_at + WITHDRAW_AFTER_S and any("queued" in gang.counts for gang in self._gangs.values()):
            self._withdraw()
        if wanted > strength and self._obstacle is None:
            if now < self._grown_at + GROW_EVERY_S:
                return self._grown_at + GROW_EVERY_S - now
            self._grow(wanted - strength)
            link.send({"jobs": list(self._gangs)})
        if self._obstacle and wanted and not any(gang.strength() for gang in self._gangs.values()):
            raise AnyqError(self._obstacle)
        return math.inf

    def _grow(self, count: int) -> None:
        spec = script.sized(self._spec, count)
        if self._shunned:
            pools = spec.get("pools") or [pool["name"] for pool in self._client.call("GET", "/pools")]
            spec["pools"] = [name for name in pools if name not in self._shunned]
            if not spec["pools"]:
                self._obstacle = "\n".join(self._shunned.values())
                return
        receipt = hand_in(self._client, spec)
        self._grown_at = time.monotonic()
        self.jobs.append(receipt["id"])
        if not receipt["can_run"]:
            self._client.act("cancel", receipt["id"])
            self._obstacle = "\n".join([*self._shunned.values(), *receipt["warnings"]])
            return
        self._gangs[receipt["id"]] = Gang({index: {"state": "queued", "attempt": None} for index in range(count)})
        for warning in receipt["warnings"] if len(self.jobs) == 1 else ():
            log.warning("anyq: %s", warning)

    def _withdraw(self) -> None:
        """Cancel the workers that have not started."""
        self._surveyed_at = -math.inf
        self._survey()
        at_work = {(hand.job, hand.task) for hand in list(self._dispatcher.hands.values())}
        for job, gang in self._gangs.items():
            waiting = {index for index, task in gang.live.items() if (job, index) not in at_work and self._waits(task)}
            for task in [None] if waiting == gang.live.keys() != gang.withdrawn else waiting - gang.withdrawn:
                self._client.act("cancel", job, task)
            gang.withdrawn |= waiting

    def _waits(self, task: Json) -> bool:
        """A batch pool's word that a task has started may come after its worker has left."""
        last = task["attempt"]
        if last and last["state"] == "assigned" and last["attempt"] in self._dispatcher.ever_ready:
            return False
        return bool(task["state"] != "running")

    def _survey(self) -> None:
        now, hands = time.monotonic(), list(self._dispatcher.hands.values())
        for hand in [each for each in hands if each.wire is None and each.attempt not in self._absent_since]:
            self._absent_since[hand.attempt], self._hasty_until = now, max(self._hasty_until, now + 2 * SURVEY_EVERY_S)
        if not self._gangs or now < self._surveyed_at + (HASTY_SURVEY_S if now < self._hasty_until else SURVEY_EVERY_S):
            return
        self._surveyed_at = now
        counts = {each["id"]: each["counts"] for each in self._client.summaries(list(self._gangs))}
        for job, gang in list(self._gangs.items()):
            own = [hand for hand in hands if hand.job == job]
            is_due = now > gang.looked_at + CLOSE_LOOK_EVERY_S or any(h.attempt in self._absent_since for h in own)
            if is_due or counts.get(job) != gang.counts:
                gang.counts, gang.looked_at = counts.get(job, {}), now
                self._look_at(job, gang, own)

    def _look_at(self, job: int, gang: Gang, hands: list[Hand]) -> None:
        tasks = {each["task"]: each for each in self._client.pages(f"/jobs/{job}/tasks")}
        for hand in hands:
            self._judge(hand, gang, tasks[hand.task])
        ended = [tasks[index] for index in gang.live if tasks[index]["state"] in FINAL_STATES]
        gang.live = {index: each for index, each in tasks.items() if each["state"] not in FINAL_STATES}
        for task in tasks.values():
            if task["attempt"] and task["attempt"]["attempt"] in self._dispatcher.ever_ready:
                self._proven.add(task["attempt"]["pool"])
        for task in ended:
            if task["attempt"] and task["attempt"]["attempt"] in self._dispatcher.ever_ready:
                self._false_starts.pop(task["attempt"]["pool"], None)
            elif task["attempt"] and task["state"] != "cancelled" and job not in self._was_away:
                self._note_false_start(job, task["attempt"])
        if not gang.live:
            del self._gangs[job]
            by_others = [each for each in ended if each["state"] == "cancelled" and each["task"] not in gang.withdrawn]
            if by_others and job not in self._was_away:
                raise AnyqError(f"somebody has cancelled job {job}, which had its workers")

    def _judge(self, hand: Hand, gang: Gang, task: Json) -> None:
        """The server's picture may lag behind the worker's first words."""
        last, now = task["attempt"] or {"attempt": 0}, time.monotonic()
        state = last["state"] if last["attempt"] == hand.attempt else "running"
        if task["state"] in FINAL_STATES or last["attempt"] > hand.attempt or state not in _ALIVE:
            has_died = state not in (*_ALIVE, *_NOT_ITS_FAULT)
            cause = (last["reason"] or "it exited with status 0") if has_died else None
        elif hand.wire and state in ("assigned", "running"):
            self._absent_since.pop(hand.attempt, None)
            return
        elif now > self._absent_since.setdefault(hand.attempt, now) + self._patience_s:
            self._client.act("cancel", hand.job, hand.task)
            gang.withdrawn.add(hand.task)
            cause = None
        else:
            return
        self._absent_since.pop(hand.attempt, None)
        self._dispatcher.post(self._dispatcher.dismiss, hand, cause)

    def _note_false_start(self, job: int, attempt: Json) -> None:
        pool = attempt["pool"]
        self._false_starts[pool] += 1
        if pool not in self._shunned and (pool not in self._proven or self._false_starts[pool] >= MAX_FALSE_STARTS):
            words = ""
            with contextlib.suppress(AnyqError):
                words = b"".join(Reader(self._client, job).more(attempt, "stderr")).decode(errors="replace").strip()
            where = f"task {job}.{attempt['task']} on {attempt['node']}"
            self._shunned[pool] = f"workers cannot start in pool {pool} ({where}): {words[-1000:] or attempt['reason']}"
            if self._proven - {pool}:
                log.warning("anyq: %s", self._shunned[pool])
