"""All that is done with a user's files on the server's host. For a shared server, that user's deputy does it."""

import base64
import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from anyq import missing_output, rescue
from anyq.agent import earlier_output, parcel
from anyq.agent.launcher import explain
from anyq.agent.placing import Ending, stamp
from anyq.agent.recipe import Task, fields
from anyq.server import appending
from anyq.server.arrivals import Arrival, Fetched, make_durable
from anyq.server.channel import Channel, DepotError
from anyq.server.shipments import Shipment

MAX_REMEMBERED = 100_000


class _Listing(NamedTuple):
    """Of one input."""

    entries: list[parcel.Entry]
    size: int  # Of its parcel.
    stamp: bytes  # It changes whenever one of the files does.


class Porter:
    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}  # Of parcels, by their listings' stamps.

    def send(self, channel: Channel, paths: list[str], max_bytes: int | None) -> tuple[dict[str, str], dict[str, str]]:
        """Make sure that the depot has these inputs. Return each one's name there, or else its problem.

        One that the depot lacks and that is larger than `max_bytes` is left unsent, with neither.
        """
        names: dict[str, str] = {}
        problems: dict[str, str] = {}
        listings: dict[str, _Listing] = {}
        channel.mark_progress()
        for path in paths:
            try:
                listings[path] = _list(path, channel)
            except parcel.SenderFailed as error:
                problems[path] = str(error)
        known = {path: self._names[listing.stamp] for path, listing in listings.items() if listing.stamp in self._names}
        cached = set(channel.call("cached", [*(listing.size for listing in listings.values()), *known.values()]))
        cached_sizes = {int(name.partition("-")[0]) for name in cached}
        if len(self._names) > MAX_REMEMBERED:
            self._names = {}
        for path, listing in listings.items():
            try:
                name = known.get(path)
                if name is None and listing.size in cached_sizes:  # Otherwise it is new, and is read only once.
                    name = self._names[listing.stamp] = _name_of(listing, channel)
                    if name in cached and name not in channel.call("cached", [listing.size, name]):  # To mark it used.
                        cached.remove(name)
                if name is None or name not in cached:
                    if max_bytes is not None and listing.size > max_bytes:
                        continue
                    name = self._names[listing.stamp] = _put(listing, channel)
                    cached.add(name)
                    cached_sizes.add(listing.size)
                names[path] = name
            except (parcel.SenderFailed, DepotError) as error:
                problems[path] = str(error)
        return names, problems

    def keep_earlier_output(self, waybills: list[Any]) -> list[str | None]:
        """Before these tasks run again, keep what they printed last time. Return each one's problem."""
        problems: list[str | None] = []
        for recipe, stated, pool, node in waybills:
            task = Task(*stated)
            try:
                earlier_output.keep(recipe, task, fields(recipe, task, pool, node, ""))
                problems.append(None)
            except OSError as error:
                problems.append(explain(error))
        return problems

    def fetch(self, channel: Channel, waybills: list[Any], endings: list[str]) -> list[Fetched]:
        """Put these tasks' outputs in place."""
        shipments = [Shipment(recipe, Task(*task), pool, node) for recipe, task, pool, node in waybills]
        channel.mark_progress()
        channel.ask("fetch", [shipment.task.attempt for shipment in shipments])
        channel.sink.flush()
        arrivals = [Arrival(shipment, Ending(ending)) for shipment, ending in zip(shipments, endings, strict=True)]
        try:
            for arrival in arrivals:
                arrival.receive(channel.source, channel.mark_progress)
            channel.answer()
            results = [arrival.put_in_place() for arrival in arrivals]  # From here on, the channel may be taken away.
        finally:
            for arrival in arrivals:
                arrival.placement.discard()
        try:
            make_durable([path for arrival in arrivals for path in arrival.placement.written])
        except OSError as error:  # Fetching them again would not help, so the other copies are kept.
            return [result._replace(problem=result.problem or explain(error)) for result in results]
        return results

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

    def missing_output(self, attempt: dict[str, Any], stream: str) -> str | None:
        return missing_output.problem(attempt, stream)

    def find_earlier_output(self, *which: Any) -> str | None:
        return earlier_output.find(*which)

    def size(self, path: str) -> int:
        return os.path.getsize(path) if os.path.isfile(path) else 0


def _list(path: str, channel: Channel) -> _Listing:
    with _reading():
        entries = list(_marking_progress(parcel.input_entries(path), channel))
    stamps = [(entry.path, stamp(entry.status)) for entry in entries]
    return _Listing(entries, sum(map(parcel.packed_size, entries)), hashlib.sha256(ascii(stamps).encode()).digest())


def _name_of(listing: _Listing, channel: Channel) -> str:
    digest = hashlib.sha256()

    def take(data: bytes) -> None:
        digest.update(data)
        channel.mark_progress()

    with _reading():
        parcel.pack(listing.entries, take)
    return f"{listing.size}-{digest.hexdigest()}"


def _marking_progress(entries: Iterable[parcel.Entry], channel: Channel) -> Iterator[parcel.Entry]:
    for entry in entries:
        channel.mark_progress()
        yield entry


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise parcel.SenderFailed(explain(error)) from error


def _put(listing: _Listing, channel: Channel) -> str:
    channel.ask("put")
    try:
        parcel.send(channel.sink, _marking_progress(listing.entries, channel))
    except parcel.SenderFailed:
        with contextlib.suppress(DepotError):
            channel.answer()
        raise
    return str(channel.answer())
