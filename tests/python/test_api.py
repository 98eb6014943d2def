"""`import anyq`."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

import pytest

import anyq
from anyq.sdk import keywords, lending, records
from anyq.server import job_answers, lease_views, leases
from tests.python.programs import examples, run, run_code
from tests.system.user import GATED
from tests.testbed import wait_until

pytestmark = pytest.mark.usefixtures("user")


def test_the_package_is_light_until_it_is_used(user):
    code = "import sys, anyq; print(*sorted(name for name in sys.modules if name.startswith('anyq')))"
    assert run(user, "-c", code) == "anyq\n"
    assert all(getattr(anyq, name).__name__ == name for name in set(anyq.__all__) - {"Event"})
    with pytest.raises(AttributeError):
        anyq.nothing  # noqa: B018


def test_keywords_mean_what_the_options_do():
    stated = {"cpus": 2, "memory": "1G", "disk": 5, "time": timedelta(minutes=1.5), "cpu_time": 0.5, "gpus": "A100:1"}
    stated |= {"pool": ["a", "b"], "requires": ["x", "y"], "array": range(1, 10, 4), "name": "--hold", "nice": False}
    stated |= {"after": [anyq.Job(3), "4:ended"], "lease": anyq.Lease(2), "inputs": Path("in"), "rank": None}
    stated |= {"resources": {"Licence": 2}, "attributes": {"Mine": '"a=b"'}, "priority": -1, "hold": True}
    assert keywords.overrides(stated) == {
        "request": {"cpus": 2, "memory_mib": 1024, "disk_mib": 5, "time_s": 90, "cpu_time_s": 1}
        | {"gpus": 1, "gpu_type": "a100", "resources": {"licence": 2}},
        "pools": ["a", "b"],
        "requirements": "(x) && (y)",
        "array": "1-9:4",
        "name": "--hold",
        "after": [{"job": 3, "until": "done"}, {"job": 4, "until": "ended"}],
        "lease": 2,
        "inputs": ["in"],
        "attributes": {"Mine": '"a=b"'},
        "priority": -1,
        "hold": True,
    }


def test_every_option_of_submit_is_a_keyword():
    options = {each.option_strings[-1][2:] for each in keywords._parser()._actions if each.option_strings}
    assert {keywords._keyword(each) for each in options - {"help"}} == anyq.Options.__annotations__.keys() - {
        "cwd",
        "env",
    }


def test_records_have_only_fields_that_the_server_gives():
    namesakes = {
        name: getattr(job_answers, name) for name in ("Attempt", "Status", "Prospect", "JobEvent", "TaskEvent")
    }
    for name, answer in (namesakes | {"LeaseStatus": lease_views.Lease}).items():
        assert {each.name for each in fields(getattr(records, name))} <= answer.__annotations__.keys(), name
    assert lending.Machine.__annotations__.keys() <= leases.LeaseWishes.__annotations__.keys()


@pytest.mark.parametrize(
    ("command", "options", "kind", "words"),
    [
        ("echo hello", {}, TypeError, "give a list of words"),
        ([], {}, anyq.InputError, "no command"),
        (["true"], {"cpu": 2}, TypeError, "do you mean 'cpus'"),
        (["true"], {"memory": "lots"}, anyq.InputError, "^memory: 'lots' is not a size"),
        (["true"], {"cpu_time": "30"}, anyq.InputError, "^cpu_time: .* ambiguous"),
        (["true"], {"array": 10}, anyq.InputError, "give a range"),
        (["true"], {"array": range(0)}, anyq.InputError, "no indices"),
        (["true"], {"after": anyq.Job(1, 2)}, anyq.InputError, "only a whole job"),
        (["true"], {"cwd": "absent"}, anyq.InputError, "no folder"),
        (["true"], {"pool": "nowhere"}, anyq.InputError, "no pool 'nowhere'"),
    ],
)
def test_bad_input_is_named(command, options, kind, words):
    with pytest.raises(kind, match=words):
        anyq.submit(command, **options)


def test_a_command_with_its_folder_environment_and_output(user):
    folder = user.mkdir(user.work / "sub")
    code = r'pwd; printf "%s|%s\n" "$1" "$MINE"; printf "\377" >&2; exit 3'
    job = anyq.submit(["/bin/sh", "-c", code, "sh", "{job} $HOME"], cwd="sub", env={"MINE": "x"})
    assert (job.wait().state, job.status().exit_code) == ("failed", 3)
    assert (job.output(), job.output_bytes("stderr")) == (f"{folder}\n{{job}} $HOME|x\n", b"\xff")
    with pytest.raises(anyq.JobFailedError, match="exited with status 3") as raised:
        job.wait(check=True)
    assert pickle.loads(pickle.dumps(raised.value)).status.id == job.id
    assert job.retry() == 1 and job.wait().has_ended and len(job.attempts()) == 2
    with pytest.raises(anyq.NotFoundError):
        anyq.Job(10**9).status()


def test_a_job_file_is_planned_held_edited_and_released(user):
    user.write("job.sh", '#!/bin/sh\n#SBATCH --array=1-3 --mem=10M\necho "$1 $SLURM_ARRAY_TASK_ID"\n')
    plan = anyq.plan_file("job.sh", ["a"], cpus=2)
    assert (plan.format, plan.tasks, plan.request["cpus"], plan.argv[-1], plan.fits) == ("slurm", 3, 2, "a", True)
    assert "99" in anyq.plan(["true"], cpus=99).pools[0].reason
    job = anyq.submit_file(Path("job.sh"), ["a"], hold=True, name="a b&c=é")
    with pytest.raises(TimeoutError, match="still held"):
        job.wait(0.01)
    assert "held" in job.why()[0] and job.task(2).cancel() == 1
    job.edit(priority=4, throttle=1)
    assert [(each.id, each.priority) for each in anyq.jobs("held", name="a b&c=é")] == [(job.id, 4)]
    assert job.release() == 2 and job.wait().counts == {"done": 2, "cancelled": 1}
    assert (job.output(), job.task(3).output()) == ("a 1\na 3\n", "a 3\n")


def test_events_begin_with_the_call_and_tell_of_a_restart(user):
    changes = anyq.events()
    job = anyq.submit(["sh", "-c", GATED])
    assert next(each for each in changes if isinstance(each, anyq.TaskEvent) and each.job == job.id).state == "running"
    quick = anyq.submit(["true"])
    ends = anyq.as_completed([job, quick])
    assert next(ends) == quick
    user.kill_server()
    assert any(isinstance(each, anyq.Gap) for each in changes)
    Path("go").touch()
    assert list(ends) == [job]
    assert list(anyq.events(jobs=[job], timeout=0.01)) == []
    held = anyq.submit(["true"], hold=True)
    with pytest.raises(TimeoutError):
        list(anyq.as_completed([held], timeout=0.01))
    held.cancel()


def test_threads_share_it_and_an_interrupted_wait_spoils_nothing():
    umask = os.umask(0o027)
    try:
        with ThreadPoolExecutor(8) as threads:
            jobs = list(threads.map(lambda n: anyq.submit(["echo", str(n)]), range(24)))
            assert list(threads.map(lambda job: job.wait() and job.output(), jobs)) == [f"{n}\n" for n in range(24)]
    finally:
        assert os.umask(umask) == 0o027
    held = anyq.submit(["true"], hold=True)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            anyq.submit(["sh", "-c", f"sleep 0.2; kill -USR1 {os.getpid()}"]) and held.wait()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert jobs[0].status().id == jobs[0].id and held.cancel() == 1
    wait_until(lambda: not any(anyq.jobs("running")))


def test_the_manual_s_examples(user):
    user.write("job.sh", "#!/bin/sh\n#SBATCH --time=5\ntrue\n")
    blocks = [each for each in examples("python.md") if "anyq.lease(" not in each]
    printed = run_code(user, "\n".join(blocks)).splitlines()
    promised = [
        line.rpartition("  # prints ")[2] for each in blocks for line in each.splitlines() if "# prints" in line
    ]
    assert printed == promised and len(promised) > 4


def test_each_of_many_commands_is_a_job_like_one_submitted_alone():
    commands = [["echo", "{a}"], ["echo", "b"], ["sh", "-c", "echo c"], ["sh", "-c", "echo d"], ["printf", "e"]]
    jobs = anyq.submit_each(commands, key="each", time="1m")
    assert [status.name for status in anyq.wait(jobs, check=True)] == ["echo", "echo", "sh", "sh", "printf"]
    assert [job.output() for job in jobs] == ["{a}\n", "b\n", "c\n", "d\n", "e"]
    assert anyq.submit_each(commands, key="each", time="1m") == jobs and anyq.submit_each([]) == []
    commands += [["sh", "-c", "echo f"], ["sh", "-c", "module load x"]]
    lots = keywords.command_lots(commands, {})
    assert [len(lot.commands) for lot in lots] == [2, 2, 1, 1, 1] and lots[-1].spec["software"] == ["module"]
    with pytest.raises(anyq.InputError, match="no command"):
        anyq.submit_each([["true"], []])
