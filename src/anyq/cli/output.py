"""Copies a task's output files to our own streams."""

import base64
import os
import shutil
import sys

from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client

FOLLOW_EVERY_S = 0.2


class Output:
    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}

    def copy(self, client: Client, job: int, attempt: Json) -> None:
        """Print what the attempt's files have gained. A file that several streams or tasks share is printed once."""
        abroad = (
            [each for each in ("stdout", "stderr") if attempt[each] not in (None, os.devnull)]
            if client.is_remote
            else attempt["abroad"]
        )
        self._copy_from_abroad(client, job, attempt, abroad)
        for stream, sink in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            path = attempt[stream]
            if path is not None and stream not in abroad and os.path.isfile(path):
                with open(path, "rb") as file:
                    file.seek(min(self._offsets.get(path, 0), os.path.getsize(path)))
                    sink.flush()
                    shutil.copyfileobj(file, sink.buffer)
                    sink.flush()
                    self._offsets[path] = file.tell()

    def _copy_from_abroad(self, client: Client, job: int, attempt: Json, streams: list[str]) -> None:
        """The file that comes home at the end begins with the same bytes, so that `copy` goes on from here."""
        for path, stream in {attempt[stream]: stream for stream in reversed(streams)}.items():
            sink = sys.stdout if stream == "stdout" else sys.stderr
            query = {"attempt": attempt["attempt"], "task": attempt["task"], "stream": stream}
            while more := base64.b64decode(
                client.call("GET", f"/jobs/{job}/output", **query, offset=self._offsets.get(path, 0))
            ):
                sink.buffer.write(more)
                sink.flush()
                self._offsets[path] = self._offsets.get(path, 0) + len(more)

    def follow(self, client: Client, job: int, task: int | None, until_held: bool = False) -> Json:
        """Until the task ends. Return its last status."""
        status, current = client.status(job, task), None
        while True:
            attempt = status["attempt"]
            if attempt and attempt["started_at"]:
                if current not in (None, attempt["attempt"]):
                    say("the task is being tried again")
                    self._offsets.clear()
                current = attempt["attempt"]
                self.copy(client, job, attempt)
            if status["state"] in FINAL_STATES or (until_held and status["state"] == "held" and status["note"]):
                return status
            status = client.status(job, task, FOLLOW_EVERY_S if status["state"] == "running" else 1, until_change=True)
