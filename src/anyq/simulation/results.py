"""What a simulation found."""

from msgspec import Struct


class Waits(Struct, kw_only=True):
    """Of one set of jobs."""

    jobs: int
    mean_wait_s: float
    median_wait_s: float
    p95_wait_s: float
    max_wait_s: float


class GroupResult(Waits, kw_only=True):
    allocation_cpus: int | None
    core_hours: float


class Timeline(Struct, kw_only=True):
    """Mean cores over equal steps, from the first submission to the last end. All lists are equally long."""

    start_s: float
    step_s: float
    used: dict[str, list[float]]  # By group. Jobs of no group are under "".
    drained: list[float]  # Held idle for a wide job or a drain, while other work waited.
    preempted: list[float]  # Spent on work that was then evicted. It is part of `used`.


class Result(Struct, kw_only=True):
    name: str  # Of the configuration or policy.
    jobs: int  # That ran to their end.
    mean_wait_s: float
    max_wait_s: float
    mean_bounded_slowdown: float
    utilisation: float  # From 0 to 1.
    cpus: int
    never_ran: dict[str, int]  # By cause, in words that follow "They".
    never_finished: dict[str, int]  # Likewise, of those that did start.
    preemptions: int  # Evictions.
    suspensions: int  # With the times that a lease was saved.
    spent: float = 0  # On VMs, in the unit of their prices.
    preempted_core_hours: float
    drained_core_hours: float
    failed_core_hours: float  # Of work that was lost with a node or a pilot.
    idle_pilot_core_hours: float
    by_size: dict[str, Waits]  # By cores, ascending: "1", "2", "3-4", "5-8"...
    by_group: dict[str, GroupResult]
    timeline: Timeline
