"""Whose turn it is in a DAG. All of it follows from the job's graph and its `Flow`, so none of it is stored."""

from collections.abc import Iterator
from heapq import heappop, heappush

from anyq import spec
from anyq.core import ranges
from anyq.core.flow import Flow
from anyq.core.model import Attempt, Job, Outcome, TaskState
from anyq.core.ranges import Ranges

Span = tuple[int, int]

# DAGMan's statuses for a job that never gave one.
NOT_STARTED, REMOVED = -1001, -1002


def job_span(node: spec.Node) -> Span:
    return node["first"], node["first"] + node.get("count", 1)


def spans_of(node: spec.Node) -> Iterator[Span]:
    if "pre" in node:
        yield node["pre"], node["pre"] + 1
    yield job_span(node)
    if "post" in node:
        yield node["post"], node["post"] + 1


def has_passed(flow: Flow, node: spec.Node) -> bool:
    return all(ranges.within(flow.done, *span) == [*span] for span in spans_of(node))


def task_state(job: Job, position: int) -> TaskState | None:
    """What the DAG says of a task, which need not be what its last attempt says. None if it has no say."""
    if job.flow is None:
        return None
    if ranges.contains(job.flow.blocked, position):
        if job.is_finished:
            return TaskState.CANCELLED
        return TaskState.HELD if ranges.contains(job.flow.kept, position) else job.waiting_state(position)
    if ranges.contains(job.flow.done, position):
        return TaskState.DONE
    return TaskState.FAILED if ranges.contains(job.flow.failed, position) else None


def status_of(attempt: Attempt) -> int:
    if attempt.outcome is Outcome.EXITED:
        return -attempt.signal if attempt.signal else attempt.exit_code or 0
    return NOT_STARTED if attempt.outcome is Outcome.BROKEN else REMOVED


class Layout:
    """What never changes of a DAG."""

    def __init__(self, graph: spec.Graph, size: int) -> None:
        self.nodes, self.edges = graph["nodes"], graph["edges"]
        self.final, self.limits = graph.get("final"), graph.get("limits", {})
        self.node_at = [0] * size
        for number, node in enumerate(self.nodes):
            for start, stop in spans_of(node):
                self.node_at[start:stop] = [number] * (stop - start)

    def first_flow(self, job: Job) -> Flow:
        held = ranges.of(each for node in self.nodes if node.get("hold") for each in range(*job_span(node)))
        return Flow(blocked=[0, job.size], kept=held)


