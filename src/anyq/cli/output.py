"""Copies a task's output files to our own streams."""

import sys
from collections.abc import Callable, Iterator

from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.client.output import OutputUnavailableError, Reader

FOLLOW_EVERY_S = 0.2


class Output:
    def __init__(self, client: Client, job: int) -> None:
        self._client = client
        self._job = job
        self._reader = Reader(client, job)
        self.problem: str | None = None  # Why the last copy lacks something.

    def copy(self, attempt: Json) -> None:
        """Print what the attempt's files have gained."""
        self._print(self._reader.more, attempt)

    def copy_earlier(self, attempt: Json) -> None:
        self._print(self._reader.earlier, attempt)

    def _print(self, read: Callable[[Json, str], Iterator[bytes]], attempt: Json) -> None:
        self.problem = None
        for stream, sink in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            try:
                for piece in read(attempt, stream):
                    sink.flush()
                    sink.buffer.write(piece)
                    sink.flush()
            except OutputUnavailableError as error:
                self.problem = self.problem or str(error)

    def follow(self, task: int | None, until_held: bool = False) -> Json:
        """Until the task ends. Return its last status. A `problem` that is left then has not been said."""
        status = self._client.status(self._job, task)
        current = None
        has_warned = False
        self.problem = None
        while True:
            attempt = status["attempt"]
            if attempt and attempt["started_at"]:
                if current not in (None, attempt["attempt"]):
                    say("the task is being tried again")
                    self._reader = Reader(self._client, self._job)
                current = attempt["attempt"]
                self.copy(attempt)
            if status["state"] in FINAL_STATES or (until_held and status["state"] == "held" and status["note"]):
                return status
            wait_s = FOLLOW_EVERY_S if status["state"] == "running" else 1
            status = self._client.status(self._job, task, wait_s, until_change=True)
            goes_on = attempt and attempt["state"] == "running" and status["attempt"] == attempt
            if self.problem and goes_on and not has_warned:
                say(f"{self.problem}; the task goes on")
                has_warned = True
