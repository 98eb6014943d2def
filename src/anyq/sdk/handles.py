"""Submitting jobs, and all that can then be done with one."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Literal, Unpack

from anyq.agent.recipe import Json
from anyq.client.api import FINAL_STATES, LONGEST_WAIT_S
from anyq.client.handing import hand_in, send_credentials
from anyq.client.output import Reader
from anyq.errors import AnyqError, ForbiddenError, InputError
from anyq.sdk import keywords
from anyq.sdk.connections import borrowed
from anyq.sdk.keywords import Needs, Options, Path
from anyq.sdk.records import Attempt, Plan, Prospect, State, Status, Summary, read
from anyq.spec import JobSpec

log = logging.getLogger("anyq")


class JobFailedError(AnyqError):
    """It has failed or been cancelled."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


def deadline_for(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def until(deadline: float) -> float:
    """The seconds that one request may wait."""
    return max(0, min(LONGEST_WAIT_S, deadline - time.monotonic()))


@dataclass(frozen=True)
class Job:
    """A job by its id or, with `index`, one of its tasks. Every method asks the server."""

    id: int
    index: int | None = None
    can_run: bool = field(default=True, compare=False, repr=False)  # False if, when submitted, it fitted no pool.

    def __post_init__(self) -> None:
        if not isinstance(self.id, int) or not isinstance(self.index, int | None):
            raise TypeError("a job's id and a task's index are whole numbers")

    def __int__(self) -> int:
        if self.index is not None:
            raise InputError(f"{self} is one task, and only a whole job will do here")
        return self.id

    def __str__(self) -> str:
        return str(self.id) if self.index is None else f"{self.id}.{self.index}"

    def task(self, index: int) -> "Job":
        return Job(self.id, index)

    def status(self) -> Status:
        with borrowed() as client:
            return _status(client.status(self.id, self.index))

    def wait(self, timeout: float | None = None, *, check: bool = False) -> Status:
        """Until it has ended, or else raise TimeoutError. With `check`, raise JobFailedError unless it is done."""
        deadline = deadline_for(timeout)
        with borrowed() as client:
            answer = client.status(self.id, self.index, until(deadline))
            while answer["state"] not in FINAL_STATES and time.monotonic() < deadline:
                answer = client.status(self.id, self.index, until(deadline))
        status = _status(answer)
        if not status.has_ended:
            raise TimeoutError(f"job {self} is still {status.state}")
        if check and status.state != "done":
            raise JobFailedError(" ".join([f"job {self} has ended as {status.state}.", *self.why()]), status)
        return status

    def why(self) -> list[str]:
        """Sentences on why it waits, or has failed."""
        with borrowed() as client:
            answer = client.call("GET", f"/jobs/{self.id}/why", task=self.index)
        return [
            *answer["reasons"],
            *(f"{each['name']}: {each['reason']}" for each in answer["pools"] if each["reason"]),
        ]

    def attempts(self) -> list[Attempt]:
        with borrowed() as client:
            return [read(Attempt, each) for each in client.pages(f"/jobs/{self.id}/attempts", task=self.index)]

    def output(self, stream: Literal["stdout", "stderr"] = "stdout", *, all_attempts: bool = False) -> str:
        """What each task's last attempt has written so far, by index. Bytes that are not UTF-8 are replaced.

        It raises AnyqError if some of that is missing or out of reach.
        """
        return self.output_bytes(stream, all_attempts=all_attempts).decode(errors="replace")

    def output_bytes(self, stream: Literal["stdout", "stderr"] = "stdout", *, all_attempts: bool = False) -> bytes:
        if stream not in ("stdout", "stderr"):
            raise InputError(f"there is no stream {stream!r}; name 'stdout' or 'stderr'")
        with borrowed() as client:
            if not client.status(self.id, self.index)["is_own"]:
                raise ForbiddenError(f"only its owner may read the output of job {self.id}")
            attempts, reader = client.pages(f"/jobs/{self.id}/attempts", task=self.index), Reader(client, self.id)
            pieces: list[bytes] = []
            for _, own in groupby([attempt for attempt in attempts if attempt["started_at"]], itemgetter("task")):
                *earlier, last = own
                if all_attempts:
                    for attempt in earlier:
                        pieces += reader.earlier(attempt, stream)
                pieces += reader.more(last, stream)
            return b"".join(pieces)

    def cancel(self, *, force: bool = False) -> int:
        """This and the next three return how many tasks they have touched."""
        return self._act("cancel", force)

    def hold(self) -> int:
        return self._act("hold")

    def release(self) -> int:
        return self._act("release")

    def retry(self, *, force: bool = False) -> int:
        return self._act("retry", force)

    def edit(self, *, throttle: int | None = None, **needs: Unpack[Needs]) -> None:
        """Change what the tasks that have not started ask for."""
        changes = keywords.overrides(needs, Needs)
        if throttle is not None:
            changes["throttle"] = throttle
        with borrowed() as client:
            _warn(client.edit(int(self), changes)["warnings"])

    def _act(self, verb: str, force: bool = False) -> int:
        with borrowed() as client:
            return int(client.act(verb, self.id, self.index, force)["tasks"])


def _status(answer: Json) -> Status:
    return read(Status, answer, attempt=read(Attempt, answer["attempt"]) if answer.get("attempt") else None)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("anyq: %s", warning)


def _submit(spec: JobSpec, notes: list[str]) -> Job:
    with borrowed() as client:
        receipt = hand_in(client, spec)
    _warn([*notes, *receipt["warnings"]])
    return Job(receipt["id"], can_run=receipt["can_run"])


def _plan(spec: JobSpec, notes: list[str]) -> Plan:
    with borrowed() as client:
        answer = client.plan(spec)
    return read(
        Plan,
        answer,
        request={name: value for name, value in answer["request"].items() if value is not None},
        argv=answer["first_task"]["argv"],
        pools=[read(Prospect, each) for each in answer["pools"]],
        notes=[*notes, *answer["notes"]],
    )


def submit(command: Iterable[Path], **options: Unpack[Options]) -> Job:
    """Submit a command, given as a list of words. No shell reads them."""
    return _submit(*keywords.command_spec(command, options))


def submit_each(commands: Iterable[Iterable[Path]], **options: Unpack[Options]) -> list[Job]:
    """Submit a separate job for each command, up to 1,000 in one request."""
    submitted: list[Job] = []
    with borrowed() as client:
        for spec, notes, some in keywords.command_lots(commands, options):
            send_credentials(client, spec)
            receipts = client.submit_each(spec, some)
            _warn([*notes, *receipts[0][1]["warnings"]])
            submitted += (Job(each, can_run=receipt["can_run"]) for ids, receipt in receipts for each in ids)
    return submitted


def submit_file(path: Path, args: Iterable[Path] = (), **options: Unpack[Options]) -> Job:
    """Submit a job file of any format, or a program. The options win over the file."""
    return _submit(*keywords.file_spec(path, args, options))


def plan(command: Iterable[Path], **options: Unpack[Options]) -> Plan:
    """Say where a command would fit and when it would start. Nothing is submitted."""
    return _plan(*keywords.command_spec(command, options))


def plan_file(path: Path, args: Iterable[Path] = (), **options: Unpack[Options]) -> Plan:
    return _plan(*keywords.file_spec(path, args, options))


def wait(jobs: Iterable[Job], timeout: float | None = None, *, check: bool = False) -> list[Status]:
    """As `Job.wait`, for all of them."""
    deadline = deadline_for(timeout)
    return [job.wait(deadline - time.monotonic(), check=check) for job in jobs]


def jobs(
    *states: State,
    ids: Iterable[Job | int] | None = None,
    name: str | None = None,
    search: str | None = None,
    of_others: bool = False,
) -> Iterator[Summary]:
    """Newest first, fetched a page at a time. `of_others` adds the jobs that you oversee."""
    query = {"states": list(states), "name": name, "search": search, "of_others": of_others or ids is not None}
    with borrowed() as client:
        found = client.pages("/jobs", **query) if ids is None else client.summaries(map(int, ids), **query)
        yield from (read(Summary, each) for each in found)
