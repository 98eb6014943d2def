"""Slots as node classes: what each would advertise if it were empty and its owner away."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from anyq.adtext import quote
from anyq.nodes import Ad, Amounts, NodeClass
from anyq.pools.htcondor.ads import JsonAd, expression, lowered

DEVICE_NAME_SEPARATORS = " -_"

_STANDARD = {"cpus": "cpus", "memory": "memory_mib", "disk": "disk_mib", "gpus": "gpus"}
_A_YEAR_S = str(365 * 86400)
_WHEN_IDLE = {
    "state": '"Unclaimed"',
    "activity": '"Idle"',
    **dict.fromkeys(("keyboardidle", "consoleidle"), _A_YEAR_S),
    **dict.fromkeys(("loadavg", "condorloadavg", "totalloadavg", "totalcondorloadavg", "currentrank"), "0.0"),
    **dict.fromkeys(("cpubusytime", "numdynamicslots", "enteredcurrentstate", "enteredcurrentactivity"), "0"),
    **dict.fromkeys(("cpuisbusy", "cpubusy"), "false"),
    "clockday": "0",  # Sunday at three in the morning, for machines that take jobs only out of hours.
    "clockmin": "180",
    "mycurrenttime": "time()",
}
# Attributes that an empty slot does not have, or that the matcher derives from a class's capacity.
_DROPPED = re.compile(
    r"cpus|memory|disk|gpus|remote(user|owner|group|negotiatinggroup|autoregroup|scheddname)|preempting.*|job(id|start)"
    r"|globaljobid|jobuniverse|accountinggroup|acctgroup.*|clientmachine|publicclaimid|concurrencylimits|niceuser"
    r"|imagesize|executablesize|residentsetsize|proportionalsetsizekb|.*usage|total(job|claim)(run|suspend)time"
    r"|starterpid|lastperiodiccheckpoint|catalogs|draining.*|drainreason|offline|absent|workingcm|claimendtime|slot\d+_.*",
)
# Counters, clocks and addresses. One is kept only if an expression reads it.
_VOLATILE = re.compile(
    r"(recent|monitorself|daemon|updates|child|last|expectedmachine|totaltime|stats|dc[a-z]+|authenticat).*"
    r"|job(starts|.*preemptions|busytime.*|duration.*)|(activation|claim)(requests|.*(fail|refus|count).*)|.*dslot.*"
    r"|updatesequencenumber|numdynamicslotstime|numpids|totalslots|retirementtimeremaining|timetolive|nextfetchworkdelay"
    r"|myaddress|addressv1|startdipaddr|(total)?virtualmemory|detecteddisk|mips|kflops|acceptedwhiledraining"
    r"|machinelastmatchtime|unhibernate|uptime.*|startofjob.*|.*_last(update|heard).*",
)
_GROUPED_BY = ("arch", "opsys", "start", "requirements", "partitionableslot", "gputypes")


def slot_classes(slots: Iterable[JsonAd]) -> list[NodeClass]:
    kinds: dict[tuple[object, ...], tuple[Amounts, dict[str, Ad]]] = {}
    texts: dict[str, str] = {}  # Slots repeat the same few hundred strings.
    for slot in slots:
        values = lowered(slot)
        capacity = {name: amount for name, amount in _amounts(values, "totalslot").items() if amount or name == "gpus"}
        ad = {texts.setdefault(k, k): texts.setdefault(v, v) for k, v in _empty_ad(slot, values).items()}
        key = (*sorted(capacity.items()), *map(lowered(ad).get, _GROUPED_BY))
        kinds.setdefault(key, (capacity, {}))[1][values["name"]] = ad

    classes = []
    uses: Counter[str] = Counter()
    for capacity, ads in sorted(kinds.values(), key=lambda kind: min(kind[1])):
        name = f"{capacity.get('cpus', 0)}cpu-{round(capacity.get('memory_mib', 0) / 1024, 1):g}g"
        name += f"-{capacity['gpus']}gpu" if capacity["gpus"] else ""
        uses[name] += 1
        classes.append(_node_class(name if uses[name] == 1 else f"{name}-{uses[name]}", capacity, ads))
    return classes


def free_amounts(slots: Iterable[JsonAd]) -> dict[str, Amounts]:
    free = {}
    for slot in map(lowered, slots):
        is_closed = slot["state"] in ("Owner", "Drained") or slot.get("start") is False
        if not is_closed and not any(slot.get(flag) is True for flag in ("draining", "offline", "absent")):
            has_room = slot.get("partitionableslot") is True or slot["state"] in ("Unclaimed", "Backfill")
            amounts = _amounts(slot, "")
            free[slot["name"]] = amounts if has_room else dict.fromkeys(amounts, 0)
    return free


def _node_class(name: str, capacity: Amounts, ads: dict[str, Ad]) -> NodeClass:
    first = ads[min(ads)]
    shared = {key: text for key, text in first.items() if all(ad.get(key) == text for ad in ads.values())}
    nodes = {node: {key: text for key, text in ads[node].items() if key not in shared} for node in sorted(ads)}
    return NodeClass(name=name, capacity=capacity, ad=shared, nodes=nodes)


def _resources(values: JsonAd) -> list[str]:
    names = re.findall(r"\w+", values.get("machineresources", "").lower())
    return [*_STANDARD, *(name for name in names if name not in _STANDARD and name != "swap")]


def _amounts(values: JsonAd, prefix: str) -> Amounts:
    amounts = {}
    for name in _resources(values):
        value = values.get(prefix + name, values.get(name))
        amount = max(0, int(value)) if isinstance(value, int | float) else 0
        amounts[_STANDARD.get(name, name)] = _steady_mib(amount) if name == "disk" else amount
    return amounts


def _steady_mib(disk_kib: float) -> int:
    """Rounded down to two digits, because a slot's disk follows what its file system has free."""
    mib = int(disk_kib) // 1024
    return mib - mib % int(10 ** max(0, len(str(mib)) - 2))


