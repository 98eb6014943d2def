"""As whom a peer's user works here, and the marks that such work carries."""

from anyq.config.peers import PeerConfig
from anyq.core.model import PEER, Demand
from anyq.errors import ForbiddenError
from anyq.policy import charging
from anyq.server import rights, unix_accounts
from anyq.server.signin.person import Person
from anyq.server.site import Site


def peer_of(demand: Demand) -> str | None:
    """No Unix group, and no issuer's organisation, has a colon in its name."""
    return demand.organisation.removeprefix(PEER) if demand.organisation.startswith(PEER) else None


def _onward_mark(organisation: str, pool: str) -> str:
    return f"{organisation}:to:{pool}"


def goes_on_to(demand: Demand, pool: str) -> bool:
    """Whether it is a peer's job whose gate and files are in that pool."""
    return peer_of(demand) is not None and _onward_mark(demand.organisation, pool) in demand.memberships


async def person_for(site: Site, peer: str, user: str, onward: str | None = None) -> Person:
    """Raises ForbiddenError unless the peer's mapping gives `user` an ordinary account."""
    terms = site.config.peers[peer]
    account = await unix_accounts.fresh(terms.rename.get(user, user))
    if account is None or not _is_mapped(terms, user, account):
        raise ForbiddenError(f"it has no account for {user}; its administrator can add one under [peers.{peer}]")
    is_ordinary = (
        rights.may_own_jobs(site.config, account.name) if site.engine.is_shared else account.name == site.owner
    )
    if account.uid == 0 or not is_ordinary:
        raise ForbiddenError(f"it maps {user} to {account.name}, which cannot own a peer's jobs there")
    marks = [PEER + peer, *([_onward_mark(PEER + peer, onward)] if onward else [])]
    return Person(user=account.name, how=f"peer {peer}", organisation=marks[0], memberships=(*marks, *account.groups))


def _is_mapped(terms: PeerConfig, user: str, account: unix_accounts.Account) -> bool:
    if user in terms.rename or user in terms.users:
        return True
    is_taken = account.name in terms.rename.values()  # By somebody else, of whom this is only a namesake.
    return not is_taken and not {"*", *charging.names_of(user, account.groups)}.isdisjoint(terms.users)
