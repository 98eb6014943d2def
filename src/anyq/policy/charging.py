"""Which group and queue a job is charged to, and the time limit that they give it."""

from msgspec.structs import replace

from anyq.config import Config
from anyq.config.policy import Limits
from anyq.core.model import Demand
from anyq.errors import InputError
from anyq.units import show_amount, show_seconds


def group_of_account(config: Config, account: str, pool: str | None = None) -> str | None:
    """The highest group that has it, since subgroups share their parent's."""
    for name, group in config.groups.items():
        if account in [each for where, each in group.accounts.items() if pool in (None, where)]:
            return name
    return None


def _is_member(config: Config, group: str, user: str) -> bool:
    users = config.groups[group].users
    return users is None or user in users or "*" in users


def home_group(config: Config, user: str) -> str:
    """The first that lists the user by name, or else the first that lists everyone."""
    for name in (user, "*"):
        if listing := [group for group, each in config.groups.items() if name in (each.users or ())]:
            return listing[0]
    return ""


def choose_group(config: Config, demand: Demand) -> str:
    if not demand.group:
        account = demand.account or ""
        meant = (account, account.removeprefix("group_"), group_of_account(config, account))
        known = (each for each in meant if each in config.groups and _is_member(config, each, demand.owner))
        return next(known, None) or home_group(config, demand.owner)
    if demand.group not in config.groups:
        known_groups = f"the groups are {', '.join(config.groups)}" if config.groups else "none is configured"
        raise InputError(f"there is no group {demand.group!r}; {known_groups}")
    if not _is_member(config, demand.group, demand.owner):
        raise InputError(f"{demand.owner} is not one of the users of group {demand.group}")
    return demand.group


def charged(config: Config, demand: Demand, group: str) -> Demand:
    """Refuses a task that its limits could never let run."""
    queue = next((each for each in demand.queues if each in config.queues), None)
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


def _limits(config: Config, user: str, group: str, queue: str | None) -> list[tuple[str, Limits]]:
    found = [
        (f"group {name}", each.limits) for name, each in config.groups.items() if f"{group}.".startswith(f"{name}.")
    ]
    everyone, own = (config.users[each].limits if each in config.users else Limits() for each in ("*", user))
    stated = {name: getattr(own, name) for name in Limits.__struct_fields__ if getattr(own, name) is not None}
    found.append((f"user {user}", replace(everyone, **stated)))
    return found + ([(f"queue {queue}", config.queues[queue].limits)] if queue else [])
