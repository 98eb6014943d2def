"""From what ran when, to a Result."""

from collections import Counter

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from anyq.config.clouds import CloudConfig
from anyq.core.model import QUOTA, Demand, Outcome
from anyq.core.state import State
from anyq.simulation.clock import START
from anyq.simulation.results import GroupResult, Result, Timeline, Waits
from anyq.simulation.scenario import Scenario
from anyq.simulation.workload import PastJob
from anyq.simulation.world import Run

Floats = NDArray[np.float64]

STEPS = 200
SLOWDOWN_BOUND_S = 10
_ENDINGS = {Outcome.EXITED: 0, Outcome.TIMED_OUT: 0, Outcome.EVICTED: 1}
FINISHED, EVICTED, FAILED, SAVED, FOREIGN, APART = range(6)  # The last: foreign, and in none of the site's capacity.


class Tally:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.never_ran, self.never_finished = Counter[str](), Counter[str]()
        self.suspensions = 0
        self.groups: dict[str, int] = {}
        self.runs: list[tuple[float, float, float, float, int, int, int]] = []
        self.idling: list[tuple[float, float, int]] = []

    def note(self, run: Run, past: PastJob, demand: Demand, submitted_at: float, now: float) -> None:
        name = demand.group if self.scenario.config.groups else past.group
        group, ran_s = (
            self.groups.setdefault(name, len(self.groups)),
            (run.stopped_at or now) - run.started_at - run.stopped_s,
        )
        ending = SAVED if demand.flavour and run.outcome is Outcome.EVICTED else _ENDINGS.get(run.outcome, FAILED)
        cpus = demand.request["cpus"] if demand.flavour else past.cpus
        self.runs.append((submitted_at, run.started_at, now, ran_s, cpus, group, ending))

    def note_foreign(self, past: PastJob, cloud: CloudConfig, now: float) -> None:
        name = cloud.group or "" if self.scenario.config.groups else past.group
        group, ending = self.groups.setdefault(name, len(self.groups)), FOREIGN if cloud.cpus else APART
        self.runs.append((now, now, now + past.run_s, past.run_s, past.cpus, group, ending))

    def note_idling(self, state: State, now: float) -> None:
        if state.idling and now > state.idling_since:
            self.idling.append((state.idling_since, now, sum(state.idling.values())))

    def result(self, state: State, offset: float) -> Result:
        """A job's wait is all the time from its submission to its end in which it was not doing work that lasted."""
        submitted, started, ended, ran_s, cpus, group, ending = np.array(self.runs).reshape(-1, 7).T
        done, core_hours = ending == FINISHED, ran_s * cpus / 3600
        wait_s = np.maximum(0, ended - submitted - ran_s).round(6)
        slowdown = np.maximum(1, (wait_s + ran_s) / np.maximum(ran_s, SLOWDOWN_BOUND_S))[done]
        span_s = max(1.0, float(ended.max(initial=START)) - START)
        classes = self.scenario.classes | {pool.name: state.pools[pool.name + QUOTA].classes for pool in state.clouds}
        machines = {(pool, node): kind for pool, each in classes.items() for kind in each for node in kind.nodes}
        capacity = sum(kind.capacity["cpus"] for kind in machines.values())
        edges, rate = np.linspace(START, START + span_s, STEPS + 1), cpus * ran_s / np.maximum(ended - started, 1e-9)
        sizes = np.ceil(np.log2(cpus)).astype(int)
        overall, ledgers = _waits(wait_s[done]), state.counters.ledgers.values()

        def over_time(chosen: NDArray[np.bool_]) -> list[float]:
            return _mean_cores(started[chosen], ended[chosen], rate[chosen], edges)

        def group_result(name: str) -> GroupResult:
            own, terms = group == self.groups[name], state.books.terms.groups.get(name)
            return GroupResult(
                **asdict(_waits(wait_s[own & done])),
                allocation_cpus=terms.allocation.get("cpus") if terms else None,
                core_hours=float(core_hours[own].sum()),
            )

        useful_hours = float(core_hours[np.isin(ending, (FINISHED, SAVED, FOREIGN))].sum())
        idle_from, idle_to, idle_cpus = np.array(self.idling).reshape(-1, 3).T
        return Result(
            name=self.scenario.name,
            jobs=overall.jobs,
            mean_wait_s=overall.mean_wait_s,
            max_wait_s=overall.max_wait_s,
            mean_bounded_slowdown=float(slowdown.mean()) if len(slowdown) else 0,
            utilisation=useful_hours * 3600 / capacity / span_s if capacity else 0,
            cpus=capacity,
            never_ran=dict(self.never_ran),
            never_finished=dict(self.never_finished),
            preemptions=sum(each.preemptions for each in ledgers),
            suspensions=self.suspensions + int((ending == SAVED).sum()),
            spent=sum(each.money_ever for each in ledgers),
            preempted_core_hours=float(core_hours[ending == EVICTED].sum()),
            drained_core_hours=sum(each.drained_core_s for each in ledgers) / 3600,
            failed_core_hours=float(core_hours[ending == FAILED].sum()),
            idle_pilot_core_hours=sum(max(0, each.pilot_core_s - each.busy_core_s) for each in ledgers) / 3600,
            by_size={
                _size_name(each): _waits(wait_s[done & (sizes == each)]) for each in np.unique(sizes[done]).tolist()
            },
            by_group={name: group_result(name) for name in sorted(self.groups)},
            timeline=Timeline(
                start_s=START - offset,
                step_s=span_s / STEPS,
                used={name: over_time(group == number) for name, number in sorted(self.groups.items())},
                drained=_mean_cores(idle_from, idle_to, idle_cpus, edges),
                preempted=over_time(ending == EVICTED),
            ),
        )


def _size_name(power: int) -> str:
    return str(2**power) if power < 2 else f"{2 ** (power - 1) + 1}-{2**power}"


def _waits(wait_s: Floats) -> Waits:
    figures = (wait_s.mean(), *np.percentile(wait_s, [50, 95, 100])) if len(wait_s) else (0, 0, 0, 0)
    mean, median, p95, longest = map(float, figures)
    return Waits(jobs=len(wait_s), mean_wait_s=mean, median_wait_s=median, p95_wait_s=p95, max_wait_s=longest)


def _mean_cores(starts: Floats, ends: Floats, cores: Floats, edges: Floats) -> list[float]:
    """Between each edge and the next."""
    moments, changes = np.concatenate([edges[:1], starts, ends]), np.concatenate([[0], cores, -cores])
    order = moments.argsort(kind="stable")
    moments, level = moments[order], changes[order].cumsum()
    total = np.concatenate([[0], (level[:-1] * np.diff(moments)).cumsum()])
    return np.maximum(0, np.diff(np.interp(edges, moments, total)) / np.diff(edges)).round(3).tolist()  # type: ignore[no-any-return]
