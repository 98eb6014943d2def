"""Slurm's output in versions and situations that the test bed cannot produce."""

import asyncio
import re

import pytest

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolFull, PoolUnreachable
from anyq.pools.registry import make_adapter
from anyq.pools.runner import Completed
from tests.pools.harness import CannedRunner, canned_job


def node(name, features, state="IDLE", more=""):
    return (
        f"NodeName={name} {more} CPUAlloc=2 CPUTot=32 AvailableFeatures={features} RealMemory=1000 AllocMem=100 "
        f"State={state} ThreadsPerCore=2 Partitions=main Reason=RealMemory=1 [root]\n"
    )


GPU_NODE = (
    "Arch=aarch64 CoreSpecCount=2 MemSpecLimit=200 GresUsed=gpu:A100:2(IDX:0,2),gpu:(null):0(IDX:N/A),Scratch:1024 "
    "Gres=gpu:A100:3(S:0-1),gpu:t4:1,Scratch:no_consume:2K"
)
NODES = [
    node("a1", "intel,ib", "MIXED"),
    node("a2", "intel,ib", "IDLE+CLOUD+POWERED_DOWN"),
    node("b1", "amd,ib", "IDLE+DRAIN"),
    node("b2", "amd,ib", "DOWN*"),
    node("c1", "old", "IDLE+RESERVED"),
    node("g1", "(null)", more=GPU_NODE),
    node("z1", "(null)", "FUTURE"),
]


def described(**answers):
    site = {
        "show nodes": "".join(NODES),
        "show partitions": "PartitionName=main MaxNodes=4 MaxTime=2-12:00:00 MaxCPUsPerNode=30 State=UP\n",
        "show config": "",
        "id -Gn": "ana",
    }
    adapter = make_adapter("slurm", CannedRunner(site | answers), "t-")
    return adapter, asyncio.run(adapter.describe())


def options(names="a1 a2 b1 b2 c1 g1", **fields):
    adapter, description = described()
    nodes = {each.name: [name for name in each.nodes if name in names.split()] for each in description.classes}
    return dict(re.findall(r"#SBATCH --([\w-]+)=?(.*)", adapter.script(canned_job(nodes=nodes, **fields))))


def rows(*table):
    def answer(command):
        end = re.search(r"\|\w+\|", command)[0]
        return "".join("".join(field + end for field in row) + "\n" for row in table)

    return answer


def test_only_what_jobs_can_use_is_described():
    adapter, description = described()
    plain, *_, gpu = description.classes
    assert [list(each.nodes) for each in description.classes] == [["a1", "a2"], ["b1", "b2"], ["c1"], ["g1"]]
    assert (plain.capacity["cpus"], plain.max_nodes, plain.max_time_s) == (30, 4, 60 * 3600)
    assert gpu.capacity == {"cpus": 28, "memory_mib": 800, "gpus": 4, "scratch": 2048}
    assert (gpu.ad["GPUTypes"], gpu.ad["Arch"], gpu.ad["Features"]) == ('"a100,t4"', '"aarch64"', '""')
    free = asyncio.run(adapter.free())
    assert list(free) == ["a1", "a2", "g1"]
    assert free["g1"] == {"cpus": 26, "memory_mib": 700, "gpus": 2, "scratch": 1024}


def test_a_qos_limit_replaces_the_associations_and_parent_accounts_open_partitions():
    answers = {
        "show config": "AccountingStorageEnforce = associations,limits\nClusterName = c\n",
        "show partitions": "PartitionName=main AllowAccounts=science MaxTime=UNLIMITED State=UP\n",
        "user=ana": "phys|low,high|high|10|\n",
        "ParentName": "root|\nscience|root\nphys|science\nphys|\n",
        "show qos": "low|5\nhigh|50\n",
    }
    _, description = described(**answers)
    assert (description.max_jobs, len(description.classes)) == (50, 4)


