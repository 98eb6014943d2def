"""Whether allocations can be had back within the time that the configuration promises."""

from anyq.config import BatchConfig, Config, PoolConfig
from anyq.config.clouds import CloudConfig
from anyq.core import fit
from anyq.core.accounts import RESOURCES
from anyq.core.state import State
from anyq.core.terms import SiteTerms
from anyq.errors import InputError
from anyq.units import show_amount, show_seconds

_DEDICATED = (
    "set `dedicated = true` for a batch pool or cloud if all its work comes through anyq or the groups' accounts"
)


def can_keep(pool: PoolConfig) -> bool:
    if isinstance(pool, CloudConfig):
        return not pool.needs_opt_in if pool.dedicated is None else pool.dedicated
    return not isinstance(pool, BatchConfig) or pool.dedicated


def check_terms(config: Config, terms: SiteTerms) -> None:
    """All that can be told without knowing the pools' sizes."""
    preemption = terms.preemption
    for name, group in terms.groups.items():
        if group.reclaim_s is None:
            continue
        key = f"groups.{name}.reclaim" if config.groups[name].reclaim else "policy.reclaim"
        slowest_s = preemption.min_run_s + preemption.grace_s * (not preemption.suspends)
        if config.pools and not any(map(can_keep, config.pools.values())):
            raise InputError(
                f"{key}: no pool can keep this guarantee, since anyq does not decide who runs there; {_DEDICATED}"
            )
        if not terms.rules.keeps_shares:
            raise InputError(f"{key}: the rules {config.policy.rules!r} take no account of allocations")
        if "allocation" in preemption.grounds and slowest_s > group.reclaim_s:
            raise InputError(
                f"{key}: it is {show_seconds(group.reclaim_s)}, but preemption.min_run and preemption.grace "
                f"let a borrower stay for {show_seconds(slowest_s)}"
            )
        if preemption.suspends and group.allocation.keys() - {"cpus"}:
            raise InputError(f'{key}: a suspended task keeps its memory and GPUs; use preemption.action = "requeue"')
        for resource, amount in group.allocation.items():
            if amount > group.limits.get(resource, amount):
                raise InputError(f"groups.{name}.limits: it is below the allocation that {key} guarantees")


def shortfalls(state: State) -> list[str]:
    """Guarantees that the pools, as they are now, are too small for."""
    books, found = state.books, []
    fit.overview(state)
    for each in books.guaranteed:
        promised = books.guaranteed_in_all(each)
        if promised > books.capacity[each]:
            shared = [pool.name for pool in (*state.batch_pools, *state.clouds) if not pool.terms.is_dedicated]
            found.append(
                f"the groups are guaranteed {show_amount(RESOURCES[each], promised)}, and the pools that can keep "
                f"a guarantee have {show_amount(RESOURCES[each], books.capacity[each])}"
                + (f"; {', '.join(shared)} cannot ({_DEDICATED})" if shared else "")
            )
    for pool in state.batch_pools if books.horizons else ():
        longest_s = max((kind.max_time_s or float("inf") for kind in pool.classes), default=0)
        if pool.keeps_guarantees and pool.terms.accounts and longest_s > books.horizons[0]:
            limit = "has no time limit" if longest_s == float("inf") else f"allows {show_seconds(longest_s)}"
            found.append(
                f"allocations must come back within {show_seconds(books.horizons[0])}, but pool {pool.name} {limit} "
                "for what groups run there directly"
            )
    return found
