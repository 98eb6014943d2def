import asyncio
import os
import pwd
import shutil
import time

import psutil
import pytest
import uvloop

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.registry import detect
from anyq.pools.runner import Completed, LocalRunner
from tests.pools.harness import CannedRunner
from tests.testbed import USER, require_namespaces, wait_until

PATH = {"PATH": "/usr/bin:/bin"}
HANG = 'sleep 100 & echo $! >"$0.new"; mv "$0.new" "$0"; wait'


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def variables(run, runner):
    return dict(entry.split("=", 1) for entry in run(runner.run(["env", "-0"])).stdout.split("\0") if entry)


def test_arguments_streams_and_status_pass_through(run):
    text = "é\n" * 200_000
    argv = ["sh", "-c", 'cat; printf %s "$0" >&2; exit 3', "$(x); 'a b'"]
    assert run(LocalRunner().run(argv, stdin=text)) == Completed(3, text, "$(x); 'a b'")


def test_a_missing_command_is_no_answer(run):
    with pytest.raises(PoolUnreachable, match="cannot run anyq-no-such-command"):
        run(LocalRunner().run(["anyq-no-such-command"]))


def test_a_command_that_hangs_is_killed_with_its_children(run, tmp_path):
    with pytest.raises(PoolUnreachable, match="did not answer within 1 s"):
        run(LocalRunner(timeout_s=1).run(["sh", "-c", HANG, str(tmp_path / "pid")]))
    assert wait_until(lambda: has_ended(tmp_path / "pid"), 10)


def test_cancellation_kills_them_too(run, tmp_path):
    async def cancel():
        call = asyncio.create_task(LocalRunner().run(["sh", "-c", HANG, str(tmp_path / "pid")]))
        await asyncio.to_thread(wait_until, (tmp_path / "pid").exists)
        call.cancel()
        await call

    with pytest.raises(asyncio.CancelledError):
        run(cancel())
    assert wait_until(lambda: has_ended(tmp_path / "pid"), 10)


def test_variables_that_would_change_a_client_or_a_job_are_scrubbed(run):
    kept = dict.fromkeys(["SLURM_CONF", "SLURM_JWT", "CONDOR_CONFIG", "_CONDOR_SCHEDD_HOST", "OTHER"], "x") | PATH
    scrubbed = ["SBATCH_PARTITION", "SQUEUE_STATES", "SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "_CONDOR_JOB_AD"]
    assert variables(run, LocalRunner(kept | dict.fromkeys(scrubbed, "x"))) == kept


@pytest.mark.skipif(os.geteuid() != 0 or USER not in [entry.pw_name for entry in pwd.getpwall()], reason="needs root")
def test_root_acts_for_another_account_without_its_own_secrets(run, monkeypatch):
    monkeypatch.setenv("SECRET", "x")
    runner = LocalRunner(account=USER)
    assert run(runner.run(["id"])).stdout == run(LocalRunner().run(["id", USER])).stdout
    assert (runner.user, variables(run, runner)["HOME"]) == (USER, pwd.getpwnam(USER).pw_dir)
    assert "SECRET" not in variables(run, runner)


def test_an_account_that_cannot_be_acted_for_is_no_answer(run):
    with pytest.raises(PoolUnreachable, match="anyq-nobody"):
        run(LocalRunner(account="anyq-nobody").run(["true"]))


def test_nothing_is_detected_without_client_commands(tmp_path):
    assert asyncio.run(detect(LocalRunner({"PATH": str(tmp_path)}))) == []


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("sbatch") or os.path.exists("/etc/slurm/slurm.conf"),
    reason="needs root, and Slurm's clients without a configuration",
)
def test_client_commands_alone_do_not_count():
    require_namespaces()

    class Offline(LocalRunner):
        """Without a configuration, Slurm's clients ask the DNS for one."""

        async def run(self, argv, **options):
            return await super().run(["unshare", "--net", *argv], **options)

    began = time.monotonic()
    assert asyncio.run(detect(Offline(PATH))) == []
    assert time.monotonic() - began < 1


def test_an_empty_htcondor_configuration_does_not_count(htcondor_site):
    runner = LocalRunner({"PATH": htcondor_site.env["PATH"].split(":")[0], "CONDOR_CONFIG": os.devnull})
    assert asyncio.run(detect(runner)) == []


def test_a_configless_slurm_counts_while_its_controller_is_down():
    failure = Completed(1, "", "scontrol: error: _establish_config_source: failed to fetch config\n")
    assert asyncio.run(detect(CannedRunner({"": failure}))) == ["slurm"]
