"""Finds the job that keeps causing an internal error, so that it can be held while all others go on.

The job is read from the error's traceback. That covers all of a pass, a commit and a start, at no cost to them.
"""

import errno
import time
import traceback
from collections.abc import Iterator, Mapping
from enum import IntEnum
from types import TracebackType

from anyq.core import attempts, tasks
from anyq.core.model import Attempt, Demand, End, Job, Outcome, TaskState, digest_of
from anyq.core.outbox import Outbox
from anyq.core.state import Forward, Shape
from anyq.errors import UnavailableError
from anyq.store.backend import Deposed, StoreDamaged
from anyq.store.batch import Batch
from anyq.store.database import Store

REPEAT_S = 300  # An error that comes again within this time is taken to be repeatable.
MAX_GIVEN_UP = 3  # Jobs. If more seem to need it, the fault is hardly theirs, and no more tasks are ended.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class Remedy(IntEnum):
    """Each is tried if the one before it has not helped."""

    HOLD = 1
    HOLD_IN_STORE = 2  # Before it is loaded.
    END_ATTEMPTS = 3
    LEAVE_OUT = 4  # This server no longer loads it.


class Faults:
    def __init__(self) -> None:
        self.to_hold: dict[int, str] = {}  # Jobs and their notes, until the hold is committed.
        self.to_repair: dict[int, tuple[Remedy, str]] = {}
        self.left_out: set[int] = set()
        self._remedies: dict[int, Remedy] = {}
        self._seen_at: dict[object, float] = {}  # By the kind of error and the line that raised it.
        self._blamed_shapes: set[str] = set()
        self._last_at = float("-inf")

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self._last_at < REPEAT_S

    def is_repeat(self, error: Exception) -> bool:
        """Note the error, and say whether it has come before."""
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        kind = (type(error), frame.f_code, line)
        earlier = self._seen_at.get(kind, float("-inf"))
        self._seen_at[kind] = self._last_at = time.monotonic()
        return self._last_at - earlier < REPEAT_S

    def blame(self, error: Exception, jobs: Mapping[int, Job]) -> list[int]:
        """Choose the next remedy for the jobs at fault, and return those for which there is one."""
        return [job.id for job in self._at_fault(error, jobs) if self._choose_remedy(job, note_for(error))]

    def _at_fault(self, error: Exception, jobs: Mapping[int, Job]) -> list[Job]:
        shape = None
        for subject in _subjects(error.__traceback__):
            if isinstance(subject, str):
                shape = shape or subject
            elif (job := jobs.get(subject)) and job.pilot and job.pilot.origin:
                shape = job.pilot.origin  # Another pilot would be made for the same work.
                self._blamed_shapes.add(shape)
                break
            elif job and shape is None:
                return [job]
            elif job and shape in job.shapes():
                if job.on_hold or shape not in self._blamed_shapes:
                    self._blamed_shapes.add(shape)
                    return [job]
                break  # It is the second job with this request, so the request is at fault.
            elif shape is None:  # It is not stored, or has ended.
                return []
        alike = [job for job in jobs.values() if shape in job.shapes()]
        return [job for job in alike if not job.on_hold] or [job for job in alike if job.active][:1]

    def _choose_remedy(self, job: Job, note: str) -> bool:
        last = self._remedies.get(job.id)
        if last is None or not (job.on_hold or job.id in self.to_hold):  # It may have been released.
            remedy = Remedy.HOLD
        elif last is Remedy.LEAVE_OUT:
            return False
        else:
            remedy = Remedy(last + 1)
        given_up = [number for number, other in self._remedies.items() if other >= Remedy.END_ATTEMPTS]
        if remedy is Remedy.END_ATTEMPTS and len(given_up) >= MAX_GIVEN_UP:
            return False
        self._remedies[job.id] = remedy
        self.to_hold[job.id] = note
        if remedy is Remedy.LEAVE_OUT:
            self.left_out.add(job.id)
        elif remedy is not Remedy.HOLD:
            self.to_repair[job.id] = (remedy, note)
        return True


def note_for(error: Exception) -> str:
    """Without the error's text, which may tell of other users' jobs."""
    return f"it causes an internal error ({type(error).__name__}); the server's log has the details"


def may_be_a_jobs(error: Exception) -> bool:
    """Not so the troubles of the store or of the host."""
    if isinstance(error, OSError):
        return error.errno not in _SHORTAGES
    is_the_databases = type(error).__module__.partition(".")[0] in ("sqlalchemy", "sqlite3", "psycopg")
    return not is_the_databases and not isinstance(error, Deposed | StoreDamaged | UnavailableError | MemoryError)


def _subjects(trace: TracebackType | None) -> Iterator[int | str]:
    """The job or the shape that each call was working on, from the innermost outwards."""
    for frame, _ in reversed(list(traceback.walk_tb(trace))):
        values = list(frame.f_locals.values())
        found = [value.attempt.job for value in values if isinstance(value, Forward)]
        found += [value.job for value in values if isinstance(value, Attempt)]
        found += [value.id for value in values if isinstance(value, Job)]
        shapes = [value.key for value in values if isinstance(value, Shape)]
        shapes += [digest_of(value.text()) for value in values if isinstance(value, Demand)]
        yield from (found or shapes)[:1]


def hold_record(job: Job, note: str) -> None:
    """For a job that is not loaded. With `on_hold`, an attempt that turns out to be lost is held too."""
    tasks.put(job, TaskState.HELD, tasks.unqueue(job, 0, job.size))
    job.on_hold = True
    job.note = note


def repair(store: Store, number: int, remedy: Remedy, note: str) -> Batch:
    """The commit that applies a remedy to a job's stored records."""
    outbox = Outbox()
    if job := store.job(number):
        hold_record(job, note)
        outbox.jobs[number] = job
        if remedy is Remedy.END_ATTEMPTS:
            _end_attempts(job, [attempt for attempt in store.open_attempts() if attempt.job == number], outbox)
    batch = Batch()
    batch.add_outbox(outbox, store.counters())
    return batch


def _end_attempts(job: Job, unfinished: list[Attempt], outbox: Outbox) -> None:
    """An agent ends what has no open attempt. A native job may run on, so the task waits for a person."""
    now = time.time()
    for attempt in unfinished:
        tasks.put(job, TaskState.HELD, [attempt.position, attempt.position + 1])
        if attempt.started_at is None:
            outbox.dropped.append(attempt.id)
            continue
        if attempt.suspended_at is not None:
            attempts.resume(attempt, now)
        attempts.end(attempt, End(attempt.id, Outcome.LOST), now)
        attempt.detail = "it was given up after an internal error of the server"
        attempt.result = TaskState.HELD
        outbox.attempts[attempt.id] = attempt
    job.active = job.running = job.suspended = 0
    job.requeued = set()
