"""Pools behind a real sshd, as another account that cannot read the submit folder."""

import contextlib
import ctypes
import os
import pwd
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from anyq.server.ssh import Ssh
from tests import testbed
from tests.python.programs import run_code
from tests.system.test_executor_pools import CALLS
from tests.system.user import kill, pilot_pool
from tests.testbed import wait_until

REMOTE = "tbuser3"
CLONE_NEWNET = 0x40000000


@pytest.fixture
def remote(make_user, sshd):
    """Makes a user whose only way to the given batch systems is ssh."""
    with contextlib.ExitStack() as stack:

        def make(*pools, sshd=sshd, **settings):
            anyq = make_user(None, sshd)
            anyq.work.chmod(0o700)
            anyq.there = stack.enter_context(testbed.shared_folder(REMOTE))
            (anyq.there / "meet").mkdir()
            (anyq.there / "meet").chmod(0o777)
            anyq.env["MEET"] = str(anyq.there / "meet")
            anyq.ssh_options, config = ["-F", sshd.env["TESTBED_SSH_CONFIG"]], ""
            for kind, bed in pools:
                # ANYQ_HOME only marks the processes there as this test's.
                exports = bed.env | {"PATH": f"{anyq.bin}:{bed.env['PATH']}", "ANYQ_HOME": anyq.env["ANYQ_HOME"]}
                setup = [f"export {name}={shlex.quote(value)}" for name, value in exports.items()]
                way = {"ssh": "cluster", "ssh_options": anyq.ssh_options, "folder": str(anyq.there)}
                config += pilot_pool(kind, **way | {"setup": setup, "relay_listen": "127.0.0.1"} | settings)
                stack.callback(empty, kind, bed)
            anyq.configure(config)
            stack.callback(cut, anyq)
            return anyq

        yield make


def queue_there(kind, bed):
    return bed.run(*{"slurm": ("squeue", "-h"), "htcondor": ("condor_q", "-allusers", "-af", "ClusterId")}[kind]).stdout


def empty(kind, bed):
    if not bed.folder.exists():
        return
    bed.run(*{"slurm": ("scancel", "-u", REMOTE), "htcondor": ("condor_rm", REMOTE)}[kind], root=True, check=False)
    wait_until(lambda: not queue_there(kind, bed))


def cut(anyq):
    """End the shared connection, and with it every session."""
    ssh = Ssh("", "cluster", anyq.ssh_options, str(anyq.home / "state"))
    kill(
        *(
            each.pid
            for each in psutil.process_iter(["cmdline"])
            if f"{ssh.socket_name} [mux]" in " ".join(each.info["cmdline"] or ())
        )
    )


def met(anyq, name):
    path = anyq.there / "meet" / name
    return path.read_text().split() if path.exists() else []


def sweep(anyq, count):
    anyq.write("common.txt", "shared\n")
    anyq.write(
        "task.sh",
        '#!/bin/sh\nuntil [ -e "$MEET/go" ]; do sleep 0.2; done\necho "$1" >> "$MEET/starts"\n'
        'read word < common.txt; echo "$word $1 $USER" > "result.$1"; echo "out $1"\n',
    )
    anyq.mkdir(anyq.work / "out")
    lines = ["executable = task.sh", "arguments = $(Process)", "getenv = true", "transfer_input_files = common.txt"]
    anyq.write("job.sub", "\n".join([*lines, "output = out/$(Process)", f"queue {count}\n"]))
    return anyq.submit("job.sub")


def check_sweep(anyq, job, count):
    attempts = anyq.finish(job)["attempts"]
    assert sorted(map(int, met(anyq, "starts"))) == list(range(count))
    for n in range(count):
        assert anyq.lines(f"result.{n}") + anyq.lines(f"out/{n}") == [f"shared {n} {REMOTE}", f"out {n}"]
    wait_until(lambda: not list(anyq.there.glob("*/*/work/*")))
    return attempts


