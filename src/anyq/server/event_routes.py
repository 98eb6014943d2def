"""The feed over HTTP: as server-sent events, and as pages for clients that would rather ask again."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple, TypedDict, get_args

import msgspec
from litestar import get
from litestar.handlers import HTTPRouteHandler
from litestar.params import HeaderParameter, QueryParameter
from litestar.response import Stream

from anyq.errors import AnyqError
from anyq.server import rights
from anyq.server.feed import LONGEST_WAIT_S, Feed, Kind
from anyq.server.guard import Guard
from anyq.server.job_answers import JobEvent, LeaseEvent, Mark, TaskEvent
from anyq.server.openapi import one_of
from anyq.server.web import AnyRequest, Ids, OfOthers, Reply, Seconds

EVENTS_AT_ONCE = 5000
PAUSE_S = 0.02  # So that a reader is not woken by every commit of a busy server.

Kinds = Annotated[list[Kind] | None, QueryParameter(description="Only these kinds of event.")]
After = Annotated[str | None, QueryParameter(description="Go on after the event with this id.")]
Lifetime = Annotated[float | None, QueryParameter(ge=0, le=2**31, description="End the stream after these seconds.")]
EVENT_TYPES = (JobEvent, TaskEvent, LeaseEvent, Mark)


class Events(TypedDict):
    items: list[Annotated[Any, one_of(*EVENT_TYPES)]]
    next: str


class Told(NamedTuple):
    place: int  # Just after it.
    kind: str
    data: bytes


class Reader:
    """One caller's way through the feed."""

    def __init__(
        self, feed: Feed, guard: Guard, request: AnyRequest, kinds: Kinds, jobs: Ids, of_others: bool, after: After
    ) -> None:
        self.feed, self.guard, self.request, self.of_others = feed, guard, request, of_others
        self.kinds, self.jobs = set(kinds or get_args(Kind)), set(jobs or ())
        self.place = feed.place_of(after) if after else None
        self._person, self._checked_at = request.user, time.monotonic()

    @property
    def last_id(self) -> str:
        return self.feed.id_of(self.place or 0)

    async def more(self, timeout_s: float) -> list[Told]:
        """Nothing, only if the time is up or the server is stopping."""
        deadline = time.monotonic() + timeout_s
        while True:
            first, left_s = self.place, deadline - time.monotonic()
            events = None if first is None else await self.feed.read(first, EVENTS_AT_ONCE, left_s)
            if first is None or events is None:
                self.place = await self.feed.join()
                mark: Mark = {"event": "ready" if first is None else "gap"}
                return [Told(self.place, mark["event"], msgspec.json.encode(mark))]
            sight, self.place = await self._sight(), first + len(events)
            found = [
                Told(place, each.kind, each.data)
                for place, each in enumerate(events, first + 1)
                if each.kind in self.kinds
                and (not self.jobs or each.job in self.jobs)
                and sight.covers(each.owner, each.group)
            ]
            is_behind = len(events) == EVENTS_AT_ONCE
            if found or self.feed.engine.stopping.is_set() or (time.monotonic() >= deadline and not is_behind):
                return found
            await asyncio.sleep(0 if is_behind else PAUSE_S)

    async def _sight(self) -> rights.Sight:
        """A stream may outlast its token, or its reader's role."""
        if time.monotonic() - self._checked_at > LONGEST_WAIT_S:
            self._person, self._checked_at = await self.guard.identify_again(self.request), time.monotonic()
        return rights.sight(self.guard.site.config, self._person, self.of_others)


async def _frames(reader: Reader, for_s: float) -> AsyncIterator[bytes]:
    deadline, feed = time.monotonic() + for_s, reader.feed
    while True:
        try:
            found = await reader.more(min(LONGEST_WAIT_S, deadline - time.monotonic()))
        except AnyqError as error:  # The status has been sent. Whoever comes back gets the proper one.
            yield f": {' '.join(str(error).split())}\n\n".encode(errors="replace")
            return
        frames = [f"id: {feed.id_of(place)}\nevent: {kind}\ndata: ".encode() + data for place, kind, data in found]
        yield b"\n\n".join(frames or [f"id: {reader.last_id}".encode()]) + b"\n\n"
        if feed.engine.stopping.is_set() or time.monotonic() >= deadline:
            return
        await asyncio.sleep(PAUSE_S)


def routes(feed: Feed, guard: Guard) -> list[HTTPRouteHandler]:
    @get("/events", opt={"scope": "read", "media": "text/event-stream"})
    async def stream_events(
        request: AnyRequest,
        kinds: Kinds = None,
        jobs: Ids = None,
        of_others: OfOthers = False,
        after: After = None,
        for_s: Lifetime = None,
        last_event_id: Annotated[str | None, HeaderParameter(name="Last-Event-ID")] = None,
    ) -> Stream:
        """Follow changes as server-sent events. Each one's data is an item of `/events/next`."""
        reader = Reader(feed, guard, request, kinds, jobs, of_others, last_event_id or after)
        frames = _frames(reader, math.inf if for_s is None else for_s)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return Stream(frames, media_type="text/event-stream", headers=headers)

    @get("/events/next", opt={"scope": "read", "gives": Events, "mentions": EVENT_TYPES})
    async def next_events(
        request: AnyRequest,
        kinds: Kinds = None,
        jobs: Ids = None,
        of_others: OfOthers = False,
        after: After = None,
        wait_s: Seconds = 0,
    ) -> Reply:
        """Give the changes that follow `after`, as soon as there are any. `next` is the following `after`."""
        reader = Reader(feed, guard, request, kinds, jobs, of_others, after)
        items = [msgspec.Raw(each.data) for each in await reader.more(wait_s)]
        return Reply(msgspec.json.encode({"items": items, "next": reader.last_id}), media_type="application/json")

    return [stream_events, next_events]
