"""Whether a commit waits for a pass."""

import asyncio
from types import SimpleNamespace

import pytest

from anyq.core import schedule
from anyq.nodes import NodeClass
from anyq.paths import Paths
from anyq.server import courtesy
from anyq.server.engine import Engine
from anyq.store.database import Store


@pytest.mark.parametrize("nodes", [2, 1000])
def test_only_a_large_site_commits_without_a_pass_and_only_for_a_while(nodes, tmp_path, monkeypatch):
    clock, passes = SimpleNamespace(now=100.0), []

    def slow_pass(_state, _now, most):
        passes.append(most)
        clock.now += 0.1

    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    monkeypatch.setattr(courtesy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(schedule, "run", slow_pass)
    engine = Engine(Paths(), Store(str(tmp_path / "anyq.db")), lambda: True)
    for number in range(nodes):
        engine.state.nodes.add("lab", f"n{number}", NodeClass(name="n", capacity={"cpus": 1}, ad={}, nodes={}), [])

    async def passes_for_a_request(after_s):
        clock.now += after_s
        passes.clear()
        engine.courtesy.note_caller()
        await engine.durable()
        return list(passes)

    async def main():
        cycles = asyncio.create_task(engine.run())
        found = [await passes_for_a_request(after_s) for after_s in (0, 0.1, 0.1, 5)]
        cycles.cancel()
        return found

    short, whole = [courtesy.MOST_ASSIGNED], [schedule.MAX_ASSIGNED]
    assert asyncio.run(main()) == ([short, [], [], short] if nodes > courtesy.LARGE else [whole] * 4)
    engine.store.close()
