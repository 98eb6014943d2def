"""Says in plain words why a pool cannot run a shape, and what would fit."""

import numpy as np

from anyq import images
from anyq.core import fit
from anyq.core.capacity import UNSTATED, Numbers
from anyq.core.fit import Obstacle
from anyq.core.model import CREW, host_name
from anyq.core.state import Pool, Shape, State
from anyq.matching.messages import Clause
from anyq.units import show_amount, show_mib, show_seconds

MAX_LISTED = 6
LEASED = "are leased to"


def listed(words: list[str]) -> str:
    more = len(words) - MAX_LISTED
    return ", ".join(words[:MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def misfit(state: State, shape: Shape, pool: Pool, clauses: list[Clause]) -> str | None:
    """Why the pool could not run the shape even if it were empty; None if it could."""
    crew = state.pools.get(pool.name + CREW, pool)
    if fit.fitting(state, shape)[pool.rows].any() or (
        shape.demand.lease and fit.fitting(state, shape)[crew.rows].any()
    ):
        return None
    if shape.demand.lease and (leased := [each for each in crew.classes if each.lease == shape.demand.lease]):
        obstacle = fit.pool_obstacle(shape, crew) or fit.class_obstacle(shape.demand, crew, leased[0])
        if obstacle is None or obstacle.what in ("pilot", "queue"):
            return "the lease's account, partition or nodes are not what the job needs, or the job needs a native job"
        return f"{_shortfall(obstacle)} in the lease" if obstacle.needs else _pool_obstacle(shape, pool, obstacle)
    if obstacle := fit.pool_obstacle(shape, pool):
        return _pool_obstacle(shape, pool, obstacle)
    if not pool.classes and pool.terms.kind == "agents":
        return "no agent is connected (after a restart, they take seconds to call); `anyq token` writes a new one"
    if not pool.classes and pool.terms.is_peer and pool.is_described and not pool.problem:
        return "the peer has no node for this pool at present"
    if not pool.classes:
        return pool.problem or ("it has no node that you may use" if pool.is_described else "it has not answered yet")
    obstacles = fit.class_obstacles(shape.demand, pool)
    if all(each and each.what == "queue" for each in obstacles):
        known = listed(list(dict.fromkeys(kind.queue for kind in pool.classes if kind.queue))) or "none"
        return f"it has no partition {' or '.join(shape.demand.queues)}; it has {known} (choose one with --queue)"
    reasons: dict[str, list[str]] = {}
    largest: dict[str, Obstacle] = {}
    for each in obstacles:
        if each and each.has >= largest.setdefault(each.what, each).has:
            largest[each.what] = each
    likeness, said = _likeness(len(state.nodes), clauses), dict[object, str]()
    for kind, rows, obstacle in zip(pool.classes, pool.class_rows, obstacles, strict=True):
        if obstacle is None:
            if (key := likeness.item(rows.item(0)) if len(rows) == 1 else kind.name) not in said:
                said[key] = _ruled_out(state, shape, pool, rows, clauses)
            reasons.setdefault(said[key], []).append(host_name(kind.name))
        elif obstacle.what == "container":
            lack = _lack_of_runtime(shape, obstacle, "the node advertises")
            reasons.setdefault(lack, []).append(host_name(kind.name))
        elif obstacle.what != "queue":
            reasons.setdefault(_shortfall(largest[obstacle.what]), []).append(host_name(kind.name))
    if len(reasons) == 1:
        where = f" in partition {' or '.join(shape.demand.queues)}" if "queue" in largest else ""
        return next(iter(reasons)) + where
    return "; ".join(f"on {listed(names)}: {reason}" for reason, names in list(reasons.items())[:MAX_LISTED])


def _likeness(size: int, clauses: list[Clause]) -> Numbers:
    """Equal for the rows that the same clauses rule out."""
    codes = np.zeros(size, np.int64)
    for clause in clauses:
        fails = np.frombuffer(clause.fails.ljust(size, b"\2"), np.uint8)[:size]
        codes = np.unique(3 * codes + fails, return_inverse=True)[1]
    return codes


def _pool_obstacle(shape: Shape, pool: Pool, obstacle: Obstacle) -> str:
    demand = shape.demand
    if obstacle.what == "pool":
        asker = f"the job, or its route {demand.route}," if demand.route else "the job"
        return f"{asker} asks for pool {' or '.join(demand.pools)}"
    if obstacle.what == "lease":
        return f"the job asks for lease {demand.lease}, which is over or in another pool"
    if obstacle.what == "system":
        return f"the job needs a {demand.system} pool" + (f": {demand.system_reason}" if demand.system_reason else "")
    if obstacle.what == "software":
        hint = f'if its nodes have it, set software = ["{obstacle.text}"] for this pool'
        return f"the job uses `{obstacle.text}`, which it would not find there ({hint})"
    if obstacle.what == "container":
        return _lack_of_runtime(shape, obstacle, "this pool's `containers` setting names")
    if obstacle.what == "nodes":
        return f"needs {obstacle.needs} nodes; a task in this pool has one"
    return obstacle.text


def _lack_of_runtime(shape: Shape, obstacle: Obstacle, source: str) -> str:
    image = shape.demand.container or ""
    *others, last = images.runtimes_for(image, images.RUNTIMES)
    needed = f"{', '.join(others)} or {last}" if others else last
    has = f"only {obstacle.text.replace(',', ' and ')}" if obstacle.text else "no container runtime"
    return f"the image {image} needs {needed}; {source} {has}"


def _shortfall(obstacle: Obstacle) -> str:
    what, needs, has = obstacle.what, obstacle.needs, obstacle.has
    if what == "time_s":
        return f"needs {show_seconds(needs)}; the longest time allowed is {show_seconds(has)}"
    if what == "nodes":
        return f"needs {needs} nodes; at most {has} are allowed"
    largest = (
        "no node has any" if not has else f"the largest node has {show_mib(has) if what.endswith('_mib') else has}"
    )
    return f"needs {show_amount(what, needs)}; {largest}"


def _ruled_out(state: State, shape: Shape, pool: Pool, rows: np.ndarray, clauses: list[Clause]) -> str:
    """For a class that is large enough."""
    matches = state.nodes.fitted(shape.verdict.matches, shape.verdict.version) if shape.verdict else None
    if matches is not None and matches[rows].any():
        plan = fit.layout(shape.demand, pool)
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


def may_yet_fit(shape: Shape, pool: Pool) -> bool:
    """Whether the pool may have fitting nodes that we do not know of."""
    is_unknown = not pool.is_described or pool.terms.kind == "agents" or (pool.problem is not None and not pool.classes)
    is_unknown |= pool.terms.is_peer and not pool.classes
    obstacle = fit.pool_obstacle(shape, pool)
    return is_unknown if obstacle is None else "has not been seen" in obstacle.text or LEASED in obstacle.text


def awaits_lease(state: State, shape: Shape) -> bool:
    lease = state.jobs.get(-(shape.demand.lease or 0))
    return lease is not None and not any(agent.node.kind.lease == -lease.id for agent in state.agents.values())


def caveats(state: State, shape: Shape) -> list[str]:
    """What the job asks for that means nothing to some of the pools that may run it."""
    fits, demand, notes = fit.fitting(state, shape), shape.demand, []
    pools = [pool for pool in state.public_pools() if fits[pool.rows].any()]
    partitions = [each for each in demand.queues if each != demand.queue]
    unbound = [pool for pool in pools if not pool.terms.has_queues] if partitions else []
    if others := [pool.name for pool in unbound if not (pool.terms.is_peer and pool.classes[0].queue in partitions)]:
        name = " or ".join(partitions)
        known = any(kind.queue in partitions for pool in state.pools.values() for kind in pool.classes)
        fact = f"partition {name} does not bind it in" if known else f"no pool has a partition {name}; it may run in"
        notes.append(f"{fact} {listed(others)} (--pool restricts it)")
    blind = [pool.name for pool in pools if (state.nodes.total["disk_mib"][pool.rows] == UNSTATED).any()]
    if demand.request.get("disk_mib") and blind:
        notes.append(f"disk is not tracked in {listed(blind)}, so none is reserved there")
    return notes
