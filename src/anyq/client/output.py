"""Reads what a job's tasks have written: from the files where they can be seen, and otherwise through the server."""

import base64
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from anyq.client.api import Client

PIECE_BYTES = 2**20


class Reader:
    def __init__(self, client: Client, job: int) -> None:
        self._client, self._job = client, job
        self._offsets: dict[str, int] = {}

    def more(self, attempt: dict[str, Any], stream: str) -> Iterator[bytes]:
        """What the stream's file has gained. One that several streams or tasks share is given once.

        The file that comes home at a task's end begins with the bytes that were read abroad.
        """
        path = attempt[stream]
        if path in (None, os.devnull):
            return
        if self._client.is_remote or stream in attempt["abroad"]:
            query = {"attempt": attempt["attempt"], "task": attempt["task"], "stream": stream}
            while piece := base64.b64decode(
                self._client.call("GET", f"/jobs/{self._job}/output", **query, offset=self._offsets.get(path, 0))
            ):
                self._offsets[path] = self._offsets.get(path, 0) + len(piece)
                yield piece
        elif os.path.isfile(path):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:  # An empty one goes at the end.
                self._offsets[path] = file.seek(min(self._offsets.get(path, 0), os.fstat(file.fileno()).st_size))
                while piece := file.read(PIECE_BYTES):
                    self._offsets[path] += len(piece)
                    yield piece
