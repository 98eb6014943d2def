"""A pool's own names and units, applied to a job that was written for such a pool."""

from anyq import written
from anyq.config import Config
from anyq.config.pools import BatchConfig
from anyq.errors import InputError
from anyq.matching.messages import Value
from anyq.policy.drafts import Draft, amount_of
from anyq.units import show_amount, show_seconds

_MIB = {"KB": 1 / 1024, "MB": 1, "GB": 1024, "TB": 1024**2}
_ATTRIBUTES = {"memory": "RequestMemory", "disk": "RequestDisk", "gpus": "RequestGPUs"}
_ATTRIBUTES |= {"time": "MaxRuntime", "cpu_time": "MaxRuntime"}


def has_spellings(config: Config) -> bool:
    return any(pool.memory_unit or pool.resource_names for pool in _batch_pools(config).values())


async def apply_spellings(config: Config, draft: Draft) -> list[str]:
    """Returns what they did, in words. What a habit speaks of is left to that habit."""
    said = [words for need in ("memory", "disk") if (words := await _apply_unit(config, draft, need))]
    habitual = {(habit.resource or "").lower() for habit in config.habits}
    meanings = {
        name.lower(): need for pool in _batch_pools(config).values() for need, name in pool.resource_names.items()
    }
    for name, need in meanings.items():
        if name not in habitual and (value := await _value_of(draft, name)):
            drop_resource(draft, name)
            try:
                said.append(f"resource {name}: {_ask_for(draft, need, value)}")
            except InputError as error:
                raise InputError(f"resource {name}: {error}") from error
    return said


def drop_resource(draft: Draft, name: str) -> None:
    """Once it is known what a site's resource means, the job no longer asks for it, or for a pool that has it."""
    demand, name = draft.demand, name.lower()
    request = demand.request.copy()
    if resources := {each: count for each, count in request.pop("resources", {}).items() if each != name}:
        request["resources"] = resources
    native = {
        kind: [line for line in lines if line.lower().replace("'", "").partition("=")[0] != f"-l {name}"]
        for kind, lines in demand.native.items()
    }
    draft.change(request=request, native={kind: lines for kind, lines in native.items() if lines})
    if demand.system_reason.startswith(written.FOR_RESOURCES):
        left = [each for each in demand.system_reason.removeprefix(written.FOR_RESOURCES).split(", ") if each != name]
        draft.change(
            system=demand.system if left else None, system_reason=written.FOR_RESOURCES * bool(left) + ", ".join(left)
        )


def _batch_pools(config: Config) -> dict[str, BatchConfig]:
    return {name: pool for name, pool in config.pools.items() if isinstance(pool, BatchConfig)}


async def _apply_unit(config: Config, draft: Draft, need: str) -> str | None:
    units = {pool.memory_unit: name for name, pool in _batch_pools(config).items() if pool.memory_unit}
    text = draft.stated(written.UNITLESS + need)
    if not (text and units):
        return None
    asked = {unit: name for unit, name in units.items() if name in draft.demand.pools} or units
    if len(asked) > 1:
        clash = ", ".join(f"{unit} in pool {name}" for unit, name in asked.items())
        raise InputError(f"its {need} has no unit, which is ambiguous here: {clash}; write the unit, or give --pool")
    (unit,), (value,) = asked, await draft.values([text])
    mib = amount_of("RequestMemory", value, _MIB[unit])
    draft.change(request=draft.demand.request | {written.REQUEST_KEYS[need]: mib})
    draft.write(written.UNITLESS + need, None)
    return f"{need} without a unit is in {unit}: {show_amount(written.REQUEST_KEYS[need], mib)}"


async def _value_of(draft: Draft, name: str) -> Value | None:
    if text := draft.stated(written.RESOURCE + name):
        return (await draft.values([text]))[0]
    count = draft.demand.request.get("resources", {}).get(name)
    return None if count is None else Value(str(count), count)


def _ask_for(draft: Draft, need: str, value: Value) -> str:
    """As Grid Engine counts them: memory and CPU time for each slot."""
    request: dict[str, object] = dict(draft.demand.request)
    value = Value("1", 1) if value.plain is True else value
    amount = amount_of(_ATTRIBUTES.get(need, "RequestGPUs"), value, 1024 if need == "disk" else 1)
    amount *= draft.demand.request.get("cpus", 1) if need in ("memory", "cpu_time") else 1
    if need not in _ATTRIBUTES:
        request["resources"] = draft.demand.request.get("resources", {}) | {need.lower(): amount}
        draft.change(request=request)
        return show_amount(need, amount)
    key = written.REQUEST_KEYS.get(need, f"{need}_s")
    words = f"a limit of {show_seconds(amount)}" if key.endswith("_s") else show_amount(key, amount)
    if key in request and not draft.stated(written.ASSUMED + need):
        return f"not {words}, since the job states its own"
    draft.write(written.ASSUMED + need, None)
    draft.change(request=request | {key: amount} if amount else request)
    return words
