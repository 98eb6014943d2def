"""The rows of one commit."""

from typing import Any

import msgspec
from msgspec import Struct

from anyq.core.model import Attempt, Counters, digest_of
from anyq.core.outbox import Outbox, Used
from anyq.spec import JobSpec
from anyq.store import finding, json_text
from anyq.store.pruning import Pruning

Row = tuple[Any, ...]

ASSIGNED_FIELDS = 7  # An attempt's first fields are all that it has until something happens to it.
FIELDS_BEFORE_FILES = Attempt.__struct_fields__.index("file_notes")  # The rest tell of the files that it has left.
_NO_FILES = (None,) * (len(Attempt.__struct_fields__) - FIELDS_BEFORE_FILES)
_UNTOUCHED = msgspec.structs.astuple(Attempt(0, 0, 0, "", "", None, 0))[ASSIGNED_FIELDS:]


def usage_rows(used: Used) -> list[Row]:
    return [
        (hour, *payer.key[:2], pool, load[0] * seconds, load[1] * seconds, load[2] * seconds, load[0] * moment)
        for (hour, payer, pool, load), (seconds, moment) in used.items()
    ]


class Batch(Struct):
    """One commit. Its rows are plain values, so the core may go on changing while another thread writes them."""

    blobs: dict[str, str] = {}
    specs: list[Row] = []
    retried: list[Row] = []
    jobs: list[Row] = []
    attempts: list[Row] = []
    assigned: list[Row] = []  # Attempts that have only their first fields. Binding the others would cost more.
    without_files: list[Row] = []  # Likewise those that lack only the last.
    dropped: list[Row] = []
    usage: list[Row] = []
    letters: list[Row] = []  # Owner, job and body.
    delivered: list[Row] = []  # Letters' ids.
    counters: str = ""
    has_counters: bool = False
    pruning: Pruning | None = None
    last_environment: tuple[object, str] = (None, "")  # With its digest. Jobs that come together have one.

    def add_blob(self, body: str) -> str:
        digest = digest_of(body)
        self.blobs[digest] = body
        return digest

    def add_spec(self, job: int, spec: JobSpec) -> None:
        environment = spec.get("environment", {})
        if environment is not self.last_environment[0]:
            self.last_environment = (environment, self.add_blob(json_text.encode(environment).decode()))
        body = json_text.encode({**spec, "environment": {}}).decode()
        self.specs.append((job, spec.get("key"), self.last_environment[1], body))

    def add_outbox(self, outbox: Outbox, counters: Counters) -> None:
        self.jobs = [
            (
                job.id,
                job.serial,
                job.state,
                msgspec.json.encode(job).decode(),
                job.owner,
                job.group,
                finding.words_of(job),
                finding.line_of(job),
            )
            for job in outbox.jobs.values()
        ]
        self.attempts, self.assigned, self.without_files = [], [], []
        for row in map(msgspec.structs.astuple, outbox.attempts.values()):
            if row[ASSIGNED_FIELDS:] == _UNTOUCHED:
                self.assigned.append(row[:ASSIGNED_FIELDS])
            elif row[FIELDS_BEFORE_FILES:] == _NO_FILES:
                self.without_files.append(row[:FIELDS_BEFORE_FILES])
            else:
                self.attempts.append(row)
        self.dropped = [(number,) for number in outbox.dropped]
        self.blobs |= outbox.demands
        self.usage, self.has_counters = usage_rows(outbox.used), outbox.has_counters
        self.counters = msgspec.json.encode(counters).decode()

    def __bool__(self) -> bool:
        attempts = self.attempts or self.assigned or self.without_files
        rows = self.jobs or attempts or self.dropped or self.specs or self.blobs or self.usage
        return bool(rows or self.letters or self.delivered or self.has_counters or self.pruning)
