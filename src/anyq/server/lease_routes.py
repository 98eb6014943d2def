"""The routes under /leases."""

from litestar import delete, get, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from anyq.server.lease_views import Lease
from anyq.server.leases import Leases, LeaseWishes
from anyq.server.web import AnyRequest, Reply, body, reply


def routes(leases: Leases) -> list[HTTPRouteHandler]:
    @post("/leases", opt={"scope": "create", "takes": LeaseWishes, "gives": Lease})
    async def create_lease(request: AnyRequest) -> Reply:
        """Ask for a VM in a cloud, or an allocation in a batch pool."""
        return reply(await leases.create(await body(request, LeaseWishes), request.user))

    @get("/leases", opt={"scope": "read", "gives": list[Lease]})
    async def list_leases(request: AnyRequest) -> Reply:
        """List the leases that the caller holds or oversees."""
        return reply(await leases.listing(request.user))

    @get("/leases/{lease:int}", opt={"scope": "read", "gives": Lease})
    async def show_lease(request: AnyRequest, lease: FromPath[int]) -> Reply:
        """Show one lease."""
        return reply(leases.show(lease, request.user))

    @post("/leases/{lease:int}/renew", opt={"scope": "modify", "gives": Lease})
    async def renew_lease(request: AnyRequest, lease: FromPath[int]) -> Reply:
        """Give a VM's lease a new term, or queue one that has stopped."""
        return reply(await leases.renew(lease, request.user))

    @delete("/leases/{lease:int}", status_code=200, opt={"scope": "cancel", "gives": Lease})
    async def release_lease(request: AnyRequest, lease: FromPath[int]) -> Reply:
        """Give a lease up. A VM is deleted, with its disk."""
        return reply(await leases.release(lease, request.user))

    return [create_lease, list_leases, show_lease, renew_lease, release_lease]
