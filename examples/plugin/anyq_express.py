"""The short jobs of chosen users go ahead, and may evict jobs that have agreed to be preempted."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from anyq.policy import Demand, Rules


class Express(Rules):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.users = set(options["users"])
        self.max_s = 60 * options.get("minutes", 15)

    def is_express(self, job: Demand) -> bool:
        return job.owner in self.users and job.request.get("time_s", math.inf) <= self.max_s

    def delay_s(self, job: Demand, past: Sequence[float], width: float, scale: float) -> float:
        return -7 * 86400 if self.is_express(job) else super().delay_s(job, past, width, scale)

    def may_evict(self, waiting: Demand, running: Demand) -> bool:
        return self.is_express(waiting) and running.preemptible and not self.is_express(running)
