"""Jobs, as condor_q and condor_history list them."""

import re
from enum import IntEnum

from anyq.core.native import NativeJob, NativeState
from anyq.pools.htcondor.ads import JsonAd, lowered
from anyq.pools.text import told_folder

TAG_ATTRIBUTE = "AnyqTag"
TAG_VARIABLE = "ANYQ_NATIVE_TAG"  # A second copy of the tag, which still marks the job when the attribute is changed.
CPU_TIME_SUBCODE = 7301  # Marks the hold that our own periodic_hold asks for.
_NUMBERS = (
    "ClusterId,ProcId,JobStatus,LastJobStatus,NumJobStarts,ExitCode,ExitBySignal,ExitSignal,ShadowBday,"
    "HoldReasonCode,HoldReasonSubCode,LastHoldReasonCode,LastHoldReasonSubCode,VacateReasonCode,"
    "ResidentSetSize,MemoryProvisioned"
)
_TEXTS = f"{TAG_ATTRIBUTE},Owner,Iwd,HoldReason,LastHoldReason,RemoveReason,LastRejMatchReason"
JOB_ATTRIBUTES = f"{_NUMBERS},{_TEXTS}"
_TYPES = dict.fromkeys(_NUMBERS.lower().split(","), int) | dict.fromkeys(_TEXTS.lower().split(","), str)

# A site's policy gives either words of its own or its whole expression as the reason. No code says what it was about.
_ABOUT_MEMORY = re.compile(r"(?i)memory|ResidentSetSize|ImageSize")
_ABOUT_TIME = re.compile(r"(?i)time(?!s\b)|duration|wall|EnteredCurrentStatus|StartDate|too long|\b(hour|day)s?\b")
_BY_A_PERSON = re.compile(r"\(by user [^)]*\)\s*$")  # The schedd adds this to the reason that condor_rm gives.


class Status(IntEnum):
    IDLE = 1
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    SUSPENDED = 7


class HoldCode(IntEnum):
    USER_REQUEST = 1
    JOB_POLICY = 3
    SUBMITTED_ON_HOLD = 15
    STARTD_POLICY = 21
    SYSTEM_POLICY = 26
    OUT_OF_RESOURCES = 34
    JOB_DURATION = 46
    EXECUTE_DURATION = 47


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
        folder=told_folder(ad.get("iwd", "")),
        reason=reason.strip(),
        exit_code=ad.get("exitcode") if has_exited and not by_signal else None,
        signal=ad.get("exitsignal") if has_exited and by_signal else None,
    )


def _state(ad: JsonAd, is_in_queue: bool) -> tuple[NativeState, str]:
    # A job is listed as held or removed at once, but keeps its shadow until its processes are gone.
    has_processes = is_in_queue and "shadowbday" in ad
    match ad["jobstatus"]:
        case Status.IDLE if _has_started(ad):
            return _after_eviction(ad)
        case Status.IDLE:
            return NativeState.PENDING, ad.get("lastrejmatchreason") or ""
        case Status.COMPLETED:
            return NativeState.EXITED, ""
        case Status.SUSPENDED:
            return NativeState.SUSPENDED, ""
        case Status.HELD | Status.REMOVED if has_processes:
            return NativeState.ENDING, ""
        case Status.HELD:
            return _after_hold(ad)
        case Status.REMOVED if is_in_queue and _was_running(ad):
            return NativeState.ENDING, ""
        case Status.REMOVED:
            return _after_removal(ad)
    return NativeState.RUNNING, ""


def _has_started(ad: JsonAd) -> bool:
    return bool(ad.get("numjobstarts"))


def _was_running(ad: JsonAd) -> bool:
    return ad.get("lastjobstatus") not in (Status.IDLE, Status.HELD)


def _after_hold(ad: JsonAd) -> tuple[NativeState, str]:
    """What the job's latest hold means, and the reason for it."""
    hold = "holdreason" if "holdreasoncode" in ad else "lastholdreason"
    reason = ad.get(hold, "")
    match ad.get(f"{hold}code"):
        case None | HoldCode.USER_REQUEST | HoldCode.SUBMITTED_ON_HOLD:
            return NativeState.HELD, reason
        case HoldCode.JOB_DURATION | HoldCode.EXECUTE_DURATION:
            return NativeState.TIMED_OUT, reason
        case HoldCode.JOB_POLICY if ad.get(f"{hold}subcode") == CPU_TIME_SUBCODE:
            return NativeState.TIMED_OUT, reason
        case HoldCode.OUT_OF_RESOURCES | HoldCode.SYSTEM_POLICY | HoldCode.STARTD_POLICY if _is_for_memory(ad, reason):
            return NativeState.OUT_OF_MEMORY, reason
    return NativeState.ERROR, reason


def _after_eviction(ad: JsonAd) -> tuple[NativeState, str]:
    """A job that has run is idle again also when a site holds it and then releases it."""
    state, reason = _after_hold(ad)
    hold_code = ad.get("lastholdreasoncode")
    if state is not NativeState.HELD and ad.get("vacatereasoncode", hold_code) == hold_code:
        return state, reason
    return NativeState.LOST, "evicted"


def _after_removal(ad: JsonAd) -> tuple[NativeState, str]:
    """What stopped the job comes before who then removed it."""
    reason = ad.get("removereason", "")
    if ad.get("lastjobstatus") == Status.IDLE and _has_started(ad):
        return _after_eviction(ad)
    was_held = ad.get("lastjobstatus") == Status.HELD
    held_as, hold_reason = _after_hold(ad)
    if was_held and held_as is not NativeState.HELD:
        return held_as, hold_reason
    if _BY_A_PERSON.search(reason):
        return NativeState.CANCELLED, reason
    if was_held and _has_started(ad):
        return NativeState.LOST, hold_reason
    if _was_running(ad) and _is_for_memory(ad, reason):
        return NativeState.OUT_OF_MEMORY, reason
    if _was_running(ad) and _ABOUT_TIME.search(reason):
        return NativeState.TIMED_OUT, reason
    return NativeState.ERROR, reason or "HTCondor removed it and gave no reason"


def _is_for_memory(ad: JsonAd, reason: str) -> bool:
    """Where one expression limits both memory and time, what the job used decides."""
    if not _ABOUT_MEMORY.search(reason):
        return False
    used_mib = ad.get("residentsetsize", 0) / 1024
    return " expression '" not in reason or not _ABOUT_TIME.search(reason) or used_mib > ad.get("memoryprovisioned", 0)
