"""Says in plain words why a pool cannot run a shape, and what a job is waiting for."""

import time

import numpy as np

from anyq.core import control, fit, forwarding, placement, ranges
from anyq.core.fit import Obstacle
from anyq.core.model import Attempt, Job, Outcome, Stop
from anyq.core.state import Pool, Shape, State
from anyq.matching.messages import Clause
from anyq.units import counted, show_mib, show_seconds

MAX_LISTED = 6
_UNTIL = {"done": "succeed", "ended": "end", "failed": "fail", "started": "start"}


def amount(resource: str, count: int) -> str:
    if resource.endswith("_mib"):
        return f"{show_mib(count)} of {resource.removesuffix('_mib')}"
    return (
        counted(count, {"cpus": "core", "gpus": "GPU"}[resource])
        if resource in ("cpus", "gpus")
        else f"{count} {resource}"
    )


def listed(words: list[str]) -> str:
    more = len(words) - MAX_LISTED
    return ", ".join(words[:MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def misfit(state: State, shape: Shape, pool: Pool, clauses: list[Clause]) -> str | None:
    """Why the pool could not run the shape even if it were empty; None if it could."""
    if fit.fitting(state, shape)[pool.rows].any():
        return None
    if obstacle := fit.pool_obstacle(shape, pool):
        return _pool_obstacle(shape, pool, obstacle)
    if not pool.classes:
        return pool.problem or ("it has no node that you may use" if pool.is_described else "it has not answered yet")
    obstacles = [fit.class_obstacle(shape.demand, pool.terms, kind) for kind in pool.classes]
    if all(each and each.what == "queue" for each in obstacles):
        known = listed(list(dict.fromkeys(kind.queue or "" for kind in pool.classes)))
        return f"it has no partition {' or '.join(shape.demand.queues)}; it has {known} (choose one with --queue)"
    reasons: dict[str, list[str]] = {}
    largest: dict[str, Obstacle] = {}
    for each in obstacles:
        if each and each.has >= largest.setdefault(each.what, each).has:
            largest[each.what] = each
    for kind, rows, obstacle in zip(pool.classes, pool.class_rows, obstacles, strict=True):
        if obstacle is None:
            reasons.setdefault(_ruled_out(state, shape, pool, rows, clauses), []).append(kind.name)
        elif obstacle.what != "queue":
            reasons.setdefault(_shortfall(largest[obstacle.what]), []).append(kind.name)
    if len(reasons) == 1:
        where = f" in partition {' or '.join(shape.demand.queues)}" if "queue" in largest else ""
        return next(iter(reasons)) + where
    return "; ".join(f"on {listed(names)}: {reason}" for reason, names in list(reasons.items())[:MAX_LISTED])


def _pool_obstacle(shape: Shape, pool: Pool, obstacle: Obstacle) -> str:
    demand = shape.demand
    if obstacle.what == "pool":
        return f"the job asks for pool {' or '.join(demand.pools)}"
    if obstacle.what == "system":
        return f"the job needs a {demand.system} pool" + (f": {demand.system_reason}" if demand.system_reason else "")
    if obstacle.what == "software":
        hint = f'if its nodes have it, set software = ["{obstacle.text}"] for this pool'
        return f"the job uses `{obstacle.text}`, which it would not find there ({hint})"
    if obstacle.what == "nodes":
        return f"needs {obstacle.needs} nodes; a task in this pool has one"
    return obstacle.text


def _shortfall(obstacle: Obstacle) -> str:
    what, needs, has = obstacle.what, obstacle.needs, obstacle.has
    if what == "time_s":
        return f"needs {show_seconds(needs)}; the longest time allowed is {show_seconds(has)}"
    if what == "nodes":
        return f"needs {needs} nodes; at most {has} are allowed"
    largest = (
        "no node has any" if not has else f"the largest node has {show_mib(has) if what.endswith('_mib') else has}"
    )
    return f"needs {amount(what, needs)}; {largest}"


def _ruled_out(state: State, shape: Shape, pool: Pool, rows: np.ndarray, clauses: list[Clause]) -> str:
    """For a class that is large enough."""
    matches = state.nodes.fitted(shape.verdict.matches, shape.verdict.version) if shape.verdict else None
    if matches is not None and matches[rows].any():
        plan = fit.layout(shape.demand, pool.terms)
        most = max(pieces for _, pieces in fit.rows_by_queue(shape, pool, matches).values())
        noun = "nodes" if plan.one_per_node else "ranks"
        return f"needs {plan.pieces} {noun}; the most that one partition can give it is {most}"
    failing = [(clause, np.frombuffer(clause.fails, np.bool_)) for clause in clauses]
    failing = [(clause, fails[rows]) for clause, fails in failing if len(fails) > rows.max() and fails[rows].any()]
    if not failing:
        return "its nodes have just changed"
    decisive = [clause for clause, fails in failing if fails.all()][:1] or [clause for clause, _ in failing]
    return " or ".join(map(_clause, decisive[:3]))


def _clause(clause: Clause) -> str:
    text = clause.text if len(clause.text) < 200 else clause.text[:197] + "..."
    if not clause.of_job:
        return f"the node's requirement `{text}` is not met by the job"
    found = "; ".join(f"{name} is {' or '.join(values)[:100]}" for name, values in list(clause.values.items())[:3])
    return f"`{text}` is not true" + (f" ({found})" if found else "")


def start_in_s(state: State, shape: Shape, pool: Pool) -> float | None:
    """None when there is nothing to judge by."""
    rows = pool.rows[(fit.fitting(state, shape) & state.nodes.up)[pool.rows]]
    if pool.problem is not None or not len(rows):
        return None
    if shape.key not in pool.stalled and next(placement.holdings(state, shape, pool, rows), None):
        return round(pool.prompt_wait_s + max(0, pool.paused_until - time.time()), 1)
    return pool.backlog_wait_s and round(pool.backlog_wait_s, 1)


def delay(state: State, shape: Shape, pool: Pool) -> str:
    """What stands between the shape and a pool that fits it."""
    now = time.time()
    rows = pool.rows[(fit.fitting(state, shape) & state.nodes.up)[pool.rows]]
    if pool.problem is not None:
        return f"it does not answer: {pool.problem}"
    if now < pool.paused_until:
        return f"it is paused for {show_seconds(pool.paused_until - now)}: {pool.pause_reason}"
    if not len(rows):
        return "the nodes that fit are down, drained or out of contact"
    if pool.terms.forwards and len(pool.forwards) >= forwarding.max_jobs(pool):
        return f"it has {counted(len(pool.forwards), 'job')} of yours, which is its limit"
    if shape.key in pool.stalled:
        return "it seems to have room, but is not starting such jobs"
    if next(placement.holdings(state, shape, pool, rows), None):
        return "it has room now"
    for resource, needs in fit.layout(shape.demand, pool.terms).piece.items():
        most = max(0, int(state.nodes.free[resource][rows].max()))
        if most < needs:
            free = f"the most that a node has free is {amount(resource, most)}" if most else "none is free"
            return f"it is busy: the job needs {amount(resource, needs)}, and {free}"
    return "it is busy"


def ending(attempt: Attempt) -> str:
    if attempt.detail:
        return attempt.detail
    if attempt.outcome is Outcome.EXITED and attempt.signal:
        return f"it was ended by signal {attempt.signal}"
    return (
        f"it exited with status {attempt.exit_code}"
        if attempt.outcome is Outcome.EXITED
        else f"it was {attempt.outcome}"
    )


def holds(state: State, job: Job, span: tuple[int, int], shapes: list[Shape]) -> list[str]:
    """What keeps the job's tasks back, pools apart."""
    lines = []
    if held := ranges.size(ranges.remove(list(job.held), *span)):
        whose = "It is" if span[1] - span[0] == 1 else f"{counted(held, 'task')} {'is' if held == 1 else 'are'}"
        lines.append(f"{whose} held: {job.note or 'somebody asked for that'}. `anyq release {job.id}` lets it go on.")
    lines += [f"It waits for job {parent} to {_UNTIL[until]}." for parent, until in job.after[:MAX_LISTED]]
    if job.begin_at is not None:
        lines.append(f"It may not begin before {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(job.begin_at))}.")
    if shapes and job.throttle is not None and job.active >= job.throttle:
        lines.append(f"Its throttle lets only {counted(job.throttle, 'task')} run at once.")
    if shapes and not lines:
        mine = np.any([fit.fitting(state, shape) for shape in shapes], axis=0)
        rivals = [shape for shape in state.waiting.values() if (fit.fitting(state, shape) & mine).any()]
        ahead = {order for shape in rivals for order in shape.ready.values() if order < job.order}
        if ahead := {order for order in ahead if order[-1] in state.jobs and state.jobs[order[-1]].queued}:
            verb = "is" if len(ahead) == 1 else "are"
            lines.append(
                f"{counted(len(ahead), 'job')} {verb} ahead of it for the same nodes, job {min(ahead)[-1]} first."
            )
    return lines


def whereabouts(state: State, attempts: list[Attempt]) -> list[str]:
    places: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        places.setdefault(_place(state, attempt), []).append(attempt)
    lines = []
    for place, found in places.items():
        native = [each.native_id for each in found if each.native_id]
        ids = f" (native {'id' if len(native) == 1 else 'ids'} {listed(native)})" if native else ""
        lines.append(f"{counted(len(found), 'task')} {'is' if len(found) == 1 else 'are'} {place}{ids}.")
    return lines


def _place(state: State, attempt: Attempt) -> str:
    pool = f"pool {attempt.pool}"
    if not control.is_in_contact(state, attempt):
        return f"out of contact in {pool}; if you are sure that it is over, use `anyq retry --force {attempt.job}`"
    if attempt.stop is Stop.CANCEL:
        return f"being cancelled in {pool}"
    if attempt.started_at is not None:
        return f"running in {pool}"
    forward = state.pools[attempt.pool].forwards.get(attempt.id)
    if forward is None or attempt.native_id is None:
        return f"on the way to {pool}"
    expected = (
        f", and expects a start at {time.strftime('%m-%d %H:%M', time.localtime(forward.start_at))}"
        if forward.start_at
        else ""
    )
    return f"pending in {pool}" + (f", which says: {forward.reason}" if forward.reason else "") + expected
