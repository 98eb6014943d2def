"""The routes of the web page: its files, and what only it asks for."""

import time
from pathlib import Path
from typing import Annotated, Any

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery, QueryParameter

from anyq import page
from anyq.errors import NotFoundError
from anyq.policy import guarantees
from anyq.server import accounting, census, maintenance, sights
from anyq.server.engine import Engine
from anyq.server.loops import forever
from anyq.server.samples import Period, Samples
from anyq.server.site import Site
from anyq.server.web import AnyRequest, Reply, reply

Start = Annotated[int, QueryParameter(ge=0, le=2**31)]

_PUBLIC: dict[str, Any] = {"opt": {"is_public": True}, "include_in_schema": False}
_READ: dict[str, Any] = {"opt": {"scope": "read"}, "include_in_schema": False}


def routes(engine: Engine, site: Site) -> list[HTTPRouteHandler]:
    """This also starts the loop that takes samples."""
    files, samples = page.files(), Samples(Path(engine.paths.state, "samples"))
    site.loops.append(forever("samples", lambda: samples.keep(engine)))

    def file(name: str) -> Reply:
        if name not in files:
            raise NotFoundError("the page has no such file")
        return Response(files[name].encode(), media_type=page.media_type(name), headers=page.HEADERS)

    def refresh_soon() -> None:
        """The page asks again in a moment, so it need not wait for idle pools to answer."""
        engine.in_background(site.refresh())

    @get("/", **_PUBLIC)
    async def index() -> Reply:
        return file(page.INDEX)

    @get("/static/{name:str}", **_PUBLIC)
    async def static(name: FromPath[str]) -> Reply:
        return file(name)

    @get("/page/files", **_READ)
    async def every_file() -> Reply:
        return reply(files)

    @get("/page/pools", **_READ)
    async def pools() -> Reply:
        refresh_soon()
        return reply(census.pools(engine.state, site.door.problem))

    @get("/page/classes", **_READ)
    async def classes(pool: FromQuery[str], cursor: Start = 0) -> Reply:
        if (found := engine.state.pools.get(pool)) is None:
            raise NotFoundError(f"there is no pool {pool!r}")
        return reply(sights.classes(engine.state, site, found, cursor))

    @get("/page/groups", **_READ)
    async def groups(request: AnyRequest) -> Reply:
        refresh_soon()
        shares = await accounting.shares(engine.state, site.config, request.user.user)
        return reply({"shares": shares, "shortfalls": guarantees.shortfalls(engine.state)})

    @get("/page/load", **_READ)
    async def load(period: FromQuery[Period], topic: FromQuery[str]) -> Reply:
        return reply(samples.over(period, topic, time.time()))

    @get("/page/pilots", **_READ)
    async def pilots(request: AnyRequest, cursor: Start = 0) -> Reply:
        return reply(sights.pilots(engine.state, site.config, request.user, cursor))

    @get("/page/drains", **_READ)
    async def drains(cursor: Start = 0) -> Reply:
        return reply(sights.paged(maintenance.listing(engine.state), cursor, dict))

    @get("/page/clearings", **_READ)
    async def clearings(cursor: Start = 0) -> Reply:
        return reply(sights.clearings(engine.state, cursor))

    return [index, static, every_file, pools, classes, groups, load, pilots, drains, clearings]
