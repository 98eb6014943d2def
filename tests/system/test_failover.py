"""Two hosts with one store in PostgreSQL."""

import contextlib
import shutil
import signal
import subprocess
from collections import Counter

import pytest

from tests import databases, testbed
from tests.system.conftest import native_queue
from tests.system.pair import NOTED, Pair, on_host
from tests.system.user import GATED, LOCAL, batch_pool, pilot_pool, running
from tests.testbed import wait_until

TAKE_OVER_S = 10


@pytest.fixture
def pair(postgresql, sudo):
    with contextlib.ExitStack() as stack:
        yield (site := Pair(stack, postgresql))
        assert "Traceback" not in site.server.log()


def test_no_task_is_lost_or_run_twice_when_the_server_dies_or_freezes_or_the_database_restarts(pair, postgresql):
    def survives(fault, active, standby):
        outage = pair.under_load(fault, active, standby)
        assert outage.accepted_s - outage.crowded_s < TAKE_OVER_S, outage

    def restart_database():
        for verb in ("stop", "start"):
            subprocess.run([testbed.ROOT / "testbed/postgresql", verb, postgresql.folder], check=True)

    survives(pair.servers["one"].kill, "one", "two")
    pair.start_on("one")
    survives(lambda: pair.servers["two"].send_signal(signal.SIGSTOP), "two", "one")
    pair.servers["two"].send_signal(signal.SIGCONT)
    assert pair.servers["two"].wait(60) == 1 and "another server has taken over" in pair.server.log()
    pair.start_on("two")
    pair.under_load(restart_database, "one", "two")
    assert (pair.status()["host"], pair.servers["one"].poll()) == ("one", None)

    pair.servers["two"].send_signal(signal.SIGHUP)  # As `systemctl reload` does.
    on_standby = {"ANYQ_SERVER": f"{pair.socket}.two"}
    assert pair.bo.json("server", "status", env=on_standby).items() >= {"host": "one", "user": pair.bo.account}.items()
    assert "only an administrator" in pair.bo("server", "reload", env=on_standby, status=1).stderr

    survives(pair.servers["one"].terminate, "one", "two")
    assert pair.servers["one"].wait(60) == 0
    assert Counter(pair.ana.lines("ran")) == Counter(pair.expected)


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
