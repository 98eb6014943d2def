"""The body of a forwarded job: pass the gate, run the task, and leave its result in the spool."""

from __future__ import annotations

import json
import os
import sys
import time

from anyq.agent import supervisor
from anyq.agent.launcher import Launcher
from anyq.agent.recipe import Site, Task
from anyq.agent.spool import TURNED_AWAY, Spool


def run(folder: str, attempt: int) -> int:
    """Return the task's status, so that the pool's own records show it too."""
    spool = Spool(folder)
    order = spool.read("orders", attempt)
    if order is None:
        print(f"anyq: attempt {attempt} is no longer wanted", file=sys.stderr)
        return TURNED_AWAY
    native_id = os.environ.get(order["id_variable"] or "")
    node = os.environ.get(order["node_variable"] or "") or os.uname().nodename
    sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    supervisor.prepare()
    has_claim = spool.claim(attempt, json.dumps([attempt, native_id, node, time.time(), os.getpid()]))
    order = spool.read("orders", attempt)  # It may have been edited, or discarded along with an earlier claim.
    if not has_claim or order is None:
        print(f"anyq: attempt {attempt} was withdrawn, or has run already", file=sys.stderr)
        return TURNED_AWAY
    recipe, task = order["recipe"], Task(*order["task"])
    if recipe.get("is_native") and native_id and native_id.isdigit():
        task = task._replace(alias=int(native_id))
    native = {name: value for name, value in os.environ.items() if name.startswith(tuple(order["passed_variables"]))}
    if "CUDA_VISIBLE_DEVICES" in native:
        native["ANYQ_GPUS"] = native["CUDA_VISIBLE_DEVICES"]
    launcher = Launcher(recipe, Site(order["instance"], order["pool"], node, spool.path("scripts", attempt)), native)
    end = supervisor.run(launcher, task, None, lambda child: None)
    spool.write("results", attempt, end)
    return int(end[4] or end[1] != "exited")
