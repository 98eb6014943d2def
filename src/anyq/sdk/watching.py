"""Changes, as the server commits them."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

from anyq.errors import InputError
from anyq.sdk import handles
from anyq.sdk.connections import borrowed
from anyq.sdk.handles import Job, deadline_for, until
from anyq.sdk.records import Event, Gap, JobEvent, LeaseStatus, TaskEvent, read

_KINDS: dict[str, type[Event]] = {"job": JobEvent, "task": TaskEvent, "lease": LeaseStatus, "gap": Gap}


def events(
    *kinds: Literal["job", "task", "lease"],
    jobs: Iterable[Job | int] | None = None,
    of_others: bool = False,
    timeout: float | None = None,
) -> Iterator[Event]:
    """All that happens from this call on. It ends after `timeout` seconds, if that is given."""
    query = {"kinds": list(kinds), "jobs": None if jobs is None else list(map(int, jobs)), "of_others": of_others}
    if query["jobs"] == []:
        raise InputError("jobs: name at least one, or leave it out for all")
    deadline = deadline_for(timeout)
    with borrowed() as client:
        start = client.call("GET", "/events/next", **query)["next"]

    def follow(after: str) -> Iterator[Event]:
        while True:
            with borrowed() as client:
                page = client.call("GET", "/events/next", after=after, wait_s=f"{until(deadline):.3f}", **query)
            yield from (read(_KINDS[each["event"]], each) for each in page["items"] if each["event"] in _KINDS)
            if time.monotonic() >= deadline:
                return
            after = page["next"]

    return follow(start)


def as_completed(jobs: Iterable[Job], timeout: float | None = None) -> Iterator[Job]:
    """Each job as it ends, however it does. Raises TimeoutError if some have not within `timeout` seconds."""
    left = {int(job): job for job in jobs}
    changes = events("job", of_others=True, timeout=timeout)

    def ended_already() -> list[Job]:
        found = {each.id: each.has_ended for each in handles.jobs(ids=left)}
        for unknown in left.keys() - found.keys():
            found[unknown] = left[unknown].status().has_ended  # This says what is wrong with it.
        return [left.pop(number) for number in sorted(found) if found[number]]

    yield from ended_already()
    while left:
        event = next(changes, None)
        if event is None:
            raise TimeoutError(f"{len(left):,} of the jobs have not ended")
        if isinstance(event, Gap):
            yield from ended_already()
        elif isinstance(event, JobEvent) and event.has_ended and event.id in left:
            yield left.pop(event.id)
