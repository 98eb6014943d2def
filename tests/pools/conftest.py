import contextlib
import re

import pytest

from tests import testbed
from tests.pools.harness import SYSTEMS, Pool
from tests.pools.standins.lsf import Lsf
from tests.pools.standins.pbs import OpenPbs, Torque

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
GRIDENGINE_COMPLEXES = """\
gpu gpu INT <= YES YES 0 0
widget widget INT <= YES JOB 0 0
scratch scratch MEMORY <= YES YES 0 0
gpu_type gpu_type RESTRING == YES NO NONE 0
fast fast BOOL == YES NO 0 0
costly costly BOOL == FORCED NO 0 0
exclusive excl BOOL EXCL YES YES 0 1000
"""
GRIDENGINE_QUEUES = {
    "gpu.q": {"complex_values": "gpu=2,widget=3,scratch=1000M,gpu_type=a100,fast=true", "h_rt": "1:00:00"},
    "theirs.q": {"user_lists": "others"},
}
STAND_INS = {"openpbs": OpenPbs, "torque": Torque, "lsf": Lsf}


@pytest.fixture(scope="package")
def slurm_site():
    """With accounting, limits, GPUs, and partitions that are closed to the user."""
    with testbed.started("slurm", SLURM_SITE, accounting=True) as bed:
        bed.run("sacctmgr", "-i", "add", "account", "phys,chem", root=True)
        bed.run("sacctmgr", "-i", "add", "user", "tbuser2", "account=phys,chem", root=True)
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


@pytest.fixture(scope="package")
def gridengine_site():
    """With consumables on the host and on a queue, limits, a project, and a queue that is closed to the user."""
    with testbed.started("gridengine") as bed:

        def shown(*options):
            return bed.run("qconf", *options, root=True).stdout.replace("\\\n", "")

        def load(option, name, text, **settings):
            for key, value in settings.items():
                text = re.sub(rf"(?m)^{key} .*", f"{key} {value}", text)
            (bed.folder / name).write_text(text)
            shown(option, bed.folder / name)

        load("-Mc", "complexes", shown("-sc") + GRIDENGINE_COMPLEXES, mem_free="mf MEMORY <= YES YES 0 0")
        load("-Mconf", "global", shown("-sconf"), max_u_jobs=12)
        load("-Aprj", "project", "name chem\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
        shown("-au", "tbuser2", "others")
        shown("-mattr", "exechost", "complex_values", "slots=8,mem_free=2000M,exclusive=true", "localhost")
        for name, settings in GRIDENGINE_QUEUES.items():
            load("-Aq", name, shown("-sq", "all.q"), qname=name, **settings)
        testbed.wait_until(lambda: not bed.run("qselect", "-qs", "u", check=False).stdout.count("@"))
        yield bed


@pytest.fixture(scope="package")
def plain_gridengine_site():
    """Without consumables. It kills only a job's process group, as Grid Engine 6 does."""
    with testbed.started("gridengine", "execd_params ENABLE_ADDGRP_KILL=false\n") as bed:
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


@pytest.fixture
def gridengine_pool(gridengine_site):
    with _pool("gridengine", gridengine_site) as pool:
        yield pool
    testbed.wait_until(lambda: not pool.survey(), 20)


@pytest.fixture
def plain_gridengine_pool(plain_gridengine_site):
    with _pool("gridengine", plain_gridengine_site) as pool:
        yield pool


@pytest.fixture
def stand_in_pool(tmp_path):
    """Makes a pool on a stand-in, given the system's name."""
    with contextlib.ExitStack() as stack:
        yield lambda name: Pool(name, stack.enter_context(STAND_INS[name](tmp_path)), tmp_path)


@pytest.fixture(params=SYSTEMS)
def pool(request, stand_in_pool):
    if request.param in STAND_INS:
        return stand_in_pool(request.param)
    return request.getfixturevalue(f"{request.param}_pool")
