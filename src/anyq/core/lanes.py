"""Work on agents: slots that hold a node's capacity, and attempts fetched ahead that hold none."""

from collections.abc import Collection

import msgspec
from msgspec import Struct

from anyq.core import attempts, fit, health, inventory, placement, tasks, usage
from anyq.core.accounts import load_of
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import CREW, Attempt, End, Job, Outcome, Stop
from anyq.core.state import UNKNOWN_RUN_S, Agent, Lane, Shape, Silence, State
from anyq.nodes import Amounts, NodeClass

AHEAD_S = 0.25  # Enough work to keep slots busy while a report is committed and answered.
MAX_AHEAD = 4000
GAMBLE_S = 1800  # A task of unknown length needs this much of a pilot's life, or half if that is less.
SHORT_TASK_S = 0.5  # Fetching a longer task ahead saves nothing that counts.
GAVE_WAY = "its host is busy: "  # Begins the detail of what a scavenger has suspended or evicted by itself.


class Report(Struct, kw_only=True):
    started: list[tuple[int, float]] = []
    ended: list[End] = []
    finishing: list[End] = []  # Ended, but not until their files are home. `deliver` follows.
    returned: list[int] = []
    suspended: list[int] = []
    closed: dict[str, int] = {}  # Slots, by shape.
    is_draining: bool = False
    host_busy: str | None = None  # Why a scavenger is giving way.
    lag_s: float | None = None


class Holdings(Struct, kw_only=True):
    """All that an agent has, when it connects."""

    booted_at: float
    running: list[tuple[int, float]] = []
    suspended: list[int] = []
    queued: list[int] = []
    ended: list[End] = []
    finishing: list[End] = []
    is_draining: bool = False
    host_busy: str | None = None
    life_s: float | None = None  # That it has left...
    age_s: float = 0  # ...and has had.


def lane_of(state: State, agent: Agent, shape: Shape, now: float) -> Lane:
    if (lane := agent.lanes.get(shape.key)) is None:
        pool, need = state.pools[agent.node.pool], fit.need_on_agent(state, shape, agent.node)
        is_usual = need is shape.need and not shape.takes_all and not shape.demand.is_pilot
        pieces = fit.layout(shape.demand, pool).pieces if shape.may_span else 1
        load = shape.load if is_usual else load_of([need] * pieces)
        lane = agent.lanes[shape.key] = Lane(agent, shape, need, tasks.claim_in(pool, shape, load), now)
    return lane


def book(state: State, lane: Lane, now: float) -> None:
    """After its slots have changed."""
    shape = lane.shape
    claimed = held = lane.slots
    state.nodes.touched.add(lane.agent.node.row)
    if lane.preempted:
        suspended = sum(each.suspended_at is not None for each in lane.preempted.values())
        claimed, held = max(0, lane.slots - len(lane.preempted)), max(0, lane.slots - suspended)
    if lane.is_charged:
        state.books.set(lane.claim, claimed, held, now, lane.slots - held)
    else:
        state.books.set(lane.claim, 0, 0, now)
    if lane.slots:
        shape.lanes[lane], state.holders[shape.key] = None, shape
    elif shape.lanes.pop(lane, True) is None and not shape.lanes:
        del state.holders[shape.key]


def _drop(state: State, agent: Agent, now: float) -> None:
    state.dozing.pop(agent, None)
    for lane in agent.lanes.values():
        state.fed.pop(lane, None)
        lane.slots = 0
        book(state, lane, now)


def set_adrift(state: State, attempt: Attempt, now: float) -> None:
    """Charge an attempt whose agent has not called yet. It may have started it meanwhile."""
    for name in tasks.hosts_of(attempt):
        state.attempts_on.setdefault((attempt.pool, name), {})[attempt.id] = attempt
    state.silences.setdefault((attempt.pool, attempt.node or ""), Silence(now))
    if attempt.pool in state.pools:
        load, is_awake = usage.load_of_attempt(state, attempt), attempt.suspended_at is None
        state.adrift[attempt.id] = tasks.claim_in(state.pools[attempt.pool], state.shapes[attempt.shape], load)
        state.books.set(
            state.adrift[attempt.id], is_awake, is_awake and attempt.started_at is not None, now, not is_awake
        )


