"""Two users of one server, on every kind of pool."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from anyq.agent import dial, facts, service
from tests.system.service import ANA, BO, DEPUTY, FARM, SERVER, owner_of, uid_of
from tests.system.user import GATED, LOCAL, batch_pool, pilot_pool
from tests.testbed import wait_until

POOLS = [("agents", None), ("local", None), ("gridengine", "forward")]
POOLS += [(kind, mode) for kind in ("slurm", "htcondor") for mode in ("forward", "pilot")]


@pytest.fixture(params=POOLS, ids=lambda each: "-".join(filter(None, each)))
def site(request, make_service):
    kind, mode = request.param
    if mode:
        return make_service(pilot_pool(kind, mode=mode), request.getfixturevalue(kind)).start()
    site = make_service(FARM if kind == "agents" else LOCAL).start()
    site.add_agent()
    return site


def test_jobs_run_as_their_owners_and_reach_nothing_of_anothers(site):
    secret = site.bo.write("secret", "bo's\n", 0o600)
    shutil.chown(secret, BO)
    (site.ana.work / "link").symlink_to(secret)
    jobs = {person: person.sh("id -u; touch made") for person in (site.ana, site.bo)}
    through_a_link = site.ana.sh("echo overwritten", "--output", "link")
    copied_in = site.ana.sh("cat link", "--input", "link")
    for person, job in jobs.items():
        (attempt,) = person.finish(job)["attempts"]
        assert person("logs", job).stdout.split() == [str(uid_of(person.account))]
        assert owner_of(person.work / "made") == owner_of(attempt["stdout"]) == person.account
        assert Path(attempt["stdout"]).parent.stat().st_mode & 0o077 == 0
    for job in (through_a_link, copied_in):
        assert "Permission denied" in site.ana.finish(job, status=1)["attempts"][0]["reason"]
    assert secret.read_text() == "bo's\n"


def test_jobs_are_submitted_and_cancelled_as_their_owners_with_one_survey_and_outlive_the_server(make_service, slurm):
    site = make_service(batch_pool("slurm"), slurm)
    site.server.shim("squeue", 'echo "$@" >> "$work/queries"; exec $real "$@"')
    site.start()
    first, second = site.ana.sh(GATED), site.bo.sh(GATED)
    site.ana.until_running(first), site.bo.until_running(second)
    assert sorted(slurm.run("squeue", "-h", "-o", "%u").stdout.split()) == [ANA, BO]
    assert site.server.lines("queries") and not any("--user" in line for line in site.server.lines("queries"))
    site.server.kill_server()
    site.ana.write("go", "")
    site.server("server", "start")
    site.root("cancel", second)
    assert (site.ana.finish(first)["state"], site.bo.finish(second, status=1)["state"]) == ("done", "cancelled")
    assert (len(site.ana.lines("starts")), site.bo.lines("ends")) == (1, [])


def test_a_forged_tag_or_result_says_nothing_of_anothers_job(make_service, slurm):
    site = make_service(batch_pool("slurm"), slurm).start()
    victim, own = site.bo.sh(GATED), site.ana.sh(GATED)
    (theirs,), (ours,) = site.bo.until_running(victim)["attempts"], site.ana.until_running(own)["attempts"]
    tag = slurm.run("squeue", "-h", "-j", theirs["native_id"], "-o", "%k").stdout.strip()
    slurm.run("sbatch", "--wait", f"--comment={tag}", "-o", "/dev/null", "--wrap", "true")
    result = Path(f"~{ANA}/.anyq/{site.instance}/slurm/results/{ours['attempt']}").expanduser()
    for attempt, nonsense in ((theirs, [1, 2, 0]), (ours, [0, 1e300, 2**70, None, "\ud800"])):
        result.with_suffix(".new").write_text(json.dumps([attempt["attempt"], "exited", *nonsense]))
        result.with_suffix(".new").replace(result)
        site.ana("run", "--", "true")
    assert site.ana.finish(own, status=1)["attempts"][0]["exit_code"] == 255
    assert site.bo.json("show", victim)["attempts"] == [theirs]


def test_a_user_who_stops_their_deputy_delays_nobody_else(make_service, slurm):
    site = make_service(batch_pool("slurm"), slurm).start()
    site.ana.until_running(job := site.ana.sh(GATED))
    below = psutil.Process(site.server.server()["pid"]).children(recursive=True)
    deputies = [each for each in below if each.username() == ANA]
    assert deputies
    try:
        for each in deputies:
            each.send_signal(signal.SIGSTOP)
        assert site.bo("run", "--", "sh", "-c", "kill -KILL $$", status=137)  # Its end needs a survey.
    finally:
        for each in deputies:
            for process in (each, each.parent()):  # sudo stops with its command.
                process.send_signal(signal.SIGCONT)
    site.ana.write("go", "")
    site.ana.finish(job)


def test_a_user_whom_the_rule_does_not_cover_is_told(make_service, slurm):
    site = make_service(batch_pool("slurm", deputy="/bin/sh"), slurm).start()
    assert f"cannot act as {ANA}: sudo: a password is required" in site.ana("run", "--", "true", status=1).stderr


def test_a_pilots_secret_gets_nothing_of_another_users(make_service, slurm):
    site = make_service(pilot_pool("slurm"), slurm).start()
    site.ana("lease", "create", "--cpus", 4, "--time", "10m")
    (first,) = site.ana.finish(site.ana.sh("true", "--lease", 1))["attempts"]
    (order,) = Path(f"~{ANA}/.anyq/{site.instance}/slurm/orders").expanduser().iterdir()
    credentials = json.loads(order.read_text())["pilot"]["credentials"]
    addresses = json.loads((order.parents[1] / "server/addresses").read_text())

    def answer(who, node):
        hello = {"protocol": service.PROTOCOL, "instance": site.instance, "pool": "slurm", "node": node, "pid": 1}
        hello |= {"facts": facts.describe(), "sequence": 1, "holdings": {"booted_at": 0}}
        with dial.from_afar(credentials | {"addresses": addresses, "who": who}) as connection:
            connection.sendall(json.dumps(hello).encode() + b"\n")
            return json.loads(connection.makefile().readline()).get("refused")

    number = int(order.name)
    assert answer(f"pilot:slurm:{number + 1}", f"x#{number + 1}") == answer("client", "x") == "its secret is wrong"
    assert answer(credentials["who"], f"x#{number + 1}") == "its pilot is over"
    assert answer(credentials["who"], f"x#{number}") == "its pilot has all its nodes already"
    assert site.bo.finish(site.bo.sh("true"))["attempts"][0]["native_id"] != first["native_id"]


def test_an_agent_that_root_has_not_started_serves_only_its_own_user(make_service):
    site = make_service().start()
    site.add_agent(by=site.ana)
    assert site.ana("run", "--", "id", "-un").stdout == f"{ANA}\n"
    assert not site.bo.json("plan", "--", "true")["pools"][0]["fits"]


@pytest.mark.parametrize("mode", ["forward", "pilot"])
def test_files_go_to_and_from_a_remote_pool_as_their_owner(make_service, slurm, sshd, mode):
    site = make_service("", sshd)
    shutil.chown(shutil.copy(sshd.folder / "user", key := site.server.work / "key"), SERVER)
    (there := site.folder / "there").mkdir()
    there.chmod(0o1777)
    way = {
        "ssh": "cluster",
        "ssh_options": ["-F", sshd.env["TESTBED_SSH_CONFIG"], "-i", str(key)],
    }
    exports = slurm.env | {"ANYQ_HOME": site.server.env["ANYQ_HOME"]}
    way |= {"setup": [f"export {name}={shlex.quote(value)}" for name, value in exports.items()], "deputy": DEPUTY}
    site.configure(pilot_pool("slurm", mode=mode, folder=f"{there}/{{user}}", relay_listen="127.0.0.1", **way))
    site.start()
    shutil.chown(secret := site.bo.write("secret", "bo's\n", 0o600), BO)
    site.server.write("secret", "the server's\n", 0o600), shutil.chown(site.server.work / "secret", SERVER)
    for person in (site.ana, site.bo):
        person.write("in", f"{person.account}\n")
        done = person("run", "--input", "in", "--", "sh", "-c", "cp in out; id -un; pwd")
        assert done.stdout.startswith(f"{person.account}\n{there}/{person.account}/")
        assert (person.lines("out"), owner_of(person.work / "out")) == ([person.account], person.account)
    for path in (secret, site.server.work / "secret"):
        assert "Permission denied" in site.ana("run", "--input", path, "--", "cat", "secret", status=1).stderr
    site.ana("run", "--input", "in", "--output", site.server.work / "secret", "--", "echo", "x", status=1)
    assert site.server.lines("secret") == ["the server's"]
    wait_until(lambda: not os.listdir(next(there.glob(f"{BO}/*/slurm/work"))))
