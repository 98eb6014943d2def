"""The systemd units. Their commands and signals are played here, since tests have no systemd to run under."""

import configparser
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests import testbed
from tests.system.user import AGENTS, ANYQ, GATED, LOCAL, running
from tests.testbed import ROOT, wait_until

UNITS = ROOT / "packaging" / "systemd"


class Service:
    """A unit, with /etc and /var moved beneath `root`."""

    def __init__(self, name, root):
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string((UNITS / name).read_text().replace("/etc", f"{root}/etc").replace("/var", f"{root}/var"))
        self.settings = unit["Service"]
        self.env = dict(each.split("=") for each in self.settings.get("Environment", "").split())

    def argv(self, key, **variables):
        name, *words = shlex.split(self.settings[key])
        words = [variables.get(word[1:]) if word.startswith("$") else word for word in words]
        return [{"anyq": ANYQ, "python3": sys.executable}.get(name, name), *filter(None, words)]

    def stop(self, process):
        assert self.settings["KillMode"] == "process"
        process.send_signal(signal.Signals[self.settings.get("KillSignal", "SIGTERM")])
        return process.wait(30)


def test_systemd_accepts_the_units(tmp_path):
    testbed.require_programs("systemd-analyze")
    for unit in UNITS.iterdir():  # It checks that each program is installed.
        (tmp_path / unit.name).write_text(unit.read_text().replace("ExecStart=anyq", f"ExecStart={ANYQ}"))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if "anyq" in line]) == (0, [])


def test_the_servers_unit_starts_reloads_and_restarts_without_stopping_work(make_user):
    testbed.require_programs("kill")
    anyq = make_user(None)
    service, config = Service("anyq.service", anyq.root), anyq.root / "etc/anyq/anyq.toml"
    assert service.settings["User"] == "anyq"
    config.parent.mkdir(parents=True)
    config.write_text(LOCAL)
    state = anyq.root / "var/lib" / service.settings["StateDirectory"]
    env = {name: value for name, value in anyq.env.items() if name != "ANYQ_HOME"} | service.env

    def start():
        process = subprocess.Popen(service.argv("ExecStart"), env=env, cwd="/", stderr=subprocess.PIPE, text=True)
        assert any("serving" in line for line in process.stderr)
        return running(process)

    (anyq.home / "state").symlink_to(state)
    with start() as server:
        assert (anyq.server()["pid"], anyq.server()["config"]) == (server.pid, str(config))
        job = anyq.sh(GATED)
        anyq.until_running(job)
        config.write_text(LOCAL + LOCAL.replace("here", "more"))
        subprocess.run(service.argv("ExecReload", MAINPID=str(server.pid)), check=True)
        wait_until(lambda: len(anyq.json("pools")) == 2)
        assert service.stop(server) == 0
    with start() as server:
        anyq.write("go", "")
        anyq.finish(job)
        assert service.stop(server) == 0
    assert anyq.lines("starts") == ["0"]

    config.write_text("[upkeep]\nlog_format = 'xml'\n")
    refused = subprocess.run(service.argv("ExecStart"), env=env, capture_output=True, text=True)
    assert str(refused.returncode) == service.settings["RestartPreventExitStatus"]
    assert "upkeep.log_format" in refused.stderr


def test_a_restart_of_the_agents_unit_ends_no_task(make_user):
    anyq = make_user(AGENTS)
    service = Service("anyq-agent.service", anyq.root)
    file = Path(anyq.root, "etc/anyq/agent.pyz")
    file.parent.mkdir(parents=True)
    anyq("token", file)

    def start():
        return running(subprocess.Popen(service.argv("ExecStart"), env=anyq.env, cwd="/", stderr=subprocess.DEVNULL))

    with start() as agent:
        wait_until(lambda: anyq.json("nodes"))
        job = anyq.sh(GATED)
        anyq.until_running(job)
        assert signal.Signals(-service.stop(agent)).name == service.settings["SuccessExitStatus"]
    with start():
        anyq.write("go", "")
        assert len(anyq.finish(job)["attempts"]) == 1
    assert anyq.lines("starts") == anyq.lines("ends") == ["0"]