def stop_charging(state: State, key: tuple[str, str], now: float) -> None:
    """Give up the claims of the agent's attempts that are in `state.uncharged`. They are made anew if it connects."""
    for attempt in own_attempts(state, key):
        if attempt.id in state.uncharged and attempt.id in state.adrift:
            state.books.set(state.adrift.pop(attempt.id), 0, 0, now)
    for lane in state.agents[key].lanes.values() if key in state.agents else ():
        if lane.attempts.keys() <= state.uncharged.keys():
            lane.is_charged = False
            book(state, lane, now)
            state.nodes.stirred = EVERY_ROW


def open_slots(state: State, lane: Lane, count: int, now: float) -> None:
    lane.slots += count
    lane.moved_at = now
    state.nodes.charge([lane.agent.node.row], lane.need, count)
    opening = state.outbox.for_agent(lane.agent.key).open
    count += opening[lane.shape.key][0] if lane.shape.key in opening else 0
    opening[lane.shape.key] = (count, lane.need.get("gpus", 0), lane.shape.whole_node)
    book(state, lane, now)


def give(state: State, lane: Lane, job: Job, count: int, now: float, peers: Collection[Agent] = ()) -> None:
    """A task that has `peers` holds its share of their nodes too, from the same moment and until it is over."""
    given = tasks.assign(state, job, lane.shape, count, *lane.agent.key, now)
    for attempt in given:
        lane.attempts[attempt.id] = attempt
    lane.agent.idle_since = None
    if peers or lane.shape.whole_node:
        needs = {peer: fit.need_on_agent(state, lane.shape, peer.node) for peer in (lane.agent, *peers)}
        for attempt in given:
            attempt.nodes = msgspec.json.encode({each.node.name: need for each, need in needs.items()}).decode()
            for peer in peers:
                _host(state, peer, attempt, needs[peer])
                state.attempts_on.setdefault(peer.key, {})[attempt.id] = attempt
    if pilot := lane.agent.pilot:
        for attempt in given:
            attempt.native_id = pilot.native_id
    state.outbox.for_agent(lane.agent.key).assign.extend(given)
    if lane.surplus > 0:
        state.fed[lane] = None


def _host(state: State, agent: Agent, attempt: Attempt, need: Amounts) -> None:
    agent.guests[attempt.id] = (attempt, need)
    state.nodes.charge([agent.node.row], need, 1)


def appetite(lane: Lane) -> int:
    """How many more attempts the lane should fetch ahead."""
    run_s = lane.shape.run_s
    if lane.shape.may_span or run_s > short_s(lane) or not lane.slots or lane.recalling or lane.preempted:
        return 0
    ahead_s = AHEAD_S + 1.5 * lane.agent.lag_s
    return min(MAX_AHEAD, lane.slots * (1 + int(ahead_s / max(run_s, 1e-6)))) - lane.surplus


def short_s(lane: Lane) -> float:
    return max(SHORT_TASK_S, 10 * lane.agent.lag_s)


def recall_surplus(state: State, lane: Lane, count: int) -> None:
    newest = (each for each in reversed(lane.attempts.values()) if each.started_at is None and each.stop is None)
    for attempt in [each for each, _ in zip(newest, range(count), strict=False)]:
        stop(state, attempt, Stop.RECALL)


