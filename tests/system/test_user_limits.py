"""A personal server under a login node's limits, and on a laptop with no network."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import threading

import pytest

from anyq.server.channel import READY, Channel
from tests import testbed
from tests.system.networks import Network
from tests.system.user import LOCAL, User, running
from tests.testbed import wait_until

WAITERS = """
import threading
from concurrent.futures import ThreadPoolExecutor
from anyq.client.api import Client

connected = threading.Barrier(300, action=lambda: print("all are connected", flush=True))

def wait(_):
    client = Client()
    try:
        client.status(1)
    finally:
        connected.wait()
    return client.wait(1)["state"]

with ThreadPoolExecutor(300) as threads:
    print(*set(threads.map(wait, range(300))))
"""
COUNT_SERVERS = """
import os, sys
if "anyq.server.detached" in sys.orig_argv:
    with open(os.path.join(os.path.dirname(__file__), "servers"), "a") as file:
        file.write("one\\n")
"""


def test_more_clients_than_descriptors_all_wait_and_others_are_served(anyq):
    anyq("server", "start", prefix=["prlimit", "--nofile=256"])
    job = anyq.sh("ulimit -n", "--hold")
    command = [sys.executable, "-c", WAITERS]
    with running(subprocess.Popen(command, env=anyq.env, stdout=subprocess.PIPE, text=True)) as waiters:
        assert waiters.stdout.readline() == "all are connected\n"
        anyq("release", job)
        assert waiters.communicate()[0] == "done\n"
    assert anyq("logs", job).stdout == "256\n"


def test_twenty_first_commands_load_one_server(anyq):
    anyq.write("sitecustomize.py", COUNT_SERVERS)
    with contextlib.ExitStack() as stack:
        env = {"PYTHONPATH": str(anyq.work)}
        commands = [stack.enter_context(running(anyq.start("jobs", env=env))) for _ in range(20)]
        assert [command.wait() for command in commands] == [0] * 20
    assert anyq.lines("servers") == ["one"]


@pytest.fixture
def ordinary():
    """`ulimit -u` does not bind root."""
    account = testbed.USER if os.geteuid() == 0 else None
    with testbed.shared_folder(account or os.geteuid()) as folder:
        user = User(folder, LOCAL, account=account)
        try:
            yield user
        finally:
            user.leave()
        assert "Traceback" not in user.log(), user.log()


def limit_processes(user, pid, most):
    subprocess.run(["prlimit", f"--pid={pid}", f"--nproc={most}:"], check=True, **user.who)


def lift_limit(user, pid):
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    limit_processes(user, pid, "unlimited" if hard == resource.RLIM_INFINITY else hard)


def test_a_server_that_can_start_no_thread_goes_on(ordinary):
    ordinary("server", "start")
    wait_until(lambda: ordinary.server()["agents"])
    limit_processes(ordinary, ordinary.server()["pid"], 1)
    job = ordinary.sh("echo hello", "--array", "1-3")
    with contextlib.ExitStack() as stack:
        commands = [stack.enter_context(running(ordinary.start("show", job))) for _ in range(6)]
        assert [command.wait() for command in commands] == [0] * 6
    ordinary.finish(job)
    assert ordinary("logs", job).stdout == "hello\n" * 3


def test_the_first_command_waits_for_room_to_start_the_server(ordinary):
    with running(ordinary.start("run", "--", "echo", "hello", prefix=["prlimit", "--nproc=1:"])) as command:
        assert "ulimit -u" in command.stderr.readline()
        lift_limit(ordinary, command.pid)
        assert command.communicate()[0] == "hello\n"


def test_a_job_runs_without_any_name_being_looked_up(anyq):
    testbed.require_namespaces()
    with contextlib.ExitStack() as stack:
        network = Network(stack)
        network.house(anyq)
        name_server = stack.enter_context(network.inside(socket.socket, socket.AF_INET, socket.SOCK_DGRAM))
        name_server.bind(("127.0.0.1", 53))
        name_server.setblocking(False)
        resolver = anyq.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
        offline = f'hostname unknown-laptop && mount --bind {resolver} /etc/resolv.conf && exec "$@"'
        prefix = ["unshare", "--uts", "--mount", "sh", "-c", offline, "sh"]
        queries = []

        def has_ended_or_asked():
            with contextlib.suppress(BlockingIOError):
                queries.append(name_server.recv(512))
            return queries or command.poll() is not None

        with running(anyq.start("run", "--requires", "Cpus > 0", "--", "uname", "-n", prefix=prefix)) as command:
            wait_until(has_ended_or_asked)
            assert not queries
            assert command.communicate() == ("unknown-laptop\n", "")


def test_a_depot_is_reached_when_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    script = f"echo {READY.decode()}; read call; echo '{{\"value\": 7}}'"
    with contextlib.closing(Channel.through(["sh", "-c", script], "", b"", 60, "start it")) as channel:
        assert channel.call("facts") == 7
