"""Whether a set of jobs, of any users, could all start now."""

import time
from collections import Counter

from msgspec import Struct

from anyq.core import fit, holds
from anyq.core.model import CREW, Demand, Job
from anyq.core.openings import Place
from anyq.core.state import Pool, Shape, State
from anyq.core.trial import Trial
from anyq.errors import ForbiddenError, InputError, UnavailableError
from anyq.policy import charging
from anyq.server import availability_answers as answers
from anyq.server import explain, misfits, rights
from anyq.server.availability import can_hold
from anyq.server.desk import Desk
from anyq.server.signin.person import Person
from anyq.server.slicing import sliced
from anyq.spec import JobSpec
from anyq.units import show_seconds

MAX_SHAPES = 200
MAX_WIDE_TASKS = 200
MAX_PIECES = 20_000  # A piece is one node, for the tasks of one job.
_CHANGED = "its nodes have only just changed"
_INSTEAD = "; `anyq lease create` keeps others"


class Wish(Struct):
    """Any number of copies of a job, as the core would have them."""

    job: Job
    counts: dict[Shape, int]
    misfits: dict[Shape, str]  # Why each of these fits nowhere.
    impediment: str | None
    closed: set[tuple[Shape, str]]  # Pools that have no room, or only such as a job that waits would have first.


class Planned(Struct):
    answer: answers.SetPlan
    places: list[tuple[Shape, Place]]


async def wishes_of(desk: Desk, asks: list[answers.Ask], person: Person) -> list[Wish]:
    await desk.site.refresh()
    wishes: list[Wish] = []
    async for ask in sliced(asks):
        wishes.append(await _wish(desk, ask, person))
        counts = [each for wish in wishes for each in wish.counts.items()]
        if len(counts) > MAX_SHAPES:
            raise InputError(f"the jobs ask for more than {MAX_SHAPES} things in all; plan fewer at once")
        if sum(count for shape, count in counts if shape.may_span) > MAX_WIDE_TASKS:
            raise InputError(f"the jobs have more than {MAX_WIDE_TASKS} tasks of several nodes; plan fewer at once")
    return wishes


async def _wish(desk: Desk, ask: answers.Ask, person: Person) -> Wish:
    spec, config, user = ask["job"], desk.site.config, ask.get("user", person.user)
    owner = person
    if user != person.user:
        if not config.server.shared:
            raise InputError(f"this server is {person.user}'s own, so it has no jobs of {user}")
        refusal = ForbiddenError(f"only a manager of their group, or an administrator, may plan for {user}")
        managed = rights.managed_groups(config, person)
        if not (person.is_administrator or managed):
            raise refusal
        owner = await rights.owner_now(Demand(owner=user))
        group = spec.get("group") or charging.home_group(config, user, owner.memberships)
        if not (person.is_administrator or group in managed):
            raise refusal
    shaped = await desk.shaped(spec, owner)
    counters = desk.engine.state.counters
    job = Job(id=counters.job + 1, serial=0, name=spec["name"], parts=shaped.parts, submitted_at=time.time())
    job.priority, job.nice, job.rerunnable = spec.get("priority", 0), shaped.is_nice, spec.get("rerunnable", True)
    job.owner, job.group = user, shaped.first.demand.group
    if owner is not person and not rights.is_overseer(config, person, job):  # Its account may have chosen the group.
        raise refusal
    counts, start, at_once = Counter[Shape](), 0, min(job.size, spec.get("throttle", job.size))
    for stop, key in shaped.parts:
        if start < at_once:
            counts[shaped.shapes[key]] += (min(stop, at_once) - start) * ask.get("copies", 1)
        start = stop
    wish = Wish(job, counts, {}, _impediment(spec), set())
    async for shape in sliced(list(counts)[:MAX_SHAPES]):
        clauses = None if fit.fitting(desk.engine.state, shape).any() else await desk.explained(shape)
        _check_current(state := desk.engine.state, [shape])
        if clauses is not None:
            reasons = {each.name: misfits.misfit(state, shape, each, clauses) for each in state.public_pools()}
            wish.misfits[shape] = _by_pool({name: reason or _CHANGED for name, reason in reasons.items()})
        pools = filter(can_hold, _fitting(state, shape))
        wish.closed |= {(shape, each.name) for each in pools if not explain.starts_now(state, job, shape, each)}
    return wish