def _empty_ad(slot: JsonAd, values: JsonAd) -> Ad:
    replaced = _WHEN_IDLE | _unused_resources(values)
    if values.get("requirements") is False and "start" in values:  # So it is while a slot is being claimed or drained.
        replaced["requirements"] = "Start && WithinResourceLimits" if "withinresourcelimits" in values else "Start"

    ad: Ad = {}
    volatile: dict[str, tuple[str, str]] = {}
    for name, value in slot.items():
        key = name.lower()
        if key in replaced:
            ad[name] = replaced[key]
        elif (fate := _fate(key)) == "kept":
            ad[name] = expression(value)
        elif fate == "volatile":
            volatile[key] = (name, "{}" if key.startswith("child") and isinstance(value, list) else expression(value))
    for text in list(ad.values()):
        ad.update(volatile[word] for word in _words(text) if word in volatile)
    if "gputypes" not in values:
        ad["GPUTypes"] = quote(",".join(_gpu_types(slot)))
    return ad


@lru_cache(maxsize=10_000)
def _fate(key: str) -> str:
    return "dropped" if _DROPPED.fullmatch(key) else "volatile" if _VOLATILE.fullmatch(key) else "kept"


@lru_cache(maxsize=10_000)
def _words(text: str) -> frozenset[str]:
    return frozenset(() if re.fullmatch(r'"[^"]*"', text) else re.findall(r"[a-z_]\w*", text.lower()))


def _unused_resources(values: JsonAd) -> Ad:
    """The attributes that shrink as a partitionable slot hands out its resources, at their full size."""
    full = {}
    for name in _resources(values):
        if name not in _STANDARD and f"totalslot{name}" in values:
            full[name] = expression(values[f"totalslot{name}"])
        if isinstance(devices := values.get(f"assigned{name}"), str):
            ids = (re.sub(r"\W", "_", device) for device in re.findall(r"[^,\s]+", devices))
            full[f"available{name}"] = "{" + ", ".join(f"{name}_{device}" for device in ids) + "}"
    for name in ("totaldisk", "totalslotdisk"):
        if isinstance(values.get(name), int | float):
            full[name] = str(_steady_mib(values[name]) * 1024)
    return full


def _gpu_types(slot: JsonAd) -> list[str]:
    """The words of the GPUs' names, so that "a100" finds an "NVIDIA A100-SXM4-40GB"."""
    names = []
    for key, value in slot.items():
        if key.lower() == "gpus_devicename":
            names.append(value)
        elif isinstance(value, dict) and key.lower().startswith("gpus_"):
            names.append(lowered(value).get("devicename", ""))
    return sorted(set(re.findall(f"[^{re.escape(DEVICE_NAME_SEPARATORS)},]+", " ".join(map(str, names)).lower())))
