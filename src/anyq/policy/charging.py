"""Which group and queue a job is charged to, and the time limit that they give it."""

from collections.abc import Iterable

from msgspec.structs import replace

from anyq.config import Config
from anyq.config.policy import Limits
from anyq.core.model import Demand
from anyq.errors import InputError
from anyq.matching.ads import CHECKER
from anyq.units import show_amount, show_seconds

CHECK_TIME_S = 60


def group_of_account(config: Config, account: str, pool: str | None = None) -> str | None:
    """The highest group that has it, since subgroups share their parent's."""
    for name, group in config.groups.items():
        if account in [each for where, each in group.accounts.items() if pool in (None, where)]:
            return name
    return None


def names_of(user: str, memberships: Iterable[str]) -> set[str]:
    """All that a list of users may call somebody."""
    return {user, *(f"@{each}" for each in memberships)}


def _is_member(config: Config, group: str, demand: Demand) -> bool:
    users = config.groups[group].users
    if users is None:  # A parent that is only a heading must not be a way round its subgroups' lists.
        below = [name for name in config.groups if name.rpartition(".")[0] == group]
        if not below:
            return not config.server.shared
        return any(_is_member(config, each, demand) for each in below)
    return "*" in users or not names_of(demand.runs_as, demand.memberships).isdisjoint(users)


def home_group(config: Config, user: str, memberships: Iterable[str] = ()) -> str:
    """The first that lists the user by name, or else by a membership, or else the first that lists everyone."""
    for names in ({user}, names_of(user, memberships), {"*"}):
        if listing := [group for group, each in config.groups.items() if not names.isdisjoint(each.users or ())]:
            return listing[0]
    return ""


def choose_group(config: Config, demand: Demand) -> str:
    if demand.is_for_leased_nodes and demand.group == demand.organisation:
        return demand.group
    if not demand.group:
        account = demand.account or ""
        meant = (account, account.removeprefix("group_"), group_of_account(config, account))
        known = (each for each in meant if each in config.groups and _is_member(config, each, demand))
        return next(known, None) or home_group(config, demand.owner, demand.memberships)
    if demand.group not in config.groups:
        raise InputError(f"there is no group {demand.group!r}; {_choices(config, demand)}")
    if not _is_member(config, demand.group, demand):
        raise InputError(f"{demand.owner} is not in group {demand.group}; {_choices(config, demand)}")
    return demand.group


def check_account(config: Config, demand: Demand) -> None:
    """A native account that is a group's is only for its members."""
    account = (demand.account or "").strip().lower()
    holders = [
        name
        for name, group in config.groups.items()
        if account in map(str.lower, (name, f"group_{name}", *group.accounts.values()))
    ]
    if holders and not any(_is_member(config, each, demand) for each in holders):
        raise InputError(f"the account {demand.account} is that of group {holders[0]}, which {demand.owner} is not in")


def _choices(config: Config, demand: Demand) -> str:
    names = sorted(each for each in config.groups if _is_member(config, each, demand))
    return f"you may use {', '.join(names)}" if names else "there is none that you may use"


def charged(config: Config, demand: Demand, group: str) -> Demand:
    """Refuses a task that its limits could never let run."""
    if demand.is_for_leased_nodes:
        return demand
    queue = demand.queue or next((each for each in demand.queues if each in config.queues), None)
    request, total = demand.request.copy(), demand.total()
    for whose, limits in _limits(config, demand.owner, group, queue):
        if limits.time is not None and demand.request.get("time_s", 0) > limits.time:
            asked = show_seconds(demand.request["time_s"])
            raise InputError(f"it asks for {asked}, and the limit of {whose} is {show_seconds(limits.time)}")
        if limits.time is not None:
            request["time_s"] = min(request.get("time_s", int(limits.time) or 1), int(limits.time) or 1)
        for resource, amount in limits.amounts().items():
            if 0 < amount < total.get(resource, 0):
                asked, most = (show_amount(resource, each) for each in (total[resource], amount))
                raise InputError(f"it needs {asked}, and the limit of {whose} is {most}")
    return replace(demand, group=group, queue=queue, request=request)


def user_limits(config: Config, user: str) -> Limits:
    stated = config.users.get(user) or config.users.get("*")
    return stated.limits if stated else Limits()


def for_check(config: Config, demand: Demand) -> Demand:
    """`anyq check` tries pools, so no limit applies to its job, and that is short enough to borrow anything."""
    (pool,) = demand.pools
    own = [name for name in config.groups if _is_member(config, name, demand)]
    accounts = [config.groups[name].accounts.get(pool) for name in (home_group(config, demand.owner), *own) if name]
    reclaims = [config.policy.reclaim, *(each.reclaim for each in config.groups.values())]
    time_s = min(CHECK_TIME_S, *(max(1, int(each or CHECK_TIME_S)) for each in reclaims))
    account = getattr(config.pools[pool], "account", None) or next(filter(None, accounts), None)
    return replace(demand, owner=CHECKER, checker=demand.owner, account=account, request={"time_s": time_s})


def _limits(config: Config, user: str, group: str, queue: str | None) -> list[tuple[str, Limits]]:
    found = [
        (f"group {name}", each.limits) for name, each in config.groups.items() if f"{group}.".startswith(f"{name}.")
    ]
    found.append((f"user {user}", user_limits(config, user)))
    return found + ([(f"queue {queue}", config.queues[queue].limits)] if queue else [])
