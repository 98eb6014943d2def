"""The terms of a user's VM: whether it is allocated or borrowed, when it gets notice, and when it must stop.

A lease waits as work that has agreed to be preempted. While it runs inside its group's allocation it is allocated:
its attempt then has a shape that has not, so the books count it as kept for ever, and nothing evicts it.
"""

import math

from msgspec.structs import replace

from anyq.core import control, fit, money, preemption, quota
from anyq.core.accounts import Account, Load
from anyq.core.model import Attempt, Demand, Fate, Job, Pilot, public_name
from anyq.core.state import Pool, Shape, State
from anyq.core.vms import Cause, Kind, Vm
from anyq.errors import AnyqError
from anyq.nodes import NodeClass
from anyq.units import show_seconds

END_ACTIONS = {"save": "saved", "stop": "stopped", "destroy": "destroyed, with its disk"}
_BY_SIZE = ("gpus", "cpus", "memory_mib")


def cheapest(state: State, pool: Pool, shape: Shape, name: str | None = None) -> NodeClass | None:
    """Of the flavours that fit, and then the smallest."""
    fits = fit.fitting(state, shape)
    found = [kind for kind, rows in zip(pool.classes, pool.class_rows, strict=True) if fits[rows[0]]]
    has_disk = [kind for kind in found if kind.capacity.get("disk_mib", 0) >= shape.need.get("disk_mib", 0)]
    return min(
        (kind for kind in has_disk if name in (None, kind.name)),
        key=lambda kind: (money.price(pool, kind.name), *(kind.capacity[each] for each in _BY_SIZE)),
        default=None,
    )


def create(state: State, pool: Pool, whose: Demand, flavour: NodeClass, vm: Vm, key: str | None, now: float) -> Job:
    demand = replace(quota.demand_for(whose, pool, flavour), is_pilot=False, preemptible=state.books.depth > 0)
    return quota.request(state, pool, demand, Pilot(pool=pool.name, key=key, vm=vm), now)


def kind_of(state: State, job: Job) -> Kind:
    """Of one that does not run: what it would be."""
    if attempt := quota.attempt_of(state, job):
        return "borrowed" if state.shapes[attempt.shape].demand.preemptible else "allocated"
    shape = state.shapes[job.parts[0][1]]
    is_pledged = any(each.claim and each.job is job for each in shape.reservations)
    is_inside = is_pledged or not state.books.depth or state.books.payer(shape.demand).group.entitled(shape.load)
    return "allocated" if is_inside else "borrowed"


def ends_at(job: Job) -> float | None:
    vm = job.vm
    if not job.active:
        return job.ended_at
    return vm.due_at or min(filter(None, (vm.term_ends_at, vm.time_ends_at)), default=None)


def started(state: State, job: Job, attempt: Attempt, now: float) -> None:
    vm, shape = job.vm, state.shapes[attempt.shape]
    vm.time_ends_at, vm.has_lapsed = vm.time_ends_at or (vm.time_s and now + vm.time_s), False
    is_borrowed = bool(state.books.depth) and state.books.payer(shape.demand).group.is_borrowing(shape.load)
    _set_kind(state, job, attempt, is_borrowed, now)


def _set_kind(state: State, job: Job, attempt: Attempt, is_borrowed: bool, now: float) -> None:
    demand = state.shapes[attempt.shape].demand
    if demand.preemptible != is_borrowed:
        quota.reshape(state, attempt, state.derived_shape(replace(demand, preemptible=is_borrowed)), now)
    job.vm.term_ends_at = now + state.books.terms.leases.term_s if is_borrowed else None
    quota.touch(state, job)


def renew(state: State, job: Job, now: float) -> None:
    """The caller has heard from `check_renewal`."""
    vm, attempt = job.vm, quota.attempt_of(state, job)
    state.clouds_at = 0
    if attempt is None:
        vm.time_ends_at, vm.has_lapsed = None, False
        control.release(state, job, (0, 1), now)
        return
    vm.time_ends_at = vm.time_s and now + vm.time_s
    vm.term_ends_at = vm.term_ends_at and now + state.books.terms.leases.term_s
    if vm.cause in (Cause.TERM, Cause.TIME):
        vm.cause = vm.due_at = None
    quota.touch(state, job)


def check_renewal(state: State, job: Job, now: float) -> None:
    """One that does not run only joins the queue, where owners go first anyway."""
    vm, attempt = job.vm, quota.attempt_of(state, job)
    if job.is_finished or vm.is_doomed:
        raise AnyqError(f"lease {-job.id} is over")
    if attempt is None:
        return
    if vm.cause and (attempt.stop or vm.cause is Cause.BUDGET):
        raise AnyqError(f"lease {-job.id} cannot be renewed now: {vm.cause}")
    demand, pool = state.shapes[attempt.shape].demand, state.pools[public_name(attempt.pool)]
    if demand.preemptible and (attempt.stop or quota.owners_waiting(state, pool, demand, now)[0]):
        raise AnyqError(f"lease {-job.id} cannot be renewed now: it is borrowed, and a group waits for its own share")


