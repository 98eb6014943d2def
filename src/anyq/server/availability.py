"""The view from which another scheduler can plan: node classes, what is free now and later, and limits."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from anyq.config import Config
from anyq.core import budget, fit, forwarding, prospects
from anyq.core.accounts import RESOURCES, Account
from anyq.core.model import Demand
from anyq.core.state import Pool, State
from anyq.errors import InputError
from anyq.matching import ads
from anyq.policy import charging
from anyq.server import availability_answers as answers
from anyq.server import node_groups, rights
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.server.slicing import lots_of, sliced

OFFSETS_S = (0, 60, 300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 8 * 3600, 86400, 2 * 86400, 7 * 86400)
CHEAP_S = 0.05
REST_FACTOR = 20  # A view that is not cheap is kept for this many times what it cost.
MAX_REST_S = 30


def can_hold(pool: Pool) -> bool:
    """Others start work in a batch pool, and a pilot leaves when it is idle."""
    return not (pool.terms.forwards or pool.terms.cloud or pool.is_crew)


class Publisher:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._kept: tuple[float, list[answers.PoolAvailability]] = (0, [])
        self._good_until = 0.0
        self._working = asyncio.Lock()

    async def pools(self) -> tuple[float, list[answers.PoolAvailability]]:
        """With when they were looked at. Other requests have their turns meanwhile."""
        async with self._working:
            if time.monotonic() >= self._good_until:
                state, now, began_s = self.site.engine.state, time.time(), time.thread_time()
                pools = [each for each in state.public_pools() if not each.terms.cloud]
                self._kept = (now, [await self._pool(state, each) for each in pools])
                cost_s = time.thread_time() - began_s
                self._good_until = time.monotonic() + min(MAX_REST_S, REST_FACTOR * cost_s) * (cost_s > CHEAP_S)
        return self._kept

    async def _pool(self, state: State, pool: Pool) -> answers.PoolAvailability:
        nodes = node_groups.nodes_of(state, pool)
        in_queue = Counter(each.kind.queue for each in nodes)
        classes = [
            await _class(state, pool, group, in_queue[group.kind.queue])
            async for group in node_groups.grouped(self.site, pool, nodes)
        ]
        has_budget = pool.terms.budget_core_s is not None
        return {
            "name": pool.name,
            "problem": pool.problem or (pool.pause_reason if time.time() < pool.paused_until else None),
            "can_hold": can_hold(pool),
            "jobs_left": max(0, forwarding.max_jobs(pool) - len(pool.forwards)) if pool.terms.forwards else None,
            "core_hours_left": max(0, budget.left_core_s(state, pool)) / 3600 if has_budget else None,
            "classes": classes,
        }


async def _class(state: State, pool: Pool, group: node_groups.Group, in_queue: int) -> answers.NodeGroup:
    """`in_queue` is how many nodes its queue has, and a task cannot span queues."""
    table, kind, varying = state.nodes, group.kind, set[str]()
    sums, up, leased, held_cpus = np.zeros((2, len(OFFSETS_S), len(prospects.SHOWN) + 1), np.int64), 0, 0, 0
    async for own in sliced(kind.nodes.values()):
        varying.update(own)
    async for lot in lots_of(group.nodes, node_groups.NODES_AT_ONCE):
        nodes = [each for each in lot if table.nodes[each.row] is each]
        rows, loans = [each.row for each in nodes], fit.overview(state).loans
        free = prospects.free_after(state, pool, nodes, OFFSETS_S, time.time())
        sums[..., :-1] += free.sum(axis=3)
        sums[..., -1] += (free[:, :, 0] >= table.total["cpus"][rows]).sum(axis=2)
        up += int((table.up[rows] & ~table.barred[rows]).sum())
        leased += sum(row in loans for row in rows)
        held_cpus += sum(need["cpus"] for each in nodes for _, need in state.held.get((pool.name, each.name), ()))
    lowered = {name.lower() for name in varying}
    expected, certain = ([_free(*step) for step in each] for each in sums.tolist())
    return {
        "name": kind.name,
        "queue": kind.queue,
        "count": len(group.nodes),
        "up": up,
        "leased": leased,
        "capacity": kind.capacity,
        "ad": {name: text for name, text in kind.ad.items() if name.lower() not in lowered},
        "varying": sorted(varying),
        "max_time_s": kind.max_time_s,
        "max_nodes": min(kind.max_nodes or in_queue, in_queue) if pool.terms.spans_nodes else 1,
        "held_cpus": held_cpus,
        "free": expected[0],
        "later": [
            {"in_s": OFFSETS_S[step], "expected": expected[step], "certain": certain[step]}
            for step in range(1, len(OFFSETS_S))
            if (expected[step], certain[step]) != (expected[step - 1], certain[step - 1])
        ],
    }


def _free(cpus: int, memory_mib: int, gpus: int, nodes: int) -> answers.Free:
    return {"cpus": cpus, "memory_mib": memory_mib, "gpus": gpus, "nodes": nodes}


def _groups(config: Config, person: Person) -> Iterator[str]:
    """Those that the person may use or oversees."""
    managed = rights.managed_groups(config, person)
    for name in config.groups:
        try:
            if not person.is_administrator and name not in managed:
                charging.choose_group(config, Demand(owner=person.user, memberships=[*person.memberships], group=name))
        except InputError:
            continue
        yield name


def limits(state: State, config: Config, person: Person) -> list[answers.Limit]:
    """The person's own, those of the users whom they oversee, and all that their jobs may share with others."""
    books, sight = state.books, rights.sight(config, person, of_others=True)
    users = {person.user, *(user for group, user in books.members if user and sight.covers(user, group))}
    users |= config.users.keys() - {"*"} if sight.user is None else set()
    groups = {name.rsplit(".", up)[0] for name in _groups(config, person) for up in range(name.count(".") + 1)}

    def meter(kind: str, name: str) -> Account:
        terms = books.terms
        stated = terms.user(name) if kind == "user" else terms.queues[name] if kind == "queue" else terms.routes[name]
        return books.meters.get((kind, name)) or Account(kind, name, stated)

    found = [(meter("user", name), charging.user_limits(config, name).time) for name in sorted(users - {ads.CHECKER})]
    found += [(books.groups[name], each.limits.time) for name, each in config.groups.items() if name in groups]
    found += [(meter("queue", name), each.limits.time) for name, each in config.queues.items()]
    found += [(meter("route", name), None) for name in books.terms.routes]
    return [_limit(account, time_s) for account, time_s in found if account.limits or account.allocation or time_s]


def _limit(account: Account, time_s: float | None) -> answers.Limit:
    used = dict(zip(RESOURCES, account.counted if account.limits else account.claimed, strict=True))
    return {
        "kind": account.kind,  # type: ignore[typeddict-item]
        "name": account.name,
        "is_shared": account.kind != "user",
        "most": account.terms.limits,
        "used": used if account.limits or account.allocation else {},
        "left": {name: max(0, amount - used[name]) for name, amount in account.terms.limits.items()},
        "max_time_s": time_s,
        "allocation": {RESOURCES[each]: amount for each, amount in account.allocation.items()},
    }
