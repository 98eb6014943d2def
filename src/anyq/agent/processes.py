"""Linux processes: who they are, whose they are, and what they have used."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import re
import resource
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_MIB = os.sysconf("SC_PAGE_SIZE") / 2**20
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
_SYS_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273, "s390x": 282}
_IOPRIO_WHO_PROCESS, _IOPRIO_IDLE = 1, 3 << 13


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    born_s: float  # Since the machine started.
    cpu_s: float  # With that of the children that it has waited for.
    is_zombie: bool
    wait_status: int


def uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that none can leave our tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def forbid_inspection() -> None:
    """No debugger, no core dump, and nothing private in /proc. It lasts until an exec, so tasks are as usual."""
    _prctl(_PR_SET_DUMPABLE, 0)


def give_way() -> None:
    """Take the CPU and the disks only when nobody else wants them. Call it in a session's leader."""
    os.nice(19)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    for limit in (resource.RLIMIT_NICE, resource.RLIMIT_RTPRIO):
        resource.setrlimit(limit, (0, 0))
    if number := _SYS_IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, _IOPRIO_WHO_PROCESS, 0, _IOPRIO_IDLE)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")
    for _ in range(50):  # The kernel may share the CPU out by session, and takes one such change in 0.1 s.
        with contextlib.suppress(OSError), open("/proc/self/autogroup", "wb", buffering=0) as file:
            if file.write(b"19") is None:
                time.sleep(0.1)
                continue
        return


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    if not fields:
        return None
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    born_s = int(fields[19]) / _TICKS_PER_S
    return Process(pid, int(fields[1]), int(fields[2]), born_s, cpu_s, fields[0] == b"Z", int(fields[-1]))


def thread_states(pid: int) -> set[str]:
    """In the letters that `ps` shows."""
    states = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
                states.add(file.read().rpartition(b")")[2][1:2].decode() or "X")
    return states


def status_of(pid: int | str) -> dict[str, str]:
    """The fields of /proc/PID/status; none if the process is gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    return {}


def count_threads() -> int:
    with open("/proc/loadavg") as file:
        return int(file.read().split()[3].partition("/")[2])


def count_threads_of(uid: int) -> int:
    """These are what `ulimit -u` limits."""
    count = 0
    for pid in ids():
        with contextlib.suppress(OSError):
            threads = os.stat(f"/proc/{pid}/task")
            if threads.st_uid == uid:
                count += threads.st_nlink - 2
    return count


def is_alive(pid: int, born_by_s: float) -> bool:
    """A process that was born later has merely been given the same id."""
    process = look_up(pid)
    return process is not None and not process.is_zombie and process.born_s <= born_by_s


def ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def everyone() -> list[Process]:
    return [process for process in map(look_up, ids()) if process]


def descendants(processes: list[Process], roots: Iterable[int]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def beneath(root: int) -> list[int]:
    """Cheaper than `descendants` on a large machine, but it may miss some while others exit."""
    if not os.path.exists("/proc/thread-self/children"):
        return [each.pid for each in descendants(everyone(), [root])]
    found = [root]
    for pid in found:
        for path in glob.glob(f"/proc/{pid}/task/*/children"):
            with contextlib.suppress(OSError), open(path) as file:
                found += map(int, file.read().split())
    return list(dict.fromkeys(found[1:]))


def resident_mib(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm", "rb") as file:
        return int(file.read().split()[1]) * _PAGE_MIB
    return 0


def proportional_mib(pid: int) -> float:
    """With only its part of the pages that it shares."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        if found := re.search(rb"\nPss:\s*(\d+)", file.read()):
            return int(found[1]) / 1024
    return resident_mib(pid)


def has_variable(pid: int, entry: bytes) -> bool:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return entry in file.read().split(b"\0")
    except OSError:
        return False


def send_one(pid: int, number: int, value: int | None = None) -> None:
    """The receiver finds `value`, which has 31 bits at most, in `si_status`."""
    if value is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
        return
    union = ctypes.c_void_p(value << 32 | value)  # Its int is either half, by the byte order.
    ctypes.CDLL(None).sigqueue(pid, number, union)


def send(processes: Iterable[Process], *signals: int) -> None:
    for process in processes:
        for number in signals:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
