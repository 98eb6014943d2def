"""Random DAGs in the core, against a plain reading of DAGMan's rules, with crashes and with a person interfering."""

import random
import re
from collections import Counter, defaultdict

import msgspec
import pytest

from anyq.core import control, ranges, tasks
from anyq.core.graph import Graph, Layout, job_span
from anyq.core.model import Attempt, Counters, Demand, End, Job, Outcome, Stop
from anyq.core.state import State
from anyq.server.chronicle import Chronicle, Entry


def random_graph(chance, may_abort):
    nodes, size = [], 0
    for number in range(chance.randint(1, 12)):
        node = {"name": f"n{number}", "first": size, "count": chance.choice([1, 1, 3])}
        size += node["count"]
        for kind in [kind for kind in ("pre", "post") if chance.random() < 0.35]:
            node[kind], size = size, size + 1
        extras = {"retries": 2, "unless_exit": 2, "pre_skip": 2, "category": "c", "is_noop": True, "is_done": True}
        extras |= {"abort_on": (2, chance.randrange(2))} if may_abort else {}
        nodes.append(
            node | {key: value for key, value in extras.items() if chance.random() < 0.4 - 0.3 * (value is True)}
        )
    graph = {"nodes": nodes, "edges": [], "limits": {"c": chance.randint(1, 2)}}
    linked = len(nodes)
    if chance.random() < 0.3:
        graph["final"] = linked = linked - 1
        nodes[-1].pop("is_done", None)
    for _ in range(chance.randint(0, 8) * (linked > 1)):
        cut = chance.randrange(1, linked)
        graph["edges"].append((chance.choices(range(cut), k=2), chance.choices(range(cut, linked), k=2)))
    return graph, size


def parents_of(graph, number):
    return {each for parents, children in graph["edges"] if number in children for each in parents}


def expected(graph, status):
    """Which nodes pass, and how often each task runs, if its nth try ends with `status(position, n)`."""
    passed, runs = set(), Counter()

    def one_try(node, n):
        if "pre" in node:
            runs[node["pre"]] += 1
            if code := status(node["pre"], n):
                return 0 if code == node.get("pre_skip") else code
        own = [] if node.get("is_noop") else range(*job_span(node))
        runs.update(own)
        if "post" not in node:
            return max((status(each, n) for each in own), default=0)
        runs[node["post"]] += 1
        return status(node["post"], n)

    for number, node in enumerate(graph["nodes"]):
        if node.get("is_done"):
            passed.add(number)
        for n in (
            range(node.get("retries", 0) + 1) if number not in passed and parents_of(graph, number) <= passed else ()
        ):
            if not (code := one_try(node, n)):
                passed.add(number)
            if code in (0, node.get("unless_exit")):
                break
    return passed, runs


class Run:
    """One DAG, whose tasks are started and ended by hand. Every change is committed at once."""

    def __init__(self, graph, size):
        self.graph, self.layout, self.now = graph, Layout(graph, size), 0
        self.runs, self.events = Counter(), defaultdict(str)
        self.job = Job(id=0, serial=0, name="d", parts=[(size, "s")], submitted_at=0, has_log=True)
        self.job.flow = self.layout.first_flow(self.job)
        self._load([], [], Counters())
        control.submit(self.state, self.job, {}, 0, Graph(self.layout, self.job))
        self.commit()

    def _load(self, jobs, attempts, counters):
        self.state = State(counters=counters, graphs={job.id: Graph(self.layout, job) for job in jobs})
        self.shape = self.state.shape("s", Demand())
        control.restore(self.state, jobs, [], self.now)
        self.state.attempts = {each.id: each for each in attempts}
        self.state.attempts_of = {1: dict(self.state.attempts)} if attempts else {}
        self.chronicle = Chronicle(self.state)

    def crash(self):
        kept = msgspec.json.encode((self.job, list(self.state.attempts.values()), self.state.counters))
        self.job, attempts, counters = msgspec.json.decode(kept, type=tuple[Job, list[Attempt], Counters])
        self._load([self.job] * (not self.job.is_finished), attempts, counters)

    def commit(self):
        self.now += 10
        if self.state.aborted:
            control.abort(self.state, self.now)
        outbox, job, flow = self.state.take_outbox(), self.job, self.job.flow
        for _, _, body in self.chronicle.letters(self.state, outbox, self.now):
            for entry in msgspec.json.decode(body, type=list[Entry]):
                for position in (each for span in ranges.spans(entry.positions) for each in range(*span)):
                    self.events[position] += {"executing": "x"}.get(entry.kind, entry.kind[0])
        control.committed(self.state, outbox.jobs.values())
        sets = [*job.queued.values(), job.held, job.cancelled, flow.blocked, flow.done, flow.failed]
        placed = [each for positions in sets for span in ranges.spans(positions) for each in range(*span)]
        assert sorted(placed + [each.position for each in self.state.attempts.values()]) == list(range(job.size))
        assert (job.done, job.failed) == (ranges.size(flow.done), ranges.size(flow.failed))

    def passed(self):
        unpassed = ranges.spans(ranges.without([0, self.job.size], self.job.flow.done))
        return set(range(len(self.graph["nodes"]))) - {
            n for span in unpassed for n in self.layout.node_at[slice(*span)]
        }

    def start(self):
        (attempt,) = tasks.assign(self.state, self.job, self.shape, 1, "p", "n", self.now)
        tasks.start(self.state, attempt, self.now)
        self.runs[attempt.position] += 1
        assert parents_of(self.graph, self.layout.node_at[attempt.position]) <= self.passed()
        busy = {(self.layout.node_at[each.position], each.position) for each in self.state.attempts.values()}
        jobs = {n for n, at in busy if at in range(*job_span(self.graph["nodes"][n])) and n != self.layout.final}
        assert sum("category" in self.graph["nodes"][n] for n in jobs) <= self.graph["limits"]["c"]

    def step(self, chance, status):
        if chance.random() < 0.15:
            self.crash()
        if self.job.queued and (not self.job.active or chance.random() < 0.6):
            self.start()
        elif self.job.active:
            attempt = chance.choice(list(self.state.attempts.values()))
            code = status(attempt.position, self.job.flow.tries.get(self.layout.node_at[attempt.position], 0))
            end = End(attempt.id, Outcome.EXITED, exit_code=code)
            if attempt.stop is Stop.CANCEL or chance.random() < 0.1:
                end = End(attempt.id, Outcome.CANCELLED if attempt.stop else Outcome.LOST)
                self.runs[attempt.position] -= 1
            tasks.changed(self.state, tasks.finish(self.state, attempt, end, self.now), self.now)
        self.commit()

    def finish(self, chance, status):
        for _ in range(2000):
            if self.job.is_finished:
                assert all(re.fullmatch(r"(s(h|r|xe)*(xt|x?e?a))*", each) for each in self.events.values()), self.events
                return
            self.step(chance, status)
        raise AssertionError("it does not end")

    def retry(self, span):
        graph = self.state.graphs.get(1) or Graph(self.layout, self.job)
        return control.resume(self.state, graph, span, {}, self.now)


