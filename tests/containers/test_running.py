"""Tasks in real containers, on a real agent."""

import os
import pwd
import signal
from pathlib import Path

import psutil
import pytest

from tests.agent.rig import READY, UNTIL_RELEASED, WAITS, state

AWKWARD = "a 'b' \"c\" $(touch hit) `d` \\ é #,="


def workers(node, attempt):
    return [each for each in node.processes(attempt) if _name(each) == "sh"]


def _name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


def test_a_task_runs_in_the_image_as_its_user_with_its_folder_and_streams(node):
    node.write("in", "given\n")
    hidden = node.write("../hidden", "")
    script = f"cat /etc/image -; id -u; pwd; touch made $HOME/own; ! test -e {hidden}; echo $?; echo said >&2; exit 7"
    out = node.output_of(script, status=7, command={"stdin": "in"}, umask=0o027)
    uid = pwd.getpwnam(node.store.user).pw_uid
    assert out.split() == ["tiny", "given", str(uid), str(node.folder), "0"]
    assert node.read("err") == "said\n"
    made = (node.folder / "made").stat()
    assert (made.st_uid, made.st_mode & 0o777) == (uid, 0o640)
    node.assert_nothing_left(1)


def test_variables_and_arguments_arrive_as_they_are_and_the_hosts_stay_out(node):
    environment = {"A": AWKWARD, "B": " two\nlines", "LD_LIBRARY_PATH": "/host", "CONTAINERS_CONF": "/absent"}
    script = 'printf "%s|" "$A" "$B" "$0" "$1" "$LD_LIBRARY_PATH$CONTAINERS_CONF" "$MY_PATH" "$ANYQ_TASK_ID"'
    command = {"argv": ["sh", "-c", script, "--rm", AWKWARD], "env": {"MY_PATH": "stated"}}
    out = node.output_of(environment=environment | {"PATH": "/absent"}, command=command).replace(
        "/.singularity.d/libs", ""
    )
    assert out.split("|") == [AWKWARD, environment["B"], "--rm", AWKWARD, "", "stated", "1", ""]


def test_a_folders_name_adds_no_mount(node):
    folder = node.write('a:b,"c",target=d e/file', "found").parent
    assert node.output_of("cat file", command={"cwd": str(folder), "stdout": "../out", "stderr": "../err"}) == "found"


def test_scripts_and_staged_files_come_along(node):
    program = node.write("../elsewhere/tool", "#!/bin/sh\necho program\n")
    assert (
        node.output_of(command={"argv": [str(program)]}, executables={str(program): program.read_text()}) == "program\n"
    )
    node.write("data", "staged\n")
    command = {"argv": ["/bin/sh", "{script}"], "staging": {"inputs": ["data"]}}
    node.output_of(command=command, script_text="cat data /etc/image > result")
    assert node.read("result") == "staged\ntiny\n"


def test_a_renewed_credential_is_seen_and_no_value_is_on_a_command_line(node):
    ticket = node.write("../secrets/ticket", "old")
    script = WAITS + '; cat "${KRB5CCNAME#FILE:}"'
    node.run(1, script, variables={"KRB5CCNAME": f"FILE:{ticket}"}, environment={"KEY": "sesame"})
    assert not [each for each in psutil.Process(node.agent.pid).children(True) if "sesame" in _command_line(each)]
    node.write("../secrets/next", "new").replace(ticket)
    node.release(1)
    assert (node.outcome_of(1), node.read("out")) == ("exited", "new")


def _command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def test_it_stays_beneath_the_cgroups_of_its_runtime(node):
    node.run(1)

    def cgroups(process):
        lines = Path(f"/proc/{process.pid}/cgroup").read_text().splitlines()
        return [Path(line.split(":", 2)[2]) for line in lines]

    (spawner,) = [each for each in psutil.Process(node.agent.pid).children() if each.children()]
    client = min(spawner.children(), key=lambda each: (each.create_time(), each.pid))
    inside = min(workers(node, 1), key=lambda each: each.pid)
    assert all(inner.is_relative_to(outer) for inner, outer in zip(cgroups(inside), cgroups(client), strict=True))
    node.release(1)
    node.end_of(1)


