import contextlib

import pytest

from tests import testbed
from tests.pools.harness import Pool

SLURM_SITE = """\
GresTypes=gpu,widget
AccountingStorageEnforce=associations,limits,qos
PartitionName=theirs Nodes=big1 AllowGroups=tbuser2
PartitionName=roots Nodes=big1 RootOnly=YES
PartitionName=closed Nodes=big1 State=INACTIVE
PartitionName=chemists Nodes=big1 AllowAccounts=chem
"""
HTCONDOR_SITE = """\
MACHINE_RESOURCE_Widget = 3
MACHINE_RESOURCE_INVENTORY_GPUs = /bin/cat {inventory}
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES=/CUDA//
SLOT_TYPE_1 = cpus=6, memory=6000, disk=50%, widget=3, gpus=2
SLOT_TYPE_1_PARTITIONABLE = true
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_2 = cpus=1, memory=500, disk=20%, widget=0, gpus=0
SLOT_TYPE_2_PARTITIONABLE = false
NUM_SLOTS_TYPE_2 = 2
START = KeyboardIdle >= 0 && TARGET.Project =!= "banned"
MAX_JOBS_PER_OWNER = 12
PERIODIC_EXPR_INTERVAL = 1
UPDATE_INTERVAL = 1
SCHEDD_INTERVAL = 1
CLAIM_WORKLIFE = 0
SUBMIT_REQUIREMENT_NAMES = Polite
SUBMIT_REQUIREMENT_Polite = Rude =!= true
SUBMIT_REQUIREMENT_Polite_REASON = "be polite"
"""
GPU_INVENTORY = """\
DetectedGPUs = "GPU-a, GPU-b"
GPU_a = [ Id = "GPU-a"; DeviceName = "NVIDIA A100-SXM4-40GB" ]
GPU_b = [ Id = "GPU-b"; DeviceName = "NVIDIA A100-SXM4-40GB" ]
"""


@pytest.fixture(scope="package")
def slurm_site():
    """With accounting, limits, GPUs, and partitions that are closed to the user."""
    with testbed.started("slurm", SLURM_SITE, accounting=True) as bed:
        bed.run("sacctmgr", "-i", "add", "account", "phys,chem", root=True)
        bed.run("sacctmgr", "-i", "add", "user", testbed.USER, "account=phys", "MaxSubmitJobs=12", root=True)
        testbed.wait_until(lambda: bed.run("sbatch", "--test-only", "--wrap=true", check=False).returncode == 0)
        yield bed


@pytest.fixture(scope="package")
def htcondor_site():
    """With static slots beside a partitionable one, limits, GPUs and a policy."""
    with testbed.shared_folder() as folder:
        (folder / "gpus").write_text(GPU_INVENTORY)
        with testbed.started("htcondor", HTCONDOR_SITE.format(inventory=folder / "gpus")) as bed:
            testbed.wait_until(lambda: len(bed.run("condor_status", "-af", "Name").stdout.split()) == 3)
            yield bed


@contextlib.contextmanager
def _pool(kind, bed):
    with testbed.shared_folder() as folder:
        pool = Pool(kind, bed, folder)
        try:
            yield pool
        finally:
            pool.cancel([job.id for job in pool.survey()])


@pytest.fixture
def slurm_pool(slurm_site):
    with _pool("slurm", slurm_site) as pool:
        yield pool


@pytest.fixture
def plain_slurm_pool(slurm):
    with _pool("slurm", slurm) as pool:
        yield pool


@pytest.fixture
def htcondor_pool(htcondor_site):
    with _pool("htcondor", htcondor_site) as pool:
        yield pool


@pytest.fixture(params=["slurm", "htcondor"])
def pool(request):
    return request.getfixturevalue(f"{request.param}_pool")
