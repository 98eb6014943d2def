"""The routes about jobs. Each one only translates between HTTP and the desk, the views or the listings."""

import base64
from typing import Annotated, Literal

from litestar import get, patch, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Struct

from anyq.core.model import TaskState
from anyq.server import job_answers as answers
from anyq.server import repeats, rights
from anyq.server.desk import Desk, Verb
from anyq.server.guard import require_scope
from anyq.server.output import Outputs, Stream
from anyq.server.paging import MAX_LIMIT, USUAL_LIMIT, Cursor, Limit, Page
from anyq.server.views import Views
from anyq.server.web import AnyRequest, Ids, OfOthers, Reply, Seconds, body, note, reply
from anyq.spec import JobSpec, Overrides
from anyq.store.finding import JobFilter, Line

Index = Annotated[int | None, QueryParameter(description="The index of one task, in place of the whole job.")]
States = Annotated[list[TaskState] | None, QueryParameter(description="Only those in one of these states.")]
Result = Annotated[TaskState | None, QueryParameter(description="Only attempts that left their task in this state.")]
Search = Annotated[
    str | None, QueryParameter(description="A part of the name, owner or group, in any letter case; or an id.")
]
AttemptId = Annotated[int, QueryParameter(ge=1, le=2**62)]


class Rerun(Struct):
    """From the caller's `environment`, a retry or release takes the secret variables that are no longer kept."""

    environment: dict[str, str] = {}


