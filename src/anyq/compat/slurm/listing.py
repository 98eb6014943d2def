"""The server's records, fetched a page at a time."""

from __future__ import annotations

from itertools import groupby

from anyq.compat.slurm.records import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from anyq.client.api import Client

    Json = dict[str, Any]

_TARGETS_PER_REQUEST = 200


class Listing:
    """It can be gone through once. Without `targets` it has all jobs; without `ended_since`, no task that has ended."""

    def __init__(self, client: Client, targets: list[Any], ended_since: float | None = None, **options: Any) -> None:
        """The `options` are more fields of the query."""
        self._client, self._options, named = client, {"ended_since": ended_since, **options}, _by_id(targets)
        self._batches = [named[n : n + _TARGETS_PER_REQUEST] for n in range(0, len(named), _TARGETS_PER_REQUEST)]
        self._first = self._page(self._batches[0] if named else None)
        self.user: str = self._first["user"]

    def __iter__(self) -> Iterator[Record]:
        for _, pieces in groupby(self._jobs(), lambda job: job["id"]):
            waiting: dict[str, list[list[int]]] = {}
            for job in pieces:
                for task in job["started"]:
                    yield Record(job, task, [range(task["index"], task["index"] + 1)])
                for each in job["waiting"]:
                    _extend(waiting.setdefault(each["state"], []), each["runs"])
            for state, runs in waiting.items():
                task = {"state": state, "alias": job["alias"], "aliases": [run[3] for run in runs]}
                yield Record(job, task, [range(first, last + 1, step) for first, last, step, _ in runs])

    def _page(self, targets: list[Json] | None, cursor: str | None = None) -> Any:
        query = {"targets": targets, "cursor": cursor, **self._options}
        page = self._client.call("POST", "/imitated/jobs", query)
        if page["next"]:
            self._client.ask_ahead("POST", "/imitated/jobs", query | {"cursor": page["next"]})
        return page

    def _jobs(self) -> Iterator[Json]:
        for place, targets in enumerate(self._batches or [None]):
            page = self._page(targets) if place else self._first
            yield from page["jobs"]
            while page["next"]:
                page = self._page(targets, page["next"])
                yield from page["jobs"]


def _by_id(targets: list[Json]) -> list[Json]:
    """One for each id, so that no two requests list the same task."""
    found: dict[int, list[Json]] = {}
    for each in targets:
        found.setdefault(each["id"], []).append(each)
    return [
        {"id": job, "tasks": [n for each in own for n in each["tasks"]] if all("tasks" in e for e in own) else None}
        for job, own in sorted(found.items())
    ]


def _extend(runs: list[list[int]], more: list[list[int]]) -> None:
    """A page may have ended in the middle of a run."""
    if runs and runs[-1][2] == more[0][2] and runs[-1][1] + runs[-1][2] == more[0][0]:
        runs[-1][1] = more.pop(0)[1]
    runs += more
