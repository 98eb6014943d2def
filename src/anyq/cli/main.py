"""Picks the command, and loads only its module."""

from __future__ import annotations

import argparse
import sys
from importlib import import_module

from anyq import __version__
from anyq.errors import AnyqError
from anyq.exiting import run_and_exit

# Each module has `NAME(arguments) -> exit status` and `NAME_options(parser)`.
COMMANDS = {
    "run": ("running", "submit a job, show its output or progress, and exit with its status"),
    "submit": ("submitting", "queue a job and print its id"),
    "plan": ("planning", "say what was understood and where it fits, and submit nothing"),
    "jobs": ("listing", "list jobs"),
    "show": ("listing", "show a job or task, with its attempts"),
    "logs": ("logs", "print what a job or task has written"),
    "why": ("listing", "say why a job is waiting, or why it ended as it did"),
    "wait": ("running", "wait until jobs end; exit 0 only if every task is done"),
    "cancel": ("changing", "end jobs or tasks"),
    "hold": ("changing", "keep tasks from starting"),
    "release": ("changing", "let held tasks start"),
    "edit": ("changing", "change what a job asks for"),
    "retry": ("changing", "queue failed and cancelled tasks again"),
    "web": ("browsing", "open the web page: pools, groups, jobs and their output, pilots, leases and draining"),
    "pools": ("listing", "list the pools and what they are doing"),
    "nodes": ("listing", "list the node classes of every pool"),
    "availability": ("availability", "show what is free now and as running work ends, your limits, and holds"),
    "shares": ("accounting", "show each group's and user's allocation, holding and fair share"),
    "usage": ("accounting", "show what groups and users have used"),
    "history": ("accounting", "print the tasks that have ended, as a trace for `anyq simulate`"),
    "drain": ("draining", "empty a node, now or for a maintenance window; with no node, list the drains"),
    "simulate": ("simulating", "try a policy on a trace of past jobs, with the real scheduler on a virtual clock"),
    "lease": ("lending", "hold a VM, or an allocation in a batch pool to submit into"),
    "peer": ("peering", "list the servers that this one federates with, invite one, or lease nodes to it"),
    "agent": ("agents", "lend this machine to a pool of kind agents"),
    "token": ("tokens", "create, list or revoke sign-in tokens; or write a one-file agent that joins a pool"),
    "credentials": ("credentials", "show or refresh the ticket, token or proxy that your jobs carry"),
    "login": ("lending", "open a pool's SSH connection, when that needs a password or second factor"),
    "compat": ("compatible", "make a folder of sbatch, squeue, condor_submit and their like, and print it for PATH"),
    "completion": ("completing", "print the script that completes anyq's commands in bash or zsh"),
    "init": ("setup", "write a configuration for the batch systems on this host"),
    "check": ("checking", "validate the configuration, put it in force, and run a small job in each pool"),
    "server": ("serving", "start, stop, reload, back up or restore the server, or show its status"),
}
_TAKE_A_COMMAND = ("run", "submit", "plan")


def _formatter(prog: str) -> argparse.HelpFormatter:
    """Asking for the terminal's width would import shutil in every run."""
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=100)


def _dispatch(words: list[str]) -> int:
    if not words or words[0] not in COMMANDS:
        listing = "\n".join(f"  {name:13}{summary}" for name, (_, summary) in COMMANDS.items())
        description = f"One queue in front of all your computing.\n\ncommands:\n{listing}"
        top = argparse.ArgumentParser("anyq", "anyq COMMAND [-h] ...", description, formatter_class=_formatter)
        top.add_argument("--version", action="version", version=f"anyq {__version__}")
        top.add_argument("command", nargs="?", help=argparse.SUPPRESS)
        if unknown := top.parse_args(words[:1]).command:
            top.error(f"there is no command {unknown!r}; the commands are {', '.join(COMMANDS)}")
        top.print_help(sys.stderr)
        return 2
    name, *words = words
    module = import_module(f"anyq.cli.{COMMANDS[name][0]}")
    summary = COMMANDS[name][1]
    parser = argparse.ArgumentParser(
        f"anyq {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=_formatter,
        allow_abbrev=False,
    )
    getattr(module, f"{name}_options")(parser)
    cut = words.index("--") if "--" in words and name in _TAKE_A_COMMAND else len(words)
    arguments, left_over = parser.parse_known_args(words[:cut])
    if left_over:  # They are wrong, or stand after an option, as in `anyq peer lease --for 1h physics node01`.
        arguments = parser.parse_args(words[:cut]) if name in _TAKE_A_COMMAND else parser.parse_intermixed_args(words)
    arguments.after_dashes = words[cut:]
    return int(getattr(module, name)(arguments))


def _describe(error: AnyqError | OSError) -> tuple[str, int]:
    if isinstance(error, AnyqError):
        return f"anyq: {error}", error.exit_status
    return f"anyq: {error.filename or 'error'}: {error.strerror}", 1


def main() -> None:
    run_and_exit(lambda: _dispatch(sys.argv[1:]), _describe)
