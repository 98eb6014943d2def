"""`sbatch`."""

from __future__ import annotations

import os
import sys

from anyq.agent import imitations
from anyq.agent.switches import Switches
from anyq.client import interrupts
from anyq.client.api import Client
from anyq.client.handing import current_folder, current_umask
from anyq.compat.main import Verbatim
from anyq.compat.slurm import invocation
from anyq.errors import InputError
from anyq.formats.body import interpreter
from anyq.formats.slurm.directives import Directives
from anyq.formats.slurm.options import SHORT, VALUE_RULE
from anyq.formats.slurm.reader import Reader
from anyq.formats.submission import Submission, read_text, require_text
from anyq.limits import MAX_SCRIPT_BYTES
from anyq.printable import escaped_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.spec import JobSpec

_BAD_OPTION = 255
_OUR_OWN = ("parsable", "quiet", "wait", "test-only", "clusters")  # Not the reader's.
_WAY_TO_THE_SERVER = ("ANYQ_HOME", "ANYQ_SERVER", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
_NO_SCRIPT = """sbatch: error: This does not look like a batch script.  The first
sbatch: error: line must start with #! followed by the path to an interpreter.
sbatch: error: For instance: #!/bin/sh"""


def _switches() -> Switches:
    letters = {name: f"{letter}:" for letter, name in SHORT.items()}
    return Switches(
        "sbatch", " ".join(f"{letters.get(name, '')}{name}{VALUE_RULE[name]}" for name in sorted(VALUE_RULE))
    )


def _script(wrapped: str | None, rest: list[str]) -> tuple[str, str]:
    """Its name and its text."""
    if wrapped is not None:
        if rest:
            raise InputError("Script arguments not permitted with --wrap option")
        return "wrap", f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{wrapped}\n"
    name = rest[0] if rest else "sbatch"
    try:
        text = read_text(name if rest else os.dup(0), MAX_SCRIPT_BYTES)
    except OSError:
        raise InputError(f"Unable to open file {name}") from None
    require_text(name, text, MAX_SCRIPT_BYTES)
    if not text.strip():
        raise InputError("Batch script is empty!")
    if not interpreter(text):
        raise Verbatim(_NO_SCRIPT)
    return name, text


def _equip(job: JobSpec) -> None:
    """Whatever --export says, the job's own calls of these commands must come here too."""
    environment, folder = job["environment"], os.path.dirname(os.path.realpath(sys.argv[0]))
    environment |= {name: os.environ[name] for name in _WAY_TO_THE_SERVER if name in os.environ}
    path = environment.get("PATH", os.defpath)
    if not any(map(imitations.is_imitation, path.split(":"))):
        environment["PATH"] = f"{folder}:{path}"
    part = job["parts"][0]
    if part["command"].get("append"):
        part["command"]["env"]["SLURM_OPEN_MODE"] = "a"
    if part["request"].get("whole_node"):
        part["command"]["env"][imitations.WHOLE_NODE] = "1"


def _choose_pools(job: JobSpec, clusters: str | None, client: Client) -> None:
    """A cluster is a pool, and so is a partition that has a pool's name."""
    if clusters and clusters != "all":
        job["pools"] = clusters.split(",")
    elif job.get("queues") and set(job["queues"]) <= set(client.call("GET", "/imitated/pools")):
        job["pools"] = job.pop("queues")
        job["parts"][0]["command"]["imitated"]["SLURM_JOB_PARTITION"] = "{pool}"


def main(words: list[str]) -> int:
    given, rest = invocation.read(_switches(), words, "[SCRIPT [ARGUMENTS]]", in_any_order=False, failure=_BAD_OPTION)
    name, text = _script(dict(given).get("wrap"), rest)
    submission, client = Submission({}, current_folder(), os.environ), Client()
    try:
        directives = Directives(name, text, submission, [each for each in given if each[0] != "wrap"])
        own = {option: directives.values.pop(option) for option in _OUR_OWN if option in directives}
        job = Reader(name, text, submission, directives, has_commands=True).read(rest[1:])
    except InputError as error:
        raise Verbatim(f"sbatch: error: {error}", _BAD_OPTION) from None
    if any(int(each["job"]) < imitations.FIRST_ALIAS for each in job.get("after", ())):
        raise InputError("Batch job submission failed: Job dependency problem")
    job["umask"] = current_umask()
    if "own_steps" in job:
        _equip(job)
    _choose_pools(job, own.get("clusters"), client)
    if "test-only" in own:
        return _try_out(job, client)

    def announce(receipt: dict[str, Any]) -> None:
        if "parsable" in own or "quiet" not in own:
            print(receipt["alias"] if "parsable" in own else f"Submitted batch job {receipt['alias']}", flush=True)
        for line in [*submission.notes * ("quiet" not in own), *receipt["warnings"]]:
            print(f"sbatch: {escaped_message(line)}", file=sys.stderr)

    def follow(receipt: dict[str, Any]) -> int:
        return _await(receipt["id"], receipt["alias"], client) if "wait" in own else 0

    return interrupts.submit(client, job, announce, follow)


def _try_out(job: JobSpec, client: Client) -> int:
    import time

    from anyq.compat.slurm import notation

    plan = client.plan(job)
    fitting = [pool for pool in plan["pools"] if pool["fits"]]
    if not fitting:
        reasons = "".join(f"\n  {pool['name']}: {pool['reason']}" for pool in plan["pools"])
        raise Verbatim(f"allocation failure: Requested node configuration is not available{reasons}")
    pool = min(fitting, key=lambda each: float("inf") if each["start_in_s"] is None else each["start_in_s"])
    start = notation.moment(None if pool["start_in_s"] is None else time.time() + pool["start_in_s"], "Unknown")
    place = f"using {plan['request']['cpus']} processors in partition {pool['name']}"
    print(f"sbatch: Job to start at {start} {place}", file=sys.stderr)
    return 0


def _await(number: int, alias: int, client: Client) -> int:
    """The highest exit code of any task, with 1 for one that had none."""
    from anyq.compat.slurm.listing import Listing

    if client.wait(number)["state"] == "done":
        return 0
    return max([1, *(each.status()[0] for each in Listing(client, [{"id": alias}], ended_since=0))])