def routes(desk: Desk, views: Views) -> list[HTTPRouteHandler]:
    engine, site, listings = desk.engine, desk.site, views.listings
    outputs = Outputs(site)

    def overseen(request: AnyRequest, job: int, only_owner: bool = False) -> int:
        if engine.is_shared:
            rights.require(site.config, request.user, engine.job(job), only_owner)
        return job

    @post("/jobs", opt={"scope": "create", "takes": JobSpec, "gives": answers.Receipt})
    async def submit_job(request: AnyRequest, wait_s: Seconds = 0) -> Reply:
        """Submit a job. With `wait_s`, the receipt has its `status` once it has ended or that time is up."""
        receipt = await desk.submit(await body(request, JobSpec), request.user)
        note(request, job=receipt["id"])
        if wait_s and receipt["can_run"]:
            receipt["status"] = await views.wait(receipt["id"], None, wait_s, until_change=False)
        return reply(receipt)

    @post("/checks", opt={"scope": "administer", "takes": JobSpec, "gives": answers.Receipt})
    async def check_pool(request: AnyRequest) -> Reply:
        """Submit a job that tries one pool. It is in no group, and gets one core for a minute at most."""
        return reply(await desk.submit(await body(request, JobSpec), request.user, is_check=True))

    @post("/plans", opt={"scope": "read", "takes": JobSpec, "gives": answers.Plan})
    async def plan_job(request: AnyRequest) -> Reply:
        """Say where a job fits and when it would start. Nothing is submitted."""
        return reply(await views.plan(await body(request, JobSpec), request.user))

    @get("/jobs", opt={"scope": "read", "gives": Page[answers.Summary]})
    async def list_jobs(
        request: AnyRequest,
        states: States = None,
        ids: Ids = None,
        name: Annotated[str | None, QueryParameter(description="The whole name.")] = None,
        search: Search = None,
        owner: FromQuery[str | None] = None,
        group: Annotated[str | None, QueryParameter(description="With its subgroups.")] = None,
        of_others: OfOthers = False,
        order: FromQuery[Literal["newest", "oldest"]] = "newest",
        limit: Limit = USUAL_LIMIT,
        cursor: Cursor = None,
    ) -> Reply:
        """List jobs."""
        sight = rights.sight(site.config, request.user, of_others)
        wanted = JobFilter(
            states=states or (),
            ids=ids or (),
            name=name,
            search=search,
            owner=owner,
            group=group,
            reader=sight.user,
            reader_groups=sight.groups,
        )
        return reply(await listings.jobs(wanted, order == "newest", limit, cursor))

    @get("/job-lines", opt={"scope": "read", "gives": Page[Line]})
    async def list_job_lines(
        request: AnyRequest,
        states: States = None,
        search: Search = None,
        of_others: OfOthers = False,
        cursor: Cursor = None,
    ) -> Reply:
        """List jobs in brief, 10,000 to a page. The pages go from old to new, but within one no order is promised."""
        sight = rights.sight(site.config, request.user, of_others)
        wanted = JobFilter(states=states or (), search=search, reader=sight.user, reader_groups=sight.groups)
        return Reply(await listings.lines(wanted, cursor), media_type="application/json")

    @get("/jobs/{job:int}", opt={"scope": "read", "gives": answers.Detail})
    async def show_job(
        request: AnyRequest,
        job: FromPath[int],
        task: Index = None,
        limit: Annotated[int, QueryParameter(ge=0, le=MAX_LIMIT, description="The most attempts.")] = USUAL_LIMIT,
        result: Result = None,
    ) -> Reply:
        """Describe a job or one task."""
        return reply(await views.show(overseen(request, job), task, limit, result))

    @patch("/jobs/{job:int}", opt={"scope": "modify", "takes": Overrides, "gives": answers.Edited})
    async def edit_job(job: FromPath[int], request: AnyRequest) -> Reply:
        """Change what the tasks that have not started ask for."""
        changes = await body(request, Overrides)
        note(request, changes=repr(changes))
        return reply(await desk.edit(overseen(request, job), changes, request.user))

    @get("/jobs/{job:int}/tasks", opt={"scope": "read", "gives": Page[answers.Task]})
    async def list_tasks(
        request: AnyRequest,
        job: FromPath[int],
        states: States = None,
        limit: Limit = USUAL_LIMIT,
        cursor: Cursor = None,
    ) -> Reply:
        """List a job's tasks by index, whether or not they have started."""
        return reply(await listings.tasks(overseen(request, job), states or (), limit, cursor))

    @get("/jobs/{job:int}/attempts", opt={"scope": "read", "gives": Page[answers.Attempt]})
    async def list_attempts(
        request: AnyRequest,
        job: FromPath[int],
        task: Index = None,
        result: Result = None,
        with_file_notes: Annotated[bool, QueryParameter(description="Only those that have `file_notes`.")] = False,
        limit: Limit = USUAL_LIMIT,
        cursor: Cursor = None,
    ) -> Reply:
        """List a job's attempts, by task and then by age."""
        return reply(await listings.attempts(overseen(request, job), task, result, limit, cursor, with_file_notes))

    @get("/jobs/{job:int}/status", opt={"scope": "read", "gives": answers.Status})
    async def job_status(
        request: AnyRequest,
        job: FromPath[int],
        task: Index = None,
        wait_s: Seconds = 0,
        until_change: Annotated[bool, QueryParameter(description="Wait for any change, not for the end.")] = False,
    ) -> Reply:
        """Give the state of a job or one task. With `wait_s`, wait for it to end."""
        is_own = rights.owns(site.config, request.user, engine.job(job))
        return reply({**await views.wait(overseen(request, job), task, wait_s, until_change), "is_own": is_own})

    @get("/jobs/{job:int}/why", opt={"scope": "read", "gives": answers.Why})
    async def explain_job(request: AnyRequest, job: FromPath[int], task: Index = None) -> Reply:
        """Say why a job waits, or has failed."""
        return reply(await views.why(overseen(request, job), task))

    @post(
        "/jobs/{job:int}/actions/{verb:str}",
        opt={"scope": None, "takes": Rerun, "is_body_optional": True, "gives": answers.Acted},
    )
    async def act_on_job(
        request: AnyRequest,
        job: FromPath[int],
        verb: FromPath[Verb],
        task: Index = None,
        force: Annotated[bool, QueryParameter(description="Give up attempts that are out of contact.")] = False,
        key: repeats.RequestKey = None,
    ) -> Reply:
        """Cancel, hold, release or retry a job or one task. The first needs the scope `cancel`, the others `modify`."""
        require_scope(request.user, "cancel" if verb == "cancel" else "modify")
        action = repeats.action_id(key, request.user.user, verb, task, force)
        number = overseen(request, job)
        rerun = Rerun()
        if verb in ("retry", "release") and await request.body() not in (b"", b"null"):
            rerun = await body(request, Rerun)
        return reply(await desk.act(verb, number, task, force, request.user, action, rerun.environment))

    @get("/jobs/{job:int}/output", opt={"scope": "read", "gives": bytes})
    async def read_output(
        request: AnyRequest,
        job: FromPath[int],
        task: FromQuery[int],
        attempt: AttemptId,
        stream: FromQuery[Stream],
        offset: Annotated[int, QueryParameter(ge=0, le=2**50)] = 0,
    ) -> Reply:
        """Give the job's owner a piece of what an attempt has written, in base64. It is empty at the end."""
        piece = await outputs.read(overseen(request, job, only_owner=True), task, attempt, stream, offset)
        return reply(base64.b64encode(piece).decode())

    @get("/jobs/{job:int}/output/size", opt={"scope": "read", "gives": int})
    async def measure_output(
        request: AnyRequest, job: FromPath[int], task: FromQuery[int], attempt: AttemptId, stream: FromQuery[Stream]
    ) -> Reply:
        """Tell the job's owner how many bytes an attempt has written."""
        return reply(await outputs.size(overseen(request, job, only_owner=True), task, attempt, stream))

    return [
        *(submit_job, check_pool, plan_job, edit_job, act_on_job),
        *(list_jobs, list_job_lines, list_tasks, list_attempts),
        *(show_job, job_status, explain_job, read_output, measure_output),
    ]
