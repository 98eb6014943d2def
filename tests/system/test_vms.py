"""Real guests, under libvirt and QEMU."""

import json

import pytest

from tests.clouds import beds
from tests.clouds.driving import KEY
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


@pytest.mark.timeout(900)
def test_a_borrowed_vm_is_saved_for_the_owners_job_and_resumes_with_its_memory(host, make_user):
    settings = {"cpus": 2, "images": {"blank": "blank.qcow2"}, "poll_interval": 1, "idle_timeout": 1, "burst_after": 0}
    anyq = make_user(host.toml(**settings) + POLICY, host.bed)

    def lease(*options):
        return int(anyq("lease", "create", "--pool", "cloud", "--group", "a", *options).stdout)

    def until_lease(number, state):
        return wait_until(
            lambda: (view := anyq.json("lease", "list", number)[0])["state"] == state and view, PATIENCE_S
        )

    def domains():
        return {name: number for number, name in map(str.split, host.virsh("list", "--id", "--name").splitlines())}

    def said(word):
        return [line.removeprefix(word) for line in host.console(tag)[:-1] if line.startswith(word)]

    allocated = until_lease(lease("--image", "blank"), "running")
    untouched = domains()
    borrowed = lease("--user-data", anyq.write("boot", REMEMBERING), "--ssh-key", anyq.write("key.pub", KEY))
    lent = until_lease(borrowed, "running")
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
    until_lease(borrowed, "saved")
    ticks = len(said("tick "))
    assert tag in host.virsh("list", "--all", "--with-managed-save", "--name")
    wait_until(lambda: any('"notice"' in line for line in anyq.lines("news")))

    wait_until(lambda: anyq.lines("out") or host.complaints(), PATIENCE_S)
    assert not host.complaints()
    assert anyq.finish(job)["attempts"][0]["pool"] == "cloud"
    guest, account = anyq("logs", job).stdout.split()
    assert (anyq.lines("out"), account) == (["FROM THE HOST"], anyq.account)
    assert "boot 1" in host.console(guest)

    until_lease(borrowed, "running")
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
