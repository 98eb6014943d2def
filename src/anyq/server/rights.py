"""What a user, a group's manager and an administrator may do with a job."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from anyq.config import Config
from anyq.core.model import PEER, Demand, Job
from anyq.errors import ForbiddenError
from anyq.policy import charging
from anyq.server import unix_accounts
from anyq.server.signin.person import Person

# None of these changes what runs, or where its output goes.
EDITABLE_BY_OTHERS = frozenset(("priority", "nice", "throttle", "request", "pools", "queues"))
_IDENTIFYING = ("user", "acctgroup", "acctgroupuser", "accountinggroup", "osuser", "ntdomain")
_IDENTIFYING_PREFIXES = ("x509userproxy", "authtoken", "orig_authtoken")
_CHARGING = {
    "slurm": re.compile(r"(^|\s)(-[A-Za-z]*A|--acco)"),
    "htcondor": re.compile(r"accounting_?group|acctgroup", re.IGNORECASE),
    "other": re.compile(r"(^|\s)-[APG]|group_list|Account_Name"),
}


def managed_groups(config: Config, person: Person) -> list[str]:
    """With their subgroups."""
    names = charging.names_of(person.user, person.memberships)
    own = [f"{name}." for name, group in config.groups.items() if not names.isdisjoint(group.managers)]
    return [name for name in config.groups if f"{name}.".startswith(tuple(own))]


class Sight(NamedTuple):
    """Whose jobs and leases a listing shows."""

    user: str | None  # None: everybody's.
    groups: frozenset[str]

    def covers(self, owner: str, group: str) -> bool:
        return self.user in (None, owner) or group in self.groups


def sight(config: Config, person: Person, of_others: bool) -> Sight:
    """With `of_others`, also what the person oversees."""
    if not config.server.shared or (of_others and person.is_administrator):
        return Sight(None, frozenset())
    return Sight(person.user, frozenset(managed_groups(config, person) if of_others else ()))


def owns(config: Config, person: Person, job: Job) -> bool:
    return not config.server.shared or job.owner == person.user


def oversees(config: Config, person: Person, job: Job) -> bool:
    return owns(config, person, job) or is_overseer(config, person, job)


def is_overseer(config: Config, person: Person, job: Job) -> bool:
    return person.is_administrator or job.group in managed_groups(config, person)


def require(config: Config, person: Person, job: Job, only_owner: bool = False) -> None:
    if not (owns if only_owner else oversees)(config, person, job):
        raise ForbiddenError(f"{'job' if job.id > 0 else 'lease'} {abs(job.id)} is not yours")


def may_own_jobs(config: Config, user: str) -> bool:
    if not config.server.shared:
        return True
    account = unix_accounts.last_known(user)
    if account is None or not unix_accounts.may_own_jobs(account, config.server.min_uid):
        return False
    return not {"*", *charging.names_of(user, account.groups)}.isdisjoint(config.server.users)


async def owner_now(demand: Demand) -> Person:
    await unix_accounts.fresh(demand.runs_as)
    return Person(user=demand.runs_as, how="", organisation=demand.organisation, memberships=_memberships_now(demand))


def _memberships_now(demand: Demand) -> tuple[str, ...]:
    """With today's Unix groups. Those of a token, which are paths, and a peer's marks cannot be asked for again."""
    account = unix_accounts.last_known(demand.runs_as)
    asserted = [name for name in demand.memberships if name.startswith(("/", PEER))]
    return (*asserted, *(account.groups if account else ()))


def check_eligible(config: Config, demand: Demand) -> None:
    """That the owner of a stored job or lease may still run it."""
    _check_admitted(config, demand.runs_as)
    peer = demand.organisation.removeprefix(PEER)
    if demand.organisation.startswith(PEER) and peer not in config.peers:
        raise ForbiddenError(f"{peer} is no longer a peer")
    if demand.group:
        charging.choose_group(config, replace(demand, memberships=list(_memberships_now(demand))))


async def require_eligible(config: Config, demand: Demand) -> None:
    """The same on a shared server only, and with the owner's Unix groups of today."""
    if config.server.shared:
        await unix_accounts.fresh(demand.runs_as)
        check_eligible(config, demand)


def _check_admitted(config: Config, user: str) -> None:
    if not may_own_jobs(config, user):
        admitted = ", ".join(config.server.users)
        raise ForbiddenError(f"{user} cannot own jobs here; that takes an ordinary account among {admitted}")


def check_demand(config: Config, demand: Demand) -> None:
    """As its owner has stated it, before any route."""
    if not config.server.shared:
        return
    _check_admitted(config, demand.runs_as)
    for name in demand.attributes:
        if name.lower() in _IDENTIFYING or name.lower().startswith(_IDENTIFYING_PREFIXES):
            raise ForbiddenError(
                f"the attribute {name} says whose a job is, and cannot be set; --group chooses a group"
            )
    for kind, lines in demand.native.items():
        for line in lines:
            if _CHARGING.get(kind, _CHARGING["other"]).search(re.sub(r"""["'\\]""", "", line)):
                raise ForbiddenError(f"the native option {line!r} says who is charged; use --account or --group")
    charging.check_account(config, demand)