class Graph:
    """Tasks whose turn has come leave `blocked` for `due`, from where `tasks.changed` takes them."""

    def __init__(self, layout: Layout, job: Job) -> None:
        assert job.flow
        self.layout, self.job, self.flow = layout, job, job.flow
        self.due: list[Span] = []
        self._leaving: dict[int, list[int]] = {}
        for number, (parents, _) in enumerate(layout.edges):
            for parent in parents:
                self._leaving.setdefault(parent, []).append(number)
        self._take_stock()

    def _take_stock(self) -> None:
        layout, flow = self.layout, self.flow
        self.is_stopped = flow.aborted_by is not None
        for node in layout.nodes:
            if node.get("is_done"):
                self._count_as_done(node)
        self._passed = [bool(flow.done) and has_passed(flow, node) for node in layout.nodes]
        self._unpassed = [sum(not self._passed[each] for each in parents) for parents, _ in layout.edges]
        self._unmet = [0] * len(layout.nodes)
        for count, (_, children) in zip(self._unpassed, layout.edges, strict=True):
            for child in children if count else ():
                self._unmet[child] += 1
        self._todo = [number for number, count in enumerate(self._unmet) if not count and number != layout.final]
        self._lines: dict[str, list[tuple[int, int]]] = {name: [] for name in layout.limits}  # Heaps.
        self._under_way: dict[str, set[int]] = {name: set() for name in layout.limits}
        for number in self._todo if layout.limits else ():
            node = layout.nodes[number]
            if node.get("category") in layout.limits and self._is_under_way(job_span(node)):
                self._under_way[node["category"]].add(number)

    def retries_at(self, position: int) -> int:
        node = self.layout.nodes[self.layout.node_at[position]]
        return self.job.retries or (node.get("job_retries", 0) if position in range(*job_span(node)) else 0)

    def ended(self, attempt: Attempt) -> None:
        """Its task is done or has failed, and the job's counts say so already."""
        flow, position, status = self.flow, attempt.position, status_of(attempt)
        number = self.layout.node_at[position]
        node = self.layout.nodes[number]
        ranges.add(flow.done if attempt.result is TaskState.DONE else flow.failed, position, position + 1)
        if position == node.get("pre"):
            if status == node.get("pre_skip"):
                self._conclude(number, 0)
            elif status:
                self._conclude(number, status)
            else:
                self._check_abort(number, status)
        elif position == node.get("post"):
            self._conclude(number, status)
        elif status:
            flow.returns.setdefault(number, status)
        self._todo.append(number)

    def advance(self) -> None:
        """Take every step that can be taken."""
        if self.job.cancelled:
            self._after_cancelling()
        self._take_steps()
        self._admit()
        if self.layout.final is not None and self.job.is_finished and not self.due:
            self._todo.append(self.layout.final)
            self._take_steps()

    def _take_steps(self) -> None:
        while self._todo:
            self._step(self._todo.pop())

    def _step(self, number: int) -> None:
        flow, node = self.flow, self.layout.nodes[number]
        is_called_off = flow.aborted_by is not None and number != self.layout.final
        if self._passed[number] or is_called_off or ranges.contains(flow.failed_nodes, number):
            return
        span = job_span(node)
        if "pre" in node and not ranges.contains(flow.done, node["pre"]):
            self._let_go(node["pre"], node["pre"] + 1)
        elif ranges.within(flow.blocked, *span):
            if node.get("is_noop"):
                self._move(span, flow.done)
                self._todo.append(number)
            elif node.get("category") in self._lines and number != self.layout.final:
                heappush(self._lines[node["category"]], (node["first"], number))
            else:
                self._let_go(*span)
        elif not self._is_under_way(span):
            self._under_way.get(node.get("category", ""), set()).discard(number)
            if ranges.within(self.job.cancelled, *span):
                return
            if "post" in node:
                self._let_go(node["post"], node["post"] + 1)
            else:
                self._conclude(number, flow.returns.get(number, 0))

    def _admit(self) -> None:
        """Start the jobs that their categories now have room for."""
        for name, line in self._lines.items() if self.flow.aborted_by is None else ():
            while line and len(self._under_way[name]) < self.layout.limits[name]:
                number = heappop(line)[1]
                if self._let_go(*job_span(self.layout.nodes[number])):
                    self._under_way[name].add(number)

    def _let_go(self, start: int, stop: int) -> bool:
        freed = ranges.remove(self.flow.blocked, start, stop)
        self.due += ranges.spans(freed)
        return bool(freed)

    def _is_under_way(self, span: Span) -> bool:
        at_rest = (self.flow.blocked, self.flow.done, self.flow.failed, self.job.cancelled)
        return sum(ranges.size(ranges.within(each, *span)) for each in at_rest) < span[1] - span[0]

    def _conclude(self, number: int, status: int) -> None:
        flow, node = self.flow, self.layout.nodes[number]
        job_status = flow.returns.pop(number, 0)
        self._check_abort(number, status)
        may_retry = flow.aborted_by is None or number == self.layout.final
        if not status:
            self._pass(number)
        elif may_retry and flow.tries.get(number, 0) < node.get("retries", 0) and status != node.get("unless_exit"):
            flow.tries[number] = flow.tries.get(number, 0) + 1
            self._start_over(node)
            self._todo.append(number)
            return
        else:
            ranges.add(flow.failed_nodes, number, number + 1)
            if job_status and "post" in node:  # The script may yet be pardoned.
                flow.returns[number] = job_status
        if number == self.layout.final:
            flow.succeeded = not status

    def _pass(self, number: int) -> None:
        self._count_as_done(self.layout.nodes[number])
        self._passed[number] = True
        for edge in self._leaving.get(number, ()):
            self._unpassed[edge] -= 1
            for child in () if self._unpassed[edge] else self.layout.edges[edge][1]:
                self._unmet[child] -= 1
                if not self._unmet[child]:
                    self._todo.append(child)

    def _check_abort(self, number: int, status: int) -> None:
        trigger, result = self.layout.nodes[number].get("abort_on", (None, 0))
        if status == trigger and self.flow.aborted_by is None:
            self.flow.aborted_by, self.flow.succeeded = number, not result

    def _after_cancelling(self) -> None:
        for nodes in self._under_way.values():
            self._todo += nodes
        if self.flow.aborted_by is not None:  # What an abort has stopped does not make the job a cancelled one.
            for span in self.all_but_final():
                for start, stop in ranges.spans(ranges.remove(self.job.cancelled, *span)):
                    ranges.add(self.flow.blocked, start, stop)

    def all_but_final(self) -> list[Span]:
        final = self.layout.final
        spared = [] if final is None else ranges.of(n for s in spans_of(self.layout.nodes[final]) for n in range(*s))
        return list(ranges.spans(ranges.without([0, self.job.size], spared)))

    def _count_as_done(self, node: spec.Node) -> None:
        for span in spans_of(node):
            self._move(span, self.flow.done)

    def _start_over(self, node: spec.Node) -> None:
        for span in spans_of(node):
            self._move(span, self.flow.blocked)

    def _move(self, span: Span, to: Ranges) -> None:
        """For tasks that are at rest."""
        job, flow = self.job, self.flow
        job.done -= ranges.size(ranges.remove(flow.done, *span))
        job.failed -= ranges.size(ranges.remove(flow.failed, *span))
        ranges.remove(flow.blocked, *span)
        ranges.remove(job.cancelled, *span)
        ranges.add(to, *span)
        job.done += span[1] - span[0] if to is flow.done else 0

    def resume(self, span: Span) -> int:
        """Give the nodes with failed or cancelled tasks in `span` a fresh start. Return how many tasks that revives."""
        job, flow, layout = self.job, self.flow, self.layout
        sets = [flow.failed, job.cancelled, *[flow.blocked] * (flow.aborted_by is not None)]
        spans = (each for positions in sets for each in ranges.spans(ranges.within(positions, *span)))
        numbers = {number for start, stop in spans for number in layout.node_at[start:stop]}
        numbers = {each for each in numbers if not any(map(self._is_under_way, spans_of(layout.nodes[each])))}
        if not numbers:
            return 0
        if layout.final is not None and not any(map(self._is_under_way, spans_of(layout.nodes[layout.final]))):
            numbers.add(layout.final)
        waiting = 0 if job.is_finished else ranges.size(flow.blocked)
        for number in sorted(numbers):
            self._start_over(layout.nodes[number])
            ranges.remove(flow.failed_nodes, number, number + 1)
            flow.tries.pop(number, None)
            flow.returns.pop(number, None)
        flow.aborted_by, flow.succeeded, flow.kept = None, None, []
        self._take_stock()
        return ranges.size(flow.blocked) - waiting

    def pardon(self, position: int) -> bool:
        """Take back the failure of a task whose node was at fault, unless the DAG has acted on it."""
        flow, number = self.flow, self.layout.node_at[position]
        node = self.layout.nodes[number]
        has_gone_on = "post" in node and position != node["post"] and not ranges.contains(flow.blocked, node["post"])
        is_too_late = has_gone_on or flow.aborted_by is not None or flow.succeeded is not None
        if is_too_late or not ranges.remove(flow.failed, position, position + 1):
            return False
        ranges.remove(flow.failed_nodes, number, number + 1)
        if position != node.get("post"):
            flow.returns.pop(number, None)
        if ranges.within(flow.failed, *job_span(node)):  # Its status went with the node's conclusion.
            flow.returns.setdefault(number, 1)
        return True
