"""What a site's users are used to writing, turned into requests."""

from anyq import written
from anyq.adtext import quote
from anyq.config.routes import Habit
from anyq.errors import InputError
from anyq.formats.htcondor.needs import FLAVOURS
from anyq.matching.messages import Value
from anyq.policy.drafts import AMOUNTS, UNDEFINED, Draft, amount_of
from anyq.policy.spellings import drop_resource
from anyq.units import show_amount, show_seconds

_ATTRIBUTES = {"cpus": "RequestCpus", "memory": "RequestMemory", "disk": "RequestDisk", "gpus": "RequestGPUs"}
_ATTRIBUTES |= {"time": "MaxRuntime"}


async def apply_habits(habits: list[Habit], draft: Draft) -> list[str]:
    """Each sees the job as it was submitted. Returns what they did, in words."""
    demand, said = draft.demand, list[str]()
    given = {name.lower(): text for name, text in demand.attributes.items()}
    names = sorted(given.keys() & {(each.attribute or f"{written.RESOURCE}{each.resource}").lower() for each in habits})
    values = dict(zip(names, await draft.values([given[name] for name in names]), strict=True))
    found = [(habit, *use) for habit in habits if (use := _use_of(habit, draft, values))]
    for habit, _, _ in found:
        _use_up(habit, draft)
    for habit, subject, value in sorted(found, key=lambda each: each[0].per_cpu):  # The cores are settled first.
        try:
            said += [f"{subject}: {each}" for each in _apply(habit, draft, value)]
        except InputError as error:
            raise InputError(f"{subject}: {error}") from error
    return said


def _use_of(habit: Habit, draft: Draft, values: dict[str, Value]) -> tuple[str, Value] | None:
    """What the job writes that the habit is about, and its value."""
    if habit.partition is not None:
        return (f"partition {habit.partition}", UNDEFINED) if habit.partition in draft.demand.queues else None
    if habit.resource is not None:
        if stated := values.get(f"{written.RESOURCE}{habit.resource}".lower()):
            return f"resource {habit.resource}={stated.plain!s:.100}", stated
        count = draft.demand.request.get("resources", {}).get(habit.resource.lower())
        return None if count is None else (f"resource {habit.resource}={count}", Value(str(count), count))
    value = values.get((habit.attribute or "").lower(), UNDEFINED)
    if habit.value is None:
        is_meant = value != UNDEFINED and value.plain is not False
    else:
        is_meant = value.plain is not None and str(value.plain).lower() == str(habit.value).lower()
    return (f"{habit.attribute} = {value.text:.100}", value) if is_meant else None


def _use_up(habit: Habit, draft: Draft) -> None:
    """No pool has such a partition or resource, so the job must not go on asking for it."""
    if habit.resource is not None:
        drop_resource(draft, habit.resource)
    draft.change(queues=[each for each in draft.demand.queues if each != habit.partition])


def _apply(habit: Habit, draft: Draft, value: Value) -> list[str]:
    meaning, said = habit.meaning(), []
    if habit.becomes == "queue":
        if not isinstance(value.plain, str):
            raise InputError(f"a queue's name is text, like {quote('short')}")
        meaning["queue"] = value.plain
    elif habit.becomes:
        units = AMOUNTS[_ATTRIBUTES[habit.becomes].lower()][1]  # A habit's sizes are all in MiB.
        cpus = draft.demand.request.get("cpus", 1) if habit.per_cpu else 1
        meaning[habit.becomes] = amount_of(_ATTRIBUTES[habit.becomes], value, habit.scale * units) * cpus
    for what, meant in meaning.items():
        if isinstance(meant, str):
            is_free, words = habit.partition is not None or not draft.demand.queues, f"queue {meant}"
            if is_free and meant:
                draft.change(queues=list(dict.fromkeys([meant, *draft.demand.queues])))
        else:
            name = _ATTRIBUTES[what]
            key, units, _ = AMOUNTS[name.lower()]
            is_free = draft.stated(name) is None or (what == "time" and _has_cern_time(habit, draft, value))
            if habit.resource is not None and draft.stated(written.ASSUMED + what):
                is_free = True
                draft.write(written.ASSUMED + what, None)
            words = f"a time limit of {show_seconds(meant)}" if what == "time" else show_amount(key, int(meant))
            if is_free:
                draft.put(name, Value(str(meant), meant * units))
        said.append(words if is_free else f"not {words}, since the job states its own")
    return said + ([f"requires {draft.require(habit.requirements)}"] if habit.requirements else [])


def _has_cern_time(habit: Habit, draft: Draft, value: Value) -> bool:
    """The reader of submit files knows CERN's flavours, and a site may mean something else by the same word."""
    is_flavour = (habit.attribute or "").lower() in ("jobflavour", "jobflavor")
    return is_flavour and draft.demand.request.get("time_s") == FLAVOURS.get(str(value.plain).lower())
