"""The queue as condor_q and condor_rm see it: a job is a cluster, and its unfinished tasks have ClassAds."""

import asyncio
import os
import shlex
import time
from collections.abc import Iterable
from typing import Annotated, TypedDict

import msgspec
from litestar import post
from litestar.handlers import HTTPRouteHandler

from anyq.adtext import quote
from anyq.agent import recipe as recipes
from anyq.core import ranges
from anyq.core.model import Attempt, Job, TaskState, host_name
from anyq.core.ranges import Ranges
from anyq.limits import MAX_EXPRESSION_CHARS
from anyq.matching import ads
from anyq.matching.messages import Compare
from anyq.nodes import Ad
from anyq.server import dag_views, rights
from anyq.server.engine import Engine
from anyq.server.paging import CursorInBody, place_of
from anyq.server.recipes import alias, serial_of
from anyq.server.roster import bare_cookbook, overseen
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.server.slicing import sliced
from anyq.server.web import AnyRequest, Reply, body, reply
from anyq.store.finding import JobFilter

COUNTED_PER_PAGE, CLUSTERS_PER_PAGE, ADS_PER_PAGE = 3000, 500, 500
_ALL: set[int | None] = {None}  # Of a cluster's processes.
_STATUS = {TaskState.QUEUED: 1, TaskState.RUNNING: 2, TaskState.HELD: 5, TaskState.SUSPENDED: 7}


class Selection(msgspec.Struct):
    """The tasks of any of the `ids` and `owners`, that also meet the constraint. With neither, the caller's own."""

    ids: list[tuple[int, int | None]] = []  # Cluster and process.
    owners: list[str] = []
    of_all: bool = False
    constraint: Annotated[str, msgspec.Meta(max_length=MAX_EXPRESSION_CHARS)] = ""
    status: int | None = None
    with_ads: bool = False
    with_counts: bool = True  # Without them, clusters that are named are found at once, and a page's counts are 0.
    cursor: CursorInBody = None


class Cluster(TypedDict):
    job: int
    cluster: int
    owner: str
    batch_name: str | None
    submitted_at: float
    is_dag: bool  # It is one process, 0, and `done`, `size` and `counts` are of its nodes.
    size: int
    done: int
    counts: dict[TaskState, int]  # Of the tasks that were selected.
    is_whole: bool  # Those are all that it has left.
    processes: list[tuple[int, int]]  # Runs of them: the first and the last.
    spans: list[tuple[int, int]]  # The same for /imitated/actions.
    ads: list[dict[str, str]]


class Queue(TypedDict):
    """A page. The following one may go on with the last cluster's other tasks. The counts of all pages add up."""

    user: str
    clusters: list[Cluster]
    own_counts: dict[TaskState, int]
    all_counts: dict[TaskState, int]  # Of the jobs that the caller oversees.
    next: str | None


