"""anyq's folder where the server's disks cannot be seen, and the calls by which the server uses it.

Beside the spool's own folders it has:

    cache/SIZE-DIGEST   inputs, as parcels
    work/N              attempt N's scratch folder, with N.stdout, N.stderr and N.outputs beside it
    kept/N              one whose outputs could not be brought home

A call is a JSON line `[method, arguments]`, and its answer another: `{"value": ...}` or `{"error": ...}`.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

from anyq.agent import parcel
from anyq.agent.imitations import without_imitations
from anyq.agent.launcher import explain
from anyq.agent.spool import Spool

CACHE_DAYS = 7
STREAMS = ("stdout", "stderr")


class Depot(Spool):
    def __init__(self, folder: str, source: IO[bytes], sink: IO[bytes]) -> None:
        super().__init__(folder)
        self.source, self.sink = source, sink

    def serve(self) -> None:
        for kind in ("cache", "work", "kept"):
            os.makedirs(os.path.join(self.folder, kind), 0o700, exist_ok=True)
        while line := self.source.readline():
            method, arguments = json.loads(line)
            try:
                answer = {"value": getattr(self, method)(*arguments)}
            except ConnectionError:
                return
            except OSError as error:
                answer = {"error": explain(error)}
            self.sink.write(json.dumps(answer).encode() + b"\n")
            self.sink.flush()

    def facts(self) -> dict[str, str]:
        return {"folder": self.folder, "python": sys.executable, "bundle": sys.path[0]}

    def run(self, argv: list[str], stdin: str, timeout_s: float) -> list[Any] | None:
        """The status and the two outputs; None if it took too long."""
        pipes: dict[str, Any] = dict.fromkeys(("stdin", *STREAMS), subprocess.PIPE)
        with subprocess.Popen(
            argv, cwd="/", env=without_imitations(os.environ), start_new_session=True, **pipes
        ) as process:
            try:
                outputs = process.communicate(stdin.encode(errors="surrogateescape"), timeout_s)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return None
        return [process.returncode, *(output.decode(errors="replace") for output in outputs)]

    def relay(self, host: str | None) -> None:
        from anyq.agent import relay

        relay.serve(host, self.sink)

    def sees(self, path: str) -> bool:
        return os.path.exists(path) and os.access(os.path.dirname(path), os.R_OK | os.W_OK | os.X_OK)

    def cached(self, sizes: list[int]) -> list[str]:
        """The parcels of these sizes. They count as used."""
        prefixes = tuple(f"{size}-" for size in sizes)
        names = [name for name in os.listdir(os.path.join(self.folder, "cache")) if name.startswith(prefixes)]
        for name in names:
            os.utime(self.path("cache", name))
        return names

    def put(self) -> str:
        """Take in the parcel that follows the call, and return its name."""
        incoming, partial = parcel.Incoming(self.source), self.path("cache", f".{os.uname().nodename}.{os.getpid()}")
        try:
            try:
                with open(partial, "wb", buffering=0) as file:
                    while data := incoming.take():
                        while data:
                            data = data[file.write(data) :]
            finally:
                digest = incoming.finish()
            name = f"{os.path.getsize(partial)}-{digest}"
            os.replace(partial, self.path("cache", name))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
        return name

    def fetch(self, attempts: list[int]) -> None:
        """Send one parcel for each. Entries are named "stdout", "stderr" and "outputs/NAME"."""
        for attempt in attempts:
            with contextlib.suppress(parcel.SenderFailed):
                parcel.send(self.sink, self._results(attempt))

    def _results(self, attempt: int) -> Iterator[parcel.Entry]:
        for stream in STREAMS:
            if os.path.exists(path := self.path("work", f"{attempt}.{stream}")):
                yield from parcel.entries(stream, path)
        for name in self.read("work", f"{attempt}.outputs") or ():
            yield from parcel.entries(f"outputs/{name}", os.path.join(self.path("work", attempt), name))

    def tail(self, attempt: int, stream: str, offset: int) -> str:
        with contextlib.suppress(FileNotFoundError), open(self.path("work", f"{attempt}.{stream}"), "rb") as file:
            file.seek(offset)
            return base64.b64encode(file.read(parcel.CHUNK)).decode()
        return ""

    def tail_size(self, attempt: int, stream: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return os.path.getsize(self.path("work", f"{attempt}.{stream}"))
        return 0

    def keep(self, attempt: int) -> None:
        os.makedirs(self.path("work", attempt), exist_ok=True)
        for stream in STREAMS:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.path("work", f"{attempt}.{stream}"), self.path("work", f"{attempt}/anyq.{stream}"))
        shutil.rmtree(self.path("kept", attempt), ignore_errors=True)
        os.rename(self.path("work", attempt), self.path("kept", attempt))

    def clear(self, attempts: list[int]) -> None:
        for attempt in attempts:
            for suffix in (*STREAMS, "outputs", "stdin"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path("work", f"{attempt}.{suffix}"))
            for folder in (attempt, f"{attempt}.sources"):
                shutil.rmtree(self.path("work", folder), ignore_errors=True)

    def sweep(self) -> list[int]:
        """Drop the inputs that have long been unused, and return the attempts that have something here."""
        with os.scandir(os.path.join(self.folder, "cache")) as cache:
            for each in cache:
                if each.stat().st_mtime < time.time() - (1 if each.name.startswith(".") else CACHE_DAYS) * 86400:
                    os.unlink(each.path)
        names = {name.partition(".")[0] for name in os.listdir(os.path.join(self.folder, "work"))}
        return [int(name) for name in names if name.isdigit()]
