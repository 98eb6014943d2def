"""Whether a pool's nodes could ever run a shape. Dispatch, `plan` and `why` all ask here."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from anyq import images
from anyq.core import loans
from anyq.core.accounts import RESOURCES, load_of
from anyq.core.capacity import UNSTATED, Mask, Node, Numbers, bits_of
from anyq.core.families import terms_of
from anyq.core.model import Demand, PoolTerms
from anyq.core.state import Overview, Pool, Reach, Shape, State
from anyq.core.vms import CloudTerms
from anyq.nodes import Amounts, NodeClass


class Obstacle(Struct, frozen=True):
    """`what` is a resource, or pool, lease, pilot, system, software, container, nodes, queue, refused or time_s."""

    what: str
    needs: int = 0
    has: int = 0
    text: str = ""


class Layout(Struct, frozen=True):
    """A task as equal pieces, each of which must fit on one node."""

    piece: Amounts
    pieces: int = 1
    one_per_node: bool = True


def layout(demand: Demand, pool: Pool) -> Layout:
    total, request = demand.total(), demand.request
    pieces = request.get("nodes") or request.get("ranks", 1)
    if pieces == 1 or not pool.terms.spans_nodes:
        return Layout(total)
    piece = {name: -(-amount // pieces) for name, amount in total.items()}
    if "nodes" in request or pool.terms.forwards:
        return Layout(piece, pieces, "nodes" in request)
    # Agents take ranks on as few nodes as will hold them, and equally many on each.
    most = max((pieces_per_node(Layout(piece, pieces, False), kind) for kind in pool.classes), default=0)
    nodes = -(-pieces // max(1, min(most, request.get("ranks_per_node", most))))
    if nodes == 1 or not most:
        return Layout(total)
    return Layout({name: amount * -(-pieces // nodes) for name, amount in piece.items()}, nodes)


def may_use_pilots(demand: Demand) -> bool:
    """A pilot's task has no native job of its own, and no node to itself."""
    request = demand.request
    needs_nodes = request.get("nodes", 1) > 1 or request.get("whole_node") or request.get("whole_memory")
    return not (needs_nodes or demand.system or demand.is_pilot or demand.flavour)


def may_use_pilots_of(demand: Demand, terms: PoolTerms) -> bool:
    needs_native_job = demand.requeues_itself and terms.kind == "slurm" and demand.lease is None
    return may_use_pilots(demand) and not needs_native_job


def charge_of(demand: Demand, terms: PoolTerms) -> str:
    """Tasks share a pilot only if the pool would charge and treat them alike."""
    native = (terms.account_for(demand), demand.native.get(terms.kind, []))
    yielding = (demand.preemptible, demand.nice) if terms.cloud else ()  # A VM is evicted with all its tasks.
    return repr((demand.group, demand.owner, demand.checker, demand.queue, demand.route, *native, *yielding))


def pool_obstacle(shape: Shape, pool: Pool) -> Obstacle | None:
    demand, terms = shape.demand, pool.terms
    if demand.pools and pool.public_name not in demand.pools:
        return Obstacle("pool")
    if pool.is_quota or demand.flavour:
        return None if pool.is_quota and demand.flavour else Obstacle("pool")
    if demand.lease is not None and not pool.is_crew:
        return Obstacle("lease")
    if terms.cloud and (words := _cloud_obstacle(demand, terms.cloud, pool.public_name)):
        return Obstacle("refused", text=words)
    if pool.is_crew and not may_use_pilots_of(demand, terms):
        return Obstacle("pilot")
    is_open_ended = "time_s" not in demand.request and (terms.mode == "forward" or not may_use_pilots_of(demand, terms))
    if terms.forwards and terms.budget_core_s is not None and is_open_ended:
        return Obstacle("refused", text="it has a budget, so it takes only jobs with a time limit")
    if demand.system not in (None, terms.kind):
        return Obstacle("system")
    is_stated = (
        terms.forwards or terms.cloud or pool.is_crew or terms.containers is not None
    )  # Otherwise each agent says.
    if demand.container and is_stated and not images.runtimes_for(demand.container, terms.containers or ()):
        return Obstacle("container", text=",".join(terms.containers or ()))
    for command in () if demand.container else demand.software:
        if command not in terms.software and not (terms.shares_software and command in demand.software_here):
            return Obstacle("software", text=command)
    if demand.request.get("nodes", 1) > 1 and not terms.spans_nodes:
        return Obstacle("nodes", demand.request["nodes"], 1)
    if pool.name in shape.refused:
        return Obstacle("refused", text=shape.refused[pool.name][0])
    if shape.verdict and pool.public_name in shape.verdict.refusals:
        return Obstacle("refused", text=shape.verdict.refusals[pool.public_name])
    return None


