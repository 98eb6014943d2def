"""The configuration as the core's terms, refusing what contradicts itself."""

import math
import signal

from msgspec.structs import replace

from anyq.config import AgentsConfig, BatchConfig, Config, PoolConfig
from anyq.config.clouds import CloudConfig
from anyq.config.peers import PeerPoolConfig
from anyq.config.policy import UserConfig
from anyq.core.model import PoolTerms
from anyq.core.terms import GroupTerms, LeaseTerms, PreemptionTerms, RouteTerms, SiteTerms, Standing
from anyq.core.vms import CloudTerms
from anyq.errors import InputError
from anyq.matching.ads import CHECKER
from anyq.policy import guarantees, plugins
from anyq.pools.adapter import Adapter
from anyq.units import show_amount, show_seconds

_PLAIN_TERMS = ("max_jobs", "backlog", "account", "mode", "max_pilots", "pilot_cpus", "pilot_nodes")


def pool_terms(config: Config, name: str, adapter: Adapter | None) -> PoolTerms:
    pool: PoolConfig = config.pools[name]
    terms = PoolTerms(name=name, kind=pool.kind, software=tuple(pool.software), is_away=pool.is_away)
    terms = replace(terms, containers=None if pool.containers is None else tuple(pool.containers))
    if isinstance(pool, CloudConfig):
        return replace(
            terms,
            shares_software=pool.shares_software,
            is_dedicated=guarantees.can_keep(pool),
            mode="pilot",
            pilot_time_s=pool.pilot_time,
            pilot_idle_s=pool.idle_timeout,
            cloud=_cloud(pool),
        )
    if isinstance(pool, BatchConfig | AgentsConfig):
        terms = replace(terms, shares_software=pool.shares_software or not pool.is_away, spans_nodes=True)
    if isinstance(pool, PeerPoolConfig):
        terms = replace(terms, is_peer=True, kind=pool.system or pool.kind)
    if not isinstance(pool, BatchConfig) or adapter is None:
        return terms
    return replace(
        terms,
        forwards=True,
        is_dedicated=pool.dedicated,
        spans_nodes=adapter.spans_nodes,
        has_queues=adapter.has_queues,
        accounts={group: each.accounts[name] for group, each in config.groups.items() if name in each.accounts},
        budget_core_s=None if pool.budget_core_hours is None else pool.budget_core_hours * 3600,
        pilot_time_s=pool.pilot_time,
        pilot_idle_s=pool.pilot_idle,
        **{key: getattr(pool, key) for key in _PLAIN_TERMS},
    )


def _cloud(pool: CloudConfig) -> CloudTerms:
    return CloudTerms(
        needs_opt_in=pool.needs_opt_in,
        has_image=pool.image is not None,
        max_instances=pool.max_instances,
        cpus=pool.cpus,
        memory_mib=pool.memory and int(pool.memory),
        prices=pool.prices,
        budget=pool.spending_cap,
        period=pool.budget_period,
        outage_s=float(pool.budget_outage),
        boot_s=pool.boot_timeout,
        max_time_s=pool.max_time,
        burst_after_s=pool.burst_after,
        group=pool.group,
    )


def _leases(config: Config, groups: dict[str, GroupTerms]) -> LeaseTerms:
    """What is not stated is made to fit in the shortest reclaim time."""
    stated, usual = config.leases, LeaseTerms()
    reclaim_s = min((each.reclaim_s for each in groups.values() if each.reclaim_s), default=math.inf)
    room_s = max(0, reclaim_s - config.preemption.min_run)
    save_s = min(usual.save_s, room_s / 4, max(0, room_s - (stated.notice or 0)))
    save_s = save_s if stated.save_time is None else stated.save_time
    notice_s = min(usual.notice_s, stated.term / 2, max(0, room_s - save_s)) if stated.notice is None else stated.notice
    if notice_s + save_s > room_s + 1e-6:
        raise InputError(
            f"leases: notice, save_time and preemption.min_run let a borrowed VM stay for longer than "
            f"{show_seconds(reclaim_s)}, within which a group must have its allocation back"
        )
    return LeaseTerms(term_s=stated.term, notice_s=notice_s, save_s=save_s, has_hook=bool(stated.hook))


