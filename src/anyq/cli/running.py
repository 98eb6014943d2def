"""`anyq run`, `wait` and `logs`."""

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from itertools import groupby
from operator import itemgetter

from anyq.cli import listing, options, text
from anyq.cli.output import Output
from anyq.cli.progress import wait_for
from anyq.cli.submitting import hand_in, job_from, say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.errors import ForbiddenError

run_options = options.add_job


def run(arguments: Namespace) -> int:
    spec, notes = job_from(arguments)
    client = Client()
    receipt = hand_in(client, spec)
    job = receipt["id"]
    say(*notes, *receipt["warnings"])
    if not receipt["can_run"]:
        client.act("cancel", job)
        return 1
    is_single = client.status(job)["tasks"] == 1
    try:
        if is_single:
            status = Output().follow(client, job, None, until_held=True)
        else:
            status = wait_for(client, job, None, float("inf"), until_held=True)
    except KeyboardInterrupt:
        Client().act("cancel", job)
        say(f"job {job} is cancelled")
        raise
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
        if status["state"] not in FINAL_STATES:
            say(f"timed out after {arguments.timeout:g} s")
        if status["state"] != "done":
            _explain(client, job, task)
    if arguments.json:
        text.print_json([{name: status[name] for name in ("id", "state", "counts")} for status in statuses])
    return 0 if all(status["state"] == "done" for status in statuses) else 1


def logs_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=options.target, metavar="ID", help="a job, or one task as ID.INDEX")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until it ends")


def logs(arguments: Namespace) -> int:
    (job, task), client, output = arguments.id, Client(), Output()
    status = client.status(job, task)
    if not status["is_own"]:
        raise ForbiddenError(f"only its owner may read the output of job {job}")
    is_many = task is None and status["tasks"] > 1
    if arguments.follow and status["state"] not in FINAL_STATES:
        following = status["next_task"] if is_many else task
        while True:
            _head(job, following, is_many)
            following = output.follow(client, job, following)["next_task"]
            if following is None or not is_many:
                return 0
    return _print_so_far(client, output, job, task, is_many)


def _print_so_far(client: Client, output: Output, job: int, task: int | None, is_many: bool) -> int:
    """Each task's last attempt that has started, a page at a time."""
    view = client.call("GET", f"/jobs/{job}", task=task, limit=0)
    attempts = () if view["discards_output"] else client.pages(f"/jobs/{job}/attempts", task=task)
    has_started, first_path, is_there = False, None, client.is_remote or view["state"] in ("running", "suspended")
    for index, (*_, attempt) in groupby((each for each in attempts if each["started_at"]), itemgetter("task")):
        _head(job, index, is_many, attempt["dag_node"])
        output.copy(client, job, attempt)
        paths = {attempt["stdout"], attempt["stderr"]} - {os.devnull}
        has_started, first_path = True, first_path or min(paths, default=None)
        is_there = is_there or any(os.path.exists(path) or path.startswith(view["logs"]) for path in paths)
    if first_path is None:
        is_discarded = has_started or (view["discards_output"] and view["started_at"])
        say(f"the output of job {job} is discarded" if is_discarded else f"{options.label(job, task)} has not started")
    elif not is_there:
        say(f"{first_path} is not there")
        return int(view["state"] in FINAL_STATES)
    return 0


def _head(job: int, task: int | None, is_many: bool, dag_node: str | None = None) -> None:
    if is_many and sys.stdout.isatty():
        print(f"==> {job}.{task}{f' {text.clean(dag_node)}' if dag_node else ''} <==", flush=True)
