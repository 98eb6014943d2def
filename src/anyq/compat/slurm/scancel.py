"""`scancel`."""

from __future__ import annotations

import sys

from anyq.agent.switches import Switches
from anyq.client.api import Client
from anyq.compat.main import Verbatim
from anyq.compat.orders import refusals
from anyq.compat.slurm import invocation
from anyq.compat.slurm.invocation import listed
from anyq.compat.slurm.listing import Listing
from anyq.compat.slurm.records import UNFINISHED, matching, state_named
from anyq.errors import InputError
from anyq.formats.slurm.values import signal_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SWITCHES = Switches(
    "scancel",
    """A:account= b:batch f:full me n:name= jobname= p:partition= Q:quiet s:signal= t:state= u:user= v:verbose ctld
    M:clusters="""
    + invocation.COMMON,
    "H:hurry i:interactive w:nodelist= q:qos= R:reservation= sibling= wckey=",
)
_FILTERS = {"account", "me", "name", "jobname", "partition", "state", "user"}
_SIGKILL = 9
# With the exit status.
_REFUSALS = {
    "unknown": ("Invalid job id specified", 1),
    "finished": ("Job/step already completing or completed", 1),
    "pending": ("Job can not be altered now, try again later", 228),
    "forbidden": ("Access/permission denied", 210),
    "forwarded": ("anyq can signal tasks on its agents and in pilots, but not a job that it has forwarded", 1),
}


def main(words: list[str]) -> int:
    given, rest = invocation.read(_SWITCHES, words, "[JOB[_TASK]]...")
    options, client = dict(given), Client()
    number = signal_number(options.get("signal", "KILL"))
    if not number:
        raise Verbatim(f"Unknown job signal: {options['signal']}")
    ids = listed([("", word) for word in rest], "")
    invocation.check_clusters(options, ids)
    targets = {text: invocation.target(text) for text in ids}
    if malformed := [text for text, target in targets.items() if target is None]:
        raise InputError(f"Invalid job id {malformed[0]}")
    if options.keys() & _FILTERS:
        targets = _filtered(client, given, list(targets.values()))
    elif not ids:
        raise InputError("No job identification provided")
    order: dict[str, Any] = {"verb": "cancel"}
    if number != _SIGKILL:
        scope = "all" if "full" in options else "batch" if "batch" in options else "steps"
        order |= {"verb": "signal", "signal": number, "scope": scope}
    status = 0
    for text, refusal in zip(targets, refusals(client, order, list(targets.values())), strict=True):
        if "verbose" in options:
            print(
                f"scancel: {'Terminating' if number == _SIGKILL else f'Signal {number} to'} job {text}", file=sys.stderr
            )
        is_harmless = refusal in ("unknown", "finished") and (number == _SIGKILL or "quiet" in options)
        if refusal and (not is_harmless or "verbose" in options):
            cause, failure = _REFUSALS["unknown" if refusal == "finished" and number != _SIGKILL else refusal]
            print(f"scancel: error: Kill job error on job id {text}: {cause}", file=sys.stderr)
            status = max(status, 0 if is_harmless else failure)
    return status


def _filtered(client: Client, given: list[tuple[str, str]], named: list[Any]) -> dict[str, Any]:
    options = dict(given)
    states = [state_named(name) or "" for name in listed(given, "state")]
    if set(states) - set(UNFINISHED):
        raise Verbatim(
            f"Invalid job state specified: {options['state']}\nValid job states are PENDING, RUNNING, and SUSPENDED"
        )
    users = [invocation.user_name(options["user"]) or ""] if "user" in options else []
    if "" in users:
        raise InputError(f"Invalid user name: {options['user']}")
    if empty := [name for name, value in given if name in _FILTERS - {"me"} and not value.strip(", ")]:
        raise InputError(f"--{empty[0]} is empty")  # As from an unset variable. It must not mean every job.
    listing = Listing(client, named, with_paths=False)
    wanted = {
        "users": users + [listing.user] * ("me" in options),
        "names": [value for name, value in given if name in ("name", "jobname")],
        "accounts": listed(given, "account"),
        "partitions": listed(given, "partition"),
    }
    found = list(listing)
    chosen = {id(each): each for each in matching(found, states=states, **wanted)}
    partly = {each.job["alias"] for each in found if id(each) not in chosen}
    whole = {each["id"] for each in named if "tasks" not in each}
    targets: dict[str, Any] = {}
    for record in chosen.values():
        job = record.job["alias"]
        if not record.job["is_array"] or (job not in partly and (job in whole or not named)):
            targets[str(job)] = {"id": job}
        else:
            targets[record.id()] = {"id": job, "tasks": [index for run in record.runs for index in run]}
    return targets
