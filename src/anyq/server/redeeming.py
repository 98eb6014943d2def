"""Whether a submission may name a hold."""

import time

from anyq.core import holds
from anyq.errors import AnyqError, ForbiddenError, InputError
from anyq.server.engine import Engine
from anyq.server.shaping import Shaped

_OPTIONS = {"memory_mib": "memory", "disk_mib": "disk", "time_s": "time limit", "cpu_time_s": "CPU time limit"}


def check(engine: Engine, number: int, shaped: Shaped) -> None:
    """A job that would get nothing from it is refused, since its owner counts on a start at once."""
    state, owner = engine.state, shaped.first.demand.owner
    hold = next((each for each in holds.current(state, time.time()) if each.id == number), None)
    if hold is None and not 0 < number <= state.counters.hold:
        raise InputError(f"there is no hold {number}")
    if hold is None:
        raise AnyqError(f"hold {number} has expired, or was used up or released; plan again, or submit without it")
    if all(each.owner != owner for each in hold.demands):
        raise ForbiddenError(f"hold {number} is not for you")
    if any(holds.may_serve(state, hold, shape) for shape in shaped.shapes.values()):
        return
    ours = holds.terms_of(shaped.first.demand)
    differences = [
        sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        for theirs in map(holds.terms_of, hold.demands)
        if theirs["owner"] == owner
    ]
    if nearest := min(differences, key=len):
        names = ", ".join(_OPTIONS.get(each, each) for each in nearest)
        raise InputError(f"hold {number} is for a job that differs from this one in: {names}")
    raise AnyqError(f"hold {number} has no room left for this job on nodes that fit it")
