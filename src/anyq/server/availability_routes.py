"""The routes for another scheduler: what is available, whether a set of jobs could start, and holds."""

from litestar import delete, get, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from anyq.policy import charging
from anyq.server import availability, set_plans
from anyq.server import availability_answers as answers
from anyq.server.desk import Desk
from anyq.server.holding import Holds
from anyq.server.web import AnyRequest, Reply, body, note, reply


def routes(desk: Desk) -> list[HTTPRouteHandler]:
    engine, site = desk.engine, desk.site
    publisher, holds = availability.Publisher(site), Holds(desk)

    @get("/availability", opt={"scope": "read", "gives": answers.Availability})
    async def show_availability(request: AnyRequest) -> Reply:
        """Give the node classes, what they have free now and as running work ends, and the caller's limits."""
        await site.refresh()
        person, terms = request.user, holds.terms(request.user)
        as_of, pools = await publisher.pools()
        view: answers.Availability = {
            "as_of": as_of,
            "pools": pools,
            "group": charging.home_group(site.config, person.user, person.memberships) or None,
            "limits": availability.limits(engine.state, site.config, person),
            "holds": terms,
        }
        return reply(view)

    @post("/plan-sets", opt={"scope": "read", "takes": answers.Asks, "gives": answers.SetPlan})
    async def plan_set(request: AnyRequest) -> Reply:
        """Say how much of a set of jobs could start now, together. Nothing is submitted or held."""
        wishes = await set_plans.wishes_of(desk, (await body(request, answers.Asks))["jobs"], request.user)
        return reply(set_plans.plan(engine.state, wishes).answer)

    @post("/holds", opt={"scope": "create", "takes": answers.HoldWishes, "gives": answers.HoldView})
    async def create_hold(request: AnyRequest) -> Reply:
        """Keep room for all of a set of jobs, or for none, until they are submitted with `redeems` or time is up."""
        view = await holds.create(await body(request, answers.HoldWishes), request.user)
        note(request, hold=view["id"], users=view["users"], cpus=view["cpus"])
        return reply(view)

    @get("/holds", opt={"scope": "read", "gives": list[answers.HoldView]})
    async def list_holds(request: AnyRequest) -> Reply:
        """List the holds that the caller has made or may redeem. An administrator sees all."""
        return reply(holds.listing(request.user))

    @delete("/holds/{hold:int}", status_code=200, opt={"scope": "cancel", "gives": list[answers.HoldView]})
    async def release_hold(request: AnyRequest, hold: FromPath[int]) -> Reply:
        """Give up what is left of a hold, and list those that remain."""
        await holds.release(hold, request.user)
        return reply(holds.listing(request.user))

    return [show_availability, plan_set, create_hold, list_holds, release_hold]
