"""Container images in job files and on the command line."""

import pytest

from anyq.errors import InputError
from anyq.formats import command_job
from anyq.formats.image import located
from tests.formats.jobs import task


@pytest.mark.parametrize(
    "text", ["debian", "docker:27", "docker://ghcr.io/a/b:1", "host:5000/a@sha256:0f", "oras://h/a:1", "/cvmfs/a b"]
)
def test_a_name_is_kept_as_it_is(text):
    assert located(text, "/") == text


@pytest.mark.parametrize(
    "text",
    [
        "--privileged",
        "docker://-v",
        "a b",
        "/a\nb",
        "oci-archive:/etc/x",
        "docker-daemon:a",
        "https://h/a.sif",
        "./absent",
        "a" * 1001,
    ],
)
def test_what_is_no_image_is_refused(text):
    with pytest.raises(InputError):
        located(text, "/")


@pytest.mark.parametrize(
    ("text", "image", "launch"),
    [
        ("universe = docker\ndocker_image = debian", "debian", {"own_program", "via_entrypoint"}),
        ("docker_image = debian\ndocker_override_entrypoint = true", "debian", {"own_program"}),
        ("container_image = docker://debian\ntransfer_executable = false", "docker://debian", set()),
        ("universe = container\ncontainer_image = tree", "{}/tree", {"own_program"}),
        ('container_image = "tree/a.sif"', "{}/tree/a.sif", {"own_program"}),
    ],
)
def test_the_universes_give_an_image(folder, text, image, launch):
    folder.write("tree/a.sif", "")
    job = folder.submit(f"{text}\nqueue")
    assert (job["container"], folder.notes) == (image.format(folder.path), [])
    assert task(job).keys() & {"own_program", "via_entrypoint"} == launch


def test_without_an_executable_the_images_own_command_runs(folder):
    job = folder.read(
        "universe = docker\ndocker_image = lab/tool:2\narguments = a\nshould_transfer_files = YES\nqueue\n"
    )
    assert (job["name"], task(job)["argv"], task(job)["staging"]) == ("tool:2", ["", "a"], {"executable": False})


@pytest.mark.parametrize(("more", "travels"), [("", True), ("transfer_container = false", False)])
def test_an_image_file_travels_with_the_other_files(folder, more, travels):
    image = str(folder.write("a.sif", ""))
    job = folder.submit(f"container_image = a.sif\nshould_transfer_files = YES\n{more}\nqueue")
    assert task(job)["staging"].get("inputs", []) == [image] * travels


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("container_image = debian", "write docker://debian"),
        ("docker_image = /a.sif", "give it as container_image"),
        ("docker_image = $(Item)\nqueue in (a b)", "one image"),
        ("queue\ndocker_image = a", "one image"),
    ],
)
def test_a_mistake_is_named(folder, text, cause):
    with pytest.raises(InputError, match=cause):
        folder.submit(f"{text}\nqueue")


def test_the_option_wins_over_the_file(folder):
    assert folder.submit("container_image = absent.sif\nqueue", container="b")["container"] == "b"
    assert "container" not in folder.submit("universe = docker\ndocker_image = a\nqueue", container="")
    job = folder.sbatch("--container=/bundle", container="b")
    assert (job["container"], job.get("system"), job.get("native")) == ("b", None, None)


def test_slurms_option_is_an_image_unless_it_may_be_a_bundle(folder):
    assert folder.sbatch("--container=docker://debian")["container"] == "docker://debian"
    job = folder.sbatch("--container=/bundle")
    assert (job.get("container"), job["system"], job["native"]) == (None, "slurm", {"slurm": ["--container=/bundle"]})


def test_the_submitters_token_is_not_captured():
    assert command_job(["true"], {}, "/", {"ANYQ_TOKEN": "secret", "A": "b"})[0]["environment"] == {"A": "b"}