def stop(state: State, attempt: Attempt, why: Stop) -> bool:
    """Ask for an attempt back, and say whether that is a new order.

    The attempt stays where it is until the agent answers, which may be after it reconnects.
    """
    was_wanted = attempt.stop is None
    if not attempts.order_stop(attempt, why):
        return False
    state.outbox.attempts[attempt.id] = attempt
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    if agent is not None and (lane := _lane_with(agent, attempt)):
        if was_wanted and attempt.started_at is None:
            lane.recalling += 1
        _send_stop(state, agent, attempt)
    return True


def _send_stop(state: State, agent: Agent, attempt: Attempt) -> None:
    orders = state.outbox.for_agent(agent.key)
    if attempt.stop is Stop.EVICT:
        terms = state.books.terms.preemption
        orders.evict.append((attempt.id, terms.signal, terms.grace_s))
    elif attempt.stop is Stop.CANCEL:
        orders.kill.append(attempt.id)
    elif attempt.stop is Stop.SUSPEND:
        orders.suspend.append(attempt.id)
    else:
        orders.recall.append(attempt.id)


def preempt(state: State, attempt: Attempt, how: Stop, reason: str, now: float) -> None:
    if not stop(state, attempt, how):
        return
    attempt.detail = reason
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    if agent is not None and attempt.started_at is not None and (lane := _lane_with(agent, attempt)):
        lane.preempted[attempt.id] = attempt
        recall_surplus(state, lane, max(0, lane.surplus))  # Or the slot might go on with one of those.
        book(state, lane, now)


def _suspended(state: State, lane: Lane, attempt: Attempt, now: float) -> None:
    """Its cores are free, and nothing else that it has."""
    if attempt.suspended_at is None:
        tasks.suspend(state, attempt, now)
    lane.preempted[attempt.id] = lane.agent.suspended[attempt.id] = attempt
    state.dozing[lane.agent] = None
    state.nodes.charge([lane.agent.node.row], {"cpus": lane.need["cpus"]}, -1)
    book(state, lane, now)


def resume(state: State, lane: Lane, attempt: Attempt, now: float) -> None:
    attempts.lift_stop(attempt, Stop.SUSPEND)
    tasks.resume(state, attempt, now)
    _end_preemption(state, lane, attempt, now)
    orders = state.outbox.for_agent(lane.agent.key)
    orders.resume.append(attempt.id)
    if attempt.id in orders.suspend:  # Repeated when the agent reconnected. It would be obeyed last.
        orders.suspend.remove(attempt.id)


def _end_preemption(state: State, lane: Lane, attempt: Attempt, now: float) -> None:
    del lane.preempted[attempt.id]
    if lane.agent.suspended.pop(attempt.id, None):
        state.nodes.charge([lane.agent.node.row], {"cpus": lane.need["cpus"]}, 1)
    book(state, lane, now)


def _give_way(state: State, agent: Agent, cause: str | None, now: float) -> None:
    """A busy host holds all its node's cores, so that nothing starts or resumes there."""
    table, row = state.nodes, agent.node.row
    change = bool(cause) - bool(table.busy_hosts.pop(row, None))
    table.charge([row], {"cpus": agent.node.kind.capacity["cpus"]}, change)
    table.leaving[row] = bool(cause) or agent.is_draining
    if cause:
        table.busy_hosts[row] = cause
        return
    for attempt in [each for each in agent.suspended.values() if _gave_way(each)]:
        resume(state, agent.lanes[attempt.shape], attempt, now)


def _gave_way(attempt: Attempt) -> bool:
    return attempt.stop is Stop.SUSPEND and (attempt.detail or "").startswith(GAVE_WAY)


