"""Nodes in groups of like ones, as the availability view and peers are shown them."""

from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import replace

from anyq.core.capacity import Node
from anyq.core.model import host_name
from anyq.core.state import Pool, State
from anyq.matching import ads
from anyq.nodes import Ad, NodeClass
from anyq.server.site import Site
from anyq.server.slicing import lots_of, sliced

NODES_AT_ONCE = 100
# Like machines never report quite the same. Those whose amounts agree in so many bits are grouped.
_COMPARED_BITS = {"memory_mib": 6, "disk_mib": 3}


class Group(Struct):
    kind: NodeClass  # With the least that its nodes have, the whole ad of the first, and each host's differences.
    nodes: list[Node]


def nodes_of(state: State, pool: Pool) -> list[Node]:
    return [state.nodes[row] for row in pool.rows.tolist()]


async def grouped(site: Site, pool: Pool, nodes: list[Node]) -> AsyncIterator[Group]:
    """A batch pool's classes stay as they are. Each agent is a class of its own, so like ones are joined."""
    if (config := site.config.pools.get(pool.name)) is None:
        return
    site_ad, alike = config.site_ad(), dict[object, list[Node]]()
    async for node in sliced(nodes):
        alike.setdefault(node.kind.name if pool.terms.forwards else _likeness(node.kind, site_ad), []).append(node)
    async for members in sliced(alike.values()):
        first, hosts = members[0].kind, dict[str, Ad]()
        least = {name: min(each.kind.capacity[name] for each in members) for name in first.capacity}
        # Ads are amended in place, and the differences must be from what is shown.
        like = replace(first, ad=dict(first.ad), capacity=least)
        shared = site.assessor.class_ad(pool.name, like)
        async for lot in lots_of(members, NODES_AT_ONCE):
            columns = ads.node_names(like, [first.name, *(each.name for each in lot)], site_ad)
            columns |= {} if pool.terms.forwards else ads.varying([like, *(each.kind for each in lot)], site_ad)
            for place, node in enumerate(lot, 1):
                own = {name: texts[place] for name, texts in columns.items() if texts[place] != shared.get(name)}
                stated = ads.own_ad(node.kind, node.name, site_ad, config.requirements)
                hosts[host_name(node.name)] = ads.overlay(own, stated) if stated else own
        yield Group(replace(like, name=host_name(first.name), ad=shared, nodes=hosts), members)


def leading_bits(amount: int, bits: int) -> int:
    """The amount, rounded down to so many."""
    dropped = max(0, amount.bit_length() - bits)
    return amount >> dropped << dropped


def _likeness(kind: NodeClass, site_ad: Ad) -> object:
    rounded = {name: leading_bits(kind.capacity.get(name, 0), bits) for name, bits in _COMPARED_BITS.items()}
    return ads.likeness(replace(kind, capacity=kind.capacity | rounded), site_ad)
