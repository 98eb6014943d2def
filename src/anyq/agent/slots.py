"""The agent's work: a queue for each shape, and slots that run a queue's tasks until it is empty."""

from __future__ import annotations

import math
import os
import select
import shutil
import signal
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from anyq.agent import journal, shortage
from anyq.agent.accounts import Refusal
from anyq.agent.cgroups import Cgroup
from anyq.agent.confinement import Confinement, Confiner
from anyq.agent.journal import Begun, Standing
from anyq.agent.launcher import explain
from anyq.agent.recipe import Json, Site, Task, command_of
from anyq.agent.spawner import Spawner, Targets, own_code
from anyq.agent.stints import LAST_OUTCOMES, Trouble
from anyq.agent.supervisor import End
from anyq.agent.waiting import Opening, WaitingSlots

MAX_STINT = 16
MAX_IDLE = 16  # Beyond these, a new spawner takes the place of one that is confined otherwise.
# In the order that they take effect within one message.
_VERBS = ("recall", "signal", "kill", "evict", "suspend", "resume")
_NO_TROUBLE = Trouble()


class Slots:
    def __init__(self, site: Site, journals: str, poller: select.epoll, confiner: Confiner) -> None:
        self.site, self.journals, self.poller, self.confiner = site, journals, poller, confiner
        own_code()
        self.gpus: list[str] = []
        self.is_draining = False
        self.host_busy: str | None = None  # Why a scavenger is giving way...
        self.yielded: set[int] = set()  # ...and the attempts that it has suspended for that.
        self.resources = shortage.ResourceCheck(journals)
        self.has_unjournalled = False  # Then a result may be known to this process alone.
        self.recipes: dict[str, Json] = {}
        self.queues: dict[str, deque[tuple[Json, Task]]] = {}
        self.busy: dict[Spawner, Begun] = {}  # The slots that have a task.
        self.waiting = WaitingSlots()
        self.by_pipe: dict[int, Spawner] = {}
        self.idle: list[Spawner] = []
        self.adopted: list[Spawner] = []
        # For the next report.
        self.started: dict[int, float] = {}
        self.ended: list[End] = []
        self.returned: list[int] = []
        self.suspended: set[int] = set()
        self.closed: dict[str, int] = {}
        self.spent_journals: list[str] = []

    @property
    def busy_cause(self) -> str | None:
        """Why the node takes no tasks for now."""
        return self.host_busy or self.resources.cause

    def recover(self) -> None:
        """Take up what earlier agents left."""
        gone, began_at = [], time.monotonic()
        for name in os.listdir(self.journals):
            if name.startswith("."):
                continue
            path = os.path.join(self.journals, name)
            spawner = Spawner.recovered(path, history := journal.read(path))
            history = spawner.history_after_stint(history, began_at)
            if history.begun and spawner.is_alive() and not spawner.is_deposed:
                self.ended += history.ended
                self.busy[spawner] = history.begun
                self.adopted.append(spawner)
                spawner.control.hear(history.standing)
            else:
                gone.append(spawner)
        for spawner in gone:  # Last, since one of the living may be guarding its task already.
            self._bury(spawner)

    def obey(self, orders: Json) -> None:
        if orders.get("forget"):
            self.recipes.clear()
        self.recipes.update(orders.get("recipes", {}))
        for shape, key, tasks in orders.get("assign", ()):
            recipe = self.recipes[key]
            self.queues.setdefault(shape, deque()).extend([(recipe, Task._make(task)) for task in tasks])
        if self.is_draining or self.busy_cause:
            self.return_queues()
        if self.yielded:  # What the server suspends is the server's to resume.
            self.yielded.difference_update(orders.get("suspend", ()))
        for verb in _VERBS:
            if entries := orders.get(verb):
                has_arguments = verb in ("evict", "signal")
                targets = {each[0]: tuple(each[1:]) for each in entries} if has_arguments else _plain(entries)
                self.intervene(verb, targets)
        for shape, (count, gpus_each, is_exclusive) in orders.get("open", {}).items():
            self.waiting.extend([Opening(shape, gpus_each, bool(is_exclusive))] * count)
        if self.waiting:
            self.admit()

    def admit(self) -> None:
        """Start the slots that need wait no longer."""
        self._close_needless()
        is_monopolised = any(each.is_exclusive and not owner.control.is_stopped for owner, each in self.busy.items())
        while not is_monopolised and (opening := self.waiting.take_next(is_node_empty=not self.busy)):
            self.resources.check_for_another(self._count_running())
            if self.resources.cause:
                self.return_queues()
            gpus = self._free_gpus()[: opening.gpus_each] if opening.gpus_each else []
            if len(gpus) == opening.gpus_each:
                self._continue(opening.shape, gpus, opening.is_exclusive, 1)
            else:
                self._close(opening.shape)
            is_monopolised = opening.is_exclusive and bool(self.busy)

    def return_queues(self) -> None:
        if self.queues:
            self.intervene("recall", _plain(task.attempt for queue in self.queues.values() for _, task in queue))

    def abandon(self, below_s: float | None = None) -> None:
        """End the running tasks as lost, and start none that wait. With `below_s`, only those with a shorter limit."""

        def is_meant(time_s: int | None) -> bool:
            return below_s is None or (time_s or math.inf) < below_s

        queued = (entry for queue in self.queues.values() for entry in queue)
        self._return(_plain(task.attempt for recipe, task in queued if is_meant(recipe.get("time_s"))))
        for spawner, begun in self.busy.items():
            if is_meant(begun.time_s):
                if len(begun.attempts) > 1:
                    spawner.deferred.append(("recall", _plain(begun.attempts)))
                spawner.control.kill(signal.SIGTERM)

    def give_way(self, cause: str | None) -> None:
        """Call again and again: the server may have resumed a task before it heard of the cause."""
        self.host_busy = cause
        if cause:
            self.return_queues()
            awake = [
                each for owner, begun in self.busy.items() if not owner.control.closes_slot for each in begun.attempts
            ]
            self.yielded.update(awake)
            self.intervene("suspend", _plain(awake))
        elif self.yielded:
            self.intervene("resume", _plain(self.yielded))
            self.yielded.clear()

    def patrol(self) -> None:
        """See that spawners can obey, and relieve those that are stuck or that their users have got at."""
        for spawner, begun in list(self.busy.items()):
            if spawner.is_deposed and not spawner.is_alive():  # A child that has not got to its exec holds the pipe.
                self._bury(spawner)
            elif spawner.is_exposed and not spawner.is_deposed and spawner.is_failing(begun):
                spawner.depose()
            elif spawner.is_stint_overdue(begun):
                self._cut_short(spawner, begun)
            elif ending := spawner.ending_if_stuck(begun):
                self._end_stuck(spawner, begun, *ending)
            elif spawner.confinement.is_scavenging and spawner.control.has_signalled:
                spawner.hasten()
        self.resources.refresh(self._count_running())
        if self.resources.cause:
            self.return_queues()
        self.confiner.clear_up()

    def needs_patrol(self) -> bool:
        return bool(self.busy or self.confiner.leaving or self.resources.cause)

    def _cut_short(self, spawner: Spawner, begun: Begun) -> None:
        """In place of a spawner that has not: take its results from its journal, and leave it only the next task."""
        history = journal.read(spawner.path)
        if history.begun is None or not spawner.pipes:
            return
        ends = [end for end in history.ended if end[0] in begun.attempts]
        task = spawner.tasks[len(ends)]
        self._settle(spawner, ends, is_running=True)
        spawner.tasks = [task]

    def _end_stuck(self, spawner: Spawner, begun: Begun, outcome: str, detail: str) -> None:
        spawner.kill_with_task()
        attempt = begun.attempts[0]
        end = next((end for end in journal.read(spawner.path).ended if end[0] == attempt), None)
        if end is None:
            end = [attempt, outcome, begun.started_at, time.time(), None, None, detail, None, None]
            self.has_unjournalled |= not journal.note_ended(spawner.journal, end)
        self._settle(spawner, [end], is_running=False)
        self._retire(spawner)
        self._go_on(spawner, begun, 1)

    def _count_running(self) -> int:
        return len(self.busy) - len([spawner for spawner in self.busy if spawner.control.is_stopped])

    def leave(self) -> None:
        for spawner in self.idle.copy():
            self._retire(spawner)
        self.confiner.leave()

    def intervene(self, verb: str, targets: Targets) -> None:
        if verb not in ("resume", "signal"):
            self._return(targets)
        if verb in ("resume", "evict"):
            self.suspended.difference_update(targets)
        for spawner, begun in self.busy.items():
            own = {attempt: targets[attempt] for attempt in begun.attempts if attempt in targets}
            if own and len(begun.attempts) > 1:
                spawner.deferred.append((verb, own))
            elif own and verb != "recall":
                getattr(spawner.control, verb)(*own[begun.attempts[0]])

    def _return(self, unwanted: Targets) -> None:
        for shape, queue in self.queues.items():
            self.returned += [task.attempt for _, task in queue if task.attempt in unwanted]
            self.queues[shape] = deque(entry for entry in queue if entry[1].attempt not in unwanted)
        self.queues = {shape: queue for shape, queue in self.queues.items() if queue}
        self._close_needless()

    def _close_needless(self) -> None:
        for opening in self.waiting.take_needless(self.queues):
            self._close(opening.shape)

    def collect(self, spawner: Spawner) -> None:
        """One of its pipes is ready."""
        messages = spawner.pipes.exchange() if spawner.pipes else []
        if messages is None:
            self._bury(spawner)
        for message in messages or ():
            if spawner not in self.busy or spawner.is_deposed:
                return
            if not isinstance(message, list):
                self._take_ends(spawner, *message)
            elif spawner.is_exposed and not spawner.control.has_signalled:  # It has obeyed an order that was not ours.
                spawner.depose()
            else:
                self._hear(spawner, Standing(*message))

    def _take_ends(
        self, spawner: Spawner, ends: list[End], is_running: bool, trouble_fields: tuple[Any, ...] | None
    ) -> None:
        attempts = self.busy[spawner].attempts
        if ends and ends[0][0] != attempts[0]:  # `_cut_short` has had some of them.
            ends = [end for end in ends if end[0] in attempts]
        trouble = Trouble(*trouble_fields) if trouble_fields else _NO_TROUBLE
        if trouble.shortage:
            self.resources.note_failure(trouble.shortage)
        self.has_unjournalled |= trouble.is_unjournalled
        begun = self._settle(spawner, ends, is_running)
        if is_running:
            return
        if not ends:  # It has started nothing, and any order about that has come to nothing.
            self._return(_plain(attempts))
        is_spent = trouble.has_stuck_processes or trouble.is_unjournalled or (ends and ends[-1][1] in LAST_OUTCOMES)
        if spawner.is_fit() and not is_spent and not spawner.confinement.is_spoilt(spawner.cell):
            self.idle.append(spawner)
        else:
            self._retire(spawner)
        share = len(self.queues.get(begun.shape, ())) // (len(self.busy) + 1)
        self._go_on(spawner, begun, min(MAX_STINT, share // 2))

    def _hear(self, spawner: Spawner, standing: Standing) -> None:
        if spawner.control.hear(standing):
            self.suspended.add(self.busy[spawner].attempts[0])

    def _go_on(self, spawner: Spawner, begun: Begun, at_most: int) -> None:
        """A slot's stint is over."""
        if spawner.control.closes_slot:
            self.suspended.difference_update(begun.attempts)
            self._close(begun.shape)
        elif begun.is_exclusive and self.busy:  # Others came in while it was suspended.
            self.waiting.appendleft(Opening(begun.shape, len(begun.gpus), True))
        else:
            self._continue(begun.shape, begun.gpus, begun.is_exclusive, at_most)

    def _settle(self, spawner: Spawner, ends: list[End], is_running: bool) -> Begun:
        """Account for a stint: `ends` are over, the next may be running, and the rest go back in the queue."""
        begun = self.busy.pop(spawner)
        if spawner.is_deposed and ends and ends[-1][1] == "evicted" and not spawner.control.has_signalled:
            ends[-1][1], ends[-1][6] = "broken", "its supervisor was sent an eviction that did not come from the agent"
        self.ended += ends
        self.started.pop(begun.attempts[0], None)
        if is_running:
            attempt = begun.attempts[len(ends)]
            self.started[attempt] = (ends[-1][3] if ends else None) or begun.started_at
            begun = self.busy[spawner] = begun._replace(attempts=[attempt], started_at=self.started[attempt])
        if rest := spawner.tasks[len(ends) + is_running :]:
            self.queues.setdefault(begun.shape, deque()).extendleft((spawner.recipe, task) for task in reversed(rest))
        deferred, spawner.deferred, spawner.tasks = spawner.deferred, [], []
        for verb, targets in deferred:
            self.intervene(verb, targets)
        if self.is_draining or self.busy_cause:
            self.return_queues()
        return begun

    def check_adopted(self) -> None:
        for spawner in self.adopted.copy():
            if not spawner.is_alive():
                self._bury(spawner)
            elif standing := journal.latest_standing(spawner.path):
                self._hear(spawner, standing)

    def holdings(self) -> Json:
        """A fresh start for the server, in place of the changes that it has not heard of."""
        self.started, self.returned, self.closed, self.suspended = {}, [], {}, set()
        self.waiting.clear()
        queued = [task.attempt for queue in self.queues.values() for _, task in queue]
        return {
            "running": [[begun.attempts[0], begun.started_at] for begun in self.busy.values()],
            "suspended": [begun.attempts[0] for spawner, begun in self.busy.items() if spawner.control.is_stopped],
            "queued": queued + [attempt for begun in self.busy.values() for attempt in begun.attempts[1:]],
        }

    def tidy(self) -> None:
        shutil.rmtree(self.site.folder, ignore_errors=True)
        for spawner in [each for each in self.idle if each.is_exposed]:
            self._retire(spawner)

    def _continue(self, shape: str, gpus: list[str], is_exclusive: bool, at_most: int) -> None:
        """Give a slot its next stint, or close it."""
        while queue := self.queues.get(shape):
            recipe, task = queue.popleft()
            tasks = [task]
            is_staged = "staging" in command_of(recipe, task)
            while len(tasks) < at_most and queue and queue[0][0] is recipe and not is_staged:
                tasks.append(queue.popleft()[1])
            if not queue:
                del self.queues[shape]
            attempts = [task.attempt for task in tasks]
            begun = Begun(attempts, shape, gpus, time.time(), recipe.get("time_s"), is_exclusive, is_staged)
            try:
                self._start(begun, recipe, tasks)
                return
            except Refusal as refusal:
                outcome, detail = "broken", str(refusal)
            except OSError as error:
                if cause := shortage.cause_of(error, self.journals):
                    self.resources.note_failure(cause)
                    self.returned += begun.attempts
                    self.return_queues()
                    break
                outcome, detail = "lost", f"the agent cannot start it: {explain(error)}"
            self.ended += [[each, outcome, begun.started_at, None, None, None, detail] for each in begun.attempts]
        self._close(shape)

    def _start(self, begun: Begun, recipe: Json, tasks: list[Task]) -> None:
        running = (each.confinement for each in self.busy if not each.control.is_stopped)
        self._ready_one(self.confiner.choose(recipe, running))
        self.idle[-1].run(begun, recipe, tasks, ",".join(begun.gpus) if self.gpus else None)
        self.busy[self.idle.pop()] = begun
        self.started[begun.attempts[0]] = begun.started_at

    def _ready_one(self, confinement: Confinement) -> None:
        """Leave a spawner that is so confined at the end of the idle ones."""
        for spawner in reversed(self.idle):
            if spawner.confinement == confinement and spawner.is_fit():
                self.idle.remove(spawner)
                self.idle.append(spawner)
                return
        if len(self.idle) >= MAX_IDLE:
            self._retire(self.idle[0])
        cell = self.confiner.cell_for(confinement)
        try:
            self.idle.append(self._fork(confinement, cell, guards=False))
        except OSError:
            self.confiner.dismiss(cell, None)
            raise

    def _close(self, shape: str) -> None:
        self.closed[shape] = self.closed.get(shape, 0) + 1

    def _free_gpus(self) -> list[str]:
        taken = {gpu for begun in self.busy.values() for gpu in begun.gpus}
        return [gpu for gpu in self.gpus if gpu not in taken]

    def _fork(self, confinement: Confinement, cell: Cgroup | None, guards: bool) -> Spawner:
        spawner = Spawner.fork(self.journals, self.site, self.poller, confinement, cell, guards)
        if spawner.pipes:
            self.by_pipe[spawner.pipes.results] = self.by_pipe[spawner.pipes.orders] = spawner
        return spawner

    def _disconnect(self, spawner: Spawner) -> None:
        if spawner.pipes:
            del self.by_pipe[spawner.pipes.results], self.by_pipe[spawner.pipes.orders]
        spawner.close()

    def _retire(self, spawner: Spawner, keeps_cell: bool = False) -> None:
        self._disconnect(spawner)
        for group in (self.idle, self.adopted):
            if spawner in group:
                group.remove(spawner)
        self.spent_journals.append(spawner.path)
        self.confiner.dismiss(None if keeps_cell else spawner.cell, spawner.writer if spawner.is_exposed else None)

    def _bury(self, spawner: Spawner) -> None:
        """Settle what a spawner that is gone has left, by its journal."""
        history = journal.read(spawner.path)
        begun = self.busy.get(spawner) or history.begun
        ends = {end[0]: end for end in history.ended}
        own = [ends.pop(attempt) for attempt in (begun.attempts if begun else ()) if attempt in ends]
        is_guarded = begun is not None and any(
            other is not spawner and each.attempts[0] == begun.attempts[0] for other, each in self.busy.items()
        )
        unfinished = begun is not None and history.begun is not None and len(own) < len(begun.attempts)
        guardian = None
        if begun and unfinished and spawner.writer and not is_guarded:
            guardian = self._guardian_for(spawner, begun)
            if guardian is None:
                return
        self.ended += ends.values()  # The server ignores those that it has already.
        self._retire(spawner, keeps_cell=is_guarded or unfinished)
        if begun is None or is_guarded:
            return
        self.busy[spawner] = begun
        if not spawner.is_deposed:
            self._hear(spawner, history.standing)
        spawner.control.thaw()
        if unfinished and spawner.writer is None:
            detail = f"{self.site.node} was restarted"
            own.append([begun.attempts[len(own)], "lost", begun.started_at, None, None, None, detail])
        elif guardian:
            begun = self.busy[guardian] = self._settle(spawner, own, is_running=True)
            del self.busy[spawner]
            guardian.guard(begun, history, spawner)
            return
        self._settle(spawner, own, is_running=False)
        self._go_on(spawner, begun, 1)

    def _guardian_for(self, spawner: Spawner, begun: Begun) -> Spawner | None:
        """In a shortage there is none. The spawner then counts as adopted, so that it is buried again later."""
        try:
            return self._fork(spawner.confinement, spawner.cell, guards=True)
        except OSError as error:
            self.resources.note_failure(shortage.cause_of(error, self.journals) or explain(error))
        self._disconnect(spawner)
        self.busy[spawner] = begun
        if spawner not in self.adopted:
            self.adopted.append(spawner)
        return None


def _plain(attempts: Iterable[int]) -> Targets:
    return dict.fromkeys(attempts, ())
