"""Relays that are started by hand, and agents that state their own attributes."""

import ast
import contextlib
import json
import os
import socket
import subprocess
import sys
import zipfile

from anyq.agent import dial, facts, service
from tests.system.user import AGENTS, GATED, agent, kill, running
from tests.testbed import wait_until


@contextlib.contextmanager
def relay(anyq, *options):
    """Its process, and its address."""
    python = os.environ.get("ANYQ_OLD_PYTHON") or sys.executable
    command = [python, "-I", "-S", "relay.pyz", "--listen", "127.0.0.1:0", *options]
    with running(subprocess.Popen(command, cwd=anyq.work, stderr=subprocess.PIPE, text=True)) as process:
        address = process.stderr.readline().split()[-1]
        assert "connected to the server" in process.stderr.readline()
        yield process, address


def test_tiers_of_relays_carry_tasks_and_files_and_may_die(make_user):
    anyq = make_user(AGENTS)
    anyq("token", "relay.pyz", "--relay")
    anyq("token", "lab.pyz")
    (hidden,) = (anyq.home / "state").glob("agent-*.pyz")
    hidden.rename(hidden.with_suffix(".hidden"))  # So that the agent stages files, as on another machine.
    with (
        relay(anyq) as (_, top),
        relay(anyq, "--via", top) as (first, near),
        relay(anyq, "--via", top) as (_, spare),
        agent(anyq, "one", "--via", near, "--via", spare, "lab.pyz"),
    ):
        job = anyq.sh(GATED)
        anyq.until_running(job)
        kill(first.pid)
        anyq.kill_server()
        anyq.write("go", "")
        assert len(anyq.finish(job)["attempts"]) == len(anyq.lines("starts")) == 1
        (anyq.work / "in").write_bytes(content := os.urandom(12 * 2**20))
        anyq("run", "--input", "in", "--", "cp", "in", "out")
        assert (anyq.work / "out").read_bytes() == content
    assert "Traceback" not in anyq.log()


def test_a_relay_is_only_a_way_to_the_server_and_its_slowest_caller_delays_nobody(make_user):
    anyq = make_user(AGENTS)
    anyq("token", "relay.pyz", "--relay")
    assert "takes no pool" in anyq("token", "other.pyz", "--relay", "--pool", "lab", status=2).stderr
    contact = json.loads(next((anyq.home / "state").glob("contact*")).read_text())
    with relay(anyq) as (_, address), agent(anyq, "one", "--via", address):
        port = int(address.split(":")[1])
        contact["addresses"] = [("127.0.0.1", port)]
        with dial.from_afar(contact | {"who": "agent:lab:1"}) as stranger:
            assert b"secret is wrong" in stranger.recv(100)
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(b'{"who": "agent:lab:1"}\n')
            assert b"{" not in plain.makefile("rb").read()
        with dial.from_afar(contact) as deaf, socket.create_connection(("127.0.0.1", port)):
            request = b"GET /openapi.json HTTP/1.1\r\nHost: anyq\r\n"
            deaf.sendall((request + b"\r\n") * 200 + request + b"Connection: close\r\n\r\n")
            assert deaf.recv(12) == b"HTTP/1.1 200"
            assert anyq("run", "--", "echo", "through").stdout == "through\n"
            assert deaf.makefile("rb").read().count(b"HTTP/1.1 200") == 200


def test_a_greeting_that_was_held_back_does_not_displace_a_later_one(make_user):
    anyq = make_user(AGENTS)
    anyq("token", "lab.pyz")
    with zipfile.ZipFile(anyq.work / "lab.pyz") as bundle:
        invitation = json.loads(ast.literal_eval(bundle.read("__main__.py").decode().splitlines()[1][4:]))
    hello = {"protocol": service.PROTOCOL, "instance": invitation["instance"], "pool": "lab", "node": "n#1", "pid": 1}
    hello |= {"facts": facts.describe(), "sequence": 1, "holdings": {"booted_at": 0}}
    greeting = json.dumps(hello).encode() + b"\n"
    with dial.from_afar(invitation) as earlier, dial.from_afar(invitation) as later, later.makefile("rb") as answers:
        later.sendall(greeting)
        assert json.loads(answers.readline())["confirmed"] == 1
        earlier.sendall(greeting)
        assert earlier.recv(100) == b""
        later.sendall(b'{"sequence": 2}\n')
        assert json.loads(answers.readline())["confirmed"] == 2


def test_jobs_follow_the_attributes_that_a_node_states(make_user):
    anyq = make_user(AGENTS + '[pools.lab.attributes]\nHall = "east"\n')

    def state(text):
        anyq.write("new", text).replace(anyq.work / "node.ad")

    state("Load = time()\n")
    assert "node.ad:1: write NAME = VALUE" in anyq("agent", "--attributes", "node.ad", status=2).stderr
    state('\ufeffLoad = 0.9\r\n# A comment\r\nHall = "west"\r\n')
    with agent(anyq, "one", "--attributes", "node.ad"):
        wait_until(lambda: anyq.json("nodes"))
        job = anyq.sh("true", "--requires", 'TARGET.Load < 0.5 && TARGET.Hall == "east"')
        anyq.until_why(job, "0.9")
        state('Load = 0.1\nHall = "north"\n')
        anyq.finish(job)
        job = anyq.sh("true", "--requires", "TARGET.Tape =?= true && TARGET.Load =?= undefined")
        state("Tape = true\n")
        anyq.finish(job)
