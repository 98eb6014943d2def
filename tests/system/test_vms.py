"""Real guests, under libvirt and QEMU."""

import json

import pytest

from tests.clouds import beds, libvirt_relay
from tests.clouds.driving import KEY
from tests.system.user import is_alive, kill
from tests.testbed import wait_until

POLICY = """
[server]
listen = "127.0.0.1"
[groups.a]
allocation = { cpus = 1 }
[groups.b]
allocation = { cpus = 1 }
[leases]
notice = "3s"
hook = ["sh", "-c", 'cat >> "$ANYQ_HOME/../work/news"']
"""
# What it counts and what it drew are nowhere but in its memory.
REMEMBERING = '#!/bin/sh\ndrawn=$(cat /proc/sys/kernel/random/uuid)\nwhile :; do echo "drew $drawn"; sleep 1; done\n'
JOB = 'tr a-z A-Z < in > out; echo "$(hostname) $(id -un)"'
PATIENCE_S = 400  # The guests are emulated, perhaps on a busy host.


@pytest.fixture
def host():
    with beds.libvirt() as bed:
        yield bed


def until_lease(anyq, number, state):
    return wait_until(lambda: (view := anyq.json("lease", "list", number)[0])["state"] == state and view, PATIENCE_S)


@pytest.mark.timeout(900)
def test_a_borrowed_vm_is_saved_for_the_owners_job_and_resumes_with_its_memory(host, make_user):
    settings = {"cpus": 2, "images": {"blank": "blank.qcow2"}, "poll_interval": 1, "idle_timeout": 1, "burst_after": 0}
    anyq = make_user(host.toml(**settings) + POLICY, host.bed)

    def lease(*options):
        return int(anyq("lease", "create", "--pool", "cloud", "--group", "a", *options).stdout)

    def domains():
        return {name: number for number, name in map(str.split, host.virsh("list", "--id", "--name").splitlines())}

    def said(word):
        return [line.removeprefix(word) for line in host.console(tag)[:-1] if line.startswith(word)]

    allocated = until_lease(anyq, lease("--image", "blank"), "running")
    untouched = domains()
    borrowed = lease("--user-data", anyq.write("boot", REMEMBERING), "--ssh-key", anyq.write("key.pub", KEY))
    lent = until_lease(anyq, borrowed, "running")
    assert [(each["kind"], bool(each["ends_at"])) for each in (allocated, lent)] == [
        ("allocated", False),
        ("borrowed", True),
    ]
    (tag,) = domains().keys() - untouched
    wait_until(lambda: said("drew ") and said("lease "), PATIENCE_S)
    assert json.loads(said("meta-data ")[0])["public-keys"] == [KEY]
    assert json.loads(said("lease ")[0])["kind"] == "borrowed"

    anyq.write("in", "from the host\n")
    job = anyq.sh(JOB, "--group", "b", "--input", "in", "--fetch", "out", "--memory", "50M")
    until_lease(anyq, borrowed, "saved")
    ticks = len(said("tick "))
    assert tag in host.virsh("list", "--all", "--with-managed-save", "--name")
    wait_until(lambda: any('"notice"' in line for line in anyq.lines("news")))

    wait_until(lambda: anyq.lines("out") or host.complaints(), PATIENCE_S)
    assert not host.complaints()
    assert anyq.finish(job)["attempts"][0]["pool"] == "cloud"
    guest, account = anyq("logs", job).stdout.split()
    assert (anyq.lines("out"), account) == (["FROM THE HOST"], anyq.account)
    assert "boot 1" in host.console(guest)

    until_lease(anyq, borrowed, "running")
    wait_until(lambda: len(said("tick ")) > ticks + 2)
    assert said("boot ") == ["1"]
    assert said("tick ") == [str(count + 1) for count in range(len(said("tick ")))]
    assert len(set(said("drew "))) == 1
    assert domains().items() - untouched.items() == {(tag, domains()[tag])}  # Saving gives a domain a new number.
    assert not any(name.startswith(guest) for name in host.volumes())

    anyq("lease", "release", allocated["id"])
    wait_until(lambda: json.loads(said("lease ")[-1]) == {"kind": "allocated", "ends_at": None})
    anyq("lease", "release", borrowed)
    wait_until(lambda: not host.virsh("list", "--all", "--name").split())
    assert host.volumes() == []


def test_kill_9_while_libvirt_creates_saves_and_deletes_leaks_and_doubles_nothing(host, make_user):
    def kill_during(procedure, *command):
        pid = anyq.server()["pid"]
        relay.during[procedure] = lambda: kill(pid)
        anyq(*command, status=None)
        wait_until(lambda: not is_alive(pid))

    def domains(*which):
        return set(host.virsh("list", "--uuid", *which).split())

    stranger = host.add_stranger()
    with libvirt_relay.relaying(host) as relay:
        pool = host.toml(uri=relay.uri, image="blank.qcow2", poll_interval=0.5, max_instances=1)
        anyq = make_user(pool + "[leases]\nnotice = 0\n", host.bed)
        anyq("pools")
        kill_during(libvirt_relay.MAKE_VOLUME, "lease", "create")
        (vm,) = until_lease(anyq, 1, "running")["native_ids"]
        assert (domains(), domains("--inactive"), len(host.volumes())) == ({stranger, vm}, set(), 3)
        kill_during(libvirt_relay.DELETE_VOLUME, "lease", "release", 1)
        until_lease(anyq, 1, "released")
        assert (domains("--all"), host.volumes()) == ({stranger}, [])

        kill_during(libvirt_relay.SAVE, "lease", "create", "--time", "3s")
        (vm,) = until_lease(anyq, 2, "saved")["native_ids"]
        assert (domains(), domains("--all", "--with-managed-save"), len(host.volumes())) == ({stranger}, {vm}, 3)
        anyq.leave()
