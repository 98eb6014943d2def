"""Copies a task's output files to our own streams."""

import sys

from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.client.output import Reader

FOLLOW_EVERY_S = 0.2


class Output:
    def __init__(self) -> None:
        self._reader: Reader | None = None

    def copy(self, client: Client, job: int, attempt: Json) -> None:
        """Print what the attempt's files have gained."""
        self._reader = self._reader or Reader(client, job)
        for stream, sink in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            for piece in self._reader.more(attempt, stream):
                sink.flush()
                sink.buffer.write(piece)
                sink.flush()

    def follow(self, client: Client, job: int, task: int | None, until_held: bool = False) -> Json:
        """Until the task ends. Return its last status."""
        status, current = client.status(job, task), None
        while True:
            attempt = status["attempt"]
            if attempt and attempt["started_at"]:
                if current not in (None, attempt["attempt"]):
                    say("the task is being tried again")
                    self._reader = None
                current = attempt["attempt"]
                self.copy(client, job, attempt)
            if status["state"] in FINAL_STATES or (until_held and status["state"] == "held" and status["note"]):
                return status
            status = client.status(job, task, FOLLOW_EVERY_S if status["state"] == "running" else 1, until_change=True)
