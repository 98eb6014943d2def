"""Room on agents that is kept, for a short time, for jobs that are yet to be submitted.

It is taken from the nodes and claimed in the books as if its tasks ran. A job that redeems it starts before any pass.
"""

import math

from msgspec.structs import replace

from anyq.core import fit, lanes, tasks, usage
from anyq.core.accounts import Claim, load_of
from anyq.core.model import Berth, Demand, Hold, Job
from anyq.core.state import Agent, Pool, Shape, State
from anyq.nodes import Amounts

PROMPT_S = 10  # A hold that is used up so soon has kept nothing idle.


def terms_of(demand: Demand) -> dict[str, object]:
    """What a task must have in common with the one that room was held for."""
    names = ("owner", "group", "queue", "route", "nice", "preemptible")
    return {name: getattr(demand, name) for name in names} | {"cpus": 1, **demand.request}


def stand_in(state: State, demand: Demand, for_s: float) -> Shape:
    """What a hold counts as. Nothing evicts it, so its room comes back only after the hold and then the task."""
    request, return_s = demand.request.copy(), state.books.return_s(demand, True)
    if request.get("memory_mib"):
        return_s = max(return_s, state.books.memory_return_s(demand))
    request.pop("time_s", None)
    if return_s < math.inf:
        request["time_s"] = math.ceil(return_s + for_s)
    return Shape("", replace(demand, request=request, preemptible=False))


def claim_for(pool: Pool | None, shape: Shape, needs: list[Amounts]) -> Claim:
    return Claim(shape.demand, load_of(needs), pool is not None and pool.keeps_guarantees, False)


def occupy(state: State, shape: Shape, pool: str, nodes: dict[str, Amounts], times: int) -> None:
    """A negative number gives the room back. An agent that connects later is charged then."""
    for name, need in nodes.items():
        held = state.held.setdefault((pool, name), [])
        held += [(shape, need)] * times
        for _ in range(-times):
            held.remove((shape, need))
        if not held:
            del state.held[pool, name]
        if agent := state.agents.get((pool, name)):
            state.nodes.charge([agent.node.row], need, times)


def grant(state: State, hold: Hold, now: float) -> None:
    state.counters.hold = hold.id = state.counters.hold + 1
    hold.seen_job = state.counters.job
    state.counters.holds.append(hold)
    state.outbox.has_counters = True
    _lay(state, hold, now)


def _lay(state: State, hold: Hold, now: float) -> None:
    shapes = [stand_in(state, each, hold.expires_at - hold.made_at) for each in hold.demands]
    laid = state.berths[hold.id] = []
    for berth in hold.berths:
        shape = shapes[berth.demand]
        laid.append((shape, claim := claim_for(state.pools.get(berth.pool), shape, list(berth.nodes.values()))))
        occupy(state, shape, berth.pool, berth.nodes, berth.count)
        state.books.set(claim, berth.count, berth.count, now)


def _give_back(state: State, hold: Hold, number: int, count: int, now: float) -> None:
    berth, (shape, claim) = hold.berths[number], state.berths[hold.id][number]
    berth.count -= count
    occupy(state, shape, berth.pool, berth.nodes, -count)
    state.books.set(claim, berth.count, berth.count, now)
    payer, until = state.books.payer(shape.demand), min(now, hold.expires_at)
    usage.record(state.outbox.used, payer, berth.pool, claim.load, hold.made_at, until, count)
    state.outbox.has_counters = True


def end(state: State, hold: Hold, now: float) -> None:
    for number, berth in enumerate(hold.berths):
        if berth.count:
            _give_back(state, hold, number, berth.count, now)
    hold.ended_at, hold.berths, hold.demands, hold.jobs = min(now, hold.expires_at), [], [], []
    del state.berths[hold.id]
    state.outbox.has_counters = True


def rests_until(hold: Hold) -> float:
    """Whoever has kept room idle waits for as long again, so that holds cannot be chained."""
    if hold.ended_at is None:
        return 0
    return hold.ended_at + max(0, hold.ended_at - hold.made_at - PROMPT_S * (hold.redeemed == hold.tasks))


