"""Reads what an attempt has written, as the job's owner, wherever that is now."""

import asyncio
import base64
from typing import Any, Literal, NamedTuple

from anyq.core.model import Attempt, TaskState
from anyq.errors import AnyqError, NotFoundError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import job_answers as answers
from anyq.server.courier import Courier
from anyq.server.site import Site
from anyq.server.summaries import attempt_view

Stream = Literal["stdout", "stderr"]


class _Source(NamedTuple):
    attempt: Attempt
    view: answers.Attempt
    path: str | None  # None if a later attempt has the file, and nothing of this one's was kept.
    courier: Courier | None = None  # If the file is not home yet.


class Outputs:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.engine = site.engine

    async def read(self, job: int, index: int, attempt_id: int, stream: Stream, offset: int) -> bytes:
        """A piece, which is empty at the end. It raises if the output is missing or out of reach."""
        source = await self._source(job, index, attempt_id, stream)
        if source.courier:
            try:
                return await source.courier.tail(source.attempt, stream, offset)
            except (PoolUnreachable, OSError) as error:
                raise _out_of_reach(source, error) from error
        if source.path is None:
            return b""
        piece = base64.b64decode(await self._as_owner(job, "read", source.path, offset))
        if piece or offset:
            return piece
        if problem := await self._as_owner(job, "missing_output", {**source.view, stream: source.path}, stream):
            raise NotFoundError(problem)
        return b""

    async def size(self, job: int, index: int, attempt_id: int, stream: Stream) -> int:
        source = await self._source(job, index, attempt_id, stream)
        if source.courier:
            try:
                return await source.courier.tail_size(source.attempt, stream)
            except (PoolUnreachable, OSError) as error:
                raise _out_of_reach(source, error) from error
        return 0 if source.path is None else int(await self._as_owner(job, "size", source.path))

    async def _source(self, job: int, index: int, attempt_id: int, stream: Stream) -> _Source:
        book = self.engine.cookbook(self.engine.job(job))
        if attempt := self.engine.state.attempts_of.get(job, {}).get(attempt_id):
            found = [attempt]
        else:
            span = book.span_of(index)
            if job in self.engine.state.jobs:
                await self.engine.durable()  # The attempt may have ended just now.
            found = await asyncio.to_thread(self.engine.store.attempts_of, job, span, None, first=attempt_id)
        if not found or found[0].id != attempt_id:
            raise NotFoundError(f"job {job} has no attempt {attempt_id}")
        attempt, *later = found
        view = attempt_view(self.site, book, attempt)
        path = view[stream]
        if stream in view["abroad"]:
            return _Source(attempt, view, path, self.site.courier_for(attempt))
        if path is None or attempt.outcome is None or (attempt.result is TaskState.DONE and not later):
            return _Source(attempt, view, path)
        next_writer = next((other.id for other in later if attempt_view(self.site, book, other)[stream] == path), None)
        kept_as = "stdout" if path == view["stdout"] else stream
        kept = await self._as_owner(
            job, "find_earlier_output", book.logs, index, kept_as, path, attempt_id, next_writer
        )
        return _Source(attempt, view, kept or (path if next_writer is None else None))

    async def _as_owner(self, job: int, call: str, *arguments: object) -> Any:
        try:
            return await self.site.homes.of(self.engine.job(job).owner).call(call, *arguments)
        except (PoolUnreachable, OSError) as error:
            raise AnyqError(f"cannot read its output: {error}") from error


def _out_of_reach(source: _Source, cause: Exception) -> AnyqError:
    return AnyqError(f"its output is in pool {source.view['pool']}, which is out of reach: {cause}")
