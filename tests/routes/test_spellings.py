"""What a site's names and units make of the scripts that use them."""

import pytest

from anyq.errors import InputError
from tests.formats.jobs import Folder

LSF = '[pools.{0}]\nkind = "lsf"\nmemory_unit = "{0}"\n'
GRID = """
[pools.grid]
kind = "gridengine"
resource_names = { memory = "job_mem", gpus = "v100", time = "wall", licences = "matlab" }
"""


@pytest.fixture
def routed(site, tmp_path):
    def routed(config, script, **overrides):
        job = Folder(tmp_path).read(f"#!/bin/sh\n{script}\n", **overrides)
        stated = {**job, **job["parts"][0]}
        keys = ("request", "attributes", "native", "system", "system_reason", "pools")
        return site(config)(**{key: stated[key] for key in keys if key in stated})

    return routed


def habit(resource, becomes, more=""):
    return f'[[habits]]\nresource = "{resource}"\nbecomes = "{becomes}"\n{more}\n'


@pytest.mark.parametrize(
    ("config", "script", "memory_mib"),
    [
        ("", "#BSUB -R rusage[mem=8]", 8),
        (LSF.format("GB"), "#BSUB -n 2 -R rusage[mem=0.5/task]", 1024),
        (LSF.format("KB"), "#BSUB -M 2048", 2),
        (LSF.format("GB"), "#BSUB -M 8MB", 8),
        (LSF.format("KB") + habit("mem", "memory", "scale = 1024\nper_cpu = true"), "#BSUB -n 2 -M 3", 6144),
        (habit("mem", "memory", "scale = 1024\nper_cpu = true"), "#BSUB -n 2 -R rusage[mem=3MB]", 6),
        (habit("h_vmem", "memory"), "#$ -pe smp 4 -l h_vmem=2G", 2048),
        (habit("h_vmem", "memory", "per_cpu = true"), "#$ -pe smp 4 -l h_vmem=2G", 8192),
        (habit("big", "memory"), "#$ -l big=2G", 2048),
        (habit("big", "memory"), "#PBS -l big=2gb", 2048),
    ],
)
def test_the_site_says_what_memory_means(routed, config, script, memory_mib):
    demand = routed(config, script)
    assert (demand.request["memory_mib"], demand.system, demand.native) == (memory_mib, None, {})


def test_the_command_line_is_not_reinterpreted(routed):
    config = LSF.format("GB") + habit("mem", "memory", "scale = 1024")
    assert routed(config, "#BSUB -M 8", request={"memory_mib": 5}).request == {"memory_mib": 5}


def test_pools_with_different_units_make_a_bare_number_ambiguous(routed):
    config = LSF.format("GB") + LSF.format("MB")
    with pytest.raises(InputError, match="ambiguous here: GB in pool GB, MB in pool MB"):
        routed(config, "#BSUB -M 8")
    assert routed(config, "#BSUB -M 8", pools=["GB"]).request == {"memory_mib": 8192}


def test_a_pools_names_for_resources_are_understood_in_scripts(routed):
    demand = routed(GRID, "#$ -pe smp 2 -l job_mem=1G,v100=1,wall=0:5:0,matlab=3,odd=x")
    assert demand.request == {"cpus": 2, "memory_mib": 2048, "gpus": 1, "time_s": 300, "resources": {"licences": 3}}
    assert (demand.native, demand.system) == ({"gridengine": ["-l odd=x"]}, "gridengine")
    assert demand.system_reason.endswith("resource odd")


def test_a_habit_does_not_free_a_job_whose_body_needs_its_system(routed):
    assert routed(habit("big", "memory"), "#$ -l big=2G\nqrsh a").system == "gridengine"
