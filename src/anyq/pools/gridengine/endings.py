"""What Grid Engine's records leave out about how a job ended, from what was seen of the job before."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.queued.hosts import seconds

_USUAL_FLUSH_S = 15
_FLUSH_MARGIN_S = 5


def flush_time_s(reporting_params: str) -> int:
    """How long the master may keep a record before it writes it to the accounting file."""
    stated = dict(re.findall(r"(\w+)=([\d:]+)", reporting_params))
    found = seconds(stated.get("accounting_flush_time", stated.get("flush_time", "")))
    return _USUAL_FLUSH_S if found is None else found


class Endings:
    def __init__(self) -> None:
        self._were_suspended: set[str] = set()
        self._unrecorded_since: dict[str, float] = {}

    def note(self, listing: list[NativeJob], known: Collection[str]) -> None:
        """Remember which jobs are suspended, and forget those that nobody will ask about."""
        wanted = {*known, *(job.id for job in listing)}
        self._were_suspended &= wanted
        self._were_suspended |= {job.id for job in listing if job.state is NativeState.SUSPENDED}
        self._unrecorded_since = {key: since for key, since in self._unrecorded_since.items() if key in wanted}

    def recorded(self, job: NativeJob) -> NativeJob:
        """h_rt goes on counting while a job is suspended, so reaching it does not show that the task used its time."""
        if job.state is NativeState.TIMED_OUT and job.id in self._were_suspended:
            return replace(job, state=NativeState.LOST, reason="its time in the queue ran out after a suspension")
        return job

    def unrecorded(self, native_id: str, flush_s: int, now: float) -> NativeJob:
        """For a job that the master no longer has. One that never started leaves no record."""
        waited_s = now - self._unrecorded_since.setdefault(native_id, now)
        is_overdue = waited_s > flush_s + _FLUSH_MARGIN_S
        return NativeJob(id=native_id, tag="", state=NativeState.GONE if is_overdue else NativeState.ENDING)