class _Standing:
    """A job's unfinished tasks as of one moment."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self.job, self.book = msgspec.structs.replace(job), bare_cookbook(engine, job)
        self.demands = {key: engine.shape(key).demand for key in job.shapes()}
        attempts = engine.state.attempts_of.get(job.id, {}).values()
        self.running = {each.position: msgspec.structs.replace(each) for each in attempts if each.started_at}
        sent = ranges.of([each.position for each in attempts if not each.started_at]) if attempts else []
        self.sets = {TaskState.QUEUED: ranges.union([sent, *job.queued.values()]), TaskState.HELD: list(job.held)}
        for state, is_suspended in ((TaskState.RUNNING, False), (TaskState.SUSPENDED, True)):
            found = [at for at, each in self.running.items() if bool(each.suspended_at) is is_suspended]
            self.sets[state] = ranges.of(found) if found else []
        self.nodes = dag_views.overview(self.book, job, None)
        self.counts = _counts(self.sets) if self.nodes else {}
        if job.flow:
            self.sets = {TaskState.HELD if job.state is TaskState.HELD else TaskState.RUNNING: [0, 1]}
        self.left = ranges.union(self.sets.values())

    def chosen(self) -> Ranges:
        return ranges.union(self.sets.values())

    def keep(self, positions: Ranges) -> None:
        unwanted = ranges.without(self.left, positions)
        self.sets = {state: ranges.without(each, unwanted) for state, each in self.sets.items()}

    def cut(self, count: int) -> int | None:
        """Keep that many tasks, and return the position of the first that goes."""
        rest = self.chosen()
        ranges.take(rest, count)
        if rest:
            self.keep([0, rest[0]])
        return rest[0] if rest else None

    def batch_name(self) -> str | None:
        """A job that was given no name has that of its program."""
        if self.nodes:
            is_plain = self.job.name == os.path.basename(self.book.spec["graph"].get("file", ""))
            return f"{self.job.name}+{alias(self.job.serial)}" if is_plain else self.job.name
        program = self.book.spec["parts"][0]["command"].get("argv", [""])[0]
        return None if os.path.basename(program) == self.job.name else self.job.name

    def ads(self) -> list[tuple[int, Ad]]:
        shared = {key: ads.job_ad(demand) for key, demand in self.demands.items()}
        found = [(at, state) for state, each in self.sets.items() for span in ranges.spans(each) for at in range(*span)]
        return [(position, self._ad(position, state, shared)) for position, state in sorted(found)]

    def _ad(self, position: int, state: TaskState, shared: dict[str, Ad]) -> Ad:
        job, attempt = self.job, None if self.nodes else self.running.get(position)
        key = job.grown.get(position) or job.parts[job.part_at(position)][1]
        ad = {"Owner": quote(job.owner), "JobUniverse": "7"} if self.nodes else dict(shared[key])
        numbers = {"ClusterId": alias(job.serial), "ProcId": self.book.index_at(position), "AnyqJobId": job.id}
        numbers |= {"JobStatus": _STATUS[state], "QDate": int(job.submitted_at), "JobPrio": job.priority}
        texts = self._launch(position, attempt)
        if name := self.batch_name():
            texts["JobBatchName"] = name
        if state is TaskState.HELD:
            texts["HoldReason"], numbers["HoldReasonCode"] = job.note or "somebody asked for that", int(not job.note)
        if started_at := (job.submitted_at if self.nodes else attempt and attempt.started_at):
            numbers |= {"JobCurrentStartDate": int(started_at), "RemoteWallClockTime": int(time.time() - started_at)}
        return ads.overlay(
            ad, {name: str(each) for name, each in numbers.items()}, {n: quote(t) for n, t in texts.items()}
        )

    def _launch(self, position: int, attempt: Attempt | None) -> dict[str, str]:
        book = self.book
        if self.nodes:
            return {"Cmd": "condor_dagman", "Args": f"-Dag {book.spec['graph'].get('file', self.job.name)}"}
        part, node = book.part_at(position), host_name((attempt and attempt.node) or "")
        recipe, task = book.recipe(part), book.task(part, position, 0)
        command, values = recipes.command_of(recipe, task), recipes.fields(recipe, task, "", node, self.job.name)
        program, *arguments = (each.format_map(values) for each in command["argv"])
        texts = {"Cmd": program, "Args": shlex.join(arguments), "Iwd": command["cwd"].format_map(values)}
        for name, stream in (("In", "stdin"), ("Out", "stdout"), ("Err", "stderr")):
            texts[name] = command.get(stream, os.devnull).format_map(values)
        if "log" in command:
            texts["UserLog"] = recipes.stream_path(command, "log", values)
        return texts | ({"RemoteHost": node} if node else {})

    def record(self, with_ads: bool) -> Cluster:
        job, book, chosen = self.job, self.book, self.chosen()
        runs = [(book.index_at(start), book.index_at(stop - 1)) for start, stop in ranges.spans(chosen)]
        return {
            "job": job.id,
            "cluster": alias(job.serial),
            "owner": job.owner,
            "batch_name": self.batch_name(),
            "submitted_at": job.submitted_at,
            "is_dag": bool(self.nodes),
            "size": self.nodes["nodes"] if self.nodes else job.size,
            "done": self.nodes["counts"].get("done", 0) if self.nodes else job.size - ranges.size(self.left),
            "counts": self.counts if self.nodes else _counts(self.sets),
            "is_whole": chosen == self.left,
            "processes": runs,
            "spans": list(ranges.spans(chosen)),
            "ads": [ad for _, ad in self.ads()] if with_ads else [],
        }


def _counts(sets: dict[TaskState, Ranges]) -> dict[TaskState, int]:
    return {state: ranges.size(each) for state, each in sets.items()}


def _count(job: Job, *totals: dict[TaskState, int]) -> None:
    counts = job.tally()
    if job.flow:
        counts[TaskState.QUEUED] = (
            counts.get(TaskState.QUEUED, 0) - ranges.size(job.flow.blocked) + ranges.size(job.held_blocked())
        )
    for state, count in counts.items():
        for each in totals if state in _STATUS else ():
            each[state] += count


def _candidates(engine: Engine, wanted: JobFilter, clusters: Iterable[int] | None, first: int) -> list[int]:
    """The ids of a page's jobs and of the next page's first, in order."""
    if clusters is None:
        return engine.store.job_ids(wanted, max(1, first), COUNTED_PER_PAGE + 1)
    serials = (serial_of(each, engine.state.counters.serial) for each in clusters)
    found = (engine.store.job_with_serial(each) for each in serials if each is not None)
    return sorted({job.id for job in found if job and job.id >= first})


def _may_have(job: Job, status: int | None) -> bool:
    return not status or bool(job.flow) or any(_STATUS.get(each) == status for each in job.tally())


def _selected(engine: Engine, job: Job, processes: set[int | None], status: int | None) -> _Standing:
    standing = _Standing(engine, job)
    if None not in processes:
        standing.keep(ranges.of(standing.book.positions_of(each for each in processes if each is not None)))
    if status:
        standing.sets = {state: each for state, each in standing.sets.items() if _STATUS[state] == status}
    return standing


async def queue(engine: Engine, site: Site, selection: Selection, person: Person) -> Queue:
    config, (first, position), room = site.config, place_of(selection.cursor), ADS_PER_PAGE
    named: dict[int, set[int | None]] = {}
    for cluster, process in selection.ids:
        named.setdefault(cluster, set()).add(process)
    own, everybody = dict.fromkeys(_STATUS, 0), dict.fromkeys(_STATUS, 0)
    are_few = 0 < len(named) <= CLUSTERS_PER_PAGE and not (selection.owners or selection.with_counts)
    numbers = await asyncio.to_thread(_candidates, engine, overseen(config, person), named if are_few else None, first)
    standings, cursor = list[_Standing](), None
    async for place, number in sliced(enumerate(numbers)):
        if place == COUNTED_PER_PAGE or len(standings) == CLUSTERS_PER_PAGE or not room:
            cursor = str(number)
            break
        job = engine.state.jobs.get(number)
        if job is None or job.is_finished or (are_few and not rights.oversees(config, person, job)):
            continue
        start = position if job.id == first else 0
        if selection.with_counts and not start:
            _count(job, everybody, *[own] * rights.owns(config, person, job))
        is_own = not (selection.ids or selection.owners) and (selection.of_all or rights.owns(config, person, job))
        processes = _ALL if is_own or job.owner in selection.owners else named.get(alias(job.serial))
        if processes and _may_have(job, selection.status):
            standings.append(standing := _selected(engine, job, processes, selection.status))
            if start:
                standing.keep([start, job.size] if start < job.size else [])
            if selection.with_ads or selection.constraint:
                if (stop := standing.cut(room)) is not None:
                    cursor = f"{job.id}.{stop}"
                    break
                room -= ranges.size(standing.chosen())
    if selection.constraint:
        await _constrain(site, standings, selection.constraint)
    standings = [each for each in standings if any(each.sets.values())]
    clusters = await asyncio.to_thread(lambda: [each.record(selection.with_ads) for each in standings])
    return {"user": person.user, "clusters": clusters, "own_counts": own, "all_counts": everybody, "next": cursor}


async def _constrain(site: Site, standings: list[_Standing], constraint: str) -> None:
    await site.matcher.inspect({"the constraint": constraint})
    found = await asyncio.to_thread(lambda: [each.ads() for each in standings])
    stated = [{}, *(ad for each in found for _, ad in each)]  # The first is the TARGET of all.
    verdicts = iter(await site.matcher.compare(Compare(constraint, stated, [(n, 0) for n in range(1, len(stated))])))
    for standing, its_ads in zip(standings, found, strict=True):
        standing.keep(ranges.of([position for position, _ in its_ads if next(verdicts)]))


def routes(engine: Engine, site: Site) -> list[HTTPRouteHandler]:
    @post("/imitated/clusters", status_code=200, opt={"scope": "read", "takes": Selection, "gives": Queue})
    async def imitated_clusters(request: AnyRequest) -> Reply:
        """List a page of unfinished jobs as HTCondor's clusters."""
        return reply(await queue(engine, site, await body(request, Selection), request.user))

    return [imitated_clusters]
