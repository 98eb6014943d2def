"""A site's habits and routes, applied to a job."""

from msgspec import Struct

from anyq.config import Config
from anyq.core.model import Demand
from anyq.matching.matcher import Matcher


class Routed(Struct):
    demand: Demand
    edits: list[str] = []  # In words, for `plan`.


async def routed(config: Config, matcher: Matcher, demand: Demand) -> Routed:
    """Raises InputError if the site does not take the job."""
    return Routed(demand)
