"""anyq's jobs as Slurm would keep them: a record for each task that has started, and one for an array's others."""

from __future__ import annotations

import time

from anyq.compat.slurm import notation
from anyq.hostlist import compress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    Json = dict[str, Any]

SHORT_STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM",
    "COMPLETING": "CG",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
RECENT_S = 300  # For how long Slurm's controller remembers a job that has ended: its MinJobAge.
_STATES = {"queued": "PENDING", "held": "PENDING", "done": "COMPLETED"}
_FAILURES = {"timed out": "TIMEOUT", "out of memory": "OUT_OF_MEMORY"}
_WAITS = {
    "dependency": "Dependency",
    "begin": "BeginTime",
    "throttle": "JobArrayTaskLimit",
    "misfit": "PartitionConfig",
}
_ENDINGS = {"TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory"}
_DEPENDENCIES = {"done": "afterok", "ended": "afterany", "failed": "afternotok", "started": "after"}
_SIGNAL_OF_OUT_OF_MEMORY, _SIGNAL_OF_LAUNCH_FAILURE = 125, 53


def state_named(text: str) -> str | None:
    return next((state for state, short in SHORT_STATES.items() if text.upper() in (state, short)), None)


class Record:
    def __init__(self, job: Json, task: Json, runs: list[range]) -> None:
        """`task` has only `state` and `alias` if it has not started."""
        self.job, self.task, self.runs = job, task, runs
        self.alias: int = task["alias"]
        self.name: str = job["name"]
        self.user: str = job["owner"]
        self.partition: str = task.get("partition") or job["partition"]
        self.request: Json = job["request"]
        self.cpus: int = self.request.get("cpus", 1)
        self.nodes: list[str] = task.get("nodes", [])
        self.node_count: int = len(self.nodes) or self.request.get("nodes", 1)
        self.time_s: int | None = self.request.get("time_s")
        self.ran_s: float = task.get("ran_s", 0)
        self.is_held: bool = task["state"] == "held"
        self.state: str = _STATES.get(task["state"]) or task["state"].upper()
        if self.state == "FAILED":
            self.state = _FAILURES.get(task["outcome"], self.state)
        self.is_over = self.state not in UNFINISHED
        self.started_at: float | None = task.get("started_at")
        self.ended_at: float | None = task.get("ended_at")
        if self.is_over and not self.ended_at:  # When a waiting task was cancelled is not kept.
            self.ended_at = job["ended_at"] or job["submitted_at"]

    def each_task(self) -> Iterator[Record]:
        if self.started_at:
            yield self
        for run, first in zip(self.runs, self.task.get("aliases", ()), strict=False):
            for offset, index in enumerate(run):
                yield Record(
                    self.job, {"state": self.task["state"], "alias": first + offset}, [range(index, index + 1)]
                )

    def indices(self) -> str:
        throttle = f"%{self.job['throttle']}" if self.job["throttle"] and "aliases" in self.task else ""
        return notation.indices(self.runs) + throttle * (not self.is_over)

    def id(self) -> str:
        if not self.job["is_array"]:
            return str(self.alias)
        is_set = "aliases" in self.task and (not self.is_over or sum(map(len, self.runs)) > 1)
        return f"{self.job['alias']}_" + (f"[{self.indices()}]" if is_set else self.indices())

    def node_list(self) -> str:
        return compress(self.nodes)

    def reason(self) -> str:
        if self.is_held:
            return "JobHeldAdmin" if self.job["held_by"] else "JobHeldUser"
        if self.state == "PENDING":
            return _WAITS.get(self.job["waits_for"], "Resources")
        if self.state == "FAILED":
            return "JobLaunchFailure" if self.status()[1] else "NonZeroExitCode"
        return _ENDINGS.get(self.state, "None")

    def status(self) -> tuple[int, int]:
        """The script's exit code and signal."""
        if self.state == "OUT_OF_MEMORY":
            return 0, _SIGNAL_OF_OUT_OF_MEMORY
        if self.state == "FAILED" and not self.task["exit_code"]:
            return 0, _SIGNAL_OF_LAUNCH_FAILURE
        return (0, self.task["signal"]) if self.task.get("signal") else (self.task.get("exit_code") or 0, 0)

    def exit_code(self) -> str:
        return "{}:{}".format(*self.status())

    def dependency(self) -> str:
        return ",".join(f"{_DEPENDENCIES[until]}:{job}(unfulfilled)" for job, until in self.job["after"]) or "(null)"

    def expected_end(self) -> float | None:
        start = self.started_at or self.job["begin_at"]
        return self.ended_at or (start + self.time_s if start and self.time_s else None)

    def memory(self) -> str:
        """In the unit that it was asked for in: for each core or each node."""
        sharers = self.cpus if self.request.get("memory_per") == "cpu" else self.node_count
        return notation.size(self.request.get("memory_mib", 0) // sharers)

    def resources(self) -> str:
        gpus, memory = self.request.get("gpus"), self.request.get("memory_mib")
        amounts = {"cpu": self.cpus, "gres/gpu": gpus, "mem": memory and notation.size(memory), "node": self.node_count}
        return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)

    def account_ids(self) -> tuple[int, int, str]:
        """Its owner's number, and the number and name of that one's group. Nobody's, if this host knows none."""
        import grp
        import pwd

        try:
            entry = pwd.getpwnam(self.user)
            return entry.pw_uid, entry.pw_gid, grp.getgrgid(entry.pw_gid).gr_name
        except KeyError:
            return 65534, 65534, "nobody"


_FACTS: dict[str, Callable[[Record], list[str]]] = {
    "users": lambda r: [r.user],
    "names": lambda r: [r.name],
    "states": lambda r: [r.state],
    "accounts": lambda r: [r.job["account"]],
    "partitions": lambda r: r.partition.split(","),
    "nodes": lambda r: r.nodes,
}


def recent(records: Iterable[Record]) -> Iterator[Record]:
    """Those that Slurm's controller would still have."""
    since = time.time() - RECENT_S
    return (record for record in records if not record.is_over or (record.ended_at or 0) >= since)


def matching(records: Iterable[Record], **wanted: list[str]) -> Iterable[Record]:
    """An empty list asks for nothing."""
    for name, choices in wanted.items():
        records = _having(records, _FACTS[name], set(choices)) if choices else records
    return records


def _having(records: Iterable[Record], facts: Callable[[Record], list[str]], choices: set[str]) -> Iterable[Record]:
    return (each for each in records if not choices.isdisjoint(facts(each)))
