"""A person who has put anyq's Slurm commands on their PATH."""

import contextlib
import os
import subprocess

from tests import testbed
from tests.system.user import User
from tests.testbed import wait_until


class Shell:
    """Types commands in a folder, with an environment."""

    def __init__(self, folder, env, who):
        self.folder, self.env, self.who = folder, env, who

    def __call__(self, line, status=0, **options):
        done = subprocess.run(
            ["bash", "-c", line],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=200,
            **{"input": ""} | options | self.who,
        )
        assert status in (None, done.returncode), f"{line}: status {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def sbatch(self, options, script=None):
        return self(f"sbatch --parsable {options}", input=script or "").stdout.strip()

    def states(self, job):
        return [line.split()[0] for line in self(f"sacct -nXP -o state -j {job}").stdout.splitlines()]

    def until(self, job, *states):
        wait_until(lambda: self.states(job) == list(states))

    def read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""


def shell_of(user):
    user.env["PATH"] = f"{user('compat').stdout.strip()}:{user.env['PATH']}"
    shell = Shell(user.work, user.env, user.who)
    shell.user = user
    return shell


@contextlib.contextmanager
def opted_in(config, *beds):
    """The server is started by the first of the commands, so it has their folder on its own PATH."""
    with testbed.shared_folder(testbed.USER if beds else os.geteuid()) as folder:
        user = User(folder, config, beds)
        try:
            yield shell_of(user)
        finally:
            user.leave()
        assert "Traceback" not in user.log(), user.log()
