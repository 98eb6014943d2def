"""The `anyq` command with containers, as a user types it."""

import shutil

import pytest

from tests import testbed
from tests.containers.conftest import Store
from tests.system.conftest import make_user  # noqa: F401
from tests.system.user import LOCAL, batch_pool


@pytest.fixture
def bed(images):
    return testbed.Bed(images, Store(images, testbed.USER).env)


@pytest.fixture
def with_pool(make_user, bed):  # noqa: F811
    return lambda config, *beds: make_user(config, *beds, bed)


def reason(anyq, *arguments):
    (pool,) = anyq.json("plan", *arguments)["pools"]
    return None if pool["fits"] else pool["reason"]


def test_commands_scripts_and_submit_files_run_in_their_image(with_pool, images):
    anyq = with_pool(LOCAL)
    script = 'cat /etc/image; echo "$GIVEN"; exit 3'
    done = anyq("run", "--container", "localhost/tiny", "--", "sh", "-c", script, env={"GIVEN": "kept"}, status=3)
    assert done.stdout == "tiny\nkept\n"
    assert "localhost/tiny" in anyq("show", 1).stdout

    anyq.write(
        "job.sh", "#!/bin/sh\n#SBATCH -o slurm.out\ntrue || module load x\ncat /etc/image\necho $SLURM_JOB_NAME\n"
    )
    anyq("run", "--container", images / "rootfs", "job.sh")
    assert anyq.lines("slurm.out") == ["tiny", "job.sh"]

    anyq.write("tool", "#!/bin/sh\ncat data /etc/image > result\n")
    anyq.write("data", "staged\n")
    anyq.write(
        "a.sub", "container_image = docker://localhost/tiny\nexecutable = tool\ntransfer_input_files = data\nqueue\n"
    )
    anyq.write("b.sub", "universe = docker\ndocker_image = localhost/entered\noutput = b.out\nqueue\n")
    anyq.finish(anyq.submit("a.sub"), anyq.submit("b.sub"))
    assert (anyq.lines("result"), anyq.lines("b.out")) == (["staged", "tiny"], ["entered alone"])


def test_a_job_fits_only_where_a_runtime_suits_its_image_and_an_edit_changes_that(with_pool):
    anyq = with_pool(LOCAL + 'containers = ["podman"]\n')
    said = reason(anyq, "--container", "/images/a.sif", "--", "true")
    assert said == "the image /images/a.sif needs apptainer; this pool's `containers` setting names only podman"
    job = anyq.sh("cat /etc/image > out", "--hold")
    assert "is not an image" in anyq("edit", job, "--container=--privileged", status=2).stderr
    anyq("edit", job, "--container", "localhost/tiny")
    anyq("release", job)
    anyq.finish(job)
    assert anyq.lines("out") == ["tiny"]


def test_a_node_advertises_docker_only_if_told_to_and_may_insist_on_containers(with_pool):
    anyq = with_pool(LOCAL + 'requirements = "TARGET.ContainerImage =!= undefined"\n')
    anyq.shim("docker", "exit 1")
    clause = 'ContainerRuntimes == "podman,apptainer"'
    assert reason(anyq, "--container", "a", "--requires", clause, "--", "true") is None
    assert "ContainerImage" in reason(anyq, "--set", 'ContainerImage="a"', "--", "true")


def test_a_node_without_the_runtime_says_so(make_user):  # noqa: F811
    anyq = make_user()
    said = reason(anyq, "--container", "oras://host/a", "--", "true")
    assert said is None or said.startswith("the image oras://host/a needs apptainer; the node advertises ")
    assert (said is None) == bool(shutil.which("apptainer", path="/usr/local/bin:/usr/bin:/bin"))


@pytest.mark.parametrize("mode", ["forward", "pilot"])
def test_a_batch_pool_runs_containers_once_it_names_a_runtime(with_pool, slurm, mode):
    anyq = with_pool(batch_pool("slurm", mode=mode), slurm)
    job = ("--container", "localhost/tiny", "--", "cat", "/etc/image")
    assert reason(anyq, *job).endswith("`containers` setting names no container runtime")
    anyq.configure(batch_pool("slurm", mode=mode, containers=["podman"]))
    anyq("server", "reload")
    assert anyq("run", *job).stdout == "tiny\n"
