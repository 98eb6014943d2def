"""VM leases and bursting through the commands, against moto. No guest boots."""

import json
import threading
import time

import pytest

from tests.clouds import beds
from tests.system.service import ANA, BO
from tests.system.user import LOCAL, kill
from tests.testbed import wait_until

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl ana@example"
GROUPS = "[groups.a]\nallocation = { cpus = 2 }\n[groups.b]\nallocation = { cpus = 6 }\n"
QUICK = {"poll_interval": 0.2, "calls_per_second": 100}
ALIVE = ("pending", "running", "stopping", "stopped")


@pytest.fixture(scope="module")
def moto():
    with beds.ec2() as bed:
        yield bed


@pytest.fixture
def ec2(moto):
    with moto.in_this_process():
        yield moto
        moto.reset()


def user_of(make_user, bed, policy="", **settings):
    anyq = make_user(bed.toml(**QUICK, **settings) + policy)
    anyq.env |= bed.env
    return anyq


def lease(anyq, number, **wanted):
    def found():
        (view,) = anyq.json("lease", "list", number)
        return wanted.items() <= view.items() and view

    return wait_until(found)


def instances(bed):
    found = [each for batch in bed.api.describe_instances()["Reservations"] for each in batch["Instances"]]
    return {each["InstanceId"]: each["State"]["Name"] for each in found if each["State"]["Name"] in ALIVE}


def test_leases_are_charged_noticed_saved_and_resumed(make_user, ec2):
    stranger = ec2.add_stranger()  # It has 4 cores.
    anyq = user_of(make_user, ec2, cpus=8, group="b", prices={"t3.micro": 0.01, "m5.large": 0.1}, budget="unlimited")
    hook = anyq.write("hook", f"#!/bin/sh\ncat >> {anyq.work}/news\n")
    anyq.configure((anyq.home / "anyq.toml").read_text() + GROUPS + f'[leases]\nnotice = 1\nhook = ["{hook}"]\n')
    key, script = anyq.write("id.pub", f"\ufeff{KEY}\r\n"), anyq.write("setup", "#!/bin/sh\r\necho hello\r\n")
    for wrong, words in [
        (("--ssh-key", anyq.write("id", "-----BEGIN OPENSSH PRIVATE KEY-----\n")), "private key"),
        (("--flavour", "huge"), "it has t3.micro, m5.large"),
        (("--user-data", anyq.write("long", "#" * 20_000)), "the cloud takes 16,384"),
        (("--cpus", 64), "the largest node has 2"),
    ]:
        assert words in anyq("lease", "create", *wrong, status=2).stderr
    anyq("lease", "create", "--group", "a", "--ssh-key", key, "--user-data", script, "--name", "desk")
    anyq("lease", "create", "--group", "a", "--memory", "2G")
    own, lent = (lease(anyq, number, state="running") for number in (1, 2))
    assert (own["kind"], own["ends_at"], own["flavour"]) == ("allocated", None, "t3.micro")
    assert (lent["kind"], lent["flavour"]) == ("borrowed", "m5.large")
    assert anyq.json("lease", "renew", 2)[0]["ends_at"] > lent["ends_at"]
    shares = {each["group"]: each for each in anyq.json("shares") if each["kind"] == "group"}
    assert [shares["a"][name] for name in ("cpus", "vm_cpus", "borrowed_cpus")] == [4, 4, 2]
    assert [shares["b"][name] for name in ("cpus", "vm_cpus", "direct_cpus")] == [4, 4, 4]

    anyq("lease", "create", "--group", "b")
    assert lease(anyq, 3, state="running")["kind"] == "allocated"
    assert "has none free" in lease(anyq, 2, state="stopped")["note"]
    assert instances(ec2)[own["native_ids"][0]] == "running"
    anyq("lease", "release", 3)
    assert lease(anyq, 2, state="running")["native_ids"] == lent["native_ids"]
    wait_until(lambda: '"resumed"' in "".join(anyq.lines("news")))
    news = [each["event"] for each in map(json.loads, anyq.lines("news")) if each["lease"]["id"] == 2]
    assert news == ["started", "notice", "stopped", "resumed"]

    anyq("lease", "release", 1, 2)
    wait_until(lambda: instances(ec2) == {stranger: "running"})
    used = {
        each["group"]: each["core_hours"]
        for each in anyq.json("usage", "--by", "group,pool")
        if each["pool"] == "cloud"
    }
    assert used["a"] > 0 and used["b"] > 0
    assert anyq.json("pools")[0]["cloud"]["spent"] > 0
    trace = anyq.write("trace", anyq("history").stdout)
    flavours = 'simulate = { cpus = 2, memory = "1G", more = [{ cpus = 2, memory = "8G" }] }\n'
    replayed = anyq.json("simulate", trace, "--config", anyq.write("site.toml", ec2.toml(cpus=8) + flavours + GROUPS))
    (theirs,) = {(each["cpus"], each["group"]) for each in map(json.loads, anyq.lines("trace")) if "is_foreign" in each}
    assert theirs == (4, "b")
    assert replayed["jobs"] == 3 and replayed["by_group"]["a"]["jobs"] == 2


