"""A site's habits and routes, applied to a job."""

from msgspec import Struct
from msgspec.structs import replace

from anyq.config import Config
from anyq.config.routes import Edit, RouteConfig, read_edit
from anyq.core.model import Demand
from anyq.errors import InputError
from anyq.matching.clauses import reads
from anyq.matching.matcher import Matcher
from anyq.policy.drafts import UNDEFINED, Draft, is_standard
from anyq.policy.habits import apply_habits
from anyq.policy.spellings import apply_spellings, has_spellings

MAX_QUEUES = 32  # Each is routed by itself.
_GROWING = {"requestmemory", "maxruntime"}


class Routed(Struct):
    demand: Demand
    edits: list[str] = []  # In words, for `plan`.


def applies(config: Config, demand: Demand) -> bool:
    """Whether `routed` could change the job."""
    if demand.is_for_leased_nodes and demand.group == demand.organisation:
        return False
    is_open_to_reading = bool(demand.attributes or demand.request.get("resources"))
    return bool(config.routes or config.habits or (is_open_to_reading and has_spellings(config)))


async def routed(config: Config, matcher: Matcher, demand: Demand) -> Routed:
    """Raises InputError if the site does not take the job."""
    draft = Draft(matcher, demand)
    said = await apply_spellings(config, draft)
    said += await apply_habits(config.habits, draft)
    draft.change(queue=_own_queue(config, draft.demand.queues))
    if not config.routes:
        return Routed(draft.demand, said)
    name = await _choose(config, draft, said)
    if draft.demand.growth and _goes_by_size(config, name):
        draft.change(growth=None)
        said.append("retries do not grow, since the routes go by memory or time")
    if name is not None:
        try:
            said += await _follow(config, name, draft)
        except InputError as error:
            raise InputError(f"route {name}: {error}") from error
    return Routed(draft.demand, said)


def _own_queue(config: Config, queues: list[str]) -> str | None:
    return next((each for each in queues if each in config.queues), None)


async def _choose(config: Config, draft: Draft, said: list[str]) -> str | None:
    """Of several queues, the job keeps those that take the route of the first, or it could get round a route."""
    queues = list(dict.fromkeys(draft.demand.queues))
    if not queues:
        return await _first_match(config, draft, None)
    if len(queues) > MAX_QUEUES:
        raise InputError(f"it names {len(queues):,} queues; the limit is {MAX_QUEUES}")
    alone = {each: replace(draft.demand, queues=[each], queue=_own_queue(config, [each])) for each in queues}
    names = {each: await _first_match(config, Draft(draft.matcher, alone[each]), each) for each in queues}
    kept = [each for each in queues if names[each] == names[queues[0]]]
    draft.change(queues=kept, queue=_own_queue(config, kept))
    said += [f"queue {each} is left out, since it takes another route" for each in queues if each not in kept]
    return names[queues[0]]


async def _first_match(config: Config, draft: Draft, queue: str | None) -> str | None:
    routes = {name: route for name, route in config.routes.items() if not route.queues or queue in route.queues}
    texts = [route.requirements or "true" for route in routes.values()]
    for name, text, value in zip(routes, texts, await draft.values(texts), strict=True):
        # An error in one clause hides a true one, so a job could choose not to match.
        if value.text == "error" and (own := sorted(reads(text).names & draft.own)):
            raise InputError(f"route {name}: its requirement cannot use the job's value of {', '.join(own)}: {text}")
        if value.plain and not isinstance(value.plain, str):
            return name
    return None


def _goes_by_size(config: Config, taken: str | None) -> bool:
    """Whether the job might have been routed otherwise, had it asked for more memory or time."""
    for name, route in config.routes.items():
        edits = [each for each in map(read_edit, route.edits) if each.verb != "default"] if name == taken else []
        texts = [route.requirements or "", *(f"{each.name} {each.expression}" for each in edits)]
        if any(reads(text).names & _GROWING for text in texts):
            return True
        if name == taken:
            break
    return False


async def _follow(config: Config, name: str, draft: Draft) -> list[str]:
    route = config.routes[name]
    if route.refuse is not None:
        raise InputError(route.refuse or "the site does not take such jobs")
    queues = [each for each in draft.demand.queues if each not in route.queues]  # Its own are no partitions.
    draft.change(route=name, queues=queues, pools=_pools(route, draft.demand.pools))
    said = [f"pool {' or '.join(draft.demand.pools)}"] if route.pools else []
    for edit in map(read_edit, route.edits):
        said.append(await _apply(edit, draft))
        if (queue := draft.demand.queue) is not None and queue not in config.queues:
            raise InputError(f"there is no queue {queue!r}; a pool's own partition or queue is AnyqPartition")
    return said


def _pools(route: RouteConfig, asked: list[str]) -> list[str]:
    if not route.pools or not asked:
        return route.pools or asked
    if common := [each for each in asked if each in route.pools]:
        return common
    raise InputError(f"its jobs go to pool {' or '.join(route.pools)}, and this one asks for {' or '.join(asked)}")


async def _apply(edit: Edit, draft: Draft) -> str:
    verb, name, before = edit.verb, edit.name, draft.stated(edit.name)
    if name.lower() == "requirements":
        return f"add to Requirements: {draft.require(edit.expression)}"
    if verb == "delete":
        draft.put(name, UNDEFINED) if is_standard(name) else draft.write(name, None)
        return f"delete {name}: " + (f"it was {before}" if before else "the job has none")
    if verb == "default" and before:
        draft.own.discard(name.lower())  # Later edits mean the job's by this name, whoever gave the value.
        return f"default {name}: the job has its own, {before}"
    head = f"copy {edit.expression} to {name}" if verb == "copy" else f"{verb} {name}"
    if (text := draft.stated(edit.expression) if verb == "copy" else edit.expression) is None:
        return f"{head}: the job has none"
    if verb == "evaluate" or is_standard(name):
        (value,) = await draft.values([text])
        if value.text == "error":
            raise InputError(f"{head}: {text:.200} is an error for this job")
        if is_standard(name):
            if value == UNDEFINED:
                return f"{head}: {text} is undefined, so nothing changes"
            draft.put(name, value)
        text = value.text
    if not is_standard(name):
        draft.write(name, text)
    return f"{head} = {text}" + (f" (it was {before})" if before not in (None, text) else "")