def test_a_sweep_over_two_remote_pools_with_the_connection_cut(remote, slurm, htcondor):
    anyq = remote(("slurm", slurm), ("htcondor", htcondor), pilot_idle=5, pilot_cpus=4)
    for command, bed in (("sbatch", slurm), ("condor_submit", htcondor)):
        real = shutil.which(command, path=bed.env["PATH"])
        anyq.shim(command, f'echo {command} >> {anyq.env["MEET"]}/submissions; exec {real} "$@"')
    job = sweep(anyq, 5000)
    wait_until(lambda: all(pool["running"] for pool in anyq.json("pools")))
    (anyq.there / "meet/go").touch()
    wait_until(lambda: len(met(anyq, "starts")) > 1500)
    cut(anyq)
    assert {each["pool"] for each in check_sweep(anyq, job, 5000)} == {"slurm", "htcondor"}
    wait_until(lambda: not queue_there("slurm", slurm) and not queue_there("htcondor", htcondor))
    assert len(met(anyq, "submissions")) <= 20
    assert len(list(anyq.there.glob("*/slurm/cache/*"))) == 1


def test_an_agent_that_can_reach_only_the_relay(remote):
    """The whole cluster is in a network namespace with no way out. Only ssh's shared connection leads in."""
    testbed.require_namespaces()
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as beds:

        def inside(call, *arguments, **options):
            return thread.submit(call, *arguments, **options).result()

        assert inside(ctypes.CDLL(None).unshare, CLONE_NEWNET) == 0
        for command in (
            "link set lo up",
            "address add 127.0.0.2/8 dev lo",
        ):  # With one address, getaddrinfo finds none.
            inside(subprocess.run, ["/usr/sbin/ip", *command.split()], check=True)
        beds.callback(inside, (stack := contextlib.ExitStack()).close)
        slurm, sshd = (inside(stack.enter_context, testbed.started(name)) for name in ("slurm", "sshd"))
        anyq = remote(("slurm", slurm), sshd=sshd)
        anyq("server", "start")
        inside(anyq, "login", "slurm")
        (anyq.there / "meet/go").touch()
        job = sweep(anyq, 50)
        agent = wait_until(lambda: anyq.server()["agents"])[0]["pid"]
        assert os.readlink(f"/proc/{agent}/ns/net") != os.readlink(f"/proc/{anyq.server()['pid']}/ns/net")
        assert all(each["in_pilot"] for each in check_sweep(anyq, job, 50))
        assert run_code(anyq, CALLS).split() == ["slurm", str(pwd.getpwnam(REMOTE).pw_uid), "done", "logged"]


@pytest.mark.parametrize("mode", ["forward", "pilot"])
def test_staging_both_ways(remote, slurm, mode):
    anyq = remote(("slurm", slurm), mode=mode)
    for folder in ("data", "data/sub ž"):
        anyq.mkdir(anyq.work / folder)
    anyq.write("data/sub ž/a\nb", "deep\n")
    anyq.write("words", "from stdin\n")
    shutil.copy("/bin/dash", anyq.work / "program")
    code = "cat data/*/a*; mkdir -p made/x; echo 1 > made/x/y; echo 2 > unasked; echo oops >&2; exit 4"
    done = anyq("run", "--input", "data", "--fetch", "made", "--", "./program", "-c", code, status=4)
    assert (done.stdout, done.stderr, anyq.lines("made/x/y")) == ("deep\n", "oops\n", ["1"])
    assert not (anyq.work / "unasked").exists()
    anyq.write(
        "job.sub",
        "executable = program\narguments = \"-c 'cat > got; ls > listing'\"\ninput = words\n"
        'transfer_input_files = data/\ntransfer_output_remaps = "got = made/renamed"\nqueue\n',
    )
    anyq("run", "job.sub")
    assert (anyq.lines("made/renamed"), anyq.lines("listing")) == (
        ["from stdin"],
        ["got", "listing", "program", "sub ž"],
    )
    body = 'cd "$SLURM_SUBMIT_DIR"; mkdir new; echo 1 > new/r; for f in data/*/a*; do echo more >> "$f"; done'
    anyq.write("job", f"#!/bin/sh\n#SBATCH -t 1\n{body}\n")
    anyq("run", "--input", "data", "job")
    assert anyq.lines("new/r") + anyq.lines("data/sub ž/a\nb") == ["1", "deep", "more"]
    assert "did not write absent" in anyq("run", "--fetch", "absent", "--", "true", status=1).stderr
    job = anyq.submit("--hold", "--input", "words", "--", "true")
    (anyq.work / "words").unlink()
    anyq("release", job)
    assert "cannot send its input" in anyq.finish(job, status=1)["attempts"][0]["reason"]


