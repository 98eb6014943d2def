"""Work on agents: slots that hold a node's capacity, and attempts fetched ahead that hold none."""

from msgspec import Struct

from anyq.core import inventory, placement, tasks
from anyq.core.model import Attempt, End, Job, Outcome, Stop
from anyq.core.state import Agent, Lane, Shape, State
from anyq.nodes import NodeClass

AHEAD_S = 0.25  # Enough work to keep slots busy while a report is committed and answered.
MAX_AHEAD = 4000
SHORT_TASK_S = 0.5  # Fetching a longer task ahead saves nothing that counts.


class Report(Struct, kw_only=True):
    started: list[tuple[int, float]] = []
    ended: list[End] = []
    returned: list[int] = []
    closed: dict[str, int] = {}  # Slots, by shape.


class Holdings(Struct, kw_only=True):
    """All that an agent has, when it connects."""

    booted_at: float
    running: list[tuple[int, float]] = []
    queued: list[int] = []
    ended: list[End] = []


def lane_of(agent: Agent, shape: Shape, now: float) -> Lane:
    return agent.lanes.get(shape.key) or agent.lanes.setdefault(shape.key, Lane(agent, shape, now))


def open_slots(state: State, lane: Lane, count: int, now: float) -> None:
    lane.slots += count
    lane.moved_at = now
    state.nodes.charge([lane.agent.node.row], lane.need, count)
    opening = state.outbox.for_agent(lane.agent.key).open
    opening[lane.shape.key] = (opening.get(lane.shape.key, (0, 0))[0] + count, lane.need.get("gpus", 0))


def give(state: State, lane: Lane, job: Job, count: int, now: float) -> None:
    attempts = tasks.assign(state, job, lane.shape, count, *lane.agent.key, now)
    lane.attempts.update({attempt.id: attempt for attempt in attempts})
    state.outbox.for_agent(lane.agent.key).assign.extend(attempts)
    if lane.surplus > 0:
        state.fed[lane] = None


def appetite(lane: Lane) -> int:
    """How many more attempts the lane should fetch ahead."""
    run_s = lane.shape.run_s
    if run_s > SHORT_TASK_S or not lane.slots or lane.recalling:
        return 0
    return min(MAX_AHEAD, lane.slots * (1 + int(AHEAD_S / max(run_s, 1e-6)))) - lane.surplus


def recall_surplus(state: State, lane: Lane, count: int) -> None:
    newest = (each for each in reversed(lane.attempts.values()) if each.started_at is None and each.stop is None)
    for attempt in [each for each, _ in zip(newest, range(count), strict=False)]:
        stop(state, attempt, Stop.RECALL)


def stop(state: State, attempt: Attempt, why: Stop) -> None:
    """Ask for an attempt back. It stays where it is until the agent answers, which may be after it reconnects."""
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    if agent is not None:
        agent.lanes[attempt.shape].recalling += attempt.stop is None and attempt.started_at is None
        orders = state.outbox.for_agent(agent.key)
        (orders.kill if why is Stop.CANCEL else orders.recall).append(attempt.id)
    attempt.stop = why
    state.outbox.attempts[attempt.id] = attempt