def site_terms(config: Config) -> SiteTerms:
    stated, rules = config.preemption, plugins.load(config.policy.rules, config.policy.options)
    groups = {name: _group(config, name) for name in config.groups}
    preemption = PreemptionTerms(
        grounds=frozenset(stated.by),
        has_expression=stated.when is not None,
        min_run_s=stated.min_run,
        signal=_signal(stated.signal),
        grace_s=stated.grace,
        suspends=stated.action == "suspend",
    )
    users = {name: _user(each) for name, each in config.users.items()}
    users |= {CHECKER: Standing()} if "*" in users else {}
    queues = {name: Standing(limits=each.limits.amounts()) for name, each in config.queues.items()}
    has_limits = any(each.limits for each in (*groups.values(), *users.values(), *queues.values()))
    routes = {name: _route(config, name) for name in config.routes}
    has_limits |= any(each.limits or each.max_idle is not None for each in routes.values())
    for name, pool in config.pools.items():
        if isinstance(pool, CloudConfig):
            has_limits |= pool.spending_cap is not None
            if pool.group is not None and pool.group not in groups:
                raise InputError(f"pools.{name}.group: there is no group {pool.group!r}")
    terms = SiteTerms(
        groups=groups,
        users=users,
        queues=queues,
        routes=routes,
        half_life_s=config.policy.half_life,
        preemption=preemption,
        leases=_leases(config, groups),
        max_draining=config.drain.max_nodes,
        keep_s=config.drain.keep,
        rules=rules,
        evicts=bool(stated.by or stated.when or rules.overrides("may_evict"))
        or any(each.whole_node_evicts != "nothing" for each in groups.values()),
        restrains=has_limits or any(each.reclaim_s for each in groups.values()),
    )
    guarantees.check_terms(config, terms)
    return terms


def _user(user: UserConfig) -> Standing:
    return Standing(weight=user.weight or 1, priority=user.priority or 0, limits=user.limits.amounts())


def _route(config: Config, name: str) -> RouteTerms:
    route = config.routes[name]
    for pool in route.pools:
        if config.pools and pool not in config.pools:
            raise InputError(f"routes.{name}.pools: there is no pool {pool!r}; the pools are {', '.join(config.pools)}")
    return RouteTerms(limits={} if route.max_running is None else {"tasks": route.max_running}, max_idle=route.max_idle)


def _group(config: Config, name: str) -> GroupTerms:
    group = config.groups[name]
    for pool in group.accounts:
        if config.pools and not isinstance(config.pools.get(pool), BatchConfig):
            raise InputError(f"groups.{name}.accounts.{pool}: there is no batch pool of that name")
    allocation, parent = _allocation(config, name), config.groups.get(name.rpartition(".")[0])
    is_inherited = parent is not None and parent.reclaim == group.reclaim
    if group.reclaim and not is_inherited and not any(allocation.values()):
        raise InputError(f"groups.{name}.reclaim: the group has no allocation to get back; give it one, or remove this")
    return GroupTerms(
        weight=group.weight or 1,
        priority=group.priority or 0,
        limits=group.limits.amounts(),
        allocation=allocation,
        reclaim_s=(group.reclaim or config.policy.reclaim) if any(allocation.values()) else None,
        whole_node_evicts=group.whole_node_evicts,
    )


def _allocation(config: Config, name: str) -> dict[str, int]:
    """Of a resource that a parent does not name, it has what its subgroups have together."""
    stated, beneath = config.groups[name].allocation.amounts(), dict[str, int]()
    for child in [each for each in config.groups if each.rpartition(".")[0] == name]:
        for resource, amount in _allocation(config, child).items():
            beneath[resource] = beneath.get(resource, 0) + amount
    for resource, amount in beneath.items():
        if amount > stated.get(resource, amount):
            key = f"groups.{name}.allocation.{resource.removesuffix('_mib')}"
            own, theirs = (show_amount(resource, each) for each in (stated[resource], amount))
            raise InputError(f"{key}: it is {own}, and its subgroups' allocations add up to {theirs}")
    return beneath | stated


def _signal(stated: str | int) -> int:
    name = f"SIG{str(stated).upper().removeprefix('SIG')}"
    number = int(stated) if str(stated).isdecimal() else int(signal.Signals.__members__.get(name, 0))
    if not 1 <= number <= 64 or number in (signal.SIGSTOP, signal.SIGTSTP):
        raise InputError(f'preemption.signal: {stated!r} cannot give notice; write it like "TERM" or "USR1"')
    return number
