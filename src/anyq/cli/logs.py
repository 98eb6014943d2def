"""`anyq logs`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby
from operator import itemgetter

from anyq.cli import options, text
from anyq.cli.output import Output
from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.errors import ForbiddenError

SHOWN_PROBLEMS = 10


def logs_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=options.target, metavar="ID", help="a job, or one task as ID.INDEX")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("-f", "--follow", action="store_true", help="go on printing until it ends")
    choice.add_argument("--all-attempts", action="store_true", help="also what earlier attempts wrote, oldest first")


def logs(arguments: Namespace) -> int:
    job, task = arguments.id
    client = Client()
    status = client.status(job, task)
    if not status["is_own"]:
        raise ForbiddenError(f"only its owner may read the output of job {job}")
    printer = _Printer(client, job, is_many=task is None and status["tasks"] > 1)
    if arguments.follow and status["state"] not in FINAL_STATES:
        printer.follow(status["next_task"] if printer.is_many else task)
    else:
        printer.print_so_far(task, arguments.all_attempts)
    if printer.problems > SHOWN_PROBLEMS:
        say(f"the output of {printer.problems - SHOWN_PROBLEMS:,} more is missing or out of reach")
    return 1 if printer.problems else 0


class _Printer:
    def __init__(self, client: Client, job: int, is_many: bool) -> None:
        self.client = client
        self.job = job
        self.is_many = is_many
        self.output = Output(client, job)
        self.problems = 0

    def follow(self, task: int | None) -> None:
        """That task and, if there are many, those after it."""
        while True:
            self._head_task(task)
            status = self.output.follow(task)
            self._say_problem(task)
            task = status["next_task"]
            if task is None or not self.is_many:
                return

    def print_so_far(self, task: int | None, with_earlier: bool) -> None:
        view = self.client.call("GET", f"/jobs/{self.job}", task=task, limit=0)
        attempts = () if view["discards_output"] else self.client.pages(f"/jobs/{self.job}/attempts", task=task)
        has_started = bool(view["discards_output"] and view["started_at"])
        has_files = False
        for index, own in groupby((attempt for attempt in attempts if attempt["started_at"]), itemgetter("task")):
            *earlier, last = own
            if with_earlier:
                for number, attempt in enumerate(earlier, 1):
                    self._head_attempt(attempt, number)
                    self.output.copy_earlier(attempt)
                    self._say_problem(index)
            if with_earlier and earlier:
                self._head_attempt(last, len(earlier) + 1)
            else:
                self._head_task(index, last["dag_node"])
            self.output.copy(last)
            self._say_problem(index)
            has_started = True
            has_files = has_files or {last["stdout"], last["stderr"]} != {os.devnull}
        if not has_started:
            say(f"{options.label(self.job, task)} has not started")
        elif not has_files:
            say(f"the output of job {self.job} is discarded")

    def _say_problem(self, task: int | None) -> None:
        if self.output.problem is None:
            return
        self.problems += 1
        if self.problems <= SHOWN_PROBLEMS:
            prefix = f"{self.job}.{task}: " if self.is_many else ""
            say(prefix + text.clean(self.output.problem))

    def _name(self, task: int | None, dag_node: str | None) -> str:
        return f"{self.job}.{task} {text.clean(dag_node)}" if dag_node else f"{self.job}.{task}"

    def _head_task(self, task: int | None, dag_node: str | None = None) -> None:
        if self.is_many and sys.stdout.isatty():
            print(f"==> {self._name(task, dag_node)} <==", flush=True)

    def _head_attempt(self, attempt: Json, number: int) -> None:
        """On standard error, so that standard output has only what the task wrote."""
        ending = text.clean(attempt["reason"] or attempt["result"] or attempt["state"])
        print(
            f"==> {self._name(attempt['task'], attempt['dag_node'])}, attempt {number}: {ending} <==", file=sys.stderr
        )
