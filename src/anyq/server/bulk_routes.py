"""The route by which many separate jobs are submitted at once."""

from typing import TypedDict

from litestar import post
from litestar.handlers import HTTPRouteHandler

from anyq.server import job_answers as answers
from anyq.server.desk import Desk
from anyq.server.web import AnyRequest, Reply, body, note, reply
from anyq.spec import JobSpec


class ManyJobs(TypedDict):
    """Each of `commands` takes the place of the `argv` of `job`."""

    job: JobSpec
    commands: list[list[str]]


def routes(desk: Desk) -> list[HTTPRouteHandler]:
    @post("/job-batches", opt={"scope": "create", "takes": ManyJobs, "gives": answers.Receipt})
    async def submit_jobs(request: AnyRequest) -> Reply:
        """Submit a job for each of up to 1,000 commands. The receipt is the first's; the others get the next ids."""
        many = await body(request, ManyJobs)
        receipt = await desk.submit_each(many["job"], many["commands"], request.user)
        note(request, job=receipt["id"], jobs=len(many["commands"]))
        return reply(receipt)

    return [submit_jobs]
