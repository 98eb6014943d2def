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
import errno
import glob
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

from anyq.agent import parcel, shortage
from anyq.agent.imitations import without_imitations
from anyq.agent.launcher import explain
from anyq.agent.spool import Spool
from anyq.agent.trees import remove_tree

CACHE_DAYS = 7
SWEEP_SHARE = 0.001  # Of its time, that a depot may spend on looking for unused inputs.
STREAMS = ("stdout", "stderr")


class Depot(Spool):
    def __init__(self, folder: str, source: IO[bytes], sink: IO[bytes]) -> None:
        super().__init__(folder)
        self.source, self.sink = source, sink
        self._sweep_at = 0.0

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
                answer = {"error": self._explain(error)}
            self.sink.write(json.dumps(answer).encode() + b"\n")
            self.sink.flush()
            if time.monotonic() >= self._sweep_at:
                began_at = time.monotonic()
                self._sweep_cache()
                self._sweep_at = began_at + (time.monotonic() - began_at) / SWEEP_SHARE

    def _explain(self, error: OSError) -> str:
        if error.errno not in shortage.DISK_ERRORS:
            return explain(error)
        return f"the disk of {self.folder} on {os.uname().nodename} is full ({error.strerror})"

    def _sweep_cache(self) -> None:
        """Drop the inputs that have long been unused, unless a job that is still queued will need them."""
        with contextlib.suppress(OSError), os.scandir(os.path.join(self.folder, "cache")) as cache:
            unused = {entry.name for entry in cache if _is_stale(entry)}
            if not unused:
                return
            for order in glob.glob(os.path.join(glob.escape(self.folder), "orders", "*")):
                with contextlib.suppress(FileNotFoundError), open(order) as file:
                    text = file.read()
                    needed = {name for name in unused if name in text}
                    self._mark_used(list(needed))
                    unused -= needed
            for name in unused:
                os.unlink(self.path("cache", name))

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

    def cached(self, wanted: list[int | str]) -> list[str]:
        """The parcels that have one of these sizes or names. Only those that are named count as used.

        It fails while the disk is full. Tasks then wait, whereas an input that `put` finds too large fails its own.
        """
        if shortage.full_disk(self.folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._mark_used(wanted)

    def _mark_used(self, wanted: list[int | str]) -> list[str]:
        texts = set(map(str, wanted))
        found = []
        for name in os.listdir(os.path.join(self.folder, "cache")):
            with contextlib.suppress(FileNotFoundError):
                if name in texts:
                    os.utime(self.path("cache", name))
                if name in texts or name.partition("-")[0] in texts:
                    found.append(name)
        return found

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
        try:
            outputs = self.read("work", f"{attempt}.outputs") or ()
        except ValueError:
            raise OSError("the list of its outputs is damaged, as by a full disk") from None
        folder = self.path("work" if os.path.isdir(self.path("work", attempt)) else "kept", attempt)
        for output in outputs:
            if isinstance(output, str):  # From a wrapper that was running before an upgrade.
                yield from parcel.entries(f"outputs/{output}", os.path.join(folder, output))
            else:
                name, extras = output
                path = os.path.join(folder, name)
                yield parcel.Entry(f"outputs/{name}", path, os.stat(path, follow_symlinks="link" not in extras), extras)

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
        """Its task may have moved the scratch folder already."""
        kept = self.path("kept", attempt)
        if os.path.isdir(self.path("work", attempt)):
            remove_tree(kept)
            os.rename(self.path("work", attempt), kept)
        os.makedirs(kept, 0o700, exist_ok=True)
        os.chmod(kept, 0o700)
        for stream in STREAMS:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.path("work", f"{attempt}.{stream}"), os.path.join(kept, f"anyq.{stream}"))

    def clear(self, attempts: list[int]) -> None:
        for attempt in attempts:
            for suffix in (*STREAMS, "outputs", "partial", "stdin"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path("work", f"{attempt}.{suffix}"))
            for folder in (attempt, f"{attempt}.sources"):
                remove_tree(self.path("work", folder))

    def sweep(self) -> list[int]:
        """The attempts that have something here."""
        names = {name.partition(".")[0] for name in os.listdir(os.path.join(self.folder, "work"))}
        return [int(name) for name in names if name.isdigit()]


def _is_stale(entry: os.DirEntry[str]) -> bool:
    days = 1 if entry.name.startswith(".") else CACHE_DAYS  # A hidden one is an upload that broke off.
    with contextlib.suppress(FileNotFoundError):
        return entry.stat().st_mtime < time.time() - days * 86400
    return False