def _cloud_obstacle(demand: Demand, terms: CloudTerms, name: str) -> str | None:
    if terms.needs_opt_in and not demand.pools:
        return f"it is paid for or external, so it takes only jobs that name it (--pool {name}) or that a route sends"
    if demand.is_pilot:  # Such a one asks which flavours a lease may have.
        return None
    if not terms.has_image:
        return "it has no `image` for agents to run in"
    if not may_use_pilots(demand):
        return "a VM takes no task that needs several nodes, a whole one, or a batch system"
    return "a VM's life is limited, so a job that forbids reruns needs a time limit" if demand.must_finish else None


def partitions(demand: Demand, pool: Pool) -> list[str]:
    """Those that bind the job in this pool. A queue of anyq's own does, only if the pool has one of its name."""
    if not pool.terms.has_queues:
        return []
    is_ours_alone = demand.queue and not pool.is_crew and all(kind.queue != demand.queue for kind in pool.classes)
    return [each for each in demand.queues if each != demand.queue] if is_ours_alone else demand.queues


def class_obstacle(demand: Demand, pool: Pool, kind: NodeClass) -> Obstacle | None:
    terms, queues = pool.terms, partitions(demand, pool)
    if queues and kind.queue not in queues and not (pool.is_crew and demand.queue):
        return Obstacle("queue")
    if (kind.charge and kind.charge != charge_of(demand, terms)) or demand.lease not in (None, kind.lease):
        return Obstacle("pilot")
    if demand.container and not (terms.forwards or terms.cloud or pool.is_crew):
        advertised = kind.ad.get("ContainerRuntimes", "").strip('"')
        if not images.runtimes_for(demand.container, advertised.split(",")):
            return Obstacle("container", text=advertised)
    capacity = {"disk_mib": UNSTATED, **kind.capacity}
    for resource, amount in _least(demand, layout(demand, pool)).items():
        if amount > capacity.get(resource, 0):
            return Obstacle(resource, amount, capacity.get(resource, 0))
    if kind.max_time_s is not None and demand.request.get("time_s", 0) > kind.max_time_s:
        return Obstacle("time_s", demand.request["time_s"], kind.max_time_s)
    if kind.max_nodes is not None and demand.request.get("nodes", 1) > kind.max_nodes:
        return Obstacle("nodes", demand.request["nodes"], kind.max_nodes)
    return None


def class_obstacles(demand: Demand, pool: Pool) -> list[Obstacle | None]:
    """For each of the pool's classes. Thousands of agents have only a few sizes."""
    names = (*demand.total(), "memory_mib")
    keys = [(terms_of(kind), *map(kind.capacity.get, names)) for kind in pool.classes]
    examples = dict(zip(keys, pool.classes, strict=True))
    known = {key: class_obstacle(demand, pool, kind) for key, kind in examples.items()}
    return [known[key] for key in keys]


def _least(demand: Demand, plan: Layout) -> Amounts:
    """What a node must have to be of any use."""
    if demand.request.get("memory_per") == "node" and "nodes" not in demand.request:
        return plan.piece | {"memory_mib": demand.request.get("memory_mib", 0)}
    return plan.piece


