"""Jobs, as qstat and qacct list them."""

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.gridengine.complexes import mib, parse_settings
from anyq.pools.gridengine.instances import document
from anyq.pools.text import told_folder

_OVER_A_LIMIT, _SIGNALLED = 37, 100  # Values of qacct's `failed`.
_IN_ERROR_STATE = range(26, 31)  # Those that leave a job in Eqw, such as an output file that cannot be opened.


class Details(NamedTuple):
    folder: str
    error: str


def parse_listing(listing: str, tag_prefix: str) -> Iterator[NativeJob]:
    """Read `qstat -xml -r`."""
    for element in document(listing).iter("job_list"):
        awaited = (each.text or "" for each in element.iter("predecessor_jobs_req"))
        letters = element.findtext("state", "")
        if "E" in letters and "q" in letters:
            state = NativeState.ERROR
        elif "q" in letters:
            state = NativeState.HELD if "h" in letters else NativeState.PENDING
        elif "d" in letters:
            state = NativeState.ENDING
        elif re.search("[sST]", letters):  # By a person, with its queue, or at a threshold.
            state = NativeState.SUSPENDED
        else:
            state = NativeState.RUNNING
        tag = next((name for name in awaited if name.startswith(tag_prefix)), "")
        native_id = str(int(element.findtext("JB_job_number", "")))
        restarts = 1 if "R" in letters else 0  # It does not say how many.
        yield NativeJob(id=native_id, tag=tag, state=state, user=element.findtext("JB_owner", ""), restarts=restarts)


def parse_details(listing: str) -> dict[str, Details]:
    """Read `qstat -j`, by id."""
    details = {}
    for text in re.split(r"(?m)^job_number: +", listing)[1:]:
        start = re.search(r"(?m)^cwd: +(.*)", text) or re.search(r"(?m)^sge_o_home: +(.*)", text)
        error = re.search(r"(?m)^error reason +\d+: +(?:\S+ \S+ \[\d+:\d+\]: )?(.*)", text)
        details[text.split()[0]] = Details(told_folder(start[1]) if start else "", error[1] if error else "")
    return details


def parse_accounts(listing: str) -> dict[str, NativeJob]:
    """Read `qacct -j`. Of several records with one id, the last counts."""
    records = map(parse_settings, re.split(r"(?m)^=+$", listing))
    whole = (each for each in records if "jobnumber" in each and each.get("pe_taskid", "NONE") == "NONE")
    return {each["jobnumber"]: replace(_ending(each), user=each.get("owner", "")) for each in whole}


def _ending(record: dict[str, str]) -> NativeJob:
    code, _, words = record["failed"].partition(":")
    failed, status = int(code), int(record["exit_status"].split()[0])
    native_id, reason = record["jobnumber"], words.strip()
    if failed == 0:
        return NativeJob(id=native_id, tag="", state=NativeState.EXITED, exit_code=status)
    if failed == _OVER_A_LIMIT:
        state = NativeState.OUT_OF_MEMORY if _used_its_memory(record) else NativeState.TIMED_OUT
    elif failed == _SIGNALLED and status == 128 + signal.SIGKILL:  # The script itself was killed, not its command.
        state, reason = NativeState.CANCELLED, "deleted, or killed by Grid Engine"
    elif failed == _SIGNALLED and status > 128:
        return NativeJob(id=native_id, tag="", state=NativeState.EXITED, signal=status - 128)
    elif failed in _IN_ERROR_STATE:
        state = NativeState.ERROR
    else:
        state = NativeState.LOST
    return NativeJob(id=native_id, tag="", state=state, reason=reason)


def _used_its_memory(record: dict[str, str]) -> bool:
    """Grid Engine has one code for all limits."""
    limit = re.search(r"\bh_vmem=(\w+)", record.get("category", ""))
    used_mib = mib(record.get("maxvmem", "")) or 0
    return limit is not None and used_mib >= (mib(limit[1]) or 1) * int(record.get("slots", 1))