def _check_current(state: State, shapes: list[Shape]) -> None:
    if any(shape.verdict and shape.verdict.table is not state.nodes for shape in shapes):
        raise UnavailableError("the server has just read its store afresh; try again")


def _impediment(spec: JobSpec) -> str | None:
    if "graph" in spec:
        raise InputError("a DAG's nodes do not start together; plan the jobs that are to")
    if "redeems" in spec:
        raise InputError("a job that redeems a hold has been planned already; leave the hold out")
    if spec.get("hold"):
        return "it is to be submitted held"
    if spec.get("after") or spec.get("singleton"):
        return "it may have to wait for other jobs"
    wait_s = spec.get("begin_at", 0) - time.time()
    return f"it may not begin for {show_seconds(wait_s)}" if wait_s > 0 else None


def plan(state: State, wishes: list[Wish], hold_s: float | None = None) -> Planned:
    """With `hold_s`, only room that can be held for so long counts."""
    now, places, verdicts, pieces = time.time(), list[tuple[Shape, Place]](), list[answers.Verdict](), 0
    _check_current(state, [shape for each in wishes for shape in each.counts])
    holds.current(state, now)
    with Trial(state, now, hold_s) as trial:
        for wish in wishes:
            job, where, reason, next_s = wish.job, Counter[str](), wish.impediment, None
            for shape, wanted in () if wish.impediment else wish.counts.items():
                pools = [each for each in _fitting(state, shape) if can_hold(each) or not hold_s]
                before = where.total()
                for place in trial.place(job, shape, wanted, _open(state, wish, shape, pools)):
                    places.append((shape, place))
                    where[place[0].public_name] += place[2]
                    if (pieces := pieces + len(place[1])) > MAX_PIECES:
                        raise InputError(f"the jobs would take more than {MAX_PIECES:,} shares of nodes; plan fewer")
                if where.total() - before < wanted and reason is None:
                    reason = "with those before it, " * bool(places) + _reason(state, wish, shape, hold_s)
                    if not hold_s and not any(each["reason"] for each in verdicts):  # It is dear on a busy site.
                        waits = (explain.start_in_s(state, job, shape, each) for each in pools)
                        next_s = min(filter(None, waits), default=None)
            verdicts.append(
                {
                    "name": job.name,
                    "user": job.owner,
                    "group": job.group or None,
                    "tasks": sum(wish.counts.values()),
                    "start_now": where.total(),
                    "pools": dict(where),
                    "reason": reason,
                    "next_start_in_s": next_s,
                }
            )
    tasks, start_now = sum(each["tasks"] for each in verdicts), sum(each["start_now"] for each in verdicts)
    return Planned(
        {"all_start_now": tasks == start_now, "tasks": tasks, "start_now": start_now, "jobs": verdicts}, places
    )


def _fitting(state: State, shape: Shape) -> list[Pool]:
    fits = fit.fitting(state, shape)
    crews = {name: pool.rows for name, pool in state.pools.items() if pool.is_crew}
    return [
        pool
        for pool in state.public_pools()
        if fits[pool.rows].any() or (pool.name + CREW in crews and fits[crews[pool.name + CREW]].any())
    ]


def _open(state: State, wish: Wish, shape: Shape, pools: list[Pool]) -> list[Pool]:
    """With their pilots."""
    found = [each for each in pools if (shape, each.name) not in wish.closed]
    return found + [state.pools[each.name + CREW] for each in pools if each.name + CREW in state.pools]


def _reason(state: State, wish: Wish, shape: Shape, hold_s: float | None) -> str:
    reasons = {}
    for pool in _fitting(state, shape):
        if hold_s and not can_hold(pool):
            reason = "only the nodes of local and agents pools can be held" + _INSTEAD * (not pool.terms.is_peer)
        elif (reason := explain.delay(state, wish.job, shape, pool)) == "it has room now":
            reason = _withheld(pool, hold_s)
        reasons[pool.name] = reason
    return _by_pool(reasons) or wish.misfits.get(shape) or "no pool fits it"


def _by_pool(reasons: dict[str, str]) -> str:
    pools: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        pools.setdefault(reason, []).append(name)
    return "; ".join(f"in {misfits.listed(names)}: {reason}" for reason, names in pools.items())


def _withheld(pool: Pool, hold_s: float | None) -> str:
    if hold_s:
        return "its room is wanted by a job that waits, for maintenance, or for a guarantee before the job would end"
    return "its limit on jobs, or its budget, allows no more" if pool.terms.forwards else "its room is wanted by others"