@pytest.fixture(autouse=True)
def no_agents(monkeypatch):
    def stop(state, attempt, why):
        attempt.stop = why

    monkeypatch.setattr(control, "_stop", stop)


def statuses(seed, layout):
    """Those of one job's tasks that fail do so alike, since the first to end gives the job its status."""

    def status(position, n):
        code = random.Random(f"{seed} {layout.node_at[position]} {n}").choice([1, 2])
        return code if random.Random(f"{seed} {position} {n}").random() < 0.2 else 0

    return status


@pytest.mark.parametrize("first_seed", [0, 100])
def test_tasks_run_as_the_rules_say_and_a_retry_finishes_the_rest(first_seed):
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        run = Run(*random_graph(chance, may_abort=False))
        status, everything = statuses(seed, run.layout), set(range(len(run.graph["nodes"])))
        run.finish(chance, status)
        passed, runs = expected(run.graph, status)
        assert (run.passed(), +run.runs) == (passed, runs), seed
        has_succeeded = passed == everything or run.layout.final in passed
        assert run.job.state == ("done" if has_succeeded else "failed")
        run.runs.clear()
        assert bool(run.retry((0, run.job.size))) == (passed != everything)
        run.commit()
        run.finish(chance, lambda *_: 0)
        assert (run.job.state, run.passed()) == ("done", everything)
        assert not {run.layout.node_at[each] for each in +run.runs} & (passed - {run.layout.final})


@pytest.mark.parametrize("first_seed", [0, 100])
def test_whatever_is_aborted_cancelled_or_held_a_retry_can_finish_the_dag(first_seed):
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        run = Run(*random_graph(chance, may_abort=True))
        whole, status = (0, run.job.size), statuses(seed, run.layout)
        for _ in range(40):
            run.step(chance, status)
            span = chance.choice([whole, *[(first := chance.randrange(run.job.size), first + 1)] * 3])
            if (
                verb := chance.choice([control.cancel, control.hold, control.release, "retry", *[None] * 8])
            ) == "retry":
                run.retry(span)
            elif verb:
                verb(run.state, run.job, span, run.now)
            run.commit()
        for _ in range(2):
            control.release(run.state, run.job, whole, run.now), run.commit()
            run.finish(chance, lambda *_: 0)
            run.retry(whole), run.commit()
        assert (run.job.state, run.job.done) == ("done", run.job.size), seed


@pytest.mark.parametrize(("result", "state"), [(0, "done"), (1, "failed")])
def test_an_abort_stops_the_other_nodes_and_decides_the_outcome(result, state):
    nodes = [{"name": name, "first": n} for n, name in enumerate("ABC")]
    nodes[0] |= {"abort_on": (3, result), "retries": 5}
    run = Run({"nodes": nodes, "edges": [([1], [2])], "limits": {"c": 1}}, 3)
    run.start(), run.start()
    first, second = run.state.attempts.values()
    tasks.changed(run.state, tasks.finish(run.state, first, End(first.id, Outcome.EXITED, exit_code=3), 1), 1)
    run.commit()
    assert second.stop is Stop.CANCEL
    run.finish(random.Random(0), lambda *_: 0)
    assert (run.job.state, run.runs[0], run.runs[2]) == (state, 1, 0)


def test_a_failure_is_taken_back_for_a_faulty_machine_only_until_a_script_has_heard_of_it():
    run = Run(
        {"nodes": [{"name": "A", "first": 0}, {"name": "B", "first": 1, "post": 2}], "edges": [], "limits": {"c": 1}}, 3
    )
    run.start(), run.start()
    for attempt in list(run.state.attempts.values()):
        tasks.changed(run.state, tasks.finish(run.state, attempt, End(attempt.id, Outcome.EXITED, exit_code=1), 1), 1)
    graph = run.state.graphs[1]
    assert (graph.pardon(0), graph.pardon(1), run.job.flow.failed_nodes) == (True, False, [])