def test_a_node_abroad_does_not_run_a_submit_file_that_has_changed(remote, slurm):
    anyq = remote(("slurm", slurm), mode="forward")
    text = "executable = /bin/true\nshould_transfer_files = yes\nhold = true\nqueue\n"
    anyq.write("kept.sub", text), anyq.write("edited.sub", text)
    anyq.write("my.dag", "JOB A none NOOP\nJOB B kept.sub\nJOB C edited.sub\nPARENT A CHILD B C\n")
    job = anyq.submit("my.dag")
    anyq.write("edited.sub", f"arguments = new\n{text}")
    anyq("release", job)
    assert anyq.finish(job, status=1)["dag"]["counts"] == {"done": 2, "failed": 1}
    assert "edited.sub has changed since" in anyq("why", job).stdout


def test_output_that_cannot_come_home_is_kept(remote, slurm):
    anyq = remote(("slurm", slurm))
    anyq.mkdir(anyq.work / "closed").chmod(0o500)
    said = anyq(
        "run", "--fetch", "closed/x", "--", "sh", "-c", "mkdir closed; echo precious > closed/x", status=1
    ).stderr
    (kept,) = anyq.there.glob("*/slurm/kept/*")
    assert str(kept) in said and (kept / "closed/x").read_text() == "precious\n"


def test_logs_follow_a_remote_task(remote, slurm):
    anyq = remote(("slurm", slurm))
    job = anyq.sh('echo first; until [ -e "$MEET/go" ]; do sleep 0.1; done; echo last; : > x', "--fetch", "x")
    with anyq.start("logs", "-f", job) as follower:
        assert follower.stdout.readline() == "first\n"
        (anyq.there / "meet/go").touch()
        assert follower.communicate() == ("last\n", "")
    assert anyq("logs", job).stdout == "first\nlast\n"


def test_a_job_without_staging_goes_only_where_its_folder_is(remote, slurm):
    anyq = remote(("slurm", slurm), mode="forward")
    assert "relies on its folder, which this pool does not share" in anyq("run", "--", "true", status=1).stderr
    done = anyq("run", "--", "sh", "-c", "pwd; echo $HOME $MINE", cwd=anyq.there / "meet", env={"MINE": "x"})
    assert done.stdout.split() == [str(anyq.there / "meet"), pwd.getpwnam(REMOTE).pw_dir, "x"]
    anyq.write("job", "#!/bin/bash\nmodule load gcc\n")
    plan = anyq.json("plan", "--fetch", "x", "job", env={"BASH_FUNC_module%%": "() { :; }"})
    assert "uses `module`" in plan["pools"][0]["reason"]
    assert [pool["ok"] for pool in anyq.json("check")["pools"]] == [True]


def test_a_login_that_needs_a_person_pauses_the_pool_and_loses_nothing(remote, slurm, sshd):
    anyq = remote(("slurm", slurm))
    job = sweep(anyq, 3)
    anyq.until_running(job, 3)
    keys = (sshd.folder / "authorized").read_text()
    try:
        (sshd.folder / "authorized").write_text("")
        cut(anyq)
        (anyq.there / "meet/go").touch()
        pool = wait_until(lambda: (found := anyq.json("pools")[0])["state"] == "paused" and found)
        assert "anyq login slurm" in pool["reason"]
        anyq("login", "slurm", status=1)
    finally:
        (sshd.folder / "authorized").write_text(keys)
    assert anyq.json("show", job)["counts"] == {"running": 3}
    anyq("login", "slurm")
    check_sweep(anyq, job, 3)
