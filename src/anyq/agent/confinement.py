"""From the pool's terms and a task's request to what its spawner is confined to."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from anyq.agent import accounts, processes
from anyq.agent.cgroups import Cgroup, Tree
from anyq.agent.recipe import Json

SPAWNER_MIB = 8  # On top of a hard limit, since the spawner is in the cgroup too.
LEAVING_S = 2.0  # For a retired spawner to clear up.
_MAX_LEFT_IN_MEMORY_MIB = 1


class Confinement(NamedTuple):
    """A spawner keeps its own for life, and serves the tasks that need the same."""

    user: str | None = None  # If it is switched.
    cpus: int = 1
    memory_mib: int | None = None
    is_hard: bool = False
    processes: int | None = None
    cores: tuple[int, ...] = ()
    is_scavenging: bool = False
    has_cgroup: bool = False

    @property
    def hard_mib(self) -> int | None:
        return self.memory_mib if self.is_hard else None

    def as_limits(self) -> Json:
        """For a container that is not our descendant."""
        return {"memory_mib": self.hard_mib, "cpus": self.cpus, "cores": list(self.cores), "processes": self.processes}

    def enter(self, cell: Cgroup | None) -> None:
        """In the spawner, before it looks at any task."""
        if cell:
            cell.join()
        if self.cores:
            os.sched_setaffinity(0, self.cores)
        if self.is_scavenging:
            processes.give_way()
        if self.user:
            accounts.become(self.user)

    def is_spoilt(self, cell: Cgroup | None) -> bool:
        """Whether the next task would have less memory than is its due."""
        return bool(cell and self.hard_mib and cell.files_in_memory_mib() > _MAX_LEFT_IN_MEMORY_MIB)


class Confiner:
    def __init__(self, tree: Tree, node: str, is_shared: bool) -> None:
        self.tree, self.node, self.is_shared = tree, node, is_shared
        self.terms: Json = {}
        self.cores = sorted(os.sched_getaffinity(0))
        self.leaving: list[tuple[float, Cgroup | None, tuple[int, float] | None]] = []

    def uses(self, controller: str) -> bool:
        return bool(self.terms.get("cgroups")) and controller in self.tree.folders

    def accept(self, terms: Json) -> None:
        """Raises OSError if a scavenger's ceiling cannot be set."""
        self.terms = terms
        if not terms.get("cgroups"):
            return
        if terms.get("scavenge"):
            self.tree.weigh(0)
            self.tree.limit_cpus(terms["cpus"])
            self.tree.limit_memory(terms["memory_mib"])
            return
        with contextlib.suppress(OSError):
            self.tree.weigh(terms["cpus"])
            self.tree.limit_memory(None)
            self.tree.limit_cpus(None)

    def choose(self, recipe: Json, running: Iterable[Confinement]) -> Confinement:
        """Raises accounts.Refusal."""
        terms, is_scavenging = self.terms, bool(self.terms.get("scavenge"))
        user = accounts.switch_for(recipe.get("user"), self.is_shared or recipe.get("is_shared", False), self.node)
        if not terms:
            return Confinement(user)
        nodes, is_hard = len(recipe.get("hosts", "1")), terms["memory_limit"] == "hard"
        cpus = terms["cpus"] if recipe.get("whole_node") else -(-recipe.get("cpus", 1) // nodes)
        memory_mib = -(-recipe.get("memory_mib", 0) // nodes) or None
        if recipe.get("whole_node") or recipe.get("whole_memory"):
            memory_mib = terms["memory_mib"]
        elif is_hard and not memory_mib and terms["memory_mib"]:
            memory_mib = max(1, terms["memory_mib"] * cpus // terms["cpus"])
        cores = self.cores[-terms["cpus"] :] if is_scavenging and not self.uses("cpu") else []
        if terms["pin"]:
            taken = Counter(core for each in running for core in each.cores)
            cores = sorted(sorted(cores or self.cores, key=taken.__getitem__)[:cpus])
        has_cgroup = bool(terms["cgroups"] and self.tree.folders)
        return Confinement(
            user, cpus, memory_mib, is_hard, terms["max_processes"], tuple(cores), is_scavenging, has_cgroup
        )

    def cell_for(self, confinement: Confinement) -> Cgroup | None:
        if not confinement.has_cgroup:
            return None
        cell = self.tree.child(os.urandom(6).hex())
        try:
            cell.create()
            cell.weigh(confinement.cpus)
            if confinement.hard_mib:
                cell.limit_memory(confinement.hard_mib + SPAWNER_MIB)
            elif confinement.memory_mib and not confinement.is_scavenging:
                cell.favour_memory(confinement.memory_mib)
            if confinement.processes:
                cell.limit_processes(confinement.processes + 1)
            if confinement.cores:
                cell.pin(confinement.cores)
        except OSError:
            cell.remove()
            raise
        return cell

    def dismiss(self, cell: Cgroup | None, spawner: tuple[int, float] | None) -> None:
        """They are to go by themselves, and are otherwise made to."""
        if cell or spawner:
            self.leaving.append((time.monotonic() + LEAVING_S, cell, spawner))

    def clear_up(self) -> None:
        leaving, self.leaving = self.leaving, []
        for due_at, cell, spawner in leaving:
            pid = spawner[0] if spawner and processes.is_alive(*spawner) else None
            if pid is None and (cell is None or cell.remove()):
                continue
            self.leaving.append((due_at, cell, spawner))
            if time.monotonic() > due_at:
                if pid:
                    processes.send_one(pid, signal.SIGKILL)
                if cell:
                    cell.kill()

    def leave(self) -> None:
        give_up_at = time.monotonic() + 2 * LEAVING_S
        while self.leaving and time.monotonic() < give_up_at:
            time.sleep(0.005)
            self.clear_up()
        self.tree.leave()
