"""Real Podman and Apptainer, with images made on the spot."""

import contextlib
import pwd
import shutil
import subprocess
from pathlib import Path

import pytest

from anyq.server import bundle
from tests import testbed
from tests.agent.rig import PYTHON, Rig

TERMS = {"cpus": 2, "memory_mib": 4096, "memory_limit": "hard", "cgroups": True, "pin": False, "max_processes": 200}


def runc_records():
    """Root's. Each stands for cgroups too."""
    return set(Path("/run/runc").glob("*"))


class Store:
    """One account's images, and the variables by which its runtimes find them."""

    def __init__(self, folder, user):
        self.folder, self.user = folder, user
        self.who = {} if user == "root" else testbed.as_user(user)
        own = folder if user == "root" else folder / user
        self.env = testbed.environment("container", own)

    def containers(self):
        return self.podman("ps", "--all", "--quiet")

    def podman(self, *arguments):
        command, env = ["podman", *arguments], self.env | {"HOME": pwd.getpwnam(self.user).pw_dir}
        return subprocess.run(command, env=env, cwd="/", check=True, capture_output=True, **self.who).stdout.split()


class Node(Rig):
    """An agent whose tasks run in `image`. It has the store's account, unless `as_root` gives it root's variables."""

    def __init__(self, folder, zipapp, store, runtime, image, as_root):
        self.env, self.who = (as_root, {}) if as_root else (store.env, store.who)
        self.store, self.runtime, self.image = store, runtime, image
        self.temporary = folder.parent / "tmp"
        for each in (folder, self.temporary):
            each.mkdir()
            shutil.chown(each, store.user)
        self.records_before = runc_records()
        super().__init__(folder, zipapp)

    def start_agent(self):
        shutil.chown(self.folder / "socket", self.store.user)
        arguments = ["agent", self.folder / "socket", self.folder.parent / "agent", self.instance, "pool", "node"]
        env = self.env | {"RIG": self.instance, "TMPDIR": str(self.temporary)}
        self.agent = subprocess.Popen([PYTHON, "-I", "-S", self.bundle, *arguments], env=env, **self.who)
        self._accept()

    def assign(self, attempts, script, command=None, **recipe):
        command = {"stdout": "out", "stderr": "err"} | (command or {})
        super().assign(
            attempts, script, command=command, **{"container": self.image, "runtimes": [self.runtime]} | recipe
        )

    def send(self, **orders):
        for recipe in orders.get("recipes", {}).values():
            if "script_text" in recipe:  # To `assign`, "script" is the command.
                recipe["script"] = recipe.pop("script_text")
        super().send(**orders)

    def output_of(self, script="", status=0, **recipe):
        attempt = len(self.ends) + 1
        self.assign([attempt], script, **recipe)
        end = self.end_of(attempt)
        assert (end[1], end[4]) == ("exited", status), (end, self.read("err"))
        return self.read("out")

    def read(self, name):
        return (self.folder / name).read_text(errors="surrogateescape") if self.has(name) else ""

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def assert_nothing_left(self, attempt):
        assert not self.processes(attempt)
        assert self.store.user != "root" or runc_records() <= self.records_before
        assert not list(self.temporary.glob("anyq-*"))
        assert self.runtime != "podman" or not self.store.containers()


@pytest.fixture(scope="session")
def images():
    with testbed.started("container") as bed:
        yield bed.folder


@pytest.fixture(scope="session")
def zipapp():
    with testbed.shared_folder(owner="root") as folder:
        yield bundle.build(str(folder))


@pytest.fixture
def make_node(images, zipapp):
    with contextlib.ExitStack() as stack:

        def make(runtime, user=testbed.USER, store=None, as_root=None):
            folder = stack.enter_context(testbed.shared_folder(user)) / "work"
            image = str(images / "rootfs") if runtime == "apptainer" else "localhost/tiny"
            node = Node(folder, zipapp, store or Store(images, user), runtime, image, as_root)
            stack.callback(node.close)
            return node

        yield make


@pytest.fixture(params=["podman root", f"podman {testbed.USER}", f"apptainer {testbed.USER}"])
def node(request, make_node):
    return make_node(*request.param.split())
