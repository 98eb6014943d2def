"""Reads what a job's tasks have written: from the files where they can be seen, and otherwise through the server."""

import base64
import os
from collections.abc import Iterator
from typing import Any

from anyq import missing_output
from anyq.client.api import Client
from anyq.errors import AnyqError, UnavailableError

PIECE_BYTES = 2**20


class OutputUnavailableError(AnyqError):
    """A task's output is missing, or out of reach."""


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
            pieces = self._from_server(attempt, stream, self._offsets.get(path, 0))
        else:
            pieces = self._from_file(attempt, stream)
        for piece in pieces:
            self._offsets[path] = self._offsets.get(path, 0) + len(piece)
            yield piece

    def earlier(self, attempt: dict[str, Any], stream: str) -> Iterator[bytes]:
        """All that an attempt wrote which is not its task's last. Only the server knows where that is kept."""
        is_shared = stream == "stderr" and attempt["stderr"] == attempt["stdout"]
        if attempt[stream] not in (None, os.devnull) and not is_shared:
            yield from self._from_server(attempt, stream, 0)

    def _from_server(self, attempt: dict[str, Any], stream: str, offset: int) -> Iterator[bytes]:
        query = {"attempt": attempt["attempt"], "task": attempt["task"], "stream": stream}
        while True:
            try:
                piece = base64.b64decode(self._client.call("GET", f"/jobs/{self._job}/output", **query, offset=offset))
            except UnavailableError:
                raise
            except AnyqError as error:
                raise OutputUnavailableError(str(error)) from error
            if not piece:
                return
            offset += len(piece)
            yield piece

    def _from_file(self, attempt: dict[str, Any], stream: str) -> Iterator[bytes]:
        path = attempt[stream]
        try:
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    self._offsets[path] = file.seek(min(self._offsets.get(path, 0), os.fstat(file.fileno()).st_size))
                    while piece := file.read(PIECE_BYTES):
                        yield piece
                return
        except FileNotFoundError:
            pass
        except OSError as error:
            raise OutputUnavailableError(f"cannot read {path}: {error.strerror}") from error
        if not self._offsets.get(path) and (problem := missing_output.problem(attempt, stream)):
            raise OutputUnavailableError(problem)
