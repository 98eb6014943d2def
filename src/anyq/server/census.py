"""What `anyq pools` and `anyq nodes` show."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from anyq.agent.recipe import Json
from anyq.core import budget, health, pilots
from anyq.core.accounts import RESOURCES
from anyq.core.capacity import Numbers
from anyq.core.model import CREW, QUOTA, host_name, public_name
from anyq.core.state import Pool, State
from anyq.nodes import NodeClass
from anyq.server import cloud_views, explain
from anyq.server.admission import ENFORCED
from anyq.server.misfits import listed
from anyq.server.site import Site

_STANDARD = ("cpus", "memory_mib", "disk_mib", "gpus")


def pools(state: State, door_problem: str | None) -> list[Json]:
    tasks = Counter[tuple[str, bool]]()
    users = [attempt for attempt in state.attempts.values() if attempt.job > 0]
    for has_started in (True, False):
        found = Counter([each.pool for each in users if (each.started_at is not None) is has_started])
        for name, count in found.items():
            tasks[public_name(name), has_started] += count
    return [
        {
            "name": pool.name,
            "kind": "anyq" if pool.terms.is_peer else pool.terms.kind,
            **_condition(state, pool, door_problem),
            "nodes": sum(job.active for job in pool.pilots.values()) if pool.has_flavours else len(pool.rows_by_name),
            **_capacity(state, [rows[0] for rows in state.pools.get(pool.name + QUOTA, pool).rows_by_name.values()]),
            "running": tasks[pool.name, True],
            "pending": tasks[pool.name, False],
            "usual_wait_s": pool.backlog_wait_s,
            "quarantined": explain.quarantined(state, pool),
            "drained": _drained(state, pool),
            **_losses(state, pool),
            **(_usage(state, pool) if pool.terms.forwards or pool.has_flavours else {}),
            **({"cloud": cloud_views.figures(state, pool)} if pool.has_flavours else {}),
        }
        for pool in state.public_pools()
    ]


def _drained(state: State, pool: Pool) -> list[str]:
    names = pool.rows_by_name if state.closed else ()
    return [host_name(name) for name in names if health.key_of(pool.name, name) in state.closed]


def _leased(state: State, pool: Pool) -> str:
    loans = [each for each in state.counters.loans if each.pool == pool.name]
    peers = dict.fromkeys(each.peer for each in loans)
    return "; ".join(f"leased to {peer}: {listed([e.node for e in loans if e.peer == peer])}" for peer in peers)


def _giving_way(state: State, pool: Pool) -> str:
    nodes = [state.nodes[row] for row in state.nodes.busy_hosts]
    names = [host_name(node.name) for node in nodes if node.pool == pool.name]
    if not names:
        return ""
    cause = next(state.nodes.busy_hosts[node.row] for node in nodes if node.pool == pool.name)
    return f"busy: {listed(names)} ({cause})"


def _losses(state: State, pool: Pool) -> Json:
    ledger = state.ledger(pool)
    idling = state.idling.get(pool.name, 0) + state.idling.get(pool.name + CREW, 0)
    return {
        "drained_core_hours": (ledger.drained_core_s + idling * max(0, time.time() - state.idling_since)) / 3600,
        "preempted_core_hours": ledger.preempted_core_s / 3600,
        "preemptions": ledger.preemptions,
    }


def _usage(state: State, pool: Pool) -> Json:
    ledger, now = state.ledger(pool), time.time()
    native = [forward.attempt for forward in pool.forwards.values()]
    vms = [each for each in state.attempts.values() if each.pool == pool.name + QUOTA]
    own = [each for each in native if each.job < 0] + [each for each in vms if not state.jobs[each.job].is_lease]
    native += vms
    in_pilots = [attempt for attempt in state.attempts.values() if attempt.pool == pool.name + CREW]
    spent, pilot_s, busy_s = (
        before + sum(budget.used_core_s(state, pool, attempt, now) for attempt in attempts)
        for before, attempts in ((ledger.core_s, native), (ledger.pilot_core_s, own), (ledger.busy_core_s, in_pilots))
    )
    return {
        "mode": "forward" if pilots.falls_back(state, pool, now) else pool.terms.mode,
        "used_core_hours": spent / 3600,
        "budget_core_hours": pool.terms.budget_core_s and pool.terms.budget_core_s / 3600,
        "pilots": {
            "pending": sum(attempt.started_at is None for attempt in own),
            "running": sum(attempt.started_at is not None for attempt in own),
            "ended": ledger.fates,
            "core_hours": pilot_s / 3600,
            "idle_core_hours": max(0, pilot_s - busy_s) / 3600,
            "last_error": ledger.error or None,
        },
    }


def nodes(state: State, site: Site, only_pool: str | None, attributes: list[str] | None) -> Iterator[Json]:
    """The classes are those that there are now. The rest is looked up as each one's turn comes."""
    pools = [pool for pool in state.pools.values() if only_pool in (None, pool.public_name)]
    found = [(pool, list(pool.classes), list(pool.class_rows)) for pool in pools]
    return (
        node_class(state, site, pool, kind, rows, attributes)
        for pool, kinds, their_rows in found
        for kind, rows in zip(kinds, their_rows, strict=True)
    )


