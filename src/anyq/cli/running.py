"""`anyq run` and `wait`."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from anyq.cli import file_notes, listing, options, text
from anyq.cli.output import Output
from anyq.cli.progress import wait_for
from anyq.cli.submitting import job_from, say
from anyq.cli.text import Json
from anyq.client import interrupts
from anyq.client.api import FINAL_STATES, Client

run_options = options.add_job


def run(arguments: Namespace) -> int:
    spec, notes = job_from(arguments)
    client = Client()
    return interrupts.run(client, spec, lambda receipt: _follow(client, receipt, notes))


def _follow(client: Client, receipt: Json, notes: Iterable[str]) -> int:
    job = receipt["id"]
    say(*notes, *receipt["warnings"])
    if not receipt["can_run"]:
        client.act("cancel", job)
        return 1
    is_single = client.status(job)["tasks"] == 1
    if is_single:
        output = Output(client, job)
        status = output.follow(None, until_held=True)
        if output.problem and status["attempt"] and status["attempt"]["state"] == "exited":
            say(text.clean(output.problem))
    else:
        status = wait_for(client, job, None, float("inf"), until_held=True)
    say(*file_notes.lines(client, status, None))
    if not is_single and status["state"] == "done":
        say(f"job {job}: {text.tally(status['counts'])}; `anyq logs {job}` prints the output")
    attempt = status.get("attempt") or {}
    speaks_for_itself = attempt.get("state") == "exited" and not attempt["signal"] and status["state"] == "failed"
    has_said_why = (
        status["state"] == "failed"
        and attempt.get("state") != "exited"
        and not client.is_remote
        and _ends_with_reason(attempt)
    )
    if status["state"] != "done" and not speaks_for_itself and not has_said_why:
        _explain(client, job, None)
    return 0 if status["state"] == "done" else attempt.get("exit_code") or 1


def _ends_with_reason(attempt: Json) -> bool:
    """The agent appends its reason to the task's errors if it can, and we have printed those."""
    if not attempt.get("stderr") or not os.path.isfile(attempt["stderr"]):
        return False
    ending = f"anyq: {attempt['reason']}\n".encode()
    with open(attempt["stderr"], "rb") as file:
        file.seek(max(0, os.path.getsize(attempt["stderr"]) - len(ending)))
        return file.read() == ending


def _explain(client: Client, job: int, task: int | None) -> None:
    say("\n".join(listing.explanation(client.call("GET", f"/jobs/{job}/why", task=task), task)))


def wait_options(parser: ArgumentParser) -> None:
    parser.add_argument("ids", type=options.target, nargs="+", metavar="ID", help="a job, or one task as ID.INDEX")
    parser.add_argument("--timeout", type=options.seconds, metavar="SECONDS", help="give up, with status 1, after this")
    options.add_json(parser)


def wait(arguments: Namespace) -> int:
    client = Client()
    for job, task in arguments.ids[1:]:
        client.status(job, task)  # A mistyped id should not be found out hours later.
    deadline = time.monotonic() + (float("inf") if arguments.timeout is None else arguments.timeout)
    statuses = []
    for job, task in arguments.ids:
        status = wait_for(client, job, task, deadline)
        statuses.append(status)
        say(*file_notes.lines(client, status, task))
        if status["state"] not in FINAL_STATES:
            say(f"timed out after {arguments.timeout:g} s")
        if status["state"] != "done":
            _explain(client, job, task)
    if arguments.json:
        text.print_json([{name: status[name] for name in ("id", "state", "counts")} for status in statuses])
    return 0 if all(status["state"] == "done" for status in statuses) else 1
