"""The HTTP routes. Each one only translates between HTTP and the desk or the views."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from litestar import Litestar, Request, Response, get, patch, post
from litestar.exceptions import HTTPException
from litestar.params import FromPath, FromQuery, QueryParameter

from anyq.core.model import TaskState
from anyq.errors import AnyqError, InputError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.server.desk import Desk, Verb
from anyq.server.engine import Engine, log
from anyq.server.site import Site
from anyq.server.views import Views
from anyq.spec import JobSpec, Overrides

Body = TypeVar("Body")
AnyRequest = Request[Any, Any, Any]
Reply = Response[bytes]
Limit = Annotated[int | None, QueryParameter(ge=0, le=2**40)]


def reply(content: object, status: int = 200) -> Reply:
    """The standard library's JSON, here and in `body`, carries file names and variables that are not UTF-8."""
    return Response(json.dumps(content).encode(), status_code=status, media_type="application/json")


async def body(request: AnyRequest, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(json.loads(await request.body()), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the request is malformed: {error}") from error


def create(engine: Engine, site: Site) -> Litestar:
    desk = Desk(engine, site)
    views = Views(engine, site, desk)

    @post("/jobs")
    async def submit(request: AnyRequest) -> Reply:
        return reply(await desk.submit(await body(request, JobSpec)))

    @post("/plans")
    async def plan(request: AnyRequest) -> Reply:
        return reply(await views.plan(await body(request, JobSpec)))

    @get("/jobs")
    async def jobs(states: FromQuery[list[TaskState] | None] = None, finished_limit: Limit = None) -> Reply:
        return reply(await views.jobs(states or [], finished_limit))

    @get("/jobs/{job:int}")
    async def show(
        job: FromPath[int],
        task: FromQuery[int | None] = None,
        limit: Limit = None,
        result: FromQuery[TaskState | None] = None,
    ) -> Reply:
        return reply(await views.show(job, task, limit, result))

    @patch("/jobs/{job:int}")
    async def edit(job: FromPath[int], request: AnyRequest) -> Reply:
        return reply(await desk.edit(job, await body(request, Overrides)))

    @get("/jobs/{job:int}/status")
    async def status(
        job: FromPath[int],
        task: FromQuery[int | None] = None,
        wait_s: Annotated[float, QueryParameter(ge=0, le=3600)] = 0,
        until_change: FromQuery[bool] = False,
    ) -> Reply:
        return reply(await views.wait(job, task, wait_s, until_change))

    @get("/jobs/{job:int}/why")
    async def why(job: FromPath[int], task: FromQuery[int | None] = None) -> Reply:
        return reply(await views.why(job, task))

    @post("/jobs/{job:int}/actions/{verb:str}")
    async def act(
        job: FromPath[int], verb: FromPath[Verb], task: FromQuery[int | None] = None, force: FromQuery[bool] = False
    ) -> Reply:
        return reply(await desk.act(verb, job, task, force))

    @get("/pools")
    async def pools() -> Reply:
        return reply(await views.pools())

    @get("/nodes")
    async def nodes() -> Reply:
        return reply(await views.nodes())

    @get("/server")
    async def server() -> Reply:
        return reply(views.server())

    @post("/server/reload")
    async def reload() -> Reply:
        await site.reload()
        return reply(await views.pools())

    @post("/server/stop")
    async def stop() -> Reply:
        engine.stopping.set()
        return reply(views.server())

    def failure(request: AnyRequest, error: Exception) -> Reply:
        if isinstance(error, AnyqError):
            return reply({"error": str(error)}, error.http_status)
        if isinstance(error, HTTPException):
            return reply({"error": error.detail}, error.status_code)
        log.error("%s failed", request.url.path, exc_info=error)
        return reply({"error": f"the server met an internal error ({error!r}); see {engine.paths.log}"}, 500)

    return Litestar(
        [submit, plan, jobs, show, edit, status, why, act, pools, nodes, server, reload, stop],
        exception_handlers={Exception: failure},
        request_max_body_size=MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
