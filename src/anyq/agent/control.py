"""What the agent has asked of one spawner's running task, and what has come of it."""

from __future__ import annotations

import math
import os
import time

from anyq.agent import preemption, processes, stepping, supervisor
from anyq.agent.cgroups import Cgroup
from anyq.agent.child import CANCEL
from anyq.agent.journal import Standing

PATIENCE_S = 10.0  # With a spawner, beyond the time that an order allows.


class Control:
    def __init__(self, spawner: tuple[int, float] | None, cell: Cgroup | None) -> None:
        self.spawner, self.cell = spawner, cell
        self.has_signalled = False  # A signal may come too late for this task, so the spawner gets no other.
        self.is_stopped = self.is_evicted = False
        self._wants_stop: bool | None = None  # Until we have said, an earlier agent's order stands.
        self._awaited_ticket = 0  # Tells the answer to this suspension from that to one since resumed.
        self._eviction: tuple[int, float] | None = None
        self._ending: int | None = None
        # A user can stop his spawner and forge our signals, so we keep our own account of what should be.
        self._gone_by = self._stopped_by = math.inf
        self._paused_s, self._paused_at = 0.0, math.inf

    @property
    def wants_stop(self) -> bool:
        return self.is_stopped or bool(self._wants_stop)

    def paused_s(self) -> float:
        return self._paused_s + max(0, time.monotonic() - self._paused_at)

    def is_disobeyed(self) -> bool:
        return time.monotonic() > min(self._gone_by, self._stopped_by if self._awaited_ticket else math.inf)

    @property
    def closes_slot(self) -> bool:
        """The server has other plans for the capacity."""
        return self.is_evicted or self.wants_stop

    def ordered_end(self) -> tuple[str, str] | None:
        """The outcome and detail, if we have told the spawner to end its task."""
        if self._ending is not None:
            return supervisor.ended_by(self._ending)
        return supervisor.EVICTED if self.is_evicted else None

    def kill(self, number: int = CANCEL) -> None:
        self._ending = number
        self._gone_by = min(self._gone_by, time.monotonic() + supervisor.GRACE_S + PATIENCE_S)
        self._send(number)

    def evict(self, notice: int, grace_s: float) -> None:
        self.is_evicted, self.is_stopped, self._awaited_ticket, self._wants_stop = True, False, 0, False
        if self._eviction is None:
            self._eviction = (notice, grace_s)
            self._gone_by = min(self._gone_by, time.monotonic() + grace_s + PATIENCE_S)
            self._send(preemption.EVICT, preemption.pack_eviction(notice, grace_s))

    def signal(self, number: int, scope: str) -> None:
        if not self.wants_stop:
            self._send(stepping.SIGNAL, stepping.pack_signal(number, scope))

    def suspend(self) -> None:
        if not (self.is_evicted or self._awaited_ticket):
            self._wants_stop, self._awaited_ticket = True, 1 + int.from_bytes(os.urandom(3), "big")
            self._paused_at, self._stopped_by = min(self._paused_at, time.monotonic()), time.monotonic() + PATIENCE_S
            self._send(preemption.PAUSE, self._awaited_ticket)

    def resume(self) -> None:
        self._wants_stop, self._awaited_ticket, self.is_stopped = False, 0, False
        self._paused_s, self._paused_at = self.paused_s(), math.inf
        self._send(preemption.PAUSE, 0)

    def hear(self, standing: Standing) -> bool:
        """Take the spawner's word, and say whether the server should be told that the task has stopped."""
        has_stopped = self._note(standing)
        if has_stopped and self.cell and self.spawner and not self._ending:
            self.cell.freeze(sparing=self.spawner[0])
        return has_stopped

    def thaw(self) -> None:
        if self.cell:
            self.cell.thaw()

    def _note(self, standing: Standing) -> bool:
        self.is_evicted |= standing.kill_at is not None
        if self._wants_stop is None:
            was_stopped, self.is_stopped = self.is_stopped, bool(standing.ticket)
            self._paused_s, self._paused_at = standing.paused_s, standing.stopped_at or math.inf
            return self.is_stopped and not was_stopped
        if not standing.ticket or standing.ticket != self._awaited_ticket:
            return False
        self.is_stopped, self._awaited_ticket = True, 0
        return True

    def inherit(self, earlier: Control) -> None:
        """Repeat the orders of a spawner that was killed, perhaps before it had read them."""
        self.is_stopped, self.is_evicted = earlier.is_stopped, earlier.is_evicted
        if earlier._ending is not None:
            self.kill(earlier._ending)
        if earlier._eviction is not None:
            self.evict(*earlier._eviction)
        elif earlier._wants_stop:
            self.suspend()
        elif earlier._wants_stop is not None:
            self.resume()

    def _send(self, number: int, value: int | None = None) -> None:
        self.has_signalled = True
        self.thaw()
        if self.spawner and processes.is_alive(*self.spawner):
            processes.send_one(self.spawner[0], number, value)
