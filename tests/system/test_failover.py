"""Two hosts with one store in PostgreSQL. A host here is a namespace with its own name, and an address on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter

import pytest

from tests import databases, testbed
from tests.signin.certificates import certificate
from tests.system.conftest import native_queue
from tests.system.service import ANA, FARM, Service
from tests.system.user import ANYQ, GATED, LOCAL, batch_pool, pilot_pool, running
from tests.testbed import wait_until

ADDRESSES = {"one": "127.0.0.2", "two": "127.0.0.3"}
HOSTS = "127.0.0.1 localhost\n" + "".join(f"{address} anyq.test {host}\n" for host, address in ADDRESSES.items())
NOTED = 'echo "$ANYQ_JOB_ID.$ANYQ_TASK_ID" >> ran'
ON_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && account=$3 && shift 3 && exec setpriv --reuid "$account" --regid "$account" --clear-groups "$@"'  # noqa: E501


def on_host(host, person, *arguments, env=None):
    (hosts := person.root / f"hosts.{host}").write_text(HOSTS)
    command = ["unshare", "--uts", "--mount", "sh", "-c", ON_HOST, "-", host, hosts, person.account or "root", ANYQ]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "cwd": person.work}
    return subprocess.Popen([*command, *map(str, arguments)], env=person.env | (env or {}), **options)


def output_of(process):
    with running(process):
        text = process.communicate(timeout=80)[0]
    assert process.returncode == 0
    return text


def free_port():
    with socket.create_server(("127.0.0.2", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def pair(postgresql, sudo):
    """A shared server on two hosts. Its agent and its user know only the name."""
    with contextlib.ExitStack() as stack:
        site, url = Service(stack, ""), databases.create(postgresql)
        (door, https), (authority, key) = (free_port(), free_port()), certificate(site.folder, "server")
        site.server.mkdir(site.server.home / "state")
        for host, address in ADDRESSES.items():
            home = site.server.mkdir(site.server.root / host)
            (home / "state").symlink_to(site.server.home / "state")
            (home / "anyq.toml").write_text(
                f'[server]\nshared = true\nsocket = "{site.socket}.{host}"\nstore = "{url}"\nname = "anyq.test"\n'
                f'listen = "{address}:{door}"\nadministrators = ["{ANA}"]\nrequests_per_second = 0\n'
                f'https = {{ listen = "{address}:{https}", certificate = "{authority}", key = "{key}" }}\n{FARM}'
            )

        def start(host):
            env = {"ANYQ_HOME": str(site.server.root / host)}
            return stack.enter_context(running(on_host(host, site.server, "server", "start", "--foreground", env=env)))

        site.start_on, site.servers = start, {"one": start("one")}
        site.ana.env["ANYQ_SERVER"] = site.root.env["ANYQ_SERVER"] = f"{site.socket}.one"
        wait_until(lambda: os.path.exists(f"{site.socket}.one"))
        site.servers["two"], site.instance = start("two"), site._instance()
        site.root("token", invitation := site.root.work / "agent.pyz")
        stack.enter_context(running(on_host("node", site.root, "agent", invitation, "--folder", site.root.home)))
        stack.callback(site.root.leave)
        site.ana.env |= {"ANYQ_TOKEN": site.ana("token", "create").stdout.strip(), "ANYQ_CA_FILE": str(authority)}
        site.ana.env["ANYQ_SERVER"] = f"https://anyq.test:{https}"
        site.command = lambda *arguments: on_host("desk", site.ana, *arguments)
        yield site
        assert "Traceback" not in site.server.log()


def test_no_task_is_lost_or_run_twice_when_the_server_dies_or_freezes_or_the_database_restarts(pair, postgresql):
    ana, expected = pair.ana, []

    def status():
        return json.loads(output_of(pair.command("server", "status", "--json")))

    def submit(tasks, code):
        job = int(output_of(pair.command("submit", "--array", f"1-{tasks}", "--", "sh", "-c", code)))
        expected.extend(f"{job}.{task}" for task in range(1, tasks + 1))
        return job

    def under_load(fault, active, standby):
        wait_until(lambda: (found := status())["standbys"] == [standby] and found["host"] == active)
        done = len(ana.lines("ran"))
        # The last tasks wait, so that the fault cannot come after the job's end.
        job = submit(300, f"{NOTED}; while [ $ANYQ_TASK_ID -gt 290 -a ! -e go.$ANYQ_JOB_ID ]; do sleep 0.1; done")
        waiting = pair.command("wait", job)
        wait_until(lambda: len(ana.lines("ran")) > done + 60)
        began_at = time.time()
        fault()
        ana.write(f"go.{job}", "")
        later = submit(5, NOTED)
        took_s = time.time() - began_at
        output_of(waiting)
        output_of(pair.command("wait", later))
        print(f"a new job was accepted after {took_s:.1f} s; all was done after {time.time() - began_at:.1f} s")

    def restart_database():
        for verb in ("stop", "start"):
            subprocess.run([testbed.ROOT / "testbed/postgresql", verb, postgresql.folder], check=True)

    under_load(pair.servers["one"].kill, "one", "two")
    pair.servers["one"], frozen = pair.start_on("one"), pair.servers["two"]
    under_load(lambda: frozen.send_signal(signal.SIGSTOP), "two", "one")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(60) == 1 and "another server has taken over" in pair.server.log()
    pair.start_on("two")
    under_load(restart_database, "one", "two")
    assert (status()["host"], pair.servers["one"].poll()) == ("one", None)
    under_load(pair.servers["one"].terminate, "one", "two")
    assert Counter(ana.lines("ran")) == Counter(expected)


def test_a_deposed_servers_late_submissions_run_nothing_and_its_pilot_follows_the_standby(make_user, slurm, postgresql):
    pools = batch_pool("slurm") + pilot_pool("slurm", "pilots")
    anyq = make_user(None, slurm)
    anyq.store = databases.create(postgresql)
    anyq.configure('[server]\nlisten = "127.0.0.1"\n' + pools)
    anyq.shim("sbatch", 'while [ "$(hostname)" = one -a -e "$work/slow" ]; do touch "$work/stuck"; sleep 0.1; done\n$real "$@" && echo "$(hostname)" >> "$work/submissions"')  # fmt: skip # noqa: E501
    with running(on_host("one", anyq, "server", "start", "--foreground")) as first:
        wait_until(lambda: "serving" in anyq.log())
        with running(on_host("two", anyq, "server", "start", "--foreground")):
            wait_until(lambda: anyq.server()["standbys"] == ["two"])
            in_pilot = anyq.sh(GATED, "--pool", "pilots")
            wait_until(lambda: anyq.lines("starts"))
            slow = anyq.write("slow", "")
            forwarded = anyq.sh(NOTED, "--pool", "slurm", "--array", "1-2")
            wait_until((anyq.work / "stuck").exists)
            first.send_signal(signal.SIGSTOP)
            wait_until(lambda: anyq.log().count("serving") == 2)
            anyq.write("go", "")
            assert len(anyq.finish(forwarded, in_pilot)["attempts"]) == 1
            before = anyq.lines("submissions").count("one")
            slow.unlink()
            first.send_signal(signal.SIGCONT)
            assert first.wait(60) == 1
            wait_until(lambda: anyq.lines("submissions").count("one") > before)
            wait_until(lambda: not native_queue(slurm))
    assert (sorted(anyq.lines("ran")), len(anyq.lines("starts"))) == ([f"{forwarded}.1", f"{forwarded}.2"], 1)


def test_a_store_moves_to_postgresql_is_backed_up_there_and_comes_back(make_user, postgresql):
    anyq, url = make_user(None), databases.create(postgresql)
    config = anyq.home / "anyq.toml"
    config.write_text(LOCAL)
    job = anyq.sh(GATED, "--name", "žluť", "--key", "k")
    anyq.until_running(job)
    assert "set server.store" in anyq("server", "move-store", status=2).stderr
    config.write_text(databases.in_config(LOCAL, url))
    assert "needs a restart" in anyq("server", "reload", status=2).stderr
    assert "stop it before" in anyq("server", "move-store", status=1).stderr
    anyq("server", "stop")
    assert "anyq server move-store" in anyq("jobs", status=2).stderr
    assert "moved 1 job and 1 attempt" in anyq("server", "move-store").stdout
    anyq.write("go", "")
    assert (anyq.finish(job)["name"], anyq.sh(GATED, "--key", "k"), anyq.lines("starts")) == ("žluť", job, ["0"])
    assert "standby" in anyq("server", "status").stdout

    anyq("server", "backup", "backup.tgz")
    forgotten = anyq.sh("true")
    assert "any standby" in anyq("server", "restore", "backup.tgz", status=1).stderr
    anyq("server", "stop")
    assert anyq.json("server", "restore", "backup.tgz")["next_job"] == forgotten + 1
    assert databases.run(url, "SELECT id FROM jobs") == [(job,)]

    stranger = make_user(None)
    shutil.copy(config, stranger.home)
    assert "must share one folder" in stranger("jobs", status=2).stderr
    config.write_text(LOCAL)
    assert "the setting must stay" in anyq("jobs", status=2).stderr
    anyq("server", "restore", "backup.tgz")
    assert anyq.json("show", job)["state"] == "done"


def test_a_database_that_cannot_be_used_is_named_without_its_password(make_user, postgresql):
    anyq = make_user(None)
    url = databases.create(postgresql, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0").replace("@", ":hush@")
    for store, status, words in ((url, 2, "it needs UTF8"), (f"{url}x", 1, "does not exist")):
        (anyq.home / "anyq.toml").write_text(databases.in_config(LOCAL, store))
        said = anyq("server", "start", status=status).stderr
        assert words in said and "hush" not in said + anyq.log()
