"""What HTCondor's job ads say about past work."""

from collections.abc import Callable, Collection, Iterator

from anyq.simulation.traces.condor_ads import Ad, json_ads, long_ads
from anyq.simulation.traces.source import BadTrace, Source
from anyq.simulation.traces.tally import NEVER_RAN, NOT_ENDED, Tally
from anyq.simulation.traces.values import (
    MAX_COUNT,
    MAX_DATE_S,
    MAX_DURATION_S,
    MAX_MEMORY_MIB,
    MAX_PRIORITY,
    Remembered,
    count,
    name,
    number,
    time_limit,
)
from anyq.simulation.workload import PastJob

EXPORT_COMMAND = "condor_history -long"
OUTSIDE_THE_POOL = "ran outside the pool's slots"

_RUN_TIMES = ("LastRemoteWallClockTime", "JobCurrentStartDate", "CompletionDate", "RemoteWallClockTime")
_TIME_LIMITS = {
    "AllowedExecuteDuration": 1, "AllowedJobDuration": 1, "MaxRuntime": 1, "RequestRuntime": 1, "BatchRuntime": 1,
    "MaxWallTimeMins": 60,
}  # fmt: skip
_ATTRIBUTES = (
    *_RUN_TIMES, *_TIME_LIMITS, "QDate", "JobStatus", "JobUniverse", "JobPrio", "MaxHosts", "RequestCpus",
    "CpusProvisioned", "RequestMemory", "MemoryProvisioned", "RequestGpus", "GPUsProvisioned", "Owner", "User",
    "AcctGroup", "AccountingGroup", "NiceUser",
)  # fmt: skip
_REMOVED, _COMPLETED = 3, 4
_SCHEDULER_UNIVERSE, _PARALLEL_UNIVERSE, _LOCAL_UNIVERSE = 7, 11, 12
_NICE_GROUP = "nice-user"


def read_condor_long(source: Source, tally: Tally) -> None:
    _read(long_ads, source, tally)


def read_condor_json(source: Source, tally: Tally) -> None:
    _read(json_ads, source, tally)


def _read(ads: Callable[[Source, Collection[str]], Iterator[Ad]], source: Source, tally: Tally) -> None:
    names = Remembered(name)
    for ad in ads(source, frozenset(map(str.lower, _ATTRIBUTES))):
        if ad.get("qdate") is None:
            raise BadTrace(f"the job has no QDate; export all attributes, with `{EXPORT_COMMAND}`")
        if ad.get("jobstatus", _COMPLETED) not in (_REMOVED, _COMPLETED):
            tally.leave_out(NOT_ENDED)
        elif ad.get("jobuniverse") in (_SCHEDULER_UNIVERSE, _LOCAL_UNIVERSE):
            tally.leave_out(OUTSIDE_THE_POOL)
        elif (run_s := _run_time(ad)) is None:
            tally.leave_out(NEVER_RAN)
        else:
            tally.add(_job(ad, run_s, names))


def _job(ad: Ad, run_s: float, names: Remembered[str]) -> PastJob:
    hosts = max(1, _amount(ad, "MaxHosts")) if ad.get("jobuniverse") == _PARALLEL_UNIVERSE else 1
    limits = (time_limit(value, key, unit_s) for key, unit_s in _TIME_LIMITS.items() if (value := _site_value(ad, key)))
    # AccountingGroup ends with the user's name, and jobs that set it themselves have no AcctGroup.
    charged = _text(ad, "AccountingGroup")
    group = _text(ad, "AcctGroup") or charged.rpartition(".")[0] or charged
    return PastJob(
        submitted_at=number(ad["qdate"], "QDate", MAX_DATE_S),
        run_s=run_s,
        cpus=(_amount(ad, "RequestCpus", "CpusProvisioned") or 1) * hosts,
        memory_mib=_amount(ad, "RequestMemory", "MemoryProvisioned", most=MAX_MEMORY_MIB) * hosts,
        gpus=_amount(ad, "RequestGpus", "GPUsProvisioned") * hosts,
        nodes=1 if hosts == 1 else None,  # The slots of a parallel job may share machines.
        time_s=min(filter(None, limits), default=None),
        user=names[_text(ad, "Owner") or _text(ad, "User").partition("@")[0]],
        group="" if group == _NICE_GROUP else names[group],
        priority=int(number(ad.get("jobprio") or 0, "JobPrio", MAX_PRIORITY, least=-MAX_PRIORITY)),
        nice=ad.get("niceuser") is True or group == _NICE_GROUP,
    )


def _run_time(ad: Ad) -> float | None:
    """Of the last run. RemoteWallClockTime adds those that were evicted, so it is the last resort."""
    last_s, started, ended, total_s = (number(ad.get(key.lower()) or 0, key, MAX_DATE_S) for key in _RUN_TIMES)
    if started and ended:
        return number(max(0.0, ended - started), "the time from start to completion", MAX_DURATION_S)
    if last_s or total_s:
        return number(last_s or total_s, "RemoteWallClockTime", MAX_DURATION_S)
    if "remotewallclocktime" not in ad and ad.get("jobstatus") != _REMOVED:
        raise BadTrace(f"the job has no RemoteWallClockTime; export all attributes, with `{EXPORT_COMMAND}`")
    return 0 if started else None


def _amount(ad: Ad, *keys: str, most: float = MAX_COUNT) -> int:
    """From the first of `keys` that is not an expression."""
    return next((count(ad[key.lower()], key, most) for key in keys if ad.get(key.lower()) is not None), 0)


def _site_value(ad: Ad, key: str) -> float | None:
    """Users set these attributes freely, and a site's policy passes over what makes no sense."""
    value = ad.get(key.lower())
    if isinstance(value, str) and value.isdecimal():
        return float(value)
    return value if isinstance(value, int | float) and value > 0 else None


def _text(ad: Ad, key: str) -> str:
    value = ad.get(key.lower())
    return value if isinstance(value, str) else ""