def connected(
    state: State, pool_name: str, kind: NodeClass, holdings: Holdings, now: float, pilot: Attempt | None = None
) -> None:
    """Take an agent's word for what it has, and settle every attempt that it should have and does not."""
    pool, (name,) = state.pools[pool_name], kind.nodes
    key = (pool_name, name)
    if key in state.agents:
        _drop(state, state.agents[key], now)
    state.outbox.agents.pop(key, None)
    state.silences.pop(key, None)
    placement.release_moves(state)
    if name not in pool.rows_by_name or state.nodes[pool.rows_by_name[name][0]].kind != kind:
        inventory.set_agents_class(state, pool, name, kind)
    agent = state.agents[key] = Agent(state.nodes[pool.rows_by_name[name][0]])
    for resource, column in state.nodes.free.items():
        column[agent.node.row] = state.nodes.total[resource][agent.node.row]
    state.nodes.up[agent.node.row], state.nodes.leaving[agent.node.row] = True, False
    state.nodes.busy_hosts.pop(agent.node.row, None)
    for _, need in state.held.get(key, ()):
        state.nodes.charge([agent.node.row], need, 1)
    agent.pilot, pool.problem = pilot, None
    if pilot and (demand := state.shapes[pilot.shape].demand).flavour:  # Its own clock started only when it had booted.
        holdings.life_s = pilot.assigned_at + demand.request["time_s"] - now
    if holdings.life_s is not None:
        fit.overview(state).has_deadlines = True
        ends_at = state.nodes.ends_at[agent.node.row] = now + holdings.life_s
        state.nodes.last_gamble_at[agent.node.row] = ends_at - min(GAMBLE_S, (holdings.life_s + holdings.age_s) / 2)
    health.mark_row(state, agent.node)

    running = {attempt for attempt, _ in holdings.running}
    has = running.union(holdings.queued, (end.attempt for end in holdings.ended + holdings.finishing))
    ours = {attempt.id: attempt for attempt in own_attempts(state, key)}
    for attempt in state.attempts_on.get(key, {}).values():
        if attempt.node != name:
            _host(state, agent, attempt, attempt.holding()[name])
    lost, never_arrived = [], []
    for attempt in ours.values():
        if attempt.id in state.adrift:
            state.books.set(state.adrift.pop(attempt.id), 0, 0, now)
        if attempt.id in has:
            state.uncharged.pop(attempt.id, None)
        if _gave_way(attempt) and not holdings.host_busy:
            attempts.lift_stop(attempt, Stop.SUSPEND)
            tasks.resume(state, attempt, now)
        lane = lane_of(state, agent, state.shapes[attempt.shape], now)
        lane.attempts[attempt.id] = attempt
        lane.recalling += attempt.stop is not None and attempt.started_at is None
        state.fed[lane] = None
        if attempt.id in running:
            lane.slots += 1
            state.nodes.charge([agent.node.row], lane.need, 1)
            if attempt.stop in (Stop.EVICT, Stop.SUSPEND):
                lane.preempted[attempt.id] = attempt
            book(state, lane, now)
        if attempt.id in holdings.suspended and attempt.stop is None and not holdings.host_busy:
            state.outbox.for_agent(key).resume.append(attempt.id)  # The order did not arrive.
        if attempt.id in has:
            if attempt.stop is not None:
                _send_stop(state, agent, attempt)
        elif attempt.assigned_at < holdings.booted_at:
            lost.append(End(attempt.id, Outcome.LOST, detail=f"{name} was restarted"))
        elif attempt.started_at is not None:
            lost.append(End(attempt.id, Outcome.LOST, detail=f"the agent on {name} no longer has it"))
        else:
            never_arrived.append(attempt.id)
    if fenced := sorted(running.union(holdings.queued).difference(ours)):
        state.outbox.for_agent(key).kill.extend(fenced)
    report = Report(started=holdings.running, ended=holdings.ended + lost, finishing=holdings.finishing)
    report.returned, report.suspended, report.is_draining = never_arrived, holdings.suspended, holdings.is_draining
    report.host_busy = holdings.host_busy
    reported(state, key, report, now)


def own_attempts(state: State, key: tuple[str, str]) -> list[Attempt]:
    """Those that the agent has been given and that are not over, whether or not it is known to the core."""
    return [each for each in state.attempts_on.get(key, {}).values() if each.node == key[1]]


