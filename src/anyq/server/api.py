"""The HTTP routes. Each one only translates between HTTP and the desk or the views."""

import base64
import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from litestar import Litestar, Request, Response, delete, get, patch, post
from litestar.exceptions import HTTPException
from litestar.params import FromPath, FromQuery, QueryParameter

from anyq.core.model import TaskState
from anyq.errors import AnyqError, InputError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.policy import guarantees
from anyq.server import accounting, maintenance
from anyq.server.desk import Desk, Verb
from anyq.server.engine import Engine, forever, log
from anyq.server.leases import Leases
from anyq.server.residence import Residence
from anyq.server.site import Site
from anyq.server.views import Views
from anyq.spec import JobSpec, Overrides

Body = TypeVar("Body")
AnyRequest = Request[Any, Any, Any]
Reply = Response[bytes]
Seconds = Annotated[float, QueryParameter(ge=0, le=3600)]
Moment = Annotated[float, QueryParameter(ge=0, le=2**40)]
Limit = Annotated[int | None, QueryParameter(ge=0, le=2**40)]


class Move(msgspec.Struct):
    pool: str
    time_s: Annotated[int, msgspec.Meta(ge=10, le=2**31)]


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
    views, leases, residence = Views(engine, site, desk), Leases(desk), Residence(desk)
    site.loops.append(forever("the server's own job", residence.keep))

    @post("/jobs")
    async def submit(request: AnyRequest, wait_s: Seconds = 0) -> Reply:
        """With `wait_s`, the receipt has the job's `status` once it has ended or that time is up."""
        receipt = await desk.submit(await body(request, JobSpec))
        if wait_s and receipt["can_run"]:
            receipt["status"] = await views.wait(receipt["id"], None, wait_s, until_change=False)
        return reply(receipt)

    @post("/checks")
    async def check(request: AnyRequest) -> Reply:
        """A job that tries one pool. It is in no group, and gets one core for a minute at most."""
        return reply(await desk.submit(await body(request, JobSpec), is_check=True))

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
        wait_s: Seconds = 0,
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

    @get("/shares")
    async def shares() -> Reply:
        await site.refresh()
        return reply(accounting.shares(engine.state, site.config, site.owner))

    @get("/usage")
    async def usage(by: FromQuery[list[accounting.Column]], since: Moment = 0, until: Moment = 2**40) -> Reply:
        return reply(await accounting.used(engine, by, since, until))

    @get("/history")
    async def history(after: Limit = 0, since: Moment = 0) -> Reply:
        return reply(await accounting.history(engine, after or 0, since))

    @get("/guarantees")
    async def broken_guarantees() -> Reply:
        await site.refresh()
        return reply(guarantees.shortfalls(engine.state))

    @get("/drains")
    async def drains() -> Reply:
        return reply(maintenance.listing(engine.state))

    @post("/drains")
    async def drain(request: AnyRequest) -> Reply:
        wish = await body(request, maintenance.Wish)
        await site.settled()
        return reply(await maintenance.carry_out(engine, wish))

    @get("/server")
    async def server() -> Reply:
        return reply(views.server())

    @post("/server/reload")
    async def reload() -> Reply:
        await site.reload()
        return reply(await views.pools())

    @post("/server/stop")
    async def stop(hand_over: FromQuery[bool] = False) -> Reply:
        if not hand_over:
            await residence.move_out()
        engine.stopping.set()
        return reply(views.server())

    @post("/server/residence")
    async def move_in(request: AnyRequest) -> Reply:
        wish = await body(request, Move)
        return reply({"native_id": await residence.move_in(wish.pool, wish.time_s)})

    @get("/jobs/{job:int}/output")
    async def output(
        job: FromPath[int], attempt: FromQuery[int], stream: FromQuery[Literal["stdout", "stderr"]], offset: Limit = 0
    ) -> Reply:
        return reply(base64.b64encode(await views.output(job, attempt, stream, offset or 0)).decode())

    @get("/pools/{pool:str}/login")
    async def login(pool: FromPath[str]) -> Reply:
        return reply(site.login(pool))

    @post("/invitations")
    async def invite(request: AnyRequest) -> Reply:
        return reply(await site.invitation((await body(request, dict[str, str | None])).get("pool")))

    @post("/leases")
    async def create_lease(request: AnyRequest) -> Reply:
        return reply(await leases.create(await body(request, Overrides)))

    @get("/leases")
    async def list_leases() -> Reply:
        return reply(leases.listing())

    @delete("/leases/{lease:int}", status_code=200)
    async def release(lease: FromPath[int]) -> Reply:
        return reply(await leases.release(lease))

    def failure(request: AnyRequest, error: Exception) -> Reply:
        if isinstance(error, AnyqError):
            return reply({"error": str(error)}, error.http_status)
        if isinstance(error, HTTPException):
            return reply({"error": error.detail}, error.status_code)
        log.error("%s failed", request.url.path, exc_info=error)
        return reply({"error": f"the server met an internal error ({error!r}); see {engine.paths.log}"}, 500)

    return Litestar(
        [
            *(submit, check, plan, jobs, show, edit, status, why, act, output, create_lease, list_leases, release),
            *(pools, nodes, login, invite, server, reload, stop, move_in),
            *(shares, usage, history, broken_guarantees, drains, drain),
        ],
        exception_handlers={Exception: failure},
        request_max_body_size=MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