def current(state: State, now: float) -> list[Hold]:
    """Those that are in force. Others are ended, and after a start, those from the store are laid again."""
    counters = state.counters
    for hold in [each for each in counters.holds if each.ended_at is None]:
        if hold.id not in state.berths:
            _lay(state, hold, now)
        if now >= hold.expires_at:
            end(state, hold, now)
    counters.holds = [each for each in counters.holds if each.ended_at is None or now < rests_until(each)]
    return [each for each in counters.holds if each.ended_at is None]


def review(state: State, now: float) -> None:
    """Before a pass."""
    found, last_job = {each.id: each for each in current(state, now)}, state.counters.job
    for number in range(min((each.seen_job for each in found.values()), default=last_job) + 1, last_job + 1):
        job = state.jobs.get(number)
        if job and (hold := found.get(job.redeems or 0)) and number > hold.seen_job:
            hold.jobs.append(number)
    for hold in found.values():
        hold.seen_job, state.wake_at = last_job, min(state.wake_at, hold.expires_at)
        hold.jobs = [each for each in hold.jobs if (job := state.jobs.get(each)) and (job.queued or job.held)]
        for job in [state.jobs[each] for each in hold.jobs]:
            for shape in [state.shapes[key] for key in job.queued]:
                _redeem(state, hold, job, shape, now)
        if hold.redeemed == hold.tasks:
            end(state, hold, now)


def _meant_for(hold: Hold, shape: Shape) -> list[tuple[int, Berth]]:
    terms = terms_of(shape.demand)
    alike = {number for number, each in enumerate(hold.demands) if terms_of(each) == terms}
    return [(number, berth) for number, berth in enumerate(hold.berths) if berth.count and berth.demand in alike]


def berths_for(state: State, hold: Hold, shape: Shape) -> list[tuple[int, list[Agent]]]:
    """By their numbers, those that are for such a task and on nodes that can run it."""
    table, fits, found = state.nodes, fit.fitting(state, shape), []
    for number, berth in _meant_for(hold, shape):
        agents = [agent for name in berth.nodes if (agent := state.agents.get((berth.pool, name)))]
        rows = [each.node.row for each in agents]
        if len(rows) == len(berth.nodes) and all(fits[row] and table.up[row] for row in rows):
            found.append((number, agents))
    return found


def may_serve(state: State, hold: Hold, shape: Shape) -> bool:
    """Whether a berth is not known to be of no use. After a restart, its agents are yet to call and be matched."""
    fits, matched_in = fit.fitting(state, shape), shape.verdict.version if shape.verdict else -1

    def may_fit(agent: Agent | None) -> bool:
        return agent is None or bool(fits[agent.node.row] or state.nodes.changed_in[agent.node.row] > matched_in)

    return any(
        all(may_fit(state.agents.get((berth.pool, name))) for name in berth.nodes)
        for _, berth in _meant_for(hold, shape)
    )


def awaiting(state: State, job: Job, shape: Shape, now: float) -> set[str]:
    """The pools in which the job's hold has room that a task could take at once."""
    hold = next((each for each in state.counters.holds if each.id == job.redeems and now < each.expires_at), None)
    berths = [(hold.berths[number], agents) for number, agents in berths_for(state, hold, shape)] if hold else []
    return {berth.pool for berth, agents in berths if all(_is_ready(state, e, shape, berth, now) for e in agents)}


def _redeem(state: State, hold: Hold, job: Job, shape: Shape, now: float) -> None:
    for number, agents in berths_for(state, hold, shape) if tasks.startable(job, shape, 1) else ():
        berth = hold.berths[number]
        count = tasks.startable(job, shape, berth.count)
        if count and all(_is_ready(state, each, shape, berth, now) for each in agents):
            _give_back(state, hold, number, count, now)
            hold.redeemed += count
            lane = lanes.lane_of(state, agents[0], shape, now)
            lanes.open_slots(state, lane, count, now)
            lanes.give(state, lane, job, count, now, agents[1:])


def _is_ready(state: State, agent: Agent, shape: Shape, berth: Berth, now: float) -> bool:
    """Since the hold was made, the node may have been drained, have given way to its owner, or have shrunk."""
    table, row, held = state.nodes, agent.node.row, berth.nodes[agent.node.name]
    if table.barred[row] or table.leaving[row] or fit.need_on_agent(state, shape, agent.node) != held:
        return False
    is_lasting = table.closes_at.item(row) >= now + shape.demand.request.get("time_s", math.inf)
    return is_lasting and min(table.free_on(row, held).values()) >= 0
