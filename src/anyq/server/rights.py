"""What a user, a group's manager and an administrator may do with a job."""

from anyq.config import Config
from anyq.core.model import Demand, Job
from anyq.errors import ForbiddenError
from anyq.policy import charging
from anyq.server import unix_accounts
from anyq.server.signin.person import Person

# None of these changes what runs, or where its output goes.
EDITABLE_BY_OTHERS = frozenset(("priority", "nice", "throttle", "request", "pools", "queues"))
_IDENTIFYING = ("user", "acctgroup", "acctgroupuser", "accountinggroup", "osuser", "ntdomain")
_IDENTIFYING_PREFIXES = ("x509userproxy", "authtoken", "orig_authtoken")


def managed_groups(config: Config, person: Person) -> list[str]:
    """With their subgroups."""
    names = charging.names_of(person.user, person.memberships)
    own = [f"{name}." for name, group in config.groups.items() if not names.isdisjoint(group.managers)]
    return [name for name in config.groups if f"{name}.".startswith(tuple(own))]


def owns(config: Config, person: Person, job: Job) -> bool:
    return not config.server.shared or job.owner == person.user


def oversees(config: Config, person: Person, job: Job) -> bool:
    return owns(config, person, job) or person.is_administrator or job.group in managed_groups(config, person)


def require(config: Config, person: Person, job: Job, only_owner: bool = False) -> None:
    if not (owns if only_owner else oversees)(config, person, job):
        raise ForbiddenError(f"{'job' if job.id > 0 else 'lease'} {abs(job.id)} is not yours")


def may_own_jobs(config: Config, user: str) -> bool:
    account = unix_accounts.last_known(user)
    return not config.server.shared or bool(account and unix_accounts.may_own_jobs(account, config.server.min_uid))


def check_demand(config: Config, demand: Demand) -> None:
    """As its owner has stated it, before any route."""
    if not config.server.shared:
        return
    if not may_own_jobs(config, demand.runs_as):
        raise ForbiddenError(f"{demand.runs_as} is a system account, and cannot own jobs here; use an ordinary one")
    for name in demand.attributes:
        if name.lower() in _IDENTIFYING or name.lower().startswith(_IDENTIFYING_PREFIXES):
            raise ForbiddenError(
                f"the attribute {name} says whose a job is, and cannot be set; --group chooses a group"
            )
    charging.check_account(config, demand)
