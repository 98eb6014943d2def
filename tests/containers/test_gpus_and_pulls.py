"""What a runtime does before the command starts, and which GPUs it is told of. The GPUs are faked."""

import shutil
from types import SimpleNamespace

import pytest

from tests.agent.rig import READY
from tests.containers.conftest import Store

RECORDER = '#!/bin/sh\ncase "$*" in *run*) printf "%s\\n" "$@" > "$0.arguments" ;; esac\n'
NVIDIA_SMI = '#!/bin/sh\ncase $1 in *uuid) echo "0, GPU-third"; echo "1, GPU-fourth" ;; *) echo Model ;; esac\n'


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def make_fake_node(make_node, tmp_path):
    def make(runtime, **variables):
        write_program(tmp_path / runtime, RECORDER)
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", **variables}
        return make_node(runtime, "root", SimpleNamespace(user="root", who={}, env=env))

    return make


@pytest.mark.parametrize(
    ("runtime", "option"), [("podman", "--device=nvidia.com/gpu=GPU-fourth"), ("docker", '--gpus="device=GPU-fourth"')]
)
def test_a_slurm_jobs_gpu_is_named_by_its_uuid(make_fake_node, tmp_path, runtime, option):
    write_program(tmp_path / "nvidia-smi", NVIDIA_SMI)
    node = make_fake_node(runtime, SLURM_JOB_ID="7", SLURM_JOB_GPUS="2,3", CUDA_VISIBLE_DEVICES="0,1")
    node.send(gpus=["1"], grace_s=None)
    node.output_of("true", gpus=1)
    assert option in (tmp_path / f"{runtime}.arguments").read_text().splitlines()


def test_a_gpu_that_cannot_be_identified_is_not_guessed(make_fake_node, tmp_path):
    write_program(tmp_path / "nvidia-smi", "#!/bin/sh\nexit 9\n")
    node = make_fake_node("podman", SLURM_JOB_ID="7")
    node.assign([1], "true", gpus=1)
    assert node.outcome_of(1) == "broken"
    assert "nvidia-smi is needed" in node.ends[1][6]
    assert not (tmp_path / "podman.arguments").exists()


def test_only_the_command_counts_against_the_time_limit(make_node, images, tmp_path):
    env = Store(images, "root").env
    real = shutil.which("podman", path=env["PATH"])
    pull = f'case "$*" in *" run "*) until [ -e {tmp_path}/pulled ]; do sleep 0.05; done ;; esac'
    write_program(tmp_path / "podman", f'#!/bin/sh\n{pull}\nexec {real} "$@"\n')
    store = SimpleNamespace(user="root", who={}, env=env | {"PATH": f"{tmp_path}:{env['PATH']}"})
    node = make_node("podman", "root", store)
    node.assign([1], f"{READY}; sleep 60", time_s=2)
    node.assign([2], "sleep 60", shape="clock", container=None, time_s=3)
    assert (node.outcome_of(2), 1 in node.ends) == ("timed out", False)
    (tmp_path / "pulled").touch()
    node.until_ready(1)
    assert node.outcome_of(1) == "timed out"