def disconnected(state: State, key: tuple[str, str], now: float) -> None:
    """The agent's attempts stay as they are: nothing says that they are over. `contact` watches them."""
    if key in state.agents:
        state.nodes.up[state.agents[key].node.row] = False
    if key in state.attempts_on:
        state.silences.setdefault(key, Silence(now))


def reported(state: State, key: tuple[str, str], report: Report, now: float) -> None:
    agent = state.agents[key]
    touched: dict[int, Job] = {}
    state.nodes.stir(agent.node.row)
    agent.lag_s = agent.lag_s if report.lag_s is None else report.lag_s
    if report.host_busy != state.nodes.busy_hosts.get(agent.node.row):
        _give_way(state, agent, report.host_busy, now)
    if report.is_draining and not agent.is_draining:
        drain(state, agent)
        if agent.pilot and (pilot := state.jobs[agent.pilot.job].pilot):
            pilot.warned.add(agent.pilot.id)
    for number, at in [*report.started, *((end.attempt, end.started_at or now) for end in report.finishing)]:
        attempt = state.attempts.get(number)
        if attempt is not None and attempt.started_at is None and (lane := _lane_with(agent, attempt)):
            lane.recalling -= attempt.stop is not None
            lane.moved_at = now
            tasks.start(state, attempt, at)
    for number in report.suspended:
        attempt = state.attempts.get(number)
        if attempt is None or attempt.started_at is None or number in agent.suspended:
            continue
        if lane := _lane_with(agent, attempt):
            if report.host_busy and attempts.order_stop(attempt, Stop.SUSPEND):
                attempt.detail = GAVE_WAY + report.host_busy
            if attempt.stop:
                _suspended(state, lane, attempt, now)
    for end in report.ended + report.finishing if report.host_busy else ():
        if end.outcome is Outcome.EVICTED:
            end.detail = f"{GAVE_WAY}{report.host_busy}"
    _vacate(state, agent, report.finishing, now)
    ended = _vacate(state, agent, report.ended, now)
    for number in report.returned:
        attempt = state.attempts.get(number)
        if attempt and attempts.allows(attempt, attempts.Event.RETURNED) and (lane := _lane_with(agent, attempt)):
            _leave(state, lane, attempt, now)
            touched[attempt.job] = tasks.give_back(state, attempt, now)
    for shape, count in report.closed.items():
        if lane := agent.lanes.get(shape):
            count = min(count, lane.slots)
            lane.slots -= count
            state.nodes.charge([agent.node.row], lane.need, -count)
            book(state, lane, now)
            if lane.attempts:
                state.fed[lane] = None
            if lane.need["cpus"] > 1:
                state.vacated[agent] = lane
            _drop_if_empty(lane)
    if agent.pilot and (report.started or report.ended or report.finishing):
        job = state.jobs[agent.pilot.job]
        if job.pilot and agent.pilot.id not in job.pilot.worked:
            job.pilot.worked.add(agent.pilot.id)
            state.outbox.jobs[job.id] = job
    _finish(state, key, ended, touched, now)


def _vacate(state: State, agent: Agent, ends: list[End], now: float) -> list[End]:
    """Take attempts that have ended out of their lanes, and return the ends that were news."""
    news = []
    for end in ends:
        attempt = state.attempts.get(end.attempt)
        if attempt is not None and (lane := _lane_with(agent, attempt)):
            _leave(state, lane, attempt, now)
            lane.moved_at = now
            news.append(end)
            if end.exit_code == 0 and end.ended_at and end.started_at:  # Or a node that fails all would be fed fastest.
                run_s, usual_s = end.ended_at - end.started_at, lane.shape.run_s
                lane.shape.run_s = run_s if usual_s == UNKNOWN_RUN_S else usual_s + (run_s - usual_s) / 16
                if lane.shape.key not in state.brisk and lane.shape.run_s <= short_s(lane):
                    state.brisk[lane.shape.key] = lane.shape
    return news


