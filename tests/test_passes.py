"""Who waits for a scheduling pass at a large site."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import uvloop

from anyq.config import Config
from anyq.core import inventory, lanes, schedule
from anyq.core.model import Attempt, PoolTerms
from anyq.nodes import NodeClass
from anyq.paths import Paths
from anyq.server import passes
from anyq.server.engine import COMMITTED_AT_ONCE, Engine
from anyq.server.holding import Holds
from anyq.store.database import Store


class Endless:
    """In place of the core: a pass that goes on until it is told to end."""

    def __init__(self):
        self.begun, self.closed, self.may_end, self.is_running = 0, 0, False, asyncio.Event()

    def __call__(self, _state, _now):
        self.begun += 1
        try:
            while not self.may_end:
                self.is_running.set()
                yield
        finally:
            self.closed += 1


@pytest.fixture
def played(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    engine = Engine(Paths(), Store(str(tmp_path / "anyq.db")), lambda: True)
    inventory.configure(engine.state, [PoolTerms(name="lab", kind="agents")])
    for name in map(str, range(passes.LARGE + 1)):
        kind = NodeClass(name=name, capacity={"cpus": 1}, ad={}, nodes={name: {}})
        lanes.connected(engine.state, "lab", kind, lanes.Holdings(booted_at=0), time.time())

    async def run(story):
        monkeypatch.setattr(schedule, "steps", core := Endless())
        cycles = asyncio.create_task(engine.run())
        engine.wake()
        await core.is_running.wait()
        await asyncio.wait_for(story(engine, core), 60)
        cycles.cancel()

    yield lambda story: uvloop.run(run(story))
    engine.store.close()


def test_a_submission_is_committed_in_the_middle_of_a_pass_and_a_report_waits_for_its_end(played):
    async def story(engine, core):
        async def passes_before_a_report():
            await engine.passes.between()
            return core.begun, core.closed

        report = asyncio.create_task(passes_before_a_report())
        with engine.adding() as state:
            state.counters.job, state.outbox.has_counters = 7, True
        await engine.durable()
        assert (engine.store.counters().job, core.begun, core.closed, report.done()) == (7, 1, 0, False)
        core.may_end = True
        assert await report == (1, 1)

    played(story)


def test_what_a_pass_decides_during_a_commit_is_committed_too(played, monkeypatch):
    async def story(engine, core):
        commit, may_finish = engine.store.commit, threading.Event()

        def slow_commit(batch):
            core.may_end = True
            may_finish.wait()
            commit(batch)

        monkeypatch.setattr(engine.store, "commit", slow_commit)
        engine.state.outbox.attempts = {n: Attempt(n, 1, n, "", "", None, 0) for n in range(COMMITTED_AT_ONCE)}
        while engine.passes.is_under_way:
            await asyncio.sleep(0)
        engine.state.counters.job, engine.state.outbox.has_counters = 7, True  # As its last step might have.
        may_finish.set()
        while engine.store.counters().job != 7:
            await asyncio.sleep(0)

    played(story)


def test_another_change_abandons_a_pass_but_not_for_ever(played):
    async def story(engine, core):
        for count in range(1, passes.MAX_ABANDONED + 1):
            await core.is_running.wait()
            with engine.changing():
                assert core.begun == core.closed == count
            core.is_running.clear()
        schedule.steps = slow
        await engine.durable()
        assert steps == [True] * 5

    def slow(_state, _now):
        schedule.steps = lambda *_: iter(())
        for _ in range(5):
            time.sleep(passes.SLICE_S)  # Work, which would otherwise end a slice.
            steps.append(True)
            yield

    steps = []
    played(story)


def test_looking_at_holds_abandons_no_pass(played):
    async def story(engine, core):
        holds = Holds(SimpleNamespace(engine=engine, site=SimpleNamespace(config=Config({}))))
        person = SimpleNamespace(user="ana")
        assert (holds.listing(person), holds.terms(person)["cpus_left"]) == ([], None)
        assert (core.begun, core.closed) == (1, 0)

    played(story)
