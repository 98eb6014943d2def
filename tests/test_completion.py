"""Completion in real shells: a line is typed on a terminal, and then Tab."""

import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from tests.system.user import LOCAL, User

SHELLS = {
    "bash": (["--norc", "-i"], ""),
    "zsh": (["-f", "-i"], "autoload -U compinit; compinit -u -D; "),
}
COMPLETED = {
    "anyq subm": "submit",
    "anyq submit --whole": "submit --whole-node",
    "anyq jobs --state su": "jobs --state suspended",
    "anyq server rel": "server reload",
    "anyq run --cpus 2 analy": "run --cpus 2 analysis.sh",
    "anyq run analysis.sh inp": "run analysis.sh input.dat",
    "anyq simulate --config inp": "simulate --config input.dat",
    "anyq submit --pool h": "submit --pool here",
    "anyq cancel ": "cancel 2",
    "anyq retry ": "retry 1",
}


@pytest.fixture(scope="module")
def anyq(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("user"), LOCAL)
    try:
        answer = user("completion", "bash", "--words", "jobs")
        assert (answer.stdout, answer.stderr, user.processes()) == ("", "", [])  # It starts no server.
        for _ in range(2):
            user.submit("--hold", "--", "true")
        user("cancel", 1)
        yield user
    finally:
        user.leave()


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_options_choices_files_jobs_and_pools_are_completed(shell, tmp_path, anyq):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in ("analysis.sh", "input.dat"):
        (tmp_path / name).touch()
    options, set_up = SHELLS[shell]
    env = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "HOME": str(tmp_path), "TERM": "vt100"}
    env["ANYQ_HOME"] = str(anyq.home)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "-cw", shell, *options], cwd=tmp_path, env=env, **streams) as process:

        def answer(line):
            os.write(ours, f"{line}\n".encode())
            screen = b""
            while not (found := re.search(rb"GOT<([^>%]*)>.*prompt-1", screen, re.DOTALL)):
                screen += os.read(ours, 4096)
            return found[1].decode()

        try:
            echo = """anyq() { printf 'GOT<%s>' "$*"; }; PS1=prompt-$((1))"""
            answer(f'{set_up}eval "$(anyq completion {shell})"; {echo}; anyq')
            assert {line: answer(f"{line}\t") for line in COMPLETED} == COMPLETED
        finally:
            os.close(theirs)
            os.close(ours)
            process.kill()
