"""What `show`, `plan` and `why` say of a DAG, by the names of its nodes."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

from anyq.core import control, ranges
from anyq.core.graph import has_passed, spans_of, task_state
from anyq.core.model import Job, TaskState
from anyq.core.ranges import Ranges
from anyq.server import explain
from anyq.server.engine import Engine
from anyq.server.misfits import MAX_LISTED, listed
from anyq.server.recipes import Cookbook
from anyq.units import counted

MAX_PARENTS = 100


class DagOverview(TypedDict):
    nodes: int
    counts: dict[str, int]  # Of nodes: done, failed, under way, waiting, not run. Empty in a plan.
    node: str | None  # If one task was asked about: what it is, and the first of its node's parents.
    parents: list[str]


def overview(book: Cookbook, job: Job, index: int | None) -> DagOverview | None:
    if "graph" not in book.spec:
        return None
    nodes = book.layout.nodes
    view = DagOverview(nodes=len(nodes), counts={}, node=None, parents=[])
    if index is not None:
        position = book.span_of(index)[0]
        view["node"] = book.node_name(position)
        view["parents"] = [nodes[each]["name"] for each in _parents(book, position)[:MAX_PARENTS]]
    elif flow := job.flow:
        unpassed = _nodes_in(book, ranges.without([0, job.size], flow.done))
        at_rest = ranges.union([flow.done, flow.failed, flow.blocked, job.held, job.cancelled])
        under_way, failed = len(_nodes_in(book, ranges.without([0, job.size], at_rest))), ranges.size(flow.failed_nodes)
        counts = {"done": len(nodes) - len(unpassed), "failed": failed, "under way": under_way}
        counts["not run" if job.is_finished else "waiting"] = len(unpassed) - failed - under_way
        view["counts"] = {name: count for name, count in counts.items() if count}
    return view


async def reasons(engine: Engine, job: Job, index: int | None) -> list[str]:
    assert job.flow
    book, flow = engine.cookbook(job), job.flow
    span = book.span_of(index)
    lines = list(_of_the_dag(engine, book, job) if index is None else _of_a_task(book, job, span[0]))
    spans = ranges.spans(ranges.within(flow.failed, *span))
    positions = [each for start, stop in spans for each in range(start, stop)][:1000]
    last = await asyncio.to_thread(engine.store.last_attempts, job.id, positions) if positions else {}
    causes = {position: explain.ending(attempt) for position, attempt in sorted(last.items())}
    for cause, count in Counter(causes.values()).most_common(MAX_LISTED):
        first = next(position for position, each in causes.items() if each == cause)
        others = f" and {counted(count - 1, 'other')}" if count > 1 else ""
        tries = flow.tries.get(book.layout.node_at[first], 0)
        again = f", on try {tries + 1}" if tries and count == 1 else ""
        lines.append(f"Node {book.node_name(first)}, task {job.id}.{first},{others} failed{again}: {cause}.")
    if index is None and job.state in (TaskState.FAILED, TaskState.CANCELLED):
        if never := _nodes_in(book, ranges.union([flow.blocked, job.cancelled]), but=flow.failed_nodes):
            lines.append(f"These did not run to their end: {_names(book, never)}.")
        lines.append(f"`anyq retry {job.id}` goes on from there; so does submitting the file again.")
    return lines


def _of_the_dag(engine: Engine, book: Cookbook, job: Job) -> Iterator[str]:
    assert job.flow
    if job.flow.aborted_by is not None:
        yield f"Node {book.layout.nodes[job.flow.aborted_by]['name']} aborted the DAG."
    if job.flow.failed_nodes and job.state is TaskState.DONE and job.flow.aborted_by is None:
        yield "Its FINAL node has passed, which overrules the other nodes' failures."
    if job.is_finished:
        return
    attempts = engine.state.attempts_of.get(job.id, {}).values()
    running = ranges.of(each.position for each in attempts if each.started_at is not None)
    sent = ranges.of(each.position for each in attempts if each.started_at is None)
    held = control.held_tasks(engine.state, job, (0, job.size))
    kinds = {
        "Running": running,
        "Ready": ranges.without(ranges.union([sent, *job.queued.values()]), held),
        "Held": held,
    }
    shown: set[int] = set()
    for kind, positions in kinds.items():
        if nodes := _nodes_in(book, positions):
            shown.update(nodes)
            yield f"{kind}: {_names(book, nodes)}."
    if waiting := [each for each in _nodes_in(book, job.flow.blocked, but=job.flow.failed_nodes) if each not in shown]:
        yield f"Waiting for other nodes: {_names(book, waiting)}."


def _of_a_task(book: Cookbook, job: Job, position: int) -> Iterator[str]:
    assert job.flow
    layout, flow = book.layout, job.flow
    number = layout.node_at[position]
    node = layout.nodes[number]
    if not ranges.contains(flow.blocked, position):
        if task_state(job, position) is not TaskState.FAILED:
            yield f"It is node {book.node_name(position)}."
        return
    own = [start for start, _ in spans_of(node)]
    if parents := [each for each in _parents(book, position) if not has_passed(flow, layout.nodes[each])]:
        what = _names(book, parents)
    elif number == layout.final and ranges.contains(flow.blocked, own[0]):
        what = "the end of all the others"
    elif position == node.get("post"):
        what = "its job"
    elif position != own[0] and not ranges.contains(flow.done, own[0]) and "pre" in node:
        what = "its PRE script"
    elif flow.aborted_by is not None:
        what = "a DAG that was not aborted"
    else:
        what = f"room in the category {node.get('category')}"
    yield f"Node {book.node_name(position)} {'did not run: it needed' if job.is_finished else 'waits for'} {what}."


def _parents(book: Cookbook, position: int) -> list[int]:
    node = book.layout.node_at[position]
    return list({each: None for parents, children in book.layout.edges if node in children for each in parents})


def _nodes_in(book: Cookbook, positions: Ranges, but: Ranges | None = None) -> list[int]:
    found = {node for start, stop in ranges.spans(positions) for node in book.layout.node_at[start:stop]}
    return sorted(found.difference(*(range(*span) for span in ranges.spans(but or []))))


def _names(book: Cookbook, nodes: list[int]) -> str:
    return f"{'node' if len(nodes) == 1 else 'nodes'} {listed([book.layout.nodes[each]['name'] for each in nodes])}"
