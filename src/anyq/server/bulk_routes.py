"""The routes by which many separate jobs are submitted or changed at once."""

from typing import Annotated, TypedDict

from litestar import post
from litestar.handlers import HTTPRouteHandler
from msgspec import Meta, Struct

from anyq.errors import AnyqError, UnavailableError
from anyq.limits import MAX_JOBS_AT_ONCE
from anyq.server import job_answers as answers
from anyq.server import repeats, rights
from anyq.server.desk import Desk, Verb, turn_of
from anyq.server.guard import require_scope
from anyq.server.slicing import change_each
from anyq.server.web import AnyRequest, Reply, body, note, reply
from anyq.spec import JobSpec


class ManyJobs(TypedDict):
    """Each of `commands` takes the place of the `argv` of `job`."""

    job: JobSpec
    commands: list[list[str]]


class JobOrTask(Struct):
    job: int
    task: int | None = None


class ManyActions(Struct):
    verb: Verb
    targets: Annotated[list[JobOrTask], Meta(max_length=MAX_JOBS_AT_ONCE)]
    force: bool = False
    environment: dict[str, str] = {}  # As for one job.


class ActedOrNot(TypedDict):
    """Either `receipt` or `error` is null. `status` is the one that a request of its own would have got."""

    status: int
    receipt: answers.Acted | None
    error: str | None


def routes(desk: Desk) -> list[HTTPRouteHandler]:
    @post("/job-batches", opt={"scope": "create", "takes": ManyJobs, "gives": answers.Receipt})
    async def submit_jobs(request: AnyRequest) -> Reply:
        """Submit a job for each of up to 1,000 commands. The receipt is the first's; the others get the next ids."""
        many = await body(request, ManyJobs)
        receipt = await desk.submit_each(many["job"], many["commands"], request.user)
        note(request, job=receipt["id"], jobs=len(many["commands"]))
        return reply(receipt)

    @post("/job-actions", status_code=200, opt={"scope": None, "takes": ManyActions, "gives": list[ActedOrNot]})
    async def act_on_jobs(request: AnyRequest, key: repeats.RequestKey = None) -> Reply:
        """Cancel, hold, release or retry up to 1,000 jobs or tasks. The first needs `cancel`, the others `modify`."""
        order, person = await body(request, ManyActions), request.user
        require_scope(person, "cancel" if order.verb == "cancel" else "modify")
        note(request, verb=order.verb, targets=[(each.job, each.task) for each in order.targets], force=order.force)

        async def act(target: JobOrTask) -> dict[str, object]:
            try:
                rights.require(desk.site.config, person, desk.engine.job(target.job))
                action = repeats.action_id(key, person.user, order.verb, target.task, order.force)
                receipt = await desk.act(
                    order.verb, target.job, target.task, order.force, person, action, order.environment
                )
            except UnavailableError:
                raise
            except AnyqError as error:
                return {"status": error.http_status, "receipt": None, "error": str(error)}
            return {"status": 200, "receipt": receipt, "error": None}

        await desk.engine.fetch({target.job for target in order.targets})
        results = await change_each(act, order.targets, lambda each: turn_of(order.verb, each.job))
        note(request, refused=[each["error"] for each in results if each["error"]])
        return reply(results)

    return [submit_jobs, act_on_jobs]
