"""How many cores pools, node classes and groups have had in use, over time."""

import asyncio
import contextlib
import heapq
import time
from collections import Counter
from itertools import islice, zip_longest
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from anyq.agent.recipe import Json
from anyq.core.model import CREW, QUOTA
from anyq.core.state import Pool, State
from anyq.server import sights
from anyq.server.engine import Engine

Period = Literal["1h", "24h", "7d", "30d"]
Sample = dict[str, dict[str, list[float]]]  # By topic and name, the figures of MEASURES.

STEPS: dict[Period, tuple[int, int]] = {"1h": (30, 120), "24h": (600, 144), "7d": (3600, 168), "30d": (14400, 180)}
MEASURES = ("limit", "ours", "others", "idled")  # Capacity or allocation; in use; kept idle by draining.
SAMPLE_EVERY_S, SAVE_EVERY_S = 5, 600
MAX_SERIES = 200  # Of node classes, and of groups: the largest.


class Samples:
    """They are in a file of their own, since losing them costs only a chart."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved_at = path, time.monotonic()
        self._steps: dict[Period, dict[int, Sample]] = {period: {} for period in STEPS}  # A count, and then sums.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._steps |= msgspec.msgpack.decode(path.read_bytes(), type=dict[Period, dict[int, Sample]])

    def add(self, sample: Sample, now: float) -> None:
        for period, (step_s, count) in STEPS.items():
            steps, number = self._steps[period], int(now // step_s)
            if number not in steps:
                steps = self._steps[period] = {n: each for n, each in steps.items() if number - count < n < number}
                steps[number] = {}
            for topic, series in sample.items():
                sums = steps[number].setdefault(topic, {})
                for name, figures in series.items():
                    sums[name] = list(map(sum, zip_longest(sums.get(name, ()), [1, *figures], fillvalue=0)))

    def over(self, period: Period, topic: str, now: float) -> Json:
        """Means, step by step; None where nothing was sampled."""
        step_s, count = STEPS[period]
        last = int(now // step_s)
        is_pending = last not in self._steps[period] and now % step_s < 2 * SAMPLE_EVERY_S  # That is no gap.
        first = last - is_pending - count + 1
        series: dict[str, list[list[float] | None]] = {}
        for number, step in self._steps[period].items():
            for name, (taken, *sums) in step.get(topic, {}).items() if 0 <= number - first < count else ():
                points = series.get(name) or series.setdefault(name, [None] * count)
                points[number - first] = [round(each / taken, 2) for each in sums]
        return {"begins_at": first * step_s, "step_s": step_s, "measures": MEASURES, "series": series}

    def save(self) -> None:
        (partial := self._path.with_suffix(".partial")).write_bytes(msgspec.msgpack.encode(self._steps))
        partial.replace(self._path)

    async def keep(self, engine: Engine) -> None:
        """It waits first, since agents take a moment to call again after a restart."""
        try:
            await asyncio.sleep(SAMPLE_EVERY_S)
        except asyncio.CancelledError:  # The server is stopping.
            with contextlib.suppress(OSError):
                self.save()
            raise
        self.add(take(engine.state), time.time())
        if time.monotonic() > self._saved_at + SAVE_EVERY_S:
            self._saved_at = time.monotonic()
            await asyncio.to_thread(self.save)


def class_topic(pool: str) -> str:
    return f"classes/{pool}"


def take(state: State) -> Sample:
    table, sample = state.nodes, Sample(pools={})
    total = table.total["cpus"] * table.up
    busy = (total - table.free["cpus"]).clip(0, total)
    ours = busy.copy()
    for pool in [each for each in state.public_pools() if each.is_described]:
        rows = state.pools.get(pool.name + QUOTA, pool).machine_rows
        in_use = held = int(busy[rows].sum())
        if pool.terms.forwards:
            ours[pool.rows], by_node = 0, _forwarded(state, pool)
            for name, cpus in by_node.items():
                ours[pool.rows_by_name.get(name, [])] = cpus
            held = by_node.total()
        elif pool.has_flavours:
            vms, held = sights.vms_by_flavour(pool), 0
            for kind, members in zip(pool.classes, pool.class_rows, strict=True):
                ours[members] = cpus = vms[kind.name] * kind.capacity["cpus"]
                held += cpus
        idled = state.idling.get(pool.name, 0) + state.idling.get(pool.name + CREW, 0)
        sample["pools"][pool.name] = [int(total[rows].sum()), held, max(0, in_use - held), idled]
    columns = np.stack([total, ours, (busy - ours).clip(0)])
    classes = (
        (pool, *each)
        for pool in state.public_pools()  # Agents' classes are all of one node, so any of them will do.
        for each in islice(zip(pool.classes, pool.class_rows, strict=True), None if pool.terms.forwards else MAX_SERIES)
    )
    for pool, kind, members in heapq.nlargest(MAX_SERIES, classes, key=lambda each: len(each[2])):
        sample.setdefault(class_topic(pool.name), {})[kind.name] = columns[:, members].sum(axis=1).tolist()
    groups = heapq.nlargest(MAX_SERIES, state.books.groups.values(), key=lambda each: each.allocation.get(0, 0))
    return sample | {"groups": {each.name: [each.allocation.get(0, 0), each.held[0]] for each in groups}}


def _forwarded(state: State, pool: Pool) -> Counter[str]:
    """The cores of our running jobs and pilots, by node."""
    cores = Counter[str]()
    for attempt in [each.attempt for each in pool.forwards.values() if each.attempt.started_at]:
        for name, need in (attempt.holding() or {attempt.node or "": state.shapes[attempt.shape].need}).items():
            cores[name] += need.get("cpus", 0)
    return cores