def connected(state: State, pool_name: str, kind: NodeClass, holdings: Holdings, now: float) -> None:
    """Take an agent's word for what it has, and settle every attempt that it should have and does not."""
    pool, (name,) = state.pools[pool_name], kind.nodes
    key = (pool_name, name)
    if key in state.agents:
        for lane in state.agents[key].lanes.values():
            state.fed.pop(lane, None)
    state.outbox.agents.pop(key, None)
    placement.release_moves(state)
    inventory.set_classes(state, pool, [*(each for each in pool.classes if name not in each.nodes), kind])
    agent = state.agents[key] = Agent(state.nodes[pool.rows_by_name[name][0]])
    for resource, column in state.nodes.free.items():
        column[agent.node.row] = state.nodes.total[resource][agent.node.row]
    state.nodes.up[agent.node.row] = True
    pool.problem = None

    running = {attempt for attempt, _ in holdings.running}
    has = running.union(holdings.queued, (end.attempt for end in holdings.ended))
    ours = {attempt.id: attempt for attempt in state.attempts.values() if (attempt.pool, attempt.node) == key}
    lost, never_arrived = [], []
    for attempt in ours.values():
        lane = lane_of(agent, state.shapes[attempt.shape], now)
        lane.attempts[attempt.id] = attempt
        lane.recalling += attempt.stop is not None and attempt.started_at is None
        state.fed[lane] = None
        if attempt.id in running:
            lane.slots += 1
            state.nodes.charge([agent.node.row], lane.need, 1)
        if attempt.id in has:
            if attempt.stop is not None:
                stop(state, attempt, attempt.stop)
        elif attempt.assigned_at < holdings.booted_at:
            lost.append(End(attempt.id, Outcome.LOST, detail=f"{name} was restarted"))
        elif attempt.started_at is not None:
            lost.append(End(attempt.id, Outcome.LOST, detail=f"the agent on {name} no longer has it"))
        else:
            never_arrived.append(attempt.id)
    if fenced := sorted(running.union(holdings.queued).difference(ours)):
        state.outbox.for_agent(key).kill.extend(fenced)
    reported(state, key, Report(started=holdings.running, ended=holdings.ended + lost, returned=never_arrived), now)


def disconnected(state: State, key: tuple[str, str]) -> None:
    """The agent's attempts stay as they are: nothing says that they are over."""
    if key in state.agents:
        state.nodes.up[state.agents[key].node.row] = False


def reported(state: State, key: tuple[str, str], report: Report, now: float) -> None:
    agent = state.agents[key]
    touched: dict[int, Job] = {}
    for number, at in report.started:
        attempt = state.attempts.get(number)
        if attempt is not None and attempt.started_at is None and (lane := _lane_with(agent, attempt)):
            lane.recalling -= attempt.stop is not None
            lane.moved_at = now
            tasks.start(state, attempt, at)
    for end in report.ended:
        attempt = state.attempts.get(end.attempt)
        if attempt is not None and (lane := _lane_with(agent, attempt)):
            _leave(lane, attempt)
            lane.moved_at = now
            touched[attempt.job] = tasks.finish(state, attempt, end, now)
            if end.ended_at and end.started_at:
                run_s, usual_s = end.ended_at - end.started_at, lane.shape.run_s
                lane.shape.run_s = run_s if usual_s > SHORT_TASK_S else usual_s + (run_s - usual_s) / 16
    for number in report.returned:
        attempt = state.attempts.get(number)
        if attempt is not None and (lane := _lane_with(agent, attempt)):
            _leave(lane, attempt)
            touched[attempt.job] = tasks.give_back(state, attempt)
    for shape, count in report.closed.items():
        if lane := agent.lanes.get(shape):
            count = min(count, lane.slots)
            lane.slots -= count
            state.nodes.charge([agent.node.row], lane.need, -count)
            state.fed[lane] = None
    agent.lanes = {shape: lane for shape, lane in agent.lanes.items() if lane.slots or lane.attempts}
    for job in touched.values():
        tasks.changed(state, job, now)


def abandon(state: State, attempt: Attempt) -> None:
    """Stop expecting an attempt from its agent."""
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    if agent is not None:
        _leave(agent.lanes[attempt.shape], attempt)


def is_in_contact(state: State, attempt: Attempt) -> bool:
    agent = state.agents.get((attempt.pool, attempt.node or ""))
    return agent is not None and bool(state.nodes.up[agent.node.row])


def _lane_with(agent: Agent, attempt: Attempt) -> Lane | None:
    lane = agent.lanes.get(attempt.shape)
    return lane if lane is not None and attempt.id in lane.attempts else None


def _leave(lane: Lane, attempt: Attempt) -> None:
    del lane.attempts[attempt.id]
    lane.recalling -= attempt.stop is not None and attempt.started_at is None