def test_a_paid_pool_is_opted_into_and_a_vm_that_never_connects_is_removed(make_user, ec2):
    settings = {"prices": {"t3.micro": 1, "m5.large": 2}, "budget": 5, "boot_timeout": 1, "server_address": "127.0.0.1"}
    anyq = user_of(make_user, ec2, LOCAL + '[server]\nlisten = "127.0.0.1"\n', **settings)
    staged = ("--input", anyq.write("data", ""))
    (plan, _) = anyq.json("plan", *staged, "--", "true")["pools"]
    assert not plan["fits"] and "--pool cloud" in plan["reason"]
    job = anyq.submit("--pool", "cloud", *staged, "--", "true")
    anyq.until_why(job, "no agent called from it")
    anyq("cancel", job)
    wait_until(lambda: not instances(ec2) and not anyq.json("pools")[0]["cloud"]["instances"])
    assert {each.form["InstanceType"] for each in ec2.wire.sent("RunInstances")} == {"t3.micro"}


def test_on_a_shared_server_a_lease_is_its_holders_and_has_the_groups_limits(make_service, ec2):
    groups = f'[groups.a]\nusers = ["{ANA}"]\nlimits = {{ time = "2h" }}\n[groups.b]\nusers = ["{BO}"]\n'
    site = make_service(ec2.toml(**QUICK) + groups)
    site.server.env |= ec2.env
    ana, bo, root = site.start().ana, site.bo, site.root
    place = root.call("GET", "/events/next")[1]["next"]
    assert f"{BO} is not in group a" in bo("lease", "create", "--group", "a", status=2).stderr
    assert bo.call("POST", "/leases", {"account": "a"})[0] == 400
    assert "the limit of group a is 2" in ana("lease", "create", "--time", "3h", status=2).stderr
    wishes = {"key": "same", "ssh_key": KEY, "user_data": "#!/bin/sh\necho s3cret\n"}
    assert ana.call("POST", "/leases", wishes)[1]["group"] == "a"
    assert lease(ana, 1, state="running")["ends_at"] == pytest.approx(time.time() + 7200, abs=600)

    for action in ("list", "renew", "release"):
        assert "lease 1 is not yours" in bo("lease", action, 1, status=1).stderr
    events = f"/events/next?after={place}&of_others=true"
    assert (bo.call("GET", "/leases")[1], bo.call("GET", "/history")[1]["tasks"]) == ([], [])
    assert (bo.call("GET", events)[1]["items"], len(root.call("GET", events)[1]["items"]) > 0) == ([], True)
    shown = json.dumps([root.call("GET", path) for path in ("/leases", "/history", events)] + site.audit())
    assert "s3cret" not in shown + site.server.log() and KEY.split()[1] not in shown
    own = bo.call("POST", "/leases", {"key": "same"})[1]
    assert (own["id"], own["group"], lease(ana, 1)["state"]) == (2, "b", "running")
    root("lease", "release", 1, 2)
    assert lease(ana, 1, state="released")["note"] == "it was released by root"


class Ambush:
    """Kills the server when it makes a certain call: before that has any effect, or before it is answered."""

    def __init__(self, bed, anyq):
        self.wire, self.anyq, self.sprung = bed.wire, anyq, threading.Event()

    def at(self, call, has_effect, *command):
        pid = self.anyq.server()["pid"]

        def respond(environ, start_response):
            kill(pid)
            self.sprung.set()
            start_response("500 Gone", [])
            return []

        self.sprung.clear()
        self.wire.spoil(call, respond, after_effect=has_effect)
        self.anyq(*command, status=None)
        assert self.sprung.wait(120)


@pytest.mark.parametrize("has_effect", [False, True], ids=["before", "after"])
def test_kill_9_at_each_call_leaks_and_doubles_nothing(make_user, ec2, has_effect):
    stranger = ec2.add_stranger()
    anyq = user_of(make_user, ec2, GROUPS + "[leases]\nnotice = 0\n", max_instances=1)
    ambush = Ambush(ec2, anyq)
    anyq("pools")
    ambush.at("RunInstances", has_effect, "lease", "create")
    (vm,) = lease(anyq, 1, state="running")["native_ids"]
    assert instances(ec2) == {stranger: "running", vm: "running"}
    ambush.at("StopInstances", has_effect, "lease", "create", "--group", "b")
    (other,) = lease(anyq, 2, state="running")["native_ids"]
    assert instances(ec2) == {stranger: "running", vm: "stopped", other: "running"}
    ambush.at("StartInstances", has_effect, "lease", "release", 2)
    lease(anyq, 1, state="running")
    assert instances(ec2) == {stranger: "running", vm: "running"}
    ambush.at("TerminateInstances", has_effect, "lease", "release", 1)
    lease(anyq, 1, state="released")
    assert instances(ec2) == {stranger: "running"}
    changes = [request for name, request in ec2.wire.calls if not name.startswith("Describe")]
    assert not any(stranger in request.get_data(as_text=True) for request in changes)
