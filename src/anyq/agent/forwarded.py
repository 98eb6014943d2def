"""The body of a forwarded job: pass the gate, run the task, and leave its result in the spool."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
import zlib
from typing import Callable, TypeVar

from anyq.agent import child, supervisor
from anyq.agent.launcher import Launcher, explain
from anyq.agent.recipe import Json, Site, Task, command_of
from anyq.agent.shortage import DISK_ERRORS
from anyq.agent.spool import CANCEL, TURNED_AWAY, Spool
from anyq.agent.watching import ProgramWatch

Result = TypeVar("Result")

PROBE_EVERY_S = 5
SIGNAL_DELAY_S = 1
FULL_DISK_PATIENCE_S = 300
_NODE_FAILED = "DUE TO NODE FAILURE"  # Slurm says so only in the job's output, and then requeues it like any other.
_TEMPORARY_FOLDERS = ("TMPDIR", "TMP", "TEMP")


def _set_by_the_pool(servers: dict[str, int]) -> dict[str, str]:
    """As by a site's prologue. The rest of our environment is the server's, of which `servers` has the checksums."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in ("HOME", "USER", "LOGNAME")
        or (servers.get(name) != zlib.crc32(os.fsencode(value)) and name not in ("_", "SHLVL", "OLDPWD", "LC_CTYPE"))
    }


def run(folder: str, attempt: int) -> int:
    """Return the task's status, so that the pool's own records show it too."""
    spool, logged_as = Spool(folder), attempt
    order = spool.read("orders", attempt)
    if order is None or spool.claimant(attempt):  # The pool may have requeued this job.
        attempt = spool.passed_to(os.environ) or attempt
        order = spool.read("orders", attempt)
    if order is None:
        _say(2, f"attempt {attempt} is no longer wanted")
        return TURNED_AWAY
    native_id = os.environ.get(order["id_variable"] or "")
    node = os.environ.get(order["node_variable"] or "") or os.uname().nodename
    log = os.dup(2)
    sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    supervisor.prepare()
    claimant = json.dumps([attempt, native_id, node, time.time(), os.getpid()])
    try:
        has_claim = _when_there_is_room(lambda: spool.claim(attempt, claimant))
    except OSError as error:
        _say(log, f"attempt {attempt} cannot start: {explain(error)}")
        return TURNED_AWAY
    order = spool.read("orders", attempt)  # It may have been edited, or discarded along with an earlier claim.
    if not has_claim or order is None:
        _note_requeue(spool, attempt)
        _say(log, f"attempt {attempt} was withdrawn, or has run already")
        return TURNED_AWAY
    with contextlib.suppress(OSError):
        _when_there_is_room(lambda: spool.reserve_result(attempt))
    end, is_doubtful = _run_task(spool, order, native_id, node, logged_as)
    try:
        _when_there_is_room(lambda: spool.write_result(attempt, end, is_doubtful))
    except OSError as error:
        _say(log, f"cannot leave the result of attempt {attempt}: {explain(error)}")
    return int(end[4] or end[1] != "exited")


def _say(descriptor: int, text: str) -> None:
    """Unbuffered, since Python exits with status 120 if it is left with output that it cannot write."""
    with contextlib.suppress(OSError):
        os.write(descriptor, os.fsencode(f"anyq: {text}\n"))


def _when_there_is_room(write: Callable[[], Result]) -> Result:
    give_up_at = time.monotonic() + FULL_DISK_PATIENCE_S
    while True:
        try:
            return write()
        except OSError as error:
            if error.errno not in DISK_ERRORS or time.monotonic() > give_up_at:
                raise
        time.sleep(1)


def _note_requeue(spool: Spool, attempt: int) -> None:
    """The pool has started the job again while the server was away, and may forget that before it is back."""
    end, is_doubtful = spool.read_result(attempt)
    if end and is_doubtful and end[1] in ("exited", "lost"):
        end[1], end[6] = "requeued", "it was requeued in the pool"
        with contextlib.suppress(OSError):
            spool.write_result(attempt, end, is_doubtful=False)


def _answer_probes(spool: Spool, attempt: int) -> None:
    while True:
        time.sleep(PROBE_EVERY_S)
        with contextlib.suppress(OSError):
            if spool.answer_probe(attempt) == CANCEL:
                os.kill(os.getpid(), child.CANCEL)


def _run_task(
    spool: Spool, order: Json, native_id: str | None, node: str, logged_as: int
) -> tuple[supervisor.End, bool]:
    """With whether the pool may have had a hand in its ending."""
    recipe, task = order["recipe"], Task(*order["task"])
    attempt = task.attempt
    if recipe.get("is_native") and not recipe.get("own_steps") and native_id and native_id.isdigit():
        task = task._replace(alias=int(native_id))
    if "pilot" in order:
        recipe["environment"] = dict(os.environ)
    native = {name: value for name, value in os.environ.items() if name.startswith(tuple(order["passed_variables"]))}
    if "CUDA_VISIBLE_DEVICES" in native:
        native["ANYQ_GPUS"] = native["CUDA_VISIBLE_DEVICES"]
    if not recipe.get("own_software"):
        recipe["environment"] = _set_by_the_pool(order["ours"]) | recipe["environment"]
    native |= {name: value for name, value in _set_by_the_pool(order["ours"]).items() if name in _TEMPORARY_FOLDERS}
    scripts, way_home = spool.path("scripts", attempt), spool.path("server", "addresses")
    launcher = Launcher(recipe, Site(order["instance"], order["pool"], node, scripts, way_home=way_home), native)
    commands = [] if "pilot" in order else order.get("control_commands", [])
    text = " ".join([recipe.get("script", ""), *command_of(recipe, task)["argv"]])
    names_one = any(command in text for command in commands)
    search_paths = [os.environ.get("PATH", os.defpath), recipe["environment"].get("PATH", os.defpath)]
    watch = ProgramWatch(commands, search_paths)
    answering = threading.Thread(target=_answer_probes, args=(spool, attempt), daemon=True)

    def start_answering(_: child.Child) -> None:
        with contextlib.suppress(RuntimeError):  # No more threads may be had.
            answering.start()

    end = supervisor.run(launcher, task, None, start_answering)
    if "pilot" in order or (end[1] == "lost" and _NODE_FAILED in spool.log_tail(logged_as)):
        return end, False
    if names_one:
        return end, True
    # A task that has had itself requeued by a helper may exit before the pool's signal comes.
    return end, supervisor.was_signalled(SIGNAL_DELAY_S if watch.may_have_run() else 0)
