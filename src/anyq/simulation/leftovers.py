"""Why a job is still there when a simulation ends. Each cause completes a sentence that begins "They"."""

from anyq.core import budget, fit
from anyq.core.accounts import RESOURCES
from anyq.core.model import Job
from anyq.core.state import Shape, State
from anyq.core.tasks import MAX_LOSSES
from anyq.units import show_amount, show_seconds


def cause(state: State, job: Job) -> str:
    if job.held:  # Nothing else holds a simulated job.
        return f"were lost to failures {MAX_LOSSES} times, and then held"
    if job.suspended:
        return "were suspended and never resumed"
    shape = state.shapes[job.parts[0][1]]
    return _policy(state, shape) or _pools(state, shape) or "were still waiting when nothing more could start"


def _policy(state: State, shape: Shape) -> str | None:
    books, reach = state.books, fit.reach(state, shape)
    payer = books.payer(shape.demand)
    allowed, tightest = books.within_limits(payer, shape.load)
    if tightest and not allowed:
        account, resource = tightest[0], RESOURCES[tightest[1]]
        is_anybody = account.kind == "user" and account.name not in books.terms.users
        whose = "each user" if is_anybody else f"{account.kind} {account.name}"
        return (
            f"were kept back by the limit of {whose}, which is {show_amount(resource, account.terms.limits[resource])}"
        )
    if payer.route and reach.batch_pools and not books.idle_room(payer):
        return f"were kept back by route {payer.route.name}, which lets no more jobs wait in batch pools"
    return_s = books.return_s(shape.demand, len(reach.agent_rows) > 0)
    if not books.lendable(payer, shape.load, return_s):
        horizon_s = min(each for each in books.horizons if not books.lendable(payer, shape.load, each + 1e-3))
        return (
            f"could not borrow capacity that other groups must have back within {show_seconds(horizon_s)}, "
            "for want of a time limit that short or of preemption"
        )
    return None


def _pools(state: State, shape: Shape) -> str | None:
    reach = fit.reach(state, shape)
    for pool in [each for each in state.clouds if each.cloud.budget is not None]:
        if reach.mask[pool.rows].any() or shape.demand.flavour:
            return f"needed more than was left of the budget of pool {pool.name}"
    if not (reach.mask & state.nodes.up & ~state.nodes.barred).any():
        return "fit only nodes that were down or quarantined"
    for pool in reach.batch_pools:
        if not budget.allows(state, pool, shape):
            return f"needed more than was left of the budget of pool {pool.name}"
    return None
