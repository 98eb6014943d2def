"""`anyq cancel`, `hold`, `release`, `retry` and `edit`."""

from argparse import ArgumentParser, Namespace
from functools import partial

from anyq.cli import options, text
from anyq.cli.submitting import say
from anyq.client.api import FINAL_STATES, Client
from anyq.errors import AnyqError, InputError
from anyq.units import counted

_DONE = {"cancel": "cancelled", "hold": "held", "release": "released", "retry": "queued again"}
_NOTHING = {"cancel": "unfinished", "hold": "waiting", "release": "held", "retry": "failed or cancelled"}


def _options(parser: ArgumentParser, may_force: bool = False) -> None:
    parser.add_argument("ids", type=options.target, nargs="+", metavar="ID", help="a job, or one task as ID.INDEX")
    options.add_json(parser)
    if may_force:
        parser.add_argument("--force", action="store_true", help="also give up tasks that are out of contact")


def _act(verb: str, arguments: Namespace) -> int:
    status, receipts = 0, []
    answers = Client().act_on_each(verb, arguments.ids, getattr(arguments, "force", False))
    for (job, task), receipt in zip(arguments.ids, answers, strict=True):
        name = f"{'job' if task is None else 'task'} {options.label(job, task)}"
        if isinstance(receipt, AnyqError):
            say(str(receipt))
            status = max(status, receipt.exit_status)
            continue
        receipts.append(receipt)
        if not receipt["tasks"] and verb == "hold" and receipt["running"]:
            say(f"{name} has nothing more that is waiting; what is running goes on, and is held if it must run again")
        elif not receipt["tasks"] and verb == "release" and receipt["running"]:
            say(f"{name} has no waiting task that is held; what is running may run again if it must")
        elif not receipt["tasks"]:
            say(f"{name} has nothing that is {_NOTHING[verb]}; job {job} is {receipt['state']}")
            status = max(status, int(verb == "retry" or (verb != "cancel" and receipt["state"] in FINAL_STATES)))
        elif verb == "retry" and receipt["state"] == "cancelled" and receipt["note"]:
            say(f"{name} is cancelled again: {receipt['note']}")
            status = max(status, 1)
        elif not arguments.json:
            running = (
                f"; {receipt['running']:,} running will finish"
                if verb == "hold" and receipt["running"] and task is None
                else ""
            )
            print(f"{name}: {counted(receipt['tasks'], 'task')} {_DONE[verb]}{running}")
    if arguments.json:
        text.print_json(receipts)
    return status


hold_options = release_options = _options
cancel_options = retry_options = partial(_options, may_force=True)
cancel, hold, release, retry = (partial(_act, verb) for verb in _DONE)


def edit_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=options.at_least(1), metavar="ID")
    parser.add_argument("--throttle", type=options.at_least(0), metavar="N", help="most tasks at once; 0 for no limit")
    options.add_json(parser)
    options.add_needs(parser)


def edit(arguments: Namespace) -> int:
    changes = options.overrides(arguments)
    if not changes:
        raise InputError("say what to change, as in `anyq edit 12 --memory 8G`")
    receipt = Client().edit(arguments.id, changes)
    if arguments.json:
        text.print_json(receipt)
    else:
        running = f"; {receipt['running']:,} running keep what they have" if receipt["running"] else ""
        print(f"job {arguments.id}: edited{running}")
    say(*receipt["warnings"])
    return 0