def node_class(
    state: State, site: Site, pool: Pool, kind: NodeClass, rows: Numbers, attributes: list[str] | None = None
) -> Json:
    table, ad = state.nodes, site.assessor.class_ad(pool.name, kind)
    wanted = {each.lower() for each in attributes or ()}
    return {
        "pool": pool.public_name,
        "class": f"pilot on {host_name(kind.name)}" if pool.is_crew else "all VMs" if pool.is_quota else kind.name,
        "count": len(rows),
        "up": int(((table.up[rows] | (pool.has_flavours and not pool.problem)) & ~table.barred[rows]).sum()),
        "nodes": [host_name(name) for name in kind.nodes],
        "quarantined": [host_name(name) for name in kind.nodes if health.key_of(pool.name, name) in state.suspects],
        "drained": [host_name(name) for name in kind.nodes if health.key_of(pool.name, name) in state.closed],
        "cpus": 0,
        "memory_mib": None,
        "disk_mib": None,
        "gpus": 0,
        **{name: amount for name, amount in kind.capacity.items() if name in _STANDARD},
        "resources": {name: amount for name, amount in kind.capacity.items() if name not in _STANDARD},
        "free_cpus": _capacity(state, rows, ["cpus"])["free_cpus"],
        "max_time_s": kind.max_time_s,
        "enforced": [each for each in kind.ad.get(ENFORCED, "").strip('"').split(",") if each],
        "host_busy": next(filter(None, map(state.nodes.busy_hosts.get, rows.tolist())), None),
        "attributes": {name: text for name, text in ad.items() if name.lower() in wanted} if wanted else ad,
    }


def _capacity(state: State, rows: Numbers | list[int], resources: Iterable[str] = RESOURCES[:3]) -> Json:
    table, view = state.nodes, {}
    is_open = table.up[rows] & ~table.barred[rows]
    for resource in resources:
        known = resource in table.total
        view[resource] = int(table.total[resource][rows].sum()) if known else 0
        view[f"free_{resource}"] = (
            int((table.free[resource][rows].clip(0, table.total[resource][rows]) * is_open).sum()) if known else 0
        )
    return view


def _condition(state: State, pool: Pool, door_problem: str | None) -> Json:
    if pool.problem is not None:
        return {"state": "paused" if pool.needs_a_person else "down", "reason": pool.problem}
    if time.time() < pool.paused_until:
        return {"state": "paused", "reason": pool.pause_reason}
    if not pool.is_described:
        return {"state": "unknown", "reason": "it has not answered yet"}
    trouble = explain.pilot_trouble(state, pool)
    is_paused = trouble and pool.terms.mode == "pilot" and time.time() < state.ledger(pool).paused_until
    shut = door_problem if pool.pilots or pool.terms.kind == "agents" else None
    hosts = "; ".join(f"{host}: {reason}" for host, reason in explain.quarantined(state, pool).items())
    drained = listed(_drained(state, pool))
    reason = shut or trouble or hosts or (drained and f"drained: {drained}") or _giving_way(state, pool)
    reason = "; ".join(filter(None, (reason, _leased(state, pool))))
    return {"state": "paused" if is_paused else "up", "reason": reason or None}
