"""As whom a peer's user works here, and the marks that such work carries."""

from anyq.config.peers import PeerConfig
from anyq.core.model import Demand
from anyq.errors import ForbiddenError
from anyq.policy import charging
from anyq.server import rights, unix_accounts
from anyq.server.signin.person import Person
from anyq.server.site import Site

_MARK, _LEASED = "peer:", ":leased"  # No Unix group, and no issuer's organisation, has a colon in its name.


def peer_of(demand: Demand) -> str | None:
    return demand.organisation.removeprefix(_MARK) if demand.organisation.startswith(_MARK) else None


def is_for_leased_nodes(demand: Demand) -> bool:
    return peer_of(demand) is not None and demand.organisation + _LEASED in demand.memberships


async def person_for(site: Site, peer: str, user: str, is_leased: bool = False) -> Person:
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
    marks = (_MARK + peer, *[_MARK + peer + _LEASED] * is_leased)
    return Person(user=account.name, how=f"peer {peer}", organisation=marks[0], memberships=(*marks, *account.groups))


def _is_mapped(terms: PeerConfig, user: str, account: unix_accounts.Account) -> bool:
    if user in terms.rename or user in terms.users:
        return True
    is_taken = account.name in terms.rename.values()  # By somebody else, of whom this is only a namesake.
    return not is_taken and not {"*", *charging.names_of(user, account.groups)}.isdisjoint(terms.users)
