"""Python programs, run as a user would run them."""

import re
import subprocess
import sys

from tests import testbed
from tests.system.user import running


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (testbed.ROOT / "docs" / page).read_text(), re.DOTALL)


def started(user, *arguments, env=None):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command, env = [sys.executable, *map(str, arguments)], user.env | (env or {})
    return running(subprocess.Popen(command, cwd=user.work, env=env, text=True, **streams, **user.who))


def run(user, *arguments, status=0, env=None):
    with started(user, *arguments, env=env) as process:
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == status, printed
    return printed


def run_code(user, code, **options):
    return run(user, user.write("program.py", code), **options)
