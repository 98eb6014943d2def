"""Where a peer's jobs go: to pools of this server, or on to one of its own peers.

The gate and files of a job lie where it runs, and a peer's pool has one place for them. So a view leads one way only.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from anyq.core.state import Pool
from anyq.errors import AnyqError, InputError
from anyq.pools.adapter import JobRefused, PoolFull, PoolUnreachable
from anyq.server.misfits import listed
from anyq.server.peers.driver import PeerDriver
from anyq.server.peers.messages import View
from anyq.server.site import Site


class Way(NamedTuple):
    pools: list[Pool]
    onward: PeerDriver | None = None  # That of the one pool, if it is a peer.


def leads_to(site: Site, queue: str | None, pool: Pool) -> bool:
    """Whether routes may send a job of the queue there."""
    routes = [each for each in site.config.routes.values() if queue in each.named_queues()]
    return not routes or any(each.refuse is None and pool.name in (each.pools or [pool.name]) for each in routes)


def _candidates(site: Site, queue: str | None, system: str | None) -> tuple[list[Pool], list[str]]:
    """Our own pools in which a peer's jobs can find their depot, so no cloud and none behind SSH; and our peers."""
    pools = site.engine.state.public_pools()
    pools = [each for each in pools if system in (None, each.terms.kind) and leads_to(site, queue, each)]
    own = [each for each in pools if not each.terms.cloud and not (each.terms.forwards and each.terms.is_away)]
    return own, [each.name for each in pools if each.terms.is_peer]


def way_of(site: Site, peer: str, view: View) -> Way:
    own, peers = _candidates(site, view.queue, view.system)
    if own or view.is_leased:
        return Way(own)
    if not peers:
        which = f"{view.system} " * bool(view.system) + "pool" + f" for its queue {view.queue}" * bool(view.queue)
        raise AnyqError(f"it has no {which} that a peer's jobs can use")
    for driver in [site.drivers[each] for each in site.config.peers[peer].onward if each in peers]:
        assert isinstance(driver, PeerDriver)
        if view.depth == "classes" and driver.config.depth != "classes":
            raise AnyqError(f'it has no ads of the nodes of its peer {driver.name}; set depth = "totals" here')
        return Way([driver.pool], driver)
    raise AnyqError(
        f"it would pass such jobs on to its own peer {listed(peers)}; "
        f'its administrator can allow that with onward = ["{peers[0]}"] under [peers.{peer}]'
    )


def onward_queues(site: Site, view: View) -> list[str]:
    """Those that lead to peers alone."""
    candidates = {name: _candidates(site, name, view.system) for name in site.config.queues}
    return [name for name, (own, peers) in candidates.items() if peers and not own]


@contextlib.contextmanager
def speaking_for(driver: PeerDriver) -> Iterator[None]:
    """What the next server says, as our own answer."""
    try:
        yield
    except JobRefused as error:
        raise InputError(f"its peer {driver.name}: {error}") from error
    except (PoolFull, PoolUnreachable) as error:
        raise AnyqError(f"its peer {driver.name}: {error}") from error
