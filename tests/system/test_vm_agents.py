"""The agent that boot data starts. moto boots nothing, so the test runs each instance's loader on this host."""

import base64
import contextlib
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from werkzeug.wrappers import Request, Response

from tests.clouds import beds, guests
from tests.clouds.wire import answer, serving
from tests.system.service import ANA, BO, owner_of
from tests.system.user import running
from tests.testbed import wait_until

SETTINGS = {"flavours": ["t3.micro"], "server_address": "127.0.0.1", "max_instances": 1}
SETTINGS |= {"poll_interval": 0.3, "burst_after": 0}


class SpotNotices:
    """An instance's metadata service, in its second version."""

    action, polls = None, 0

    @Request.application
    def __call__(self, request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return Response("token", 200 if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else 400)
        if request.headers.get("X-aws-ec2-metadata-token") != "token":
            return Response(status=401)
        self.polls += 1
        is_due = self.action and request.path == "/latest/meta-data/spot/instance-action"
        return answer(self.action) if is_due else Response(status=404)

    def give(self, in_s):
        self.action = {"action": "terminate", "time": time.strftime("%FT%TZ", time.gmtime(time.time() + in_s))}


@pytest.fixture(scope="module")
def moto():
    with beds.ec2() as bed:
        yield bed


@pytest.fixture
def anyq(moto, make_user):
    user = make_user(moto.toml(**SETTINGS) + '[server]\nlisten = "127.0.0.1"\n')
    user.env |= moto.env
    yield user
    user.leave()
    moto.reset()


def gated(anyq):
    script = (
        f"echo $ANYQ_TASK_ID >> {anyq.work}/starts; until [ -e {anyq.work}/go ]; do sleep 0.05; done; echo done > out"
    )
    return anyq.sh(script, "--pool", "cloud", "--cpus", 2, "--memory", "100M", "--fetch", "out")


@contextlib.contextmanager
def booted(anyq, moto, number=0, **changes):
    launch = wait_until(lambda: moto.wire.sent("RunInstances")[number:])[0]
    (folder := anyq.root / f"guest{number}").mkdir(exist_ok=True)
    user_data = base64.b64decode(launch.form["UserData"]).decode()
    with running(
        guests.start_agent(user_data, folder, changes, env=anyq.env, stderr=subprocess.PIPE, text=True)
    ) as agent:
        yield agent


def test_a_spot_notice_drains_the_agent_and_what_cannot_finish_runs_elsewhere(anyq, moto):
    first = gated(anyq)
    with serving(notices := SpotNotices()) as port:
        with booted(anyq, moto, spot_notices=["127.0.0.1", port]) as agent:
            wait_until(lambda: anyq.lines("starts") and notices.polls)
            notices.give(in_s=3600)
            assert any("finishing the running tasks" in line for line in agent.stderr)
            job = gated(anyq)
            anyq.write("go", "")
            wait_until(lambda: moto.wire.sent("TerminateInstances"))
        assert [anyq.json("show", each)["state"] for each in (first, job)] == ["done", "queued"]

        (anyq.work / "go").unlink()
        notices.action = None
        with booted(anyq, moto, 1, spot_notices=["127.0.0.1", port]):
            wait_until(lambda: len(anyq.lines("starts")) == 2)
            notices.give(in_s=0)
            wait_until(lambda: len(moto.wire.sent("TerminateInstances")) == 2)
    anyq.write("go", "")
    with booted(anyq, moto, 2):
        assert [each["state"] for each in anyq.finish(job)["attempts"]] == ["lost", "exited"]


def test_the_loader_trusts_only_its_server_and_the_agent_keeps_results_for_it(anyq, moto):
    job = gated(anyq)
    for changes, words in [({"pin": "0" * 64}, "it is another server"), ({"secret": "0" * 64}, "its secret is wrong")]:
        with booted(anyq, moto, patience_s=[0, 0], **changes) as loader:
            assert words in loader.communicate()[1]
        assert not (anyq.root / "guest0/agent.pyz").exists()

    with booted(anyq, moto, patience_s=[60, 0]) as agent:
        anyq.until_running(job)
        anyq.kill_server()
        anyq.write("go", "")
        wait_until(lambda: any((anyq.root / "guest0").rglob("out")))
        assert anyq.finish(job)["counts"] == {"done": 1}
        assert (anyq.lines("out"), len(anyq.lines("starts"))) == (["done"], 1)
        anyq.kill_server()
        assert "cannot reach the server" in agent.communicate()[1]  # With nothing to keep, it powers off.


def test_on_a_shared_server_a_vm_runs_one_users_tasks_as_that_user(moto, make_service, request):
    request.addfinalizer(moto.reset)
    service = make_service(moto.toml(**SETTINGS))
    service.server.env |= moto.env
    depots = f"anyq-depot-{service.start().instance}-*"
    service.stack.callback(lambda: [shutil.rmtree(each) for each in Path("/var/tmp").glob(depots)])
    for number, (person, account) in enumerate([(service.ana, ANA), (service.bo, BO)]):
        job = person.sh("id -un > out", "--pool", "cloud", "--memory", "100M", "--fetch", "out")
        service.stack.enter_context(booted(service.root, moto, number))
        assert person.finish(job)["attempts"][0]["node"] == f"vm{number + 1}"
        assert (person.lines("out"), owner_of(person.work / "out")) == ([account], account)