def doom(state: State, job: Job, fate: Fate, note: str, now: float) -> None:
    """The job lasts until its VM is seen to be gone, so that no crash can leak that."""
    if job.pilot and not job.is_finished and not job.vm.is_doomed:
        job.vm.is_doomed, job.pilot.fate = True, fate
        control.hold(state, job, (0, 1), now)
        job.note = note
        if attempt := quota.attempt_of(state, job):
            quota.evict(state, attempt, note, now)
        elif job.vm.asked_at is None:
            finish(state, job, now)
        quota.touch(state, job)


def finish(state: State, job: Job, now: float) -> None:
    """It has no VM, and no attempt."""
    note, job.vm.user_data = job.note, ""
    control.cancel(state, job, (0, 1), now)
    job.note = note
    quota.tell(state, job, "ended", f"it is over: {note}", now)


def come_to_rest(state: State, pool: Pool, job: Job, attempt: Attempt, trouble: str | None, now: float) -> None:
    """It resumes when there is room, unless its time is up or `trouble` needs its holder."""
    vm, cause = job.vm, job.vm.cause
    if trouble or cause in (Cause.TERM, Cause.TIME):
        job.on_hold, vm.has_lapsed = True, not trouble and cause is Cause.TERM
    quota.close(state, pool, job, attempt, now)
    job.note = trouble or cause or ""
    quota.tell(state, job, vm.rest or "queued", f"it is {vm.rest or 'queued again'}: {job.note}; {outlook(job)}", now)


def outlook(job: Job) -> str:
    if not job.on_hold:
        return "it resumes when there is room"
    when = "when its group's allocation has room, or " * job.vm.has_lapsed
    return f"it resumes {when}after `anyq lease renew {-job.id}`"


def review(state: State, pools: list[Pool], now: float) -> float:
    """Return when time alone next brings a decision."""
    found = [
        (pool, job, quota.attempt_of(state, job))
        for pool in pools
        for job in pool.pilots.values()
        if (job.active or job.vm.time_ends_at or job.vm.has_lapsed) and job.is_lease and not job.vm.is_doomed
    ]
    _sort_kinds(state, [(job, attempt) for pool, job, attempt in found if attempt and pool.is_described], now)
    moments = [
        _running(state, pool, job, attempt, now) if attempt else _waiting(state, job, now)
        for pool, job, attempt in found
    ]
    return min(moments, default=math.inf)


def _sort_kinds(state: State, running: list[tuple[Job, Attempt]], now: float) -> None:
    """The oldest borrowed leases get the room in their group's allocation. Its jobs take none from an allocated one."""
    books = state.books
    by_shape: dict[str, list[tuple[Job, Attempt]]] = {}
    for job, attempt in running:
        if not (job.vm.due_at and now >= job.vm.due_at):
            by_shape.setdefault(attempt.shape, []).append((job, attempt))
    by_group: dict[Account, dict[Shape, list[tuple[Job, Attempt]]]] = {}
    for key, alike in by_shape.items():
        by_group.setdefault(books.payer(state.shapes[key].demand).group, {})[state.shapes[key]] = alike
    for group, own in by_group.items():
        allocated, others = [0, 0, 0], group.claimed[:3]
        for shape, alike in own.items():
            others = _plus(others, shape.load, -sum(attempt.stop is None for _, attempt in alike))
            allocated = _plus(allocated, shape.load, len(alike) * (not shape.demand.preemptible))
        kept = {shape: alike for shape, alike in own.items() if not shape.demand.preemptible}
        if books.depth and not all(group.covers(allocated, shape.load) for shape in kept):
            allocated = _demote(state, group, kept, now)
        used = [one + other for one, other in zip(allocated, others, strict=True)]
        hopeful = {
            shape: own[shape] for shape in own if shape not in kept and _has_room(state, group, used, shape.load)
        }
        for job, attempt, load in _oldest_first(hopeful):
            # To choose another victim now would keep the owner waiting twice.
            if _has_room(state, group, used, load) and not attempt.stop:
                used = _plus(used, load)
                _allocate(state, job, attempt, now)


def _oldest_first(by_shape: dict[Shape, list[tuple[Job, Attempt]]]) -> list[tuple[Job, Attempt, Load]]:
    found = [(job, attempt, shape.load) for shape, alike in by_shape.items() for job, attempt in alike]
    return sorted(found, key=lambda each: -each[0].id)


def _has_room(state: State, group: Account, used: list[int], load: Load) -> bool:
    return not state.books.depth or group.covers(_plus(used, load), load)


def _demote(state: State, group: Account, kept: dict[Shape, list[tuple[Job, Attempt]]], now: float) -> list[int]:
    """The allocation has been lowered. Return what stays inside it."""
    allocated = [0, 0, 0]
    for job, attempt, load in _oldest_first(kept):
        if _has_room(state, group, allocated, load):
            allocated = _plus(allocated, load)
        elif attempt.stop is None:
            _set_kind(state, job, attempt, True, now)
            quota.tell(state, job, "borrowed", "it is borrowed now, since its group's allocation is smaller", now)
    return allocated


def _plus(amounts: list[int], load: Load, times: int = 1) -> list[int]:
    return [amounts[0] + load[0] * times, amounts[1] + load[1] * times, amounts[2] + load[2] * times]