def pieces_per_node(plan: Layout, kind: NodeClass) -> int:
    if plan.one_per_node:
        return 1
    return min(({"disk_mib": UNSTATED} | kind.capacity).get(name, 0) // amount for name, amount in plan.piece.items())


def rows_by_queue(shape: Shape, pool: Pool, matches: Mask) -> dict[str | None, tuple[list[Numbers], int]]:
    """The rows that can take a piece, and how many pieces they take together. A task cannot span queues."""
    plan = layout(shape.demand, pool)
    found: dict[str | None, tuple[list[Numbers], int]] = {}
    for family in pool.families:
        if class_obstacle(shape.demand, pool, family.largest) is None:
            fits = matches[family.rows]
            for name, amount in _least(shape.demand, plan).items():
                if amount:
                    fits &= family.capacity[name] >= amount
            rows = family.rows[fits]
            earlier, pieces = found.get(family.largest.queue, ([], 0))
            if plan.one_per_node:
                pieces += len(rows)
            else:
                room = [family.capacity[name][fits] // amount for name, amount in plan.piece.items()]
                pieces += int(np.min(room, axis=0).sum())
            found[family.largest.queue] = ([*earlier, rows], pieces)
    return found


def overview(state: State) -> Overview:
    table = state.nodes
    if state.overview.version != table.version:
        view = state.overview = Overview(table.version)
        view.on_agent, is_kept, is_machine = np.zeros((3, len(table)), np.bool_)
        view.pools, view.pool_of = list(state.pools.values()), np.zeros(len(table), np.int64)
        view.has_deadlines = bool(np.isfinite(table.ends_at[table.total["cpus"] > 0]).any())
        for number, pool in enumerate(view.pools):
            view.on_agent[pool.rows], view.pool_of[pool.rows] = not (pool.terms.forwards or pool.has_flavours), number
            is_kept[pool.rows] = pool.keeps_guarantees
            is_machine[pool.machine_rows] = not (pool.is_crew or pool.has_flavours)
        view.loans = loans.by_row(state)
        is_kept[list(view.loans)] = False
        kinds = [family.largest for pool in view.pools for family in pool.families]
        view.time_limits = sorted({kind.max_time_s or 0 for kind in kinds})
        columns = [table.total.get(name, np.zeros(len(table), np.int64)) for name in RESOURCES[:3]]
        totals = [int(column[is_machine].sum()) for column in columns]
        state.books.resize([int(column[is_machine & is_kept].sum()) for column in columns])
        state.books.cores_per = [1.0, *(totals[0] / total if total else 0 for total in totals[1:])]
    return state.overview


def fitting(state: State, shape: Shape) -> Mask:
    """The rows that could run the shape, were they empty. Rows that the verdict has not seen do not count."""
    return reach(state, shape).mask


def reach(state: State, shape: Shape) -> Reach:
    if shape.reach_version != state.nodes.version:
        view, verdict, demand = overview(state), shape.verdict, shape.demand
        matches = np.full(len(state.nodes), demand.flavour is not None)
        if verdict and not demand.flavour:
            matches = state.nodes.fitted(verdict.matches, verdict.version)
        # Most shapes differ only in ways that no node cares about.
        request = demand.request.copy()
        if "time_s" in request:
            request["time_s"] = bisect_left(view.time_limits, request["time_s"])
        alike = replace(demand, request=request, requirements=None, rank=None, attributes={})
        alike = alike if state.batch_pools or state.clouds else replace(alike, owner="", group="")
        key = (alike.text(), bits_of(matches), *shape.refused, *(verdict.refusals if verdict else ()))
        shape.reach = view.reaches.get(key) or view.reaches.setdefault(key, _find_reach(state, shape, matches))
        shape.reach_version = state.nodes.version
        if shape.takes_all and shape.reach.bits:
            node = state.nodes[shape.reach.rows[0]]
            plan = layout(demand, state.pools[node.pool])
            shape.load = load_of([shape.need_on(node.kind, plan.piece)] * (plan.pieces if plan.one_per_node else 1))
    return shape.reach


def _find_reach(state: State, shape: Shape, matches: Mask) -> Reach:
    mask, view = np.zeros(len(state.nodes), np.bool_), overview(state)
    for pool in state.pools.values():
        if pool.classes and pool_obstacle(shape, pool) is None:
            for rows, pieces in rows_by_queue(shape, pool, matches).values():
                mask[np.concatenate(rows)] = pieces >= layout(shape.demand, pool).pieces
    bits = bits_of(mask)
    if bits not in view.reaches:
        batch_pools = [pool for pool in state.batch_pools if mask[pool.rows].any()]
        found = view.reaches[bits] = Reach(mask, bits, view.on_agent, batch_pools)
        found.cpus = int(state.nodes.total["cpus"][mask].sum())
    return view.reaches[bits]


def need_on_agent(state: State, shape: Shape, node: Node) -> Amounts:
    """What one task holds on this node."""
    if not shape.may_span:
        return shape.need_on(node.kind)
    plan = layout(shape.demand, state.pools[node.pool])
    need = shape.need_on(node.kind, plan.piece)
    # Only a task's first agent hands it particular GPUs, so on the others none may be left to anybody else.
    return need | {"gpus": node.kind.capacity["gpus"]} if plan.pieces > 1 and "gpus" in need else need


def first_gang(state: State, shape: Shape, rows: Iterable[int]) -> list[int]:
    """The first of these agents' rows that are in one pool and enough for one task."""
    gangs: dict[str, list[int]] = {}
    for row in rows:
        pool = state.pools[state.nodes[row].pool]
        gang = gangs.setdefault(pool.name, [])
        gang.append(row)
        if not shape.may_span or len(gang) == layout(shape.demand, pool).pieces:
            return gang
    return []


def reconsider(state: State, shape: Shape) -> None:
    shape.reach_version = -1
    if state.waiting.get(shape.key) is shape:
        state.arrivals[shape.key] = shape
