"""Whether a pool's nodes could ever run a shape. Dispatch, `plan` and `why` all ask here."""

import numpy as np
from msgspec import Struct

from anyq.core.capacity import UNSTATED, Mask, Numbers
from anyq.core.model import Demand, PoolTerms
from anyq.core.state import Pool, Shape, State
from anyq.nodes import Amounts, NodeClass


class Obstacle(Struct, frozen=True):
    """`what` is "pool", "lease", "pilot", "system", "software", "nodes", "queue", "refused", "time_s" or a resource."""

    what: str
    needs: int = 0
    has: int = 0
    text: str = ""


class Layout(Struct, frozen=True):
    """A task as equal pieces, each of which must fit on one node."""

    piece: Amounts
    pieces: int = 1
    one_per_node: bool = True


def layout(demand: Demand, terms: PoolTerms) -> Layout:
    total, request = demand.total(), demand.request
    pieces = request.get("nodes") or request.get("ranks", 1)
    if pieces == 1 or not terms.spans_nodes:
        return Layout(total)
    piece = {name: -(-amount // pieces) for name, amount in total.items()}
    return Layout(piece, pieces, "nodes" in request)


def may_use_pilots(demand: Demand) -> bool:
    """A pilot's task has no native job of its own, and no node to itself."""
    request = demand.request
    needs_nodes = request.get("nodes", 1) > 1 or request.get("whole_node") or request.get("whole_memory")
    return not (needs_nodes or demand.system or demand.is_pilot)


def charge_of(demand: Demand, terms: PoolTerms) -> str:
    """Tasks share a pilot only if the pool would charge and treat them alike."""
    return repr((demand.account or terms.account, demand.native.get(terms.kind, [])))


def pool_obstacle(shape: Shape, pool: Pool) -> Obstacle | None:
    demand, terms = shape.demand, pool.terms
    is_crew = pool.name != pool.public_name
    if demand.pools and pool.public_name not in demand.pools:
        return Obstacle("pool")
    if demand.lease is not None and not is_crew:
        return Obstacle("lease")
    if is_crew and not may_use_pilots(demand):
        return Obstacle("pilot")
    is_open_ended = "time_s" not in demand.request and (terms.mode == "forward" or not may_use_pilots(demand))
    if terms.forwards and terms.budget_core_s is not None and is_open_ended:
        return Obstacle("refused", text="it has a budget, so it takes only jobs with a time limit")
    if demand.system not in (None, terms.kind):
        return Obstacle("system")
    for command in demand.software:
        if command not in terms.software and not (terms.shares_software and command in demand.software_here):
            return Obstacle("software", text=command)
    if demand.request.get("nodes", 1) > 1 and not terms.spans_nodes:
        return Obstacle("nodes", demand.request["nodes"], 1)
    if pool.name in shape.refused:
        return Obstacle("refused", text=shape.refused[pool.name][0])
    if shape.verdict and pool.public_name in shape.verdict.refusals:
        return Obstacle("refused", text=shape.verdict.refusals[pool.public_name])
    return None


def class_obstacle(demand: Demand, terms: PoolTerms, kind: NodeClass) -> Obstacle | None:
    if terms.has_queues and demand.queues and kind.queue not in demand.queues:
        return Obstacle("queue")
    if (kind.charge and kind.charge != charge_of(demand, terms)) or demand.lease not in (None, kind.lease):
        return Obstacle("pilot")
    capacity = {"disk_mib": UNSTATED, **kind.capacity}
    least = layout(demand, terms).piece
    if demand.request.get("memory_per") == "node" and "nodes" not in demand.request:
        least = least | {"memory_mib": demand.request.get("memory_mib", 0)}
    for resource, amount in least.items():
        if amount > capacity.get(resource, 0):
            return Obstacle(resource, amount, capacity.get(resource, 0))
    if kind.max_time_s is not None and demand.request.get("time_s", 0) > kind.max_time_s:
        return Obstacle("time_s", demand.request["time_s"], kind.max_time_s)
    if kind.max_nodes is not None and demand.request.get("nodes", 1) > kind.max_nodes:
        return Obstacle("nodes", demand.request["nodes"], kind.max_nodes)
    return None


def pieces_per_node(plan: Layout, kind: NodeClass) -> int:
    if plan.one_per_node:
        return 1
    return min(kind.capacity.get(resource, UNSTATED) // amount for resource, amount in plan.piece.items())


def rows_by_queue(shape: Shape, pool: Pool, matches: Mask) -> dict[str | None, tuple[list[Numbers], int]]:
    """The rows that can take a piece, and how many pieces they take together. A task cannot span queues."""
    plan = layout(shape.demand, pool.terms)
    found: dict[str | None, tuple[list[Numbers], int]] = {}
    for kind, rows in zip(pool.classes, pool.class_rows, strict=True):
        if class_obstacle(shape.demand, pool.terms, kind) is None:
            earlier, pieces = found.get(kind.queue, ([], 0))
            matching = rows[matches[rows]]
            found[kind.queue] = ([*earlier, matching], pieces + len(matching) * pieces_per_node(plan, kind))
    return found


def fitting(state: State, shape: Shape) -> Mask:
    """The rows that could run the shape, were they empty. Rows that the verdict has not seen do not count."""
    if shape.fits_version != state.nodes.version:
        shape.fits = np.zeros(len(state.nodes), np.bool_)
        shape.fits_version = state.nodes.version
        if shape.verdict:
            matches = state.nodes.fitted(shape.verdict.matches, shape.verdict.version)
            for pool in state.pools.values():
                if pool_obstacle(shape, pool) is None:
                    for rows, pieces in rows_by_queue(shape, pool, matches).values():
                        shape.fits[np.concatenate(rows)] = pieces >= layout(shape.demand, pool.terms).pieces
    return shape.fits


def reconsider(shape: Shape) -> None:
    shape.fits_version = -1
