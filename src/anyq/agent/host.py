"""How busy the machine is with its own work, leaving out ours."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from anyq.agent import processes
from anyq.agent.cgroups import Cgroup

PRESSURES = ("memory", "io")  # That on the CPU is mostly our own tasks, waiting as they should.


class Load(NamedTuple):
    busy: float  # The fraction of all cores.
    pressure: dict[str, float]  # The percentage of time in which something waited for each resource.
    available_mib: float


class Host:
    def __init__(self, tree: Cgroup | None) -> None:
        """`tree` has all our tasks."""
        self.tree = tree if tree and "cpuacct" in tree.folders else None
        self._by_spawner: dict[int, float] = {}
        self._spawners_s = 0.0
        self._last: dict[str, float] = {}

    def load(self, spawners: list[int], is_working: bool) -> Load | None:
        """Since the last call; None at the first."""
        before = self._last
        now = self._last = {"at": time.monotonic(), "ours": self.own_cpu_s(spawners), **_cpu_s(), **self._stalled_s()}
        if not before:
            return None
        grown = {name: max(0, now[name] - before.get(name, now[name])) for name in now}
        pressure = {
            name: 100 * max(0, grown[name] - grown.get(f"own {name}", 0)) / grown["at"]
            for name in PRESSURES
            if name in grown and (f"own {name}" in grown or not is_working)  # Or ours cannot be told from the host's.
        }
        return Load(max(0, grown["busy"] - grown["ours"]) / (grown["all"] or 1), pressure, _available_mib())

    def own_cpu_s(self, spawners: list[int]) -> float:
        if self.tree:
            return time.process_time() + self.tree.cpu_s()
        for spawner in spawners:
            family = map(processes.look_up, [spawner, *processes.beneath(spawner)])
            used_s, earlier_s = sum(each.cpu_s for each in family if each), self._by_spawner.get(spawner, 0)
            self._spawners_s += max(0, used_s - earlier_s)
            self._by_spawner[spawner] = max(used_s, earlier_s)
        self._by_spawner = {each: self._by_spawner[each] for each in spawners}
        return time.process_time() + self._spawners_s

    def _stalled_s(self) -> dict[str, float]:
        paths = {name: f"/proc/pressure/{name}" for name in PRESSURES}
        paths |= {f"own {name}": self.tree.pressure_file(name) or "" for name in PRESSURES if self.tree}
        found = {}
        for name, path in paths.items():
            with contextlib.suppress(OSError), open(path) as file:
                found[name] = int(file.readline().rpartition("=")[2]) / 1e6
        return found


def _cpu_s() -> dict[str, float]:
    with open("/proc/stat") as file:
        user, nice, system, idle, waiting, irq, soft_irq, stolen = map(int, file.readline().split()[1:9])
    busy, ticks_per_s = user + nice + system + irq + soft_irq, os.sysconf("SC_CLK_TCK")
    return {"busy": busy / ticks_per_s, "all": (busy + idle + waiting + stolen) / ticks_per_s}


def _available_mib() -> float:
    with open("/proc/meminfo") as file:
        found = re.search(r"MemAvailable:\s*(\d+)", file.read())
    return int(found[1]) / 1024 if found else float("inf")