@pytest.mark.parametrize(
    ("names", "asked", "constraint", "exclude"),
    [
        ("a1 a2 b1 b2 c1 g1", "", None, None),
        ("a1 a2", "", "intel", None),
        ("a1 a2", '"intel" "ib"', "ib&intel", None),
        ("a1 a2 c1", '"intel" "old"', "intel|old", None),
        ("b1 b2 c1", "", "amd|old", None),
        ("a1", '"intel"', "intel", "a2"),
        ("g1", "", None, "a[1-2],b[1-2],c1"),
    ],
)
def test_allowed_nodes_become_features_or_exclusions(names, asked, constraint, exclude):
    found = options(names, requirements=asked)
    assert (found.get("constraint"), found.get("exclude")) == (constraint, exclude)


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ({"cpus": 1}, {}),
        ({"cpus": 4, "time_s": 90000}, {"cpus-per-task": "4", "time": "25:00:00"}),
        ({"ranks": 4, "cpus": 8, "memory_mib": 801}, {"ntasks": "4", "cpus-per-task": "2", "mem-per-cpu": "101M"}),
        ({"nodes": 2, "gpus": 4, "gpu_type": "a100"}, {"nodes": "2", "gres": "gpu:A100:2"}),
        ({"nodes": 2, "gpus": 3, "resources": {"scratch": 3}}, {"nodes": "2", "gpus": "3", "gres": "Scratch:2"}),
        ({"whole_node": True, "whole_memory": True}, {"exclusive": "", "mem": "0"}),
    ],
)
def test_a_request_adds_only_what_it_states(needs, expected):
    assert options(request=needs) == options() | expected


def test_extra_options_add_to_ours_and_never_replace_them():
    found = options("a1 a2", extra=["-C fast", "--exclude=a2", "--qos high"])
    assert (found["constraint"], found["exclude"], found["qos"]) == ("fast", "b[1-2],c1,g1,a2", "high")
    with pytest.raises(JobRefused, match="--comment"):
        options(extra=["--comment=mine"])


@pytest.mark.parametrize(
    ("state", "status", "expected"),
    [
        ("FAILED", "768", (NativeState.EXITED, 3, None)),
        ("FAILED", "3:0", (NativeState.EXITED, 3, None)),
        ("FAILED", "139", (NativeState.EXITED, None, 11)),
        ("FAILED", "0:0", (NativeState.EXITED, None, None)),
        ("TIMEOUT", "15", (NativeState.TIMED_OUT, None, None)),
        ("OUT_OF_MEMORY", "0:125", (NativeState.OUT_OF_MEMORY, None, None)),
        ("NODE_FAIL", "0", (NativeState.LOST, None, None)),
        ("PREEMPTED", "0", (NativeState.LOST, None, None)),
        ("COMPLETING", "0", (NativeState.ENDING, None, None)),
        ("RESV_DEL_HOLD", "0", (NativeState.ERROR, None, None)),
        ("A_NEW_STATE", "0", (NativeState.RUNNING, None, None)),
    ],
)
def test_states_and_endings(state, status, expected):
    adapter, _ = described(squeue=rows(("7", state, status, "t-1", "ana", "/", "None", "N/A", "0")))
    assert [(job.state, job.exit_code, job.signal) for job in asyncio.run(adapter.survey())] == [expected]


def test_a_pending_job_has_slurms_reason_and_estimate():
    row = ("7", "PENDING", "0", "t-1", "ana", "/", "ReqNodeNotAvail, Reserved", "1800000000", "0")
    adapter, _ = described(squeue=rows(row))
    (job,) = asyncio.run(adapter.survey())
    assert (job.reason, job.start_at) == ("ReqNodeNotAvail, Reserved", 1_800_000_000)


def test_history_has_only_ended_jobs_whatever_their_tags():
    table = [("1", "CANCELLED by 1000", "0:0", ""), ("2", "RUNNING", "0:0", ""), ("3", "COMPLETED", "0:0", "edited")]
    adapter, _ = described(sacct=rows(*((*row, "ana", "/") for row in table)))
    ended = [(job.id, job.state) for job in asyncio.run(adapter.history("123"))]
    assert ended == [("1", NativeState.CANCELLED), ("3", NativeState.EXITED)]


@pytest.mark.parametrize("listing", ["Welcome!\n", rows(("7", "RUNNING"))])
def test_a_garbled_listing_is_not_an_empty_one(listing):
    with pytest.raises(PoolUnreachable):
        asyncio.run(described(squeue=listing)[0].survey())


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates accounting/QOS policy", PoolFull),
        ("QOSMaxWallDurationPerJobLimit\nsbatch: error: Job violates accounting/QOS policy", JobRefused),
        ("Batch job submission failed: Resource temporarily unavailable", PoolFull),
        ("Batch job submission failed: Socket timed out on send/recv operation", PoolUnreachable),
        ("Batch job submission failed: Unable to contact slurm controller (connect failure)", PoolUnreachable),
        ("Something new", PoolUnreachable),
    ],
)
def test_sbatchs_failures_are_told_apart(words, verdict):
    adapter, _ = described(sbatch=Completed(1, "", f"sbatch: error: {words}\n"))
    with pytest.raises(verdict):
        asyncio.run(adapter.submit(canned_job(nodes={"main/a1": ["a1"]})))
