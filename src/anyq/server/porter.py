"""All that is done with a user's files on the server's host. For a shared server, that user's deputy does it."""

import base64
import contextlib
import hashlib
import os
import stat
from pathlib import Path
from typing import Any

from anyq import rescue
from anyq.agent import parcel
from anyq.agent.launcher import explain
from anyq.agent.recipe import Task
from anyq.server import appending
from anyq.server.channel import Channel, DepotError
from anyq.server.shipments import Shipment, make_durable

MAX_REMEMBERED = 100_000


class Porter:
    def __init__(self) -> None:
        self._digests: dict[bytes, str] = {}  # By the names, sizes and times of a parcel's files.

    def send(self, channel: Channel, paths: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Make sure that the depot has these inputs. Return each one's name there, or else its problem."""
        names, problems = dict[str, str](), dict[str, str]()
        listings: dict[str, tuple[list[parcel.Entry], int]] = {}
        for path in paths:
            try:
                found = list(parcel.entries("", path))
            except OSError as error:
                problems[path] = explain(error)
                continue
            sizes = (
                len(parcel.header(name, each)) + each.st_size * stat.S_ISREG(each.st_mode) for name, _, each in found
            )
            listings[path] = (found, sum(sizes))
        cached = set(channel.call("cached", [size for _, size in listings.values()]))
        cached_sizes = {int(name.partition("-")[0]) for name in cached}
        if len(self._digests) > MAX_REMEMBERED:
            self._digests.clear()
        for path, (found, size) in listings.items():
            stamps = [(each, status.st_ino, status.st_size, status.st_ctime_ns) for _, each, status in found]
            stamp = hashlib.sha256(ascii(stamps).encode()).digest()
            try:
                if stamp not in self._digests and size in cached_sizes:  # Otherwise it is new, and is read only once.
                    self._digests[stamp] = _digest(found)
                if f"{size}-{self._digests.get(stamp)}" not in cached:
                    self._digests[stamp] = _put(channel, found)
                    cached.add(f"{size}-{self._digests[stamp]}")
                    cached_sizes.add(size)
                names[path] = f"{size}-{self._digests[stamp]}"
            except (parcel.SenderFailed, DepotError) as error:
                problems[path] = str(error)
        return names, problems

    def fetch(self, channel: Channel, waybills: list[Any]) -> list[str | None]:
        """Put these tasks' outputs in place, and return each one's problem."""
        shipments = [Shipment(recipe, Task(*task), pool, node) for recipe, task, pool, node in waybills]
        channel.ask("fetch", [each.task.attempt for each in shipments])
        channel.sink.flush()
        written: list[str] = []
        problems = [each.receive(channel.source, written) for each in shipments]
        channel.answer()
        make_durable(written)
        return problems

    def append_events(self, path: str, events: list[str], umask: int, may_have_some: bool) -> str | None:
        """Return the problem, if it is one that trying again will not cure. So does the next method."""
        return appending.lasting_problem(lambda: appending.append(path, events, umask, may_have_some))

    def keep_rescue(self, dag: str, text: str | None, umask: int) -> str | None:
        """Write the DAG's next rescue file, unless the newest has this text. With no text, set them all aside."""
        return appending.lasting_problem(
            lambda: rescue.set_aside(dag) if text is None else appending.write_rescue(dag, text, umask)
        )

    def make(self, path: str) -> None:
        os.mknod(path, 0o600 | stat.S_IFREG)

    def remove(self, paths: list[str]) -> None:
        for path in paths:
            Path(path).unlink(missing_ok=True)

    def read(self, path: str, offset: int) -> str:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(offset)
                return base64.b64encode(file.read(parcel.CHUNK)).decode()
        return ""

    def size(self, path: str) -> int:
        return os.path.getsize(path) if os.path.isfile(path) else 0


def _digest(found: list[parcel.Entry]) -> str:
    digest = hashlib.sha256()
    try:
        parcel.pack(found, digest.update)
    except OSError as error:
        raise parcel.SenderFailed(explain(error)) from error
    return digest.hexdigest()


def _put(channel: Channel, found: list[parcel.Entry]) -> str:
    channel.ask("put")
    try:
        digest = parcel.send(channel.sink, found)
    except parcel.SenderFailed:
        with contextlib.suppress(DepotError):
            channel.answer()
        raise
    channel.answer()
    return digest
