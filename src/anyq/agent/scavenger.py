"""Gives way to the machine's own work. The agent decides alone, so that this holds without a server too."""

from __future__ import annotations

import signal

from anyq.agent import processes
from anyq.agent.host import Host, Load
from anyq.agent.recipe import Json
from anyq.agent.slots import Slots
from anyq.agent.supervisor import GRACE_S

LOOK_EVERY_S = 1.0
_PRESSURE_NAMES = {"memory": "memory", "io": "I/O"}


class Mood:
    """Turns loads into a lasting verdict. `policy` has the keys of config.pools.Scavenge."""

    def __init__(self, policy: Json) -> None:
        self.policy = policy
        self.cause: str | None = None
        self.since = 0.0
        self._differs_since: float | None = None

    def note(self, load: Load, now: float) -> None:
        cause = self._complaint(load)
        if bool(cause) == bool(self.cause):
            self._differs_since = None
            return
        self._differs_since = now if self._differs_since is None else self._differs_since
        if now - self._differs_since >= self.policy["suspend_after" if cause else "resume_after"]:
            self.cause, self.since, self._differs_since = cause, now, None

    def evicts(self, now: float) -> bool:
        """Not while the host is calm, and only waits to be sure of that."""
        return bool(self.cause) and self._differs_since is None and now - self.since >= self.policy["evict_after"]

    def _complaint(self, load: Load) -> str | None:
        policy = self.policy
        if load.busy > policy["max_load"]:
            return f"its own work takes {load.busy:.0%} of its cores, and the limit is {policy['max_load']:.0%}"
        for name, percent in load.pressure.items():
            if percent > policy["max_pressure"]:
                waits = f"waits for {_PRESSURE_NAMES[name]} {percent:.0f}% of the time"
                return f"its own work {waits}, and the limit is {policy['max_pressure']:g}%"
        if load.available_mib < (policy["min_free_memory"] or 0):
            return (
                f"it has {load.available_mib:.0f} MiB of memory free, and must keep {policy['min_free_memory']:.0f} MiB"
            )
        return None


class Scavenger:
    def __init__(self, slots: Slots, policy: Json) -> None:
        self.slots, self.mood = slots, Mood(policy)
        self.host = Host(slots.confiner.tree if slots.confiner.uses("cpuacct") else None)
        self.look_at = 0.0

    def look(self, now: float) -> None:
        if now < self.look_at:
            return
        slots, self.look_at = self.slots, now + LOOK_EVERY_S
        spawners = [each.writer[0] for each in (*slots.busy, *slots.idle) if each.writer]
        if load := self.host.load(spawners, any(not each.control.is_stopped for each in slots.busy)):
            self.mood.note(load, now)
        slots.give_way(self.mood.cause)
        if self.mood.evicts(now):
            self._evict([attempt for begun in slots.busy.values() for attempt in begun.attempts], GRACE_S)
        elif not slots.confiner.uses("memory"):
            self._keep_under_the_ceiling()

    def _keep_under_the_ceiling(self) -> None:
        """Tasks that each keep to their limit can pass it together, since one that asks for no memory holds none."""
        left_mib = self.slots.confiner.terms["memory_mib"]
        for spawner, begun in sorted(self.slots.busy.items(), key=lambda each: each[1].started_at):
            used_mib = sum(map(processes.proportional_mib, spawner.task_pids()))
            if used_mib <= left_mib:
                left_mib -= used_mib
            elif used_mib <= (spawner.confinement.hard_mib or 0):  # Otherwise it is about to fail, as it should.
                self._evict(begun.attempts, 0)

    def _evict(self, attempts: list[int], grace_s: float) -> None:
        self.slots.intervene("evict", dict.fromkeys(attempts, (int(signal.SIGTERM), grace_s)))
