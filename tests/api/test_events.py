import asyncio
import json
import math
import socket
from itertools import islice
from unittest.mock import AsyncMock, MagicMock

from anyq.core.model import Job
from anyq.core.outbox import Outbox
from anyq.errors import SignInError
from anyq.server import event_routes
from anyq.server import feed as feeds
from tests.api.conftest import finish, get, post, submit


def frames(answer):
    """Each event's id and data."""
    fields = {}
    for line in answer.iter_lines():
        if line:
            fields.update([line.split(": ", 1)])
        elif "data" in fields:
            data = json.loads(fields.pop("data"))
            assert data["event"] == fields["event"]
            yield fields["id"], data


def until_the_end(events, job):
    for event_id, data in events:
        yield event_id, data
        if data["event"] == "job" and data["id"] == job and data["ended_at"]:
            return


def test_a_stream_tells_what_is_stored_and_goes_on_where_it_was_left(anyq):
    with anyq.http.stream("GET", "/events") as answer:
        events = frames(answer)
        start, ready = next(events)
        job = submit(anyq, "exit $ANYQ_TASK_ID", 2, retries=1, name="two\n\ndata: lines", hold=True)
        assert (ready, next(events)[1]) == ({"event": "ready"}, {"event": "job", **get(anyq, "/jobs")["items"][0]})
        post(anyq, f"/jobs/{job}/actions/release")
        told = list(until_the_end(events, job))
        assert told[-1][1] == {"event": "job", **get(anyq, "/jobs", ids=job)["items"][0]}
    ends = [(each["task"], each["state"], each["exit_code"]) for _, each in told if each.get("outcome")]
    assert sorted(ends, key=lambda end: end[0]) == [(0, "done", 0), (1, "queued", 1), (1, "failed", 1)]
    with anyq.http.stream("GET", "/events?for_s=0", headers={"Last-Event-ID": told[1][0]}) as answer:
        assert list(frames(answer)) == told[2:]
    finish(anyq, submit(anyq))
    page = get(anyq, "/events/next", after=start, jobs=job, kinds="task")
    assert page["items"] == [each for _, each in told if each["event"] == "task"]
    assert get(anyq, "/events/next", after=page["next"]) == {"items": [], "next": page["next"]}


def test_an_id_of_another_start_gives_a_gap_and_then_what_follows(anyq):
    with anyq.http.stream("GET", "/events?after=00000000-1") as answer:
        events = frames(answer)
        assert next(events)[1] == {"event": "gap"}
        assert submit(anyq, hold=True) == next(events)[1]["id"]


def test_one_who_does_not_read_holds_nobody_up(anyq):
    with socket.socket(socket.AF_UNIX) as stalled, anyq.http.stream("GET", "/events?kinds=job") as answer:
        stalled.connect(anyq.socket)
        stalled.sendall(b"GET /events HTTP/1.1\r\n\r\n")
        while b"ready" not in stalled.recv(4096):
            pass
        next(events := frames(answer))
        jobs = [submit(anyq, name="x" * 100_000, hold=True) for _ in range(20)]  # Far more than its socket holds.
        assert [each["id"] for _, each in islice(events, len(jobs))] == jobs


def test_a_stream_ends_once_its_token_is_no_longer_good(monkeypatch):
    async def scene():
        monkeypatch.setattr(event_routes, "LONGEST_WAIT_S", 0)
        feed, _ = await new_feed()
        feed.engine.stopping = asyncio.Event()
        guard = MagicMock(identify_again=AsyncMock(side_effect=SignInError("it was revoked")))
        request = MagicMock(query_params={})
        request.route_handler.parsed_fn_signature.parameters = {}
        reader = event_routes.Reader(feed, guard, request, None, None, False, None)
        stream = event_routes._frames(reader, math.inf)
        assert b"ready" in await anext(stream)
        feed.prepare(outbox_of(1))()
        assert [each async for each in stream] == [b": it was revoked\n\n"]

    asyncio.run(scene())


def outbox_of(*numbers):
    jobs = (Job(id=each, name="a", serial=0, parts=[(1, "s")], submitted_at=1, held=[0, 1]) for each in numbers)
    return Outbox(jobs={job.id: job for job in jobs})


async def new_feed():
    engine = MagicMock(durable=lambda: asyncio.sleep(0), in_background=lambda chore: chore.close())
    feed = feeds.Feed(engine, MagicMock(return_value=[]))
    return feed, await feed.join()


def test_nothing_is_told_before_its_commit_or_twice():
    async def scene():
        feed, place = await new_feed()
        committed = feed.prepare(outbox_of(1))
        assert await feed.read(place, 9, 0) == []
        committed()
        feed.prepare(outbox_of(1, 2))()
        assert [each.job for each in await feed.read(place, 9, 0)] == [1, 2]
        feed.prepare(outbox_of(3))  # This commit fails.
        feed.restart()
        assert await feed.read(place + 2, 9, 0) is None

    asyncio.run(scene())


def test_a_reader_who_falls_behind_or_stays_away_finds_a_gap(monkeypatch):
    async def scene():
        monkeypatch.setattr(feeds, "KEPT_EVENTS", 4)
        feed, place = await new_feed()
        for number in range(1, 9):
            feed.prepare(outbox_of(number))()
        assert await feed.read(place, 9, 0) is None
        assert [each.job for each in await feed.read(place + 4, 9, 0)] == [5, 6, 7, 8]
        monkeypatch.setattr(feeds, "time", MagicMock(monotonic=lambda: math.inf))
        monkeypatch.setattr(feeds, "summary", None)  # With nobody there, no event is even made.
        feed.prepare(outbox_of(9))()
        assert await feed.read(place + 8, 9, 0) is None

    asyncio.run(scene())