def _allocate(state: State, job: Job, attempt: Attempt, now: float) -> None:
    _set_kind(state, job, attempt, False, now)
    if job.vm.cause is Cause.TERM:
        job.vm.cause = job.vm.due_at = None
    quota.tell(state, job, "allocated", "it is allocated now, since its group has room", now)


def _waiting(state: State, job: Job, now: float) -> float:
    vm = job.vm
    if vm.time_ends_at and now >= vm.time_ends_at and (vm.has_lapsed or not job.on_hold):
        vm.has_lapsed = False
        control.hold(state, job, (0, 1), now, Cause.TIME)
    elif vm.has_lapsed and job.on_hold != (kind_of(state, job) == "borrowed"):
        if job.on_hold:
            control.release(state, job, (0, 1), now)
        else:
            control.hold(state, job, (0, 1), now, Cause.TERM)
    return vm.time_ends_at if vm.time_ends_at and now < vm.time_ends_at else math.inf


def _running(state: State, pool: Pool, job: Job, attempt: Attempt, now: float) -> float:
    vm, terms = job.vm, state.books.terms.leases
    if vm.due_at is not None and now >= vm.due_at:
        if vm.on_end == "destroy":
            doom(state, job, Fate.PREEMPTED if vm.cause is Cause.RECLAIM else Fate.OUT_OF_TIME, vm.cause or "", now)
        elif not vm.is_leaving:
            vm.is_leaving = True
            quota.evict(state, attempt, vm.cause or "", now)
            quota.touch(state, job)
        return math.inf
    if attempt.stop and _is_reprieved(state, pool, attempt, now):
        quota.reshape(state, attempt, state.shapes[attempt.shape], now)
        if vm.cause in (Cause.RECLAIM, Cause.DRAIN):
            vm.cause = vm.due_at = None
            quota.tell(state, job, "reprieved", "the notice is withdrawn, since nobody needs the room now", now)
    if attempt.stop:
        _give_notice(
            state, job, Cause.DRAIN if _is_drained(state, pool, now) else Cause.RECLAIM, now + terms.notice_s, now
        )
    moments = [_fund(state, pool, job, now)]
    for cause, end in ((Cause.TIME, vm.time_ends_at), (Cause.TERM, vm.term_ends_at)):
        if end and now < end - terms.notice_s:
            moments.append(end - terms.notice_s)
        elif end:  # If the server was away at its end, it still gets its notice.
            _give_notice(state, job, cause, end if now < end else now + terms.notice_s, now)
    return min(*moments, vm.due_at or math.inf)


def _is_drained(state: State, pool: Pool, now: float) -> bool:
    """Or is about to be. A window that is further off evicts nothing yet."""
    agent, grace_s = quota.node_of(state, pool), state.books.terms.preemption.grace_s
    return agent is not None and float(state.nodes.closes_at[agent.node.row]) <= now + grace_s


def _is_reprieved(state: State, pool: Pool, attempt: Attempt, now: float) -> bool:
    shape, agent = state.shapes[attempt.shape], quota.node_of(state, pool)
    if agent is None or _is_drained(state, pool, now):
        return False
    spare = preemption.unpledged(state, agent, shape.need)
    due_at = state.jobs[attempt.job].vm.due_at or math.inf
    for lane in agent.lanes.values():  # An owner must not be left to wait for those whose notice runs longer.
        later = sum((state.jobs[each.job].vm.due_at or math.inf) > due_at for each in lane.preempted.values())
        spare = {name: amount - lane.need.get(name, 0) * later for name, amount in spare.items()}
    is_spare = all(spare[name] >= amount for name, amount in shape.need.items())
    return is_spare and not quota.owners_waiting(state, pool, shape.demand, now)[1]


def _fund(state: State, pool: Pool, job: Job, now: float) -> float:
    """Return when it next needs money."""
    vm, leaving_s = job.vm, money.leaving_s(state, pool)
    if pool.cloud.budget is None or not vm.price:
        return math.inf
    if now >= vm.funded_until - leaving_s and vm.cause is not Cause.BUDGET:
        until = now + leaving_s + money.INSTALMENT_S
        if until - max(now, vm.funded_until) > money.affordable_s(money.left(state, pool, now), vm.price):
            notice_s = state.books.terms.leases.notice_s
            _give_notice(state, job, Cause.BUDGET, max(now, vm.funded_until - leaving_s + notice_s), now)
            return math.inf
        vm.funded_until = until
        state.outbox.jobs[job.id] = job
    return math.inf if vm.cause is Cause.BUDGET else vm.funded_until - leaving_s


def _give_notice(state: State, job: Job, cause: Cause, due_at: float, now: float) -> None:
    """A notice is replaced only by one that falls due sooner."""
    vm = job.vm
    if vm.due_at is None or due_at < vm.due_at:
        vm.cause, vm.due_at = cause, due_at
        when = f"in {show_seconds(due_at - now)}" if due_at - now >= 1 else "now"
        quota.tell(state, job, "notice", f"{cause}; {when} it will be {END_ACTIONS[vm.on_end]}", now)
