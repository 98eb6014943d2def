"""`anyq drain`."""

import time
from collections import Counter

from msgspec import Struct, to_builtins

from anyq.agent.recipe import Json
from anyq.core import drains, health
from anyq.core.model import QUOTA, Drain
from anyq.core.state import State
from anyq.errors import InputError, NotFoundError
from anyq.server.engine import Engine
from anyq.server.misfits import listed

MAX_REASON_CHARS = 1000
MAX_LATENESS_S = 120  # `--at` may name the present minute.


class DrainWish(Struct):
    nodes: list[str]
    pool: str | None = None
    begins_at: float | None = None
    for_s: float | None = None
    evicts: bool = False
    reason: str = ""
    undo: bool = False


def hosts_of(state: State, wish: DrainWish) -> list[tuple[str, str]]:
    """A machine that is in several pools is drained in all, unless one is named."""
    if wish.pool is not None and wish.pool not in state.pools and not wish.undo:
        names = ", ".join(pool.name for pool in state.public_pools())
        raise InputError(f"there is no pool {wish.pool!r}; the pools are {names}")
    known = {health.key_of(pool.name, name) for pool in state.pools.values() for name in pool.rows_by_name}
    known |= {(each.pool, each.node) for each in state.counters.drains}
    by_name: dict[str, list[tuple[str, str]]] = {}
    for pool, host in sorted(each for each in known if wish.pool in (None, each[0])):
        for name in {host, host.partition(".")[0]}:
            by_name.setdefault(name, []).append((pool, host))
    for name in wish.nodes:
        if name not in by_name:
            where = f" in pool {wish.pool}" if wish.pool else ""
            others = f"the nodes are {listed(sorted(by_name))}" if by_name else "none is known"
            raise NotFoundError(f"there is no node {name}{where}; {others}")
    return list(dict.fromkeys(host for name in wish.nodes for host in by_name[name]))


async def carry_out(engine: Engine, wish: DrainWish) -> list[Json]:
    """Return the drains that the nodes have now, or those that were undone."""
    now, hosts = time.time(), hosts_of(engine.state, wish)
    begins_at = max(now, wish.begins_at or now)
    ends_at = None if wish.for_s is None else (wish.begins_at or now) + wish.for_s
    if ends_at is not None and not now < ends_at < 2**40:
        raise InputError("that window is over already")
    if ends_at is None and (wish.begins_at or now) < now - MAX_LATENESS_S:
        raise InputError("that time has passed; leave out --at to drain now")
    if not begins_at < 2**40 or len(wish.reason) > MAX_REASON_CHARS:
        raise InputError(f"the time is out of range, or the reason has over {MAX_REASON_CHARS:,} characters")
    reason = wish.reason.encode(errors="backslashreplace").decode()
    lifted = [each | {"state": "undone"} for each in listing(engine.state)] if wish.undo else []
    with engine.changing() as state:
        terms = {"ordered_at": now, "begins_at": begins_at, "ends_at": ends_at, "evicts": wish.evicts, "reason": reason}
        orders = [] if wish.undo else [Drain(pool=pool, node=node, **terms) for pool, node in hosts]  # type: ignore[arg-type]
        drains.order(state, orders, hosts if wish.undo else [], now)
    await engine.durable()
    named = set(hosts)
    return [each for each in (lifted if wish.undo else listing(engine.state)) if (each["pool"], each["node"]) in named]


def listing(state: State) -> list[Json]:
    if not state.counters.drains:
        return []
    now, running, forwarded = time.time(), Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for attempt in [
        each for each in state.attempts.values() if each.started_at and (each.job > 0 or each.pool.endswith(QUOTA))
    ]:
        for name in {attempt.node or "", *attempt.holding()} if attempt.nodes else [attempt.node or ""]:
            key = health.key_of(attempt.pool, name)
            running[key] += 1
            forwarded[key] += attempt.id in state.pools[attempt.pool].forwards
    views = []
    for drain in state.counters.drains:
        tasks = running[drain.pool, drain.node]
        condition = "planned" if now < drain.begins_at else "draining" if tasks else "drained"
        view = {"ends_at": None, "evicts": False, "reason": "", **to_builtins(drain)}
        views.append(view | {"state": condition, "running": tasks, "forwarded": forwarded[drain.pool, drain.node]})
    return views
