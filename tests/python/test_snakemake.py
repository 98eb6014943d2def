"""Snakemake as it comes from PyPI, with the plug-in."""

import signal
from types import SimpleNamespace

import pytest

import anyq
from snakemake_executor_plugin_anyq import resources
from tests.python.programs import examples, run, started
from tests.testbed import wait_until

SNAKEMAKE = ("-m", "snakemake", "--executor", "anyq", "--jobs", 4)


def test_the_manual_s_workflow(user):
    user.write("Snakefile", *examples("snakemake.md"))
    user.write("a.txt", "to be or not to be\n")
    user.write("b.txt", "be quick\n")
    run(user, *SNAKEMAKE, "--anyq-group", "high")
    assert user.lines("top.txt")[0].split() == ["3", "be"]
    counted = [user.json("show", each.id) for each in anyq.jobs(name="count")]
    assert [(each["state"], each["group"]) for each in counted] == [("done", "high")] * 2
    assert {name: counted[0]["request"][name] for name in ("cpus", "memory_mib", "time_s")} == {
        "cpus": 2,
        "memory_mib": 477,
        "time_s": 600,
    }


def test_failures_are_explained_and_an_interrupt_cancels_the_rest(user):
    rules = """
rule all:
    input: "bad", "huge", "slow"
rule bad:
    output: "bad"
    shell: "echo its own $((6 * 7)) >&2; exit 1"
rule huge:
    output: "huge"
    resources: gpu=64
    shell: "touch huge"
rule slow:
    output: "slow"
    resources: anyq_requires="true"
    shell: "touch begun; sleep 1000"
"""
    user.write("Snakefile", rules)
    with started(user, *SNAKEMAKE, "--keep-going") as snakemake:
        printed = ""
        while not ("No anyq pool can run it" in printed and "| its own 42" in printed):
            printed += (line := snakemake.stdout.readline())
            assert line, printed
        wait_until((user.work / "begun").exists)
        snakemake.send_signal(signal.SIGINT)
        snakemake.communicate()
    ends = {name: anyq.Job(next(anyq.jobs(name=name)).id).wait().state for name in ("bad", "huge", "slow")}
    assert ends == {"bad": "failed", "huge": "cancelled", "slow": "cancelled"}


def mapped(stated, inputs=()):
    job = SimpleNamespace(name="rule", threads=2, resources=stated, input=inputs, is_group=lambda: False)
    options, notes = resources.options(job, {"pool": "usual"})
    return {name: value for name, value in options.items() if value is not None}, notes


def test_resources():
    usual = {"name": "rule", "cpus": 2, "pool": "usual"}
    assert mapped({"disk_mb": 50_000, "mem_mb": "<TBD>"}) == (usual, [])
    assert mapped({"disk_mb": 50_000}, ["input"])[0] == usual | {"disk": 47_684}
    stated = {"mem_mb": 1, "mem_mb_per_cpu": 1000, "cpus_per_task": 4, "gpu": 2, "gpu_model": "a100"}
    options, notes = mapped(stated | {"anyq_pool": "own", "anyq_nice": "False", "slurm_extra": "--qos=high"})
    assert options == usual | {"cpus": 4, "memory": 3815, "gpus": "a100:2", "pool": "own", "nice": False}
    assert notes == ["The anyq executor does not pass on the resource slurm_extra."]
    for bad, words in (({"anyq_poll": "x"}, "no resource anyq_poll"), ({"gpu": "many"}, "not a number")):
        with pytest.raises(anyq.InputError, match=words):
            mapped(bad)