def _finish(state: State, key: tuple[str, str], ends: list[End], touched: dict[int, Job], now: float) -> None:
    if ends:
        record, busy_core_s = health.record_of(state, *key), 0.0
        for end in ends:
            attempt = state.attempts[end.attempt]
            if attempt.nodes and end.exit_code and end.outcome is Outcome.EXITED and _has_lost_a_peer(state, attempt):
                end.outcome, end.detail = Outcome.LOST, "it failed while one of its nodes was out of contact"
            touched[attempt.job] = tasks.finish(state, attempt, end, now)
            health.note(state, record, attempt)
            busy_core_s += ((end.ended_at or now) - (attempt.started_at or now)) * state.shapes[attempt.shape].need[
                "cpus"
            ]
        if key[0].endswith(CREW) and key[0] in state.pools:
            state.ledger(state.pools[key[0]]).busy_core_s += busy_core_s
        if record.streak or state.suspects:
            health.judge(state, key, now)
    for job in touched.values():
        tasks.changed(state, job, now)


def _has_lost_a_peer(state: State, attempt: Attempt) -> bool:
    peers = [state.agents.get((attempt.pool, name)) for name in attempt.holding() if name != attempt.node]
    return not all(peer and state.nodes.up[peer.node.row] for peer in peers)


def drain(state: State, agent: Agent) -> None:
    """Give it nothing more, and let it go when it has finished what is running."""
    agent.is_draining = state.nodes.leaving[agent.node.row] = state.outbox.for_agent(agent.key).leave = True


def remove(state: State, key: tuple[str, str], begun: Collection[int], detail: str, now: float) -> None:
    """The agent and all its tasks' processes are known to be gone. `begun` is from its journals."""
    pool, agent = state.pools[key[0]], state.agents.pop(key, None)
    for attempt in own_attempts(state, key):
        if attempt.started_at is None and attempt.id not in begun and state.jobs[attempt.job].rerunnable:
            tasks.changed(state, tasks.give_back(state, attempt, now), now)
        else:
            tasks.changed(state, tasks.finish(state, attempt, End(attempt.id, Outcome.LOST, detail=detail), now), now)
    state.silences.pop(key, None)
    if agent is not None:
        _drop(state, agent, now)
        placement.release_moves(state)
        inventory.set_agents_class(state, pool, key[1], None)


def deliver(state: State, ends: list[End], now: float) -> None:
    """Results that come by another way than their agent's reports: from its journals, or after their files."""
    by_agent: dict[tuple[str, str], dict[int, End]] = {}
    for end in ends:
        if attempt := state.attempts.get(end.attempt):
            by_agent.setdefault((attempt.pool, attempt.node or ""), {})[end.attempt] = end
            abandon(state, attempt, now)
    for key, own in by_agent.items():
        _finish(state, key, list(own.values()), {}, now)


def abandon(state: State, attempt: Attempt, now: float) -> None:
    """Stop expecting an attempt from its agent."""
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    if agent is not None and (lane := _lane_with(agent, attempt)):
        _leave(state, lane, attempt, now)


def is_in_contact(state: State, attempt: Attempt) -> bool:
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    return agent is not None and bool(state.nodes.up[agent.node.row])


def _lane_with(agent: Agent, attempt: Attempt) -> Lane | None:
    lane = agent.lanes.get(attempt.shape)
    return lane if lane is not None and attempt.id in lane.attempts else None


def _leave(state: State, lane: Lane, attempt: Attempt, now: float) -> None:
    del lane.attempts[attempt.id]
    lane.recalling -= attempt.stop is not None and attempt.started_at is None
    if attempt.id in lane.preempted:
        _end_preemption(state, lane, attempt, now)
    _drop_if_empty(lane)


def _drop_if_empty(lane: Lane) -> None:
    if not lane.slots and not lane.attempts:
        del lane.agent.lanes[lane.shape.key]
