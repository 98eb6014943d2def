"""Pages of jobs, tasks and attempts. They show what is committed, and the store is read in other threads."""

import asyncio
import heapq
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import msgspec

from anyq.core.model import Attempt, Job, TaskState
from anyq.core.ranges import Ranges
from anyq.server import job_answers as answers
from anyq.server.paging import Page, page, place_of
from anyq.server.site import Site
from anyq.server.summaries import attempt_view, summary, task_state
from anyq.store.database import JobGone
from anyq.store.finding import JobFilter

LINES_PER_PAGE = 10_000


class Listings:
    def __init__(self, site: Site) -> None:
        self.site, self.engine = site, site.engine

    async def jobs(
        self, wanted: JobFilter, newest_first: bool, limit: int, cursor: str | None
    ) -> Page[answers.Summary]:
        first = None if cursor is None else place_of(cursor)[0]
        found = await asyncio.to_thread(self.engine.store.jobs, wanted, first, newest_first, limit + 1)
        return await page(found, limit, summary, lambda job: job.id)

    async def lines(self, wanted: JobFilter, cursor: str | None) -> bytes:
        """A `Page[Line]`, as JSON."""
        lines, more = await asyncio.to_thread(self.engine.store.job_lines, wanted, place_of(cursor)[0], LINES_PER_PAGE)
        return msgspec.json.encode({"items": msgspec.Raw(lines), "next": more and str(more)})

    async def attempts(
        self,
        number: int,
        index: int | None,
        result: TaskState | None,
        limit: int,
        cursor: str | None,
        with_file_notes: bool = False,
    ) -> Page[answers.Attempt]:
        book = self.engine.cookbook(self.engine.job(number))
        start, stop = book.span_of(index)
        position, first = max((start, 0), place_of(cursor))
        found = await asyncio.to_thread(
            self.engine.store.attempts_of, number, (position, stop), limit + 1, result, first, with_file_notes
        )
        return await page(
            found, limit, lambda each: attempt_view(self.site, book, each), lambda each: f"{each.position}.{each.id}"
        )

    async def tasks(
        self, number: int, states: Collection[TaskState], limit: int, cursor: str | None
    ) -> Page[answers.Task]:
        book = self.engine.cookbook(self.engine.job(number))
        job, positions, last = await asyncio.to_thread(self._tasks, number, states, place_of(cursor)[0], limit + 1)

        def view(position: int) -> answers.Task:
            attempt = last.get(position)
            return {
                "task": book.index_at(position),
                "dag_node": book.node_name(position),
                "state": task_state(job, position, attempt),
                "attempt": attempt_view(self.site, book, attempt) if attempt else None,
            }

        return await page(positions, limit, view, lambda position: position)

    def _tasks(
        self, number: int, states: Collection[TaskState], first: int, count: int
    ) -> tuple[Job, list[int], dict[int, Attempt]]:
        store = self.engine.store
        with store.snapshot():
            if (job := store.job(number)) is None:
                raise JobGone(number)
            sources: list[Iterable[int]] = [] if states else [range(first, job.size)]
            for state in set(states):
                on_record = _sets_of(job).get(state)
                sources += [_from(each, first) for each in on_record or ()]
                if on_record is None or state is TaskState.QUEUED:
                    sources.append(store.positions(number, state, first, count))
            positions = list(islice(heapq.merge(*sources), count))
            return job, positions, store.last_attempts(number, positions)


def _sets_of(job: Job) -> dict[TaskState, list[Ranges]]:
    """What the job's own record says. Attempts tell of the other states, and of tasks that are about to start."""
    sets = job.idle_sets()
    if job.flow:
        sets |= {TaskState.DONE: [job.flow.done], TaskState.FAILED: [job.flow.failed]}
    return sets


def _from(positions: Ranges, first: int) -> Iterator[int]:
    for edge in range(bisect_right(positions, first) // 2 * 2, len(positions), 2):
        yield from range(max(first, positions[edge]), positions[edge + 1])
