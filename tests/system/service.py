"""A shared server under its own account, and the people who use it."""

import contextlib
import json
import os
import pwd
import shutil
import subprocess
from pathlib import Path

from tests import testbed
from tests.system.user import ANYQ, User
from tests.testbed import wait_until

SERVER, ANA, BO = "tbuser3", "tbuser1", "tbuser2"
DEPUTY = str(Path(ANYQ).with_name("anyq-deputy"))
RULE = (testbed.ROOT / "packaging/sudoers").read_text().replace("\nanyq ", f"\n{SERVER} ")
RULE = RULE.replace("/opt/anyq/bin/anyq-deputy", DEPUTY)
FARM = '[pools.farm]\nkind = "agents"\n'


class Service:
    """`server`, `ana`, `bo` and `root` type commands. The last three reach it through its socket."""

    def __init__(self, stack, pools, beds=(), settings=""):
        self.stack, self.folder = stack, stack.enter_context(testbed.shared_folder("root"))
        self.server = self._person(SERVER, beds)
        self.socket = self.server.mkdir(self.folder / "run") / "server.sock"
        self.head = f'[server]\nshared = true\nsocket = "{self.socket}"\nlisten = "127.0.0.1"\n{settings}\n'
        self.configure(pools)
        self.ana, self.bo, self.root = map(self._person, (ANA, BO, "root"))
        for person in (self.ana, self.bo, self.root):
            person.env["ANYQ_SERVER"] = str(self.socket)
        stack.callback(self._tidy_homes)

    def _person(self, account, beds=()):
        (folder := self.folder / account).mkdir()
        person = User(folder, None, beds, account)
        self.stack.callback(person.leave)
        return person

    def configure(self, pools):
        self.server.configure(self.head + pools)

    def start(self):
        self.server("server", "start")
        self.instance = self._instance()
        return self

    def _instance(self):
        return Path(self.ana.json("plan", "--", "true")["first_task"]["stdout"]).parents[1].name.partition("-")[2]

    def _tidy_homes(self):
        for account in (ANA, BO) if hasattr(self, "instance") else ():
            for path in Path(pwd.getpwnam(account).pw_dir, ".anyq").glob(f"*{self.instance}"):
                shutil.rmtree(path, ignore_errors=True)

    def add_agent(self, *options, by=None):
        """Started by root, unless `by` says otherwise."""
        by, known = by or self.root, len(self.root.json("nodes"))
        self.root("token", invitation := by.work / "agent.pyz")
        shutil.chown(invitation, by.account)
        process = by.start(
            "agent", invitation, "--folder", by.home / "agent", "--cpus", 4, *options, stderr=subprocess.DEVNULL
        )
        self.stack.enter_context(process)
        self.stack.callback(_end, process)
        wait_until(lambda: len(self.root.json("nodes")) > known)

    def audit(self):
        return [json.loads(line) for line in (self.server.home / "state/audit.log").read_text().splitlines() if line]


def _end(agent):
    """Twice, so that it ends its tasks and removes its cgroups."""
    for _ in range(20):
        agent.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return agent.wait(0.5)
    return agent.kill()


def uid_of(account):
    return pwd.getpwnam(account).pw_uid


def owner_of(path):
    return pwd.getpwuid(os.stat(path).st_uid).pw_name
