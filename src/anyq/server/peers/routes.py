"""The routes under /peers."""

from collections import Counter
from typing import Annotated, Any, TypedDict

import msgspec
from litestar import get, post
from litestar.handlers import HTTPRouteHandler

from anyq.config.peers import Depth
from anyq.errors import InputError
from anyq.server import maintenance
from anyq.server.peers.driver import PeerDriver
from anyq.server.peers.reception import Reception
from anyq.server.web import AnyRequest, Reply, body, note, reply

Names = Annotated[list[str], msgspec.Meta(min_length=1)]


class PeerPool(TypedDict):
    """A peer that this server uses, as of its last answer. `load` is the busy part of its cores."""

    name: str
    depth: Depth
    problem: str | None
    cpus: int | None
    free_cpus: int | None
    load: float | None
    queued_tasks: int | None
    queues: list[str]


class AdmittedPeer(TypedDict):
    """A peer that may use this server."""

    name: str
    problem: str | None
    seen_at: float | None
    jobs: int


class LeasedNode(TypedDict):
    node: str
    pool: str
    peer: str
    ends_at: float


class Federation(TypedDict):
    pools: list[PeerPool]
    peers: list[AdmittedPeer]
    leases: list[LeasedNode]


class PeerName(msgspec.Struct):
    peer: str


class NodeLeaseWish(msgspec.Struct):
    peer: str
    nodes: Names
    for_s: Annotated[float, msgspec.Meta(gt=0)]
    pool: str | None = None


class RecallWish(msgspec.Struct):
    nodes: Names
    pool: str | None = None


def routes(reception: Reception) -> list[HTTPRouteHandler]:
    engine, site, loans = reception.engine, reception.site, reception.loans

    def leased() -> list[LeasedNode]:
        return [LeasedNode(node=e.node, pool=e.pool, peer=e.peer, ends_at=e.ends_at) for e in loans.by_host.values()]

    @get("/peers", opt={"scope": "read", "gives": Federation})
    async def list_peers() -> Reply:
        """List the servers that this one uses, those that may use it, and the nodes that are leased to them."""
        await site.settled()
        jobs = Counter(each.peer for each in reception.guests.unfinished().values())
        peers = [
            AdmittedPeer(name=name, problem=site.door.problem, seen_at=reception.seen_at.get(name), jobs=jobs[name])
            for name in site.config.peers
        ]
        pools = [_pool(each) for each in site.drivers.values() if isinstance(each, PeerDriver)]
        return reply(Federation(pools=pools, peers=peers, leases=leased()))

    @post("/peers/invitations", opt={"scope": "administer", "takes": PeerName, "gives": dict[str, Any]})
    async def invite_peer(request: AnyRequest) -> Reply:
        """Give the secret with which a peer uses this server as a pool. Only the peer reads its fields."""
        note(request, peer=(peer := (await body(request, PeerName)).peer))
        return reply(msgspec.to_builtins(await reception.invitation(peer)), headers={"Cache-Control": "no-store"})

    @post("/peers/leases", opt={"scope": "administer", "takes": NodeLeaseWish, "gives": list[LeasedNode]})
    async def lease_nodes(request: AnyRequest) -> Reply:
        """Lease nodes to a peer, or give their lease a new end."""
        wish = await body(request, NodeLeaseWish)
        note(request, wish=repr(wish))
        await site.settled()
        reception.terms_of(wish.peer)
        hosts = maintenance.hosts_of(engine.state, maintenance.DrainWish(wish.nodes, wish.pool))
        loans.grant(wish.peer, hosts, wish.for_s)
        granted = [each for each in leased() if (each["pool"], each["node"]) in hosts]
        await engine.durable()
        return reply(granted)

    @post("/peers/recalls", opt={"scope": "administer", "takes": RecallWish, "gives": list[LeasedNode]})
    async def recall_nodes(request: AnyRequest) -> Reply:
        """End the lease of nodes now. The peer's tasks on them are stopped, and it queues them again."""
        wish = await body(request, RecallWish)
        note(request, wish=repr(wish))
        names = set(wish.nodes)
        ended = [each for each in leased() if names & _names(each) and wish.pool in (None, each["pool"])]
        if unknown := names.difference(*map(_names, ended)):
            raise InputError(f"{min(unknown)} is not leased; `anyq peer list` shows what is")
        reception.take_back([(each["pool"], each["node"]) for each in ended])
        await engine.durable()
        return reply(ended)

    return [list_peers, invite_peer, lease_nodes, recall_nodes]


def _names(lease: LeasedNode) -> set[str]:
    return {lease["node"], lease["node"].partition(".")[0]}


def _pool(driver: PeerDriver) -> PeerPool:
    totals = driver.adapter.report.totals if driver.adapter.report else None
    return PeerPool(
        name=driver.name,
        depth=driver.config.depth,
        problem=driver.pool.problem,
        cpus=totals.cpus if totals else None,
        free_cpus=totals.free_cpus if totals else None,
        load=totals.busy_cpus / totals.cpus if totals and totals.cpus else None,
        queued_tasks=totals.queued_tasks if totals else None,
        queues=driver.adapter.queues,
    )
