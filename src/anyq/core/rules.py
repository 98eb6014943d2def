"""The choices in scheduling that are a matter of taste. A plug-in is a subclass of Rules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from anyq.core.model import Demand
from anyq.nodes import NodeClass

UNKNOWN_RUN_S = 3600
BRIEF_S = 60
RUNS_USED = 3
OVERRUN = 3  # A task that has outlasted all like it is expected to take this many times as long as it has.
FULL_HOUR_DELAY_S = 40 * 3600  # For a task that takes all the cores for an hour.
MAX_DELAY_S = 36 * 3600


class Rules:
    """The default: small work first, until large work has waited long enough.

    `past` has the latest run times of like tasks, oldest first. It may be empty.
    """

    keeps_shares = True  # If not, allocations, weights and past usage have no say in the order.
    backfills = True  # If not, nothing passes a job that has no room.
    drains = True  # Whether many nodes may be held for wide jobs, against all comers.

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = options or {}

    def run_s(self, job: Demand, past: Sequence[float], elapsed_s: float) -> float:
        """How long a task that has run for `elapsed_s` is expected to take in all."""
        limit_s = job.request.get("time_s")
        longer = [each for each in past if each > elapsed_s][-RUNS_USED:]
        if longer:
            expected_s = sum(longer) / len(longer)
        elif past or not limit_s:
            expected_s = max(OVERRUN * elapsed_s, 0 if past else UNKNOWN_RUN_S)
        else:
            expected_s = limit_s
        return min(expected_s, limit_s or math.inf)

    def gap_s(self, job: Demand, past: Sequence[float], is_overdue: bool) -> float:
        """How long a gap before a reservation must be for a task to start in it.

        A wrong guess costs little while the reserved job is on time, and a core that idles is lost for certain.
        """
        limit_s = job.request.get("time_s")
        if past and not is_overdue:
            return min(*list(past)[-RUNS_USED:], limit_s or math.inf)
        if len(past) >= RUNS_USED:
            return min(max(past), limit_s or math.inf)
        return limit_s or max(past, default=0) or self.run_s(job, past, 0)

    def delay_s(self, job: Demand, past: Sequence[float], width: float, scale: float) -> float:
        """A job goes in line as if it had been submitted this much later.

        `width` is its share of the cores. `scale` is 1 at a site of long tasks, and less as they are shorter.
        """
        if not past and "time_s" not in job.request:
            return 0
        area = width * max(0, self.run_s(job, past, 0) - BRIEF_S) / 3600
        return min(MAX_DELAY_S * scale, FULL_HOUR_DELAY_S * math.sqrt(area * scale))

    def may_evict(self, waiting: Demand, running: Demand) -> bool:
        """Beside the grounds that the configuration gives."""
        return False

    def rank(self, job: Demand, node: str, kind: NodeClass) -> float:
        """Of the nodes that the job's own Rank holds equal, it gets the one for which this is highest."""
        return 0

    def may_drain(self, job: Demand, node: str, kind: NodeClass) -> bool:
        return True

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Rules, method)


class Easy(Rules):
    """First come, first served, with one reservation and backfilling by stated time limits."""

    keeps_shares = drains = False

    def run_s(self, job: Demand, past: Sequence[float], elapsed_s: float) -> float:
        return job.request.get("time_s", math.inf)

    def gap_s(self, job: Demand, past: Sequence[float], is_overdue: bool) -> float:
        return self.run_s(job, past, 0)

    def delay_s(self, job: Demand, past: Sequence[float], width: float, scale: float) -> float:
        return 0


class Fifo(Easy):
    backfills = False


BUILT_IN: dict[str, type[Rules]] = {"default": Rules, "easy": Easy, "fifo": Fifo}
