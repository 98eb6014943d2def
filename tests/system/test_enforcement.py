"""Users, limits and scavenging, as they show in commands."""

import pwd
import shutil
import subprocess
import sys

from tests import testbed
from tests.system.service import ANA, BO, owner_of
from tests.system.user import AGENTS, ANYQ, GATED, LOCAL, User, agent, running
from tests.testbed import wait_until

SCAVENGE = "scavenge = {{ max_pressure = 100, suspend_after = 0, resume_after = 0, {} }}\n"
EATS = (sys.executable, "-S", "-c", "import time; data = b'x' * (200 << 20); time.sleep(0.5)")


def test_memory_is_soft_for_one_user_unless_configured(anyq):
    (attempt,) = anyq.finish(anyq.submit("--memory", "50M", "--", *EATS))["attempts"]
    assert (attempt["peak_memory_mib"] >= 200, attempt["cpu_s"] > 0) == (True, True)
    anyq.configure(LOCAL + 'memory_limit = "hard"\n')
    anyq("server", "reload")
    wait_until(lambda: {"hard memory", "sampled memory"} & set(anyq.json("nodes")[0]["enforced"]))
    assert "its limit 50 MiB" in anyq("run", "--memory", "50M", "--", *EATS, status=None).stderr


def test_a_scavenger_gives_way_to_a_busy_host(make_user):
    anyq = make_user(AGENTS + SCAVENGE.format("max_load = 1"))

    def turn(settings):
        anyq.configure(AGENTS + SCAVENGE.format(settings))
        anyq("server", "reload")

    with agent(anyq, "disks"), running(subprocess.Popen(["sh", "-c", "while :; do :; done"])):
        anyq.until_running(job := anyq.sh(GATED))
        assert not anyq.json("plan", "--whole-node", "--", "true")["pools"][0]["fits"]
        turn("max_load = 0.001")
        anyq.until_state(job, "suspended")
        assert "its host is busy: its own work takes" in anyq("why", job).stdout
        assert "its own work takes" in anyq.json("nodes")[0]["host_busy"]
        anyq.kill_server()
        wait_until(lambda: any(each["host_busy"] for each in anyq.json("nodes")))
        assert anyq.json("show", job)["state"] == "suspended"
        turn("max_load = 1")
        anyq.until_state(job, "running")
        turn("max_load = 0.001, evict_after = 1")
        anyq.until_state(job, "queued")
        assert anyq.json("pools")[0]["reason"].startswith("busy: disks (its own work takes")
        anyq.write("go", "")
        turn("max_load = 1")
        first, second = anyq.finish(job)["attempts"]
        assert (first["state"], "its host is busy" in first["reason"], second["state"]) == ("evicted", True, "exited")
        assert anyq.json("pools")[0]["free_cpus"] == 2


def test_the_agents_own_option_and_insisting_on_containers(make_user):
    anyq = make_user(AGENTS)
    with agent(anyq, "disks", "--scavenge"):
        wait_until(lambda: any("scavenging" in each["enforced"] for each in anyq.json("nodes")))
        anyq.configure(AGENTS + "scavenge = { containers_only = true }\n")
        anyq("server", "reload")
        wait_until(lambda: "ContainerImage" in (anyq.json("plan", "--", "true")["pools"][0]["reason"] or ""))


def test_on_a_shared_server_only_roots_agent_serves_everybody(make_service):
    service = make_service().start()
    service.add_agent("--name", "anas", "--folder", service.ana.work / "agent", by=service.ana)
    assert service.ana("run", "--", "id", "-un").stdout == f"{ANA}\n"
    assert "Owner" in service.bo.json("plan", "--", "true")["pools"][0]["reason"]
    service.add_agent("--name", "roots")
    assert service.bo("run", "--", "id", "-un").stdout == f"{BO}\n"
    assert "ran out of memory" in service.bo("run", "--memory", "50M", "--", *EATS, status=None).stderr


def test_roots_agent_stages_the_files_of_a_personal_server():
    with testbed.shared_folder(ANA) as folder:
        anyq = User(folder, AGENTS, account=ANA)
        try:
            anyq("token", "lab.pyz")
            (hidden,) = (anyq.home / "state").glob("agent-*.pyz")
            hidden.rename(hidden.with_suffix(".hidden"))  # So that the agent takes itself to be on another machine.
            command = [ANYQ, "agent", anyq.work / "lab.pyz", "--folder", folder / "far"]
            with running(subprocess.Popen(command, stderr=subprocess.DEVNULL)) as process:
                anyq.write("in", "data\n")
                done = anyq("run", "--input", "in", "--", "sh", "-c", "cp in out; id -un; echo $HOME; pwd")
                process.terminate()
                process.wait()
            user, home, workdir = done.stdout.split()
            assert workdir.startswith("/var/tmp/anyq-depot-")
            shutil.rmtree(workdir.partition("/work/")[0])
            assert (user, home) == (ANA, pwd.getpwnam(ANA).pw_dir)
            assert (anyq.lines("out"), owner_of(anyq.work / "out")) == (["data"], ANA)
        finally:
            anyq.leave()
