"""Jobs, as condor_q and condor_history list them."""

import re
from enum import IntEnum

from anyq.core.native import NativeJob, NativeState
from anyq.pools.htcondor.ads import JsonAd, lowered

TAG_ATTRIBUTE = "AnyqTag"
CPU_TIME_SUBCODE = 7301  # Marks the hold that our own periodic_hold asks for.
_NUMBERS = (
    "ClusterId,ProcId,JobStatus,LastJobStatus,NumJobStarts,ExitCode,ExitBySignal,ExitSignal,"
    "HoldReasonCode,HoldReasonSubCode,LastHoldReasonCode,LastHoldReasonSubCode"
)
_TEXTS = f"{TAG_ATTRIBUTE},Owner,HoldReason,LastHoldReason,RemoveReason,LastRejMatchReason"
JOB_ATTRIBUTES = f"{_NUMBERS},{_TEXTS}"
_TYPES = dict.fromkeys(_NUMBERS.lower().split(","), int) | dict.fromkeys(_TEXTS.lower().split(","), str)

_JOB_POLICY, _SYSTEM_POLICY, _OUT_OF_RESOURCES, _JOB_DURATION, _EXECUTE_DURATION = 3, 26, 34, 46, 47
_STARTD_POLICY = 21


class Status(IntEnum):
    IDLE = 1
    REMOVED = 3
    COMPLETED = 4
    HELD = 5


def parse_job(listed: JsonAd, is_in_queue: bool) -> NativeJob:
    # Users can give their jobs' attributes any type, and one odd job must not spoil everybody's listing.
    ad: JsonAd = {name: each for name, each in lowered(listed).items() if isinstance(each, _TYPES.get(name, object))}
    state, reason = _state(ad, is_in_queue)
    has_exited, by_signal = state is NativeState.EXITED, ad.get("exitbysignal") is True
    return NativeJob(
        id=f"{ad['clusterid']}.{ad['procid']}",
        tag=ad.get(TAG_ATTRIBUTE.lower(), ""),
        state=state,
        user=ad.get("owner", ""),
        reason=reason.strip(),
        exit_code=ad.get("exitcode") if has_exited and not by_signal else None,
        signal=ad.get("exitsignal") if has_exited and by_signal else None,
    )


def _state(ad: JsonAd, is_in_queue: bool) -> tuple[NativeState, str]:
    has_started = ad.get("numjobstarts", 0) > 0
    match ad["jobstatus"]:
        case Status.IDLE if has_started:
            return NativeState.LOST, "evicted"
        case Status.IDLE:
            return NativeState.PENDING, ad.get("lastrejmatchreason") or ""
        case Status.COMPLETED:
            return NativeState.EXITED, ""
        case Status.HELD:
            limit, reason = _limit_reached(ad)
            return limit or NativeState.HELD, reason
        case Status.REMOVED:
            limit, reason = _limit_reached(ad)
            if (limit or has_started) and ad.get("lastjobstatus") == Status.HELD:
                return limit or NativeState.LOST, reason
            if has_started and ad.get("lastjobstatus") == Status.IDLE:
                return NativeState.LOST, "evicted"
            # A removed job stays in the queue until its processes are gone.
            is_ending = is_in_queue and ad.get("lastjobstatus") not in (Status.IDLE, Status.HELD)
            return NativeState.RUNNING if is_ending else NativeState.CANCELLED, ad.get("removereason") or ""
    return NativeState.RUNNING, ""


def _limit_reached(ad: JsonAd) -> tuple[NativeState | None, str]:
    """The limit that the job's latest hold enforced, if any, and the reason for that hold."""
    hold = "holdreason" if ad.get("holdreasoncode") is not None else "lastholdreason"
    code, reason = ad.get(f"{hold}code"), ad.get(hold) or ""
    if code in (_JOB_DURATION, _EXECUTE_DURATION) or (code, ad.get(f"{hold}subcode")) == (
        _JOB_POLICY,
        CPU_TIME_SUBCODE,
    ):
        return NativeState.TIMED_OUT, reason
    # The same codes serve for disk, and for whatever else a site's policy says.
    if code in (_OUT_OF_RESOURCES, _SYSTEM_POLICY, _STARTD_POLICY) and re.search(r"(?i)memory", reason):
        return NativeState.OUT_OF_MEMORY, reason
    return None, reason
