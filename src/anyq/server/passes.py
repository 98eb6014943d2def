"""At a large site, a scheduling pass runs a slice at a time, and requests are answered in between.

Submissions may land in the middle of one. Agents' reports wait for its end, and any other change abandons it.
"""

import asyncio
import time
from collections import deque

from anyq.core import schedule
from anyq.core.state import State

LARGE = 500  # Nodes, or waiting shapes.
SLICE_S = 0.002
REST_S, RESTS_FOR_S = 0.002, 0.02  # After a request, since the threads that work for it need the interpreter too.
BETWEEN_PASSES_S = 0.03  # A pass over a thousand users costs milliseconds however little it does, so news is gathered.
LET_IN_AT_ONCE = 20
# Nodes come and go in crowds, and each makes the next pass begin afresh. So it waits for a quiet moment.
QUIET_S, CROWD_QUIET_S, LONGEST_SETTLE_S = 0.05, 0.5, 2.0
PAUSED_S = 0.5  # Between two looks at whether a pause is over.
MAX_ABANDONED = 5  # In a row. The next runs to its end, or the last in line might never have a turn.


class Passes:
    def __init__(self) -> None:
        self.is_due = False
        self.is_paused = False
        self._steps: schedule.Steps | None = None
        self._began: tuple[int, int] = (0, 0)  # The nodes' version, and the last attempt.
        self._abandoned = 0
        self._requested_at = self._rests_until = 0.0
        self._version, self._moved_at, self._unsettled_at, self._quiet_s = 0, 0.0, 0.0, QUIET_S
        self._held: deque[asyncio.Future[None]] = deque()

    @property
    def is_under_way(self) -> bool:
        return self._steps is not None

    @property
    def is_busy(self) -> bool:
        """With a pass, or with those who have waited for one."""
        return self._steps is not None or bool(self._held)

    def note_request(self) -> None:
        self._requested_at = time.monotonic()

    async def give_way(self) -> None:
        await asyncio.sleep(REST_S if time.monotonic() - self._requested_at < RESTS_FOR_S else 0)

    async def between(self) -> None:
        """Return when no pass is under way."""
        while self._steps is not None:
            self._held.append(future := asyncio.get_running_loop().create_future())
            await future

    def abandon(self) -> None:
        """What it has decided stands."""
        if (steps := self._steps) is not None:
            self._steps, self.is_due = None, True
            self._abandoned += 1
            steps.close()

    def unsettled_s(self, state: State) -> float:
        """For how much longer the next pass waits for more nodes to come or go."""
        now = time.monotonic()
        if self._version != state.nodes.version and len(state.nodes) > LARGE:
            is_crowd = now - self._moved_at < 2 * CROWD_QUIET_S
            self._quiet_s = min(CROWD_QUIET_S, 1.2 * self._quiet_s) if is_crowd else QUIET_S
            self._version, self._moved_at, self._unsettled_at = state.nodes.version, now, self._unsettled_at or now
        return max(0, min(self._moved_at + self._quiet_s, self._unsettled_at + LONGEST_SETTLE_S) - now)

    def delay_s(self, state: State) -> float:
        """Until the next pass may begin."""
        if self.is_paused:
            return PAUSED_S
        return max(self.unsettled_s(state), self._rests_until - time.monotonic())

    def advance(self, state: State) -> None:
        """By one slice. Those who have waited for the last pass come before the next."""
        if self._began[0] != state.nodes.version:
            self.abandon()
        if self._steps is None and self._held:
            for _ in range(min(len(self._held), LET_IN_AT_ONCE)):
                if not (future := self._held.popleft()).done():
                    future.set_result(None)
            return
        if self._steps is None:
            if not self.is_due or self.delay_s(state):
                return
            self._unsettled_at = 0
            self._steps, self.is_due = schedule.steps(state, time.time()), False
            self._began = (state.nodes.version, state.counters.attempt)
        is_sliced = max(len(state.nodes), len(state.waiting)) > LARGE and self._abandoned < MAX_ABANDONED
        deadline = time.perf_counter() + SLICE_S
        for _ in self._steps:
            if is_sliced and time.perf_counter() > deadline:
                return
        self._steps, self._abandoned = None, 0
        self._rests_until = time.monotonic() + BETWEEN_PASSES_S * (len(state.nodes) > LARGE)
        self.is_due |= state.counters.attempt - self._began[1] >= schedule.most_assigned(state)
