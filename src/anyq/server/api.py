"""The HTTP routes. Each one only translates between HTTP and the desk or the views."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from litestar import Litestar, delete, get, patch, post, put
from litestar.exceptions import HTTPException
from litestar.params import FromPath, FromQuery, QueryParameter

from anyq.core.model import Demand, TaskState
from anyq.errors import AnyqError, ForbiddenError, SignInError, TooManyRequestsError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.matching.matcher import ExpressionTooCostly
from anyq.policy import guarantees
from anyq.server import accounting, maintenance, rights, upkeep, wallet
from anyq.server.audit import Audited
from anyq.server.desk import Desk, Verb
from anyq.server.engine import Engine, forever, log
from anyq.server.guard import BURST_S, Guard, require_scope
from anyq.server.leases import Leases
from anyq.server.residence import Residence
from anyq.server.site import Site
from anyq.server.views import Views
from anyq.server.web import AnyRequest, Reply, body, note, reply
from anyq.spec import Credential, JobSpec, Overrides

READ, CREATE, MODIFY, CANCEL, ADMINISTER = (
    {"scope": each} for each in ("read", "create", "modify", "cancel", "administer")
)
Seconds = Annotated[float, QueryParameter(ge=0, le=3600)]
Moment = Annotated[float, QueryParameter(ge=0, le=2**40)]
Limit = Annotated[int | None, QueryParameter(ge=0, le=2**40)]


class Move(msgspec.Struct):
    pool: str
    time_s: Annotated[int, msgspec.Meta(ge=10, le=2**31)]


def create(engine: Engine, site: Site) -> Any:
    desk, guard = Desk(engine, site), Guard(site)
    views, leases, residence = Views(engine, site, desk), Leases(desk), Residence(desk)
    site.loops += [forever("the server's own job", residence.keep), forever("credentials", desk.keeper.keep)]

    def overseen(request: AnyRequest, job: int, only_owner: bool = False) -> int:
        if engine.is_shared:
            rights.require(site.config, request.user, engine.job(job), only_owner)
        return job

    @post("/jobs", opt=CREATE)
    async def submit(request: AnyRequest, wait_s: Seconds = 0) -> Reply:
        """With `wait_s`, the receipt has the job's `status` once it has ended or that time is up."""
        receipt = await desk.submit(await body(request, JobSpec), request.user)
        note(request, job=receipt["id"])
        if wait_s and receipt["can_run"]:
            receipt["status"] = await views.wait(receipt["id"], None, wait_s, until_change=False)
        return reply(receipt)

    @post("/checks", opt=ADMINISTER)
    async def check(request: AnyRequest) -> Reply:
        """A job that tries one pool. It is in no group, and gets one core for a minute at most."""
        return reply(await desk.submit(await body(request, JobSpec), request.user, is_check=True))

    @post("/plans", opt=READ)
    async def plan(request: AnyRequest) -> Reply:
        return reply(await views.plan(await body(request, JobSpec), request.user))

    @get("/jobs", opt=READ)
    async def jobs(
        request: AnyRequest,
        states: FromQuery[list[TaskState] | None] = None,
        finished_limit: Limit = None,
        of_others: FromQuery[bool] = False,
    ) -> Reply:
        return reply(await views.jobs(states or [], finished_limit, request.user, of_others))

    @get("/jobs/{job:int}", opt=READ)
    async def show(
        request: AnyRequest,
        job: FromPath[int],
        task: FromQuery[int | None] = None,
        limit: Limit = None,
        result: FromQuery[TaskState | None] = None,
    ) -> Reply:
        return reply(await views.show(overseen(request, job), task, limit, result))

    @patch("/jobs/{job:int}", opt=MODIFY)
    async def edit(job: FromPath[int], request: AnyRequest) -> Reply:
        changes = await body(request, Overrides)
        note(request, changes=repr(changes))
        return reply(await desk.edit(overseen(request, job), changes, request.user))

    @get("/jobs/{job:int}/status", opt=READ)
    async def status(
        request: AnyRequest,
        job: FromPath[int],
        task: FromQuery[int | None] = None,
        wait_s: Seconds = 0,
        until_change: FromQuery[bool] = False,
    ) -> Reply:
        is_own = rights.owns(site.config, request.user, engine.job(job))
        return reply(await views.wait(overseen(request, job), task, wait_s, until_change) | {"is_own": is_own})

    @get("/jobs/{job:int}/why", opt=READ)
    async def why(request: AnyRequest, job: FromPath[int], task: FromQuery[int | None] = None) -> Reply:
        return reply(await views.why(overseen(request, job), task))

    @post("/jobs/{job:int}/actions/{verb:str}", opt={"scope": None})
    async def act(
        request: AnyRequest,
        job: FromPath[int],
        verb: FromPath[Verb],
        task: FromQuery[int | None] = None,
        force: FromQuery[bool] = False,
    ) -> Reply:
        require_scope(request.user, "cancel" if verb == "cancel" else "modify")
        return reply(await desk.act(verb, overseen(request, job), task, force, request.user))

    @get("/pools", opt=READ)
    async def pools() -> Reply:
        return reply(await views.pools())

    @get("/nodes", opt=READ)
    async def nodes() -> Reply:
        return reply(await views.nodes())

    @get("/shares", opt=READ)
    async def shares(request: AnyRequest) -> Reply:
        await site.refresh()
        return reply(accounting.shares(engine.state, site.config, request.user.user))

    @get("/usage", opt=READ)
    async def usage(by: FromQuery[list[accounting.Column]], since: Moment = 0, until: Moment = 2**40) -> Reply:
        return reply(await accounting.used(engine, by, since, until))

    @get("/history", opt=READ)
    async def history(request: AnyRequest, after: Limit = 0, since: Moment = 0) -> Reply:
        page = await accounting.history(engine, after or 0, since)
        if not request.user.is_administrator:
            page["tasks"] = [each for each in page["tasks"] if each.get("user") == request.user.user]
        return reply(page)

    @get("/guarantees", opt=READ)
    async def broken_guarantees() -> Reply:
        await site.refresh()
        return reply(guarantees.shortfalls(engine.state))

    @get("/drains", opt=READ)
    async def drains() -> Reply:
        return reply(maintenance.listing(engine.state))

    @post("/drains", opt=ADMINISTER)
    async def drain(request: AnyRequest) -> Reply:
        wish = await body(request, maintenance.Wish)
        note(request, wish=repr(wish))
        await site.settled()
        return reply(await maintenance.carry_out(engine, wish))

    @get("/server", opt=READ)
    async def server(request: AnyRequest) -> Reply:
        return reply(views.server(request.user))

    @post("/server/reload", opt=ADMINISTER)
    async def reload() -> Reply:
        await site.reload()
        return reply(await views.pools())

    @post("/server/stop", opt=ADMINISTER)
    async def stop(request: AnyRequest, hand_over: FromQuery[bool] = False) -> Reply:
        if not hand_over:
            await residence.move_out()
        engine.stopping.set()
        return reply(views.server(request.user))

    @post("/server/residence", opt=ADMINISTER)
    async def move_in(request: AnyRequest) -> Reply:
        wish = await body(request, Move)
        return reply({"native_id": await residence.move_in(wish.pool, wish.time_s)})

    @get("/jobs/{job:int}/output", opt=READ)
    async def output(
        request: AnyRequest,
        job: FromPath[int],
        task: FromQuery[int],
        attempt: FromQuery[int],
        stream: FromQuery[Literal["stdout", "stderr"]],
        offset: Limit = 0,
    ) -> Reply:
        return reply(
            base64.b64encode(
                await views.output(overseen(request, job, only_owner=True), task, attempt, stream, offset or 0)
            ).decode()
        )

    @get("/pools/{pool:str}/login", opt=ADMINISTER)
    async def login(pool: FromPath[str]) -> Reply:
        return reply(site.login(pool))

    @post("/invitations", opt=ADMINISTER)
    async def invite(request: AnyRequest) -> Reply:
        return reply(await site.invitation((await body(request, dict[str, str | None])).get("pool")))

    @post("/leases", opt=CREATE)
    async def create_lease(request: AnyRequest) -> Reply:
        return reply(await leases.create(await body(request, Overrides), request.user))

    @get("/leases", opt=READ)
    async def list_leases(request: AnyRequest) -> Reply:
        return reply(leases.listing(request.user))

    @delete("/leases/{lease:int}", status_code=200, opt=CANCEL)
    async def release(request: AnyRequest, lease: FromPath[int]) -> Reply:
        return reply(await leases.release(lease, request.user))

    @get("/credentials", opt=READ)
    async def credentials(request: AnyRequest) -> Reply:
        return reply(desk.keeper.listing(request.user.user))

    @put("/credentials/{kind:str}", opt=CREATE)
    async def refresh(request: AnyRequest, kind: FromPath[Credential]) -> Reply:
        desk.whose(Demand(), request.user)
        return reply(
            {"warnings": await desk.keeper.put(request.user.user, kind, await body(request, wallet.Credential))}
        )

    def failure(request: AnyRequest, error: Exception) -> Reply:
        if isinstance(error, ExpressionTooCostly) and engine.is_shared:
            guard.penalise(request.user.user, 2 * BURST_S)
        if isinstance(error, AnyqError):
            headers = {"Retry-After": "1"} if isinstance(error, TooManyRequestsError) else {}
            if isinstance(error, SignInError):
                headers["WWW-Authenticate"] = ", ".join(site.signin.challenges())
            if isinstance(error, SignInError | ForbiddenError) or request.method != "GET":
                note(request, error=str(error))
            return reply({"error": str(error)}, error.http_status, headers)
        if isinstance(error, HTTPException):
            return reply({"error": error.detail}, error.status_code)
        log.error("%s failed", request.url.path, exc_info=error)
        return reply({"error": f"the server met an internal error ({error!r}); see {engine.paths.log}"}, 500)

    app = Litestar(
        [
            *(submit, check, plan, jobs, show, edit, status, why, act, output, create_lease, list_leases, release),
            *(pools, nodes, login, invite, server, reload, stop, move_in),
            *(shares, usage, history, broken_guarantees, drains, drain, credentials, refresh),
            *site.signin.routes(),
            *upkeep.routes(engine, site),
        ],
        guards=[guard.check],
        exception_handlers={Exception: failure},
        request_max_body_size=MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    return Audited(app, guard, engine.paths.audit) if engine.is_shared else app
