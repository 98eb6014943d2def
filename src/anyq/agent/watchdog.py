"""Finds a spawner that is stuck in the kernel, as on a hung mount, where it can keep no deadline and obey no order."""

from __future__ import annotations

import time

from anyq.agent import processes
from anyq.agent.gauge import LONGEST_SLEEP_S

STUCK_S = LONGEST_SLEEP_S + 3
_LOOK_EVERY_S = 1.0


class Watchdog:
    """A spawner that supervises a task or copies its files keeps waking up. One that is stuck does not."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._sleeps = ""
        self._asleep_s = 0.0
        self._looked_at = time.monotonic()

    def stuck_s(self) -> float:
        """For how long, or 0."""
        now = time.monotonic()
        if now >= self._looked_at + _LOOK_EVERY_S:
            status = processes.status_of(self.pid)
            sleeps = status.get("voluntary_ctxt_switches", "0")  # Some sandboxes do not count them.
            if sleeps == self._sleeps != "0" and status["State"][0] in "SD":
                self._asleep_s += min(now - self._looked_at, 2 * _LOOK_EVERY_S)  # We may have been frozen with it.
            else:
                self._asleep_s = 0
            self._sleeps = sleeps
            self._looked_at = now
        return self._asleep_s if self._asleep_s >= STUCK_S else 0
