"""The body of a forwarded job: pass the gate, run the task, and leave its result in the spool."""

from __future__ import annotations

import json
import os
import sys
import time
import zlib

from anyq.agent import supervisor
from anyq.agent.launcher import Launcher
from anyq.agent.recipe import Site, Task
from anyq.agent.spool import TURNED_AWAY, Spool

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
    end = supervisor.run(launcher, task, None, lambda child: None)
    spool.write("results", attempt, end)
    return int(end[4] or end[1] != "exited")
