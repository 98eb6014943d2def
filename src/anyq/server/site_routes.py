"""The routes about pools, groups, credentials and the server itself."""

from typing import Annotated, Any

import msgspec
from litestar import get, post, put
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery, QueryParameter

from anyq.core.model import Demand
from anyq.errors import InputError
from anyq.policy import guarantees
from anyq.server import accounting, census, maintenance, wallet
from anyq.server import site_answers as answers
from anyq.server.desk import Desk
from anyq.server.residence import Residence
from anyq.server.views import Views
from anyq.server.web import AnyRequest, Reply, body, long_reply, note, reply
from anyq.spec import Credential

Moment = Annotated[float, QueryParameter(ge=0, le=2**40, description="Seconds since 1970.")]
Attributes = Annotated[list[str] | None, QueryParameter(description="Only these of each ClassAd.")]


class Move(msgspec.Struct):
    pool: str
    time_s: Annotated[int, msgspec.Meta(ge=10, le=2**31)]


class Invitee(msgspec.Struct):
    pool: str | None = None
    relay: bool = False


def routes(desk: Desk, views: Views, residence: Residence) -> list[HTTPRouteHandler]:
    engine, site = desk.engine, desk.site

    @get("/pools", opt={"scope": "read", "gives": list[answers.Pool]})
    async def list_pools() -> Reply:
        """List the pools."""
        return reply(await views.pools())

    @get("/nodes", opt={"scope": "read", "gives": list[answers.NodeClass]})
    async def list_node_classes(pool: FromQuery[str | None] = None, attributes: Attributes = None) -> Reply:
        """List the classes of nodes that are alike."""
        await site.refresh()
        return await long_reply(census.nodes(engine.state, site, pool, attributes))

    @get("/shares", opt={"scope": "read", "gives": list[answers.Share]})
    async def list_shares(request: AnyRequest) -> Reply:
        """List what groups and users hold, against their allocations and limits."""
        await site.refresh()
        return await long_reply(await accounting.shares(engine.state, site.config, request.user.user))

    @get("/usage", opt={"scope": "read", "gives": list[answers.Use]})
    async def sum_usage(by: FromQuery[list[accounting.Column]], since: Moment = 0, until: Moment = 2**40) -> Reply:
        """Sum what has been used, in whole hours."""
        return reply(await accounting.used(engine, by, since, until))

    @get("/history", opt={"scope": "read", "gives": answers.History})
    async def list_history(
        request: AnyRequest, after: Annotated[int, QueryParameter(ge=0, le=2**40)] = 0, since: Moment = 0
    ) -> Reply:
        """List the attempts that ran their course: your own, or all if you are an administrator."""
        page = await accounting.history(engine, after, since)
        if not request.user.is_administrator:
            page["tasks"] = [each for each in page["tasks"] if each.get("user") == request.user.user]
        return reply(page)

    @get("/guarantees", opt={"scope": "read", "gives": list[str]})
    async def list_shortfalls() -> Reply:
        """List the guarantees that the pools are too small for."""
        await site.refresh()
        return reply(guarantees.shortfalls(engine.state))

    @get("/drains", opt={"scope": "read", "gives": list[answers.Drain]})
    async def list_drains() -> Reply:
        """List the nodes that are drained, or will be."""
        return reply(maintenance.listing(engine.state))

    @post("/drains", opt={"scope": "administer", "takes": maintenance.DrainWish, "gives": list[answers.Drain]})
    async def drain_nodes(request: AnyRequest) -> Reply:
        """Drain nodes, or undo that."""
        wish = await body(request, maintenance.DrainWish)
        note(request, wish=repr(wish))
        await site.settled()
        return reply(await maintenance.carry_out(engine, wish))

    @get("/server", opt={"scope": "read", "gives": answers.Server})
    async def show_server(request: AnyRequest) -> Reply:
        """Describe the server."""
        return reply(await views.server(request.user))

    @post("/server/reload", opt={"scope": "administer", "gives": list[answers.Pool]})
    async def reload_configuration() -> Reply:
        """Put anyq.toml in force. If it has an error, the running configuration stays."""
        await site.reload()
        return reply(await views.pools())

    @post("/server/stop", opt={"scope": "administer", "gives": answers.Server})
    async def stop_server(request: AnyRequest, hand_over: FromQuery[bool] = False) -> Reply:
        """Stop the server. Tasks that are running go on."""
        if not hand_over:
            await residence.move_out()
        view = await views.server(request.user)
        engine.has_successor = hand_over
        engine.stopping.set()
        return reply(view)

    @post("/server/residence", opt={"scope": "administer", "takes": Move, "gives": answers.Moved})
    async def move_server(request: AnyRequest) -> Reply:
        """Make a personal server a batch job that renews itself."""
        wish = await body(request, Move)
        return reply({"native_id": await residence.move_in(wish.pool, wish.time_s)})

    @get("/pools/{pool:str}/login", opt={"scope": "administer", "gives": answers.Login})
    async def show_login(pool: FromPath[str]) -> Reply:
        """Give the command with which a person opens a pool's SSH connection."""
        return reply(site.login(pool))

    @post("/invitations", opt={"scope": "administer", "takes": Invitee, "gives": dict[str, Any]})
    async def invite_agent(request: AnyRequest) -> Reply:
        """Make the secret with which agents join a pool, or a relay carries them. Only those read its fields."""
        invitee = await body(request, Invitee)
        if invitee.relay and invitee.pool is not None:
            raise InputError("a relay carries the agents of all pools, so it takes no pool")
        return reply(await (site.door.relay_invitation() if invitee.relay else site.invitation(invitee.pool)))

    @get("/credentials", opt={"scope": "read", "gives": list[answers.Carried]})
    async def list_credentials(request: AnyRequest) -> Reply:
        """List the credentials that your jobs carry."""
        return reply(desk.keeper.listing(request.user.user))

    @put("/credentials/{kind:str}", opt={"scope": "create", "takes": wallet.Credential, "gives": answers.Warnings})
    async def refresh_credential(request: AnyRequest, kind: FromPath[Credential]) -> Reply:
        """Give the server a fresh credential for your jobs."""
        desk.whose(Demand(), request.user)
        credential = await body(request, wallet.Credential)
        return reply({"warnings": await desk.keeper.put(request.user.user, kind, credential)})

    return [
        *(list_pools, list_node_classes, show_login, invite_agent, list_drains, drain_nodes),
        *(list_shares, sum_usage, list_history, list_shortfalls, list_credentials, refresh_credential),
        *(show_server, reload_configuration, stop_server, move_server),
    ]
