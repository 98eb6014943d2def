"""The view from which another scheduler can plan: node classes, what is free now and later, and limits."""

import time
from collections.abc import Iterator

import numpy as np

from anyq.config import Config
from anyq.core import budget, forwarding, prospects
from anyq.core.accounts import RESOURCES, Account
from anyq.core.capacity import Numbers
from anyq.core.model import Demand
from anyq.core.state import Pool, State
from anyq.errors import InputError
from anyq.matching import ads
from anyq.nodes import NodeClass
from anyq.policy import charging
from anyq.server import availability_answers as answers
from anyq.server import rights
from anyq.server.signin.person import Person
from anyq.server.site import Site

OFFSETS_S = (0, 60, 300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 8 * 3600, 86400, 2 * 86400, 7 * 86400)
CHEAP_S = 0.05
REST_FACTOR = 20  # A view that is not cheap is kept for this many times what it cost.

Classes = list[tuple[NodeClass, Numbers]]


def can_hold(pool: Pool) -> bool:
    """Others start work in a batch pool, and a pilot leaves when it is idle."""
    return not (pool.terms.forwards or pool.terms.cloud or pool.is_crew)


class Publisher:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._kept: tuple[float, list[answers.PoolAvailability]] = (0, [])
        self._good_until = 0.0

    def pools(self, state: State) -> tuple[float, list[answers.PoolAvailability]]:
        """With when they were looked at."""
        if time.monotonic() >= self._good_until:
            now, began_s = time.time(), time.thread_time()
            free = prospects.free_after(state, OFFSETS_S, now)
            self._kept = (now, [self._pool(state, each, free) for each in state.public_pools() if not each.terms.cloud])
            cost_s = time.thread_time() - began_s
            self._good_until = time.monotonic() + REST_FACTOR * cost_s * (cost_s > CHEAP_S)
        return self._kept

    def _pool(self, state: State, pool: Pool, free: tuple[Numbers, Numbers]) -> answers.PoolAvailability:
        site_ad = self.site.config.pools[pool.name].site_ad()
        alike: dict[object, Classes] = {}
        for kind, rows in zip(pool.classes, pool.class_rows, strict=True):  # Each agent is a class of its own.
            alike.setdefault(kind.name if pool.terms.forwards else ads.likeness(kind, site_ad), []).append((kind, rows))
        has_budget = pool.terms.budget_core_s is not None
        return {
            "name": pool.name,
            "problem": pool.problem or (pool.pause_reason if time.time() < pool.paused_until else None),
            "can_hold": can_hold(pool),
            "jobs_left": max(0, forwarding.max_jobs(pool) - len(pool.forwards)) if pool.terms.forwards else None,
            "core_hours_left": max(0, budget.left_core_s(state, pool)) / 3600 if has_budget else None,
            "classes": [self._group(state, pool, each, free) for each in alike.values()],
        }

    def _group(self, state: State, pool: Pool, kinds: Classes, free: tuple[Numbers, Numbers]) -> answers.NodeGroup:
        table, first, rows = state.nodes, kinds[0][0], np.concatenate([rows for _, rows in kinds])
        config = self.site.config.pools[pool.name]
        site_ad = config.site_ad()
        varying = set(ads.varying([kind for kind, _ in kinds], site_ad))
        for kind, _ in kinds:
            for name in kind.nodes if kind is first or any(kind.nodes.values()) else ():
                varying.update(ads.node_differences(kind, name, site_ad, config.requirements))
        lowered, cpus = {name.lower() for name in varying}, table.total["cpus"][rows]
        shared = self.site.assessor.class_ad(pool.name, first)
        expected, certain = ([_free(step[:, rows], cpus) for step in each] for each in free)
        held = (need for kind, _ in kinds for name in kind.nodes for _, need in state.held.get((pool.name, name), ()))
        return {
            "name": first.name,
            "queue": first.queue,
            "count": len(rows),
            "up": int((table.up & ~table.barred)[rows].sum()),
            "capacity": first.capacity,
            "ad": {name: text for name, text in shared.items() if name.lower() not in lowered},
            "varying": sorted(varying),
            "max_time_s": first.max_time_s,
            "max_nodes": min(first.max_nodes or len(pool.rows), len(pool.rows_by_name))
            if pool.terms.spans_nodes
            else 1,
            "held_cpus": sum(need["cpus"] for need in held),
            "free": expected[0],
            "later": [
                {"in_s": OFFSETS_S[step], "expected": expected[step], "certain": certain[step]}
                for step in range(1, len(OFFSETS_S))
                if (expected[step], certain[step]) != (expected[step - 1], certain[step - 1])
            ],
        }


def _free(amounts: Numbers, total_cpus: Numbers) -> answers.Free:
    cpus, memory_mib, gpus = amounts.sum(axis=1).tolist()
    return {"cpus": cpus, "memory_mib": memory_mib, "gpus": gpus, "nodes": int((amounts[0] >= total_cpus).sum())}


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