@pytest.mark.parametrize("outcome", ["cancelled", "timed out"])
def test_an_ending_reaches_the_processes_inside(node, outcome):
    script = f"trap 'echo heard; exit 3' TERM; setsid sleep 300 & {WAITS}"
    node.run(1, script, **({"time_s": 3} if outcome == "timed out" else {}))
    if outcome == "cancelled":
        node.send(kill=[1])
    assert (node.outcome_of(1), node.end_of(1)[4], node.read("out")) == (outcome, 3, "heard\n")
    node.assert_nothing_left(1)


def test_a_notice_of_eviction_is_heard_once_and_what_stays_is_removed(node):
    node.run(1, f"trap 'echo heard' USR2; trap '' TERM; {WAITS}")
    node.send(evict=[[1, int(signal.SIGUSR2), 1]])
    assert (node.outcome_of(1), node.read("out")) == ("evicted", "heard\n")
    node.assert_nothing_left(1)


def test_suspension_stops_the_processes_inside(node):
    node.run(1, f"{READY}; while ! [ -e go.1 ]; do :; done; echo ended")
    (worker,) = workers(node, 1)
    node.suspend(1)
    assert state(worker) in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)  # The latter is how a frozen one shows.
    node.release(1)  # So that it ends at the moment when it is woken.
    node.send(resume=[1])
    assert (node.end_of(1)[4], node.read("out")) == (0, "ended\n")


def test_rootless_tasks_overlap_though_each_takes_podmans_helper_with_it(make_node):
    node = make_node("podman")
    node.store.podman("system", "migrate")  # Ends the helper, so that the first task starts one.
    node.run(1)
    node.run(2, shape="other", command={"stdout": "second"}, script=WAITS + "; cat /etc/image")
    node.release(1)
    assert node.end_of(1)[4] == 0
    node.assign([3, 4], "true", shape="more", slots=2)
    assert [node.end_of(each)[4] for each in (3, 4)] == [0, 0]
    node.release(2)
    assert (node.end_of(2)[4], node.read("second")) == (0, "tiny\n")
    assert not [each for each in psutil.Process(node.agent.pid).children(True) if _name(each) == "catatonit"]
    node.assert_nothing_left(2)


def test_the_entry_point_is_used_only_when_asked_for(make_node):
    node = make_node("podman")
    node.image = "docker://localhost/entered"
    assert node.output_of(command={"argv": ["echo", "direct"]}) == "direct\n"
    assert node.output_of(command={"argv": ["given"], "via_entrypoint": True}) == "entered given\n"
    assert node.output_of(command={"argv": [""]}) == "entered alone\n"


def test_a_staged_image_file_is_run_from_its_copy(make_node, images):
    node = make_node("apptainer")
    (node.folder / "own.sif").write_bytes((images / "tiny.sif").read_bytes())
    command = {"staging": {"inputs": ["own.sif"]}}
    assert node.output_of("cat /etc/image", container="/only/at/home/own.sif", command=command) == "tiny\n"
    node.assert_nothing_left(1)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"container": "/absent.sif"}, "/absent.sif: No such file"),
        ({"runtimes": []}, "needs a runtime"),
        ({"command": {"cwd": "/", "stdout": os.devnull, "stderr": os.devnull}}, "cannot have / as its folder"),
    ],
)
def test_what_cannot_start_is_explained(make_node, recipe, cause):
    node = make_node("apptainer")
    node.assign([1], UNTIL_RELEASED, **recipe)
    assert node.outcome_of(1) == "broken"
    assert cause in node.end_of(1)[6]
    node.assert_nothing_left(1)


def test_a_jobs_variable_never_steers_the_runtime(make_node):
    node = make_node("podman")
    node.assign([1], "true", command={"env": {"LD_PRELOAD": "own.so\n"}})
    assert "LD_PRELOAD must be one line" in node.end_of(1)[6]


def test_an_images_name_is_never_an_option(node):
    node.assign([1], "echo ran", container="--help")
    assert node.end_of(1)[4] in (125, 255)
    assert not node.read("out")
