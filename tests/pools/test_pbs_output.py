"""PBS's output, written after its manuals and sources, and what is written for it. No real PBS has seen this."""

import asyncio

import pytest

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import detect, make_adapter
from anyq.pools.runner import Completed
from tests.pools.harness import CannedRunner, canned_job, missing

SERVER = "Server: head\n    default_queue = entry\n    max_queued = [o:PBS_ALL=900],[u:PBS_GENERIC=50],[u:ana=70]\n"
QUEUES = """\
Queue: entry
    queue_type = Route
    route_destinations = brief,lengthy,far@elsewhere
    enabled = True

Queue: brief
    queue_type = Execution
    from_route_only = True
    resources_max.walltime = 02:00:00
    enabled = True

Queue: lengthy
    queue_type = Execution
    from_route_only = True
    resources_max.walltime = 100:00:00
    enabled = True

Queue: private
    queue_type = Execution
    acl_user_enable = True
    acl_users = -bo,ana@*.example.org
    resources_max.nodect = 1
    enabled = True

Queue: barred
    queue_type = Execution
    acl_user_enable = True
    acl_users = -ana,*
    enabled = True

Queue: closed
    queue_type = Execution
    enabled = False
"""
GAVE_UP = "job held, too many failed attempts to run"
TORQUE_NODES = """\
t1
     state = free
     np = 8
     properties = ib,bigmem
     jobs = 0-2,5/7.head,6/8.head
     status = opsys=linux,uname=Linux t1 4.18.0 #1 SMP aarch64,totmem=10485760kb,availmem=8388608kb,physmem=8388608kb

t2
     state = down,offline
     np = 8
     properties = ib,bigmem
"""


def node(name, state="free", queue=None, **resources):
    resources = {"arch": "linux", "host": name, "mem": "64gb", "ncpus": 8, **resources}
    lines = [name, f"state = {state}", *([f"queue = {queue}"] if queue else [])]
    return "\n     ".join(lines + [f"resources_available.{key} = {value}" for key, value in resources.items()]) + "\n\n"


NODES = node("n1", model="rome") + node("n2", "offline", model="rome") + node("n3", model="milan", ssd="True")
NODES += node("n4", queue="private") + node("w1", arch="windows")


def described(version="2022.1.3", **answers):
    site = {"-B": f"{SERVER}    pbs_version = {version}\n", "-Q": QUEUES, "pbsnodes": NODES, "id -Gn": "ana\n"}
    adapter = make_adapter("pbs", CannedRunner(site | answers), "t-")
    return adapter, asyncio.run(adapter.describe())


def directives(script):
    return {line.removeprefix("#PBS ") for line in script.splitlines()}


def test_queues_are_those_that_take_the_users_jobs_and_a_route_offers_what_its_destinations_do():
    adapter, description = described()
    assert [(c.name, list(c.nodes), c.is_default, c.max_time_s, c.max_nodes) for c in description.classes] == [
        ("entry/n1", ["n1", "n2"], True, 360000, None),
        ("entry/n3", ["n3"], True, 360000, None),
        ("private", ["n4"], False, None, 1),
    ]
    assert (description.classes[1].ad["Features"], description.max_jobs) == ('"milan,ssd"', 70)
    assert sorted(asyncio.run(adapter.free())) == ["n1", "n3", "n4"]


@pytest.mark.parametrize(
    ("nodes", "select"),
    [
        ({"entry/n1": ["n1", "n2"]}, "1:ncpus=1:arch=linux:model=rome"),
        ({"entry/n1": ["n1", "n2"], "entry/n3": ["n3"]}, "1:ncpus=1:arch=linux"),
        ({"entry/n1": ["n2"], "entry/n3": ["n3"]}, "1:ncpus=1:host=n3"),
        ({"private": ["n4"]}, "1:ncpus=1"),
    ],
)
def test_nodes_are_chosen_by_their_resources_or_else_by_naming_one_that_is_up(nodes, select):
    assert f"-l select={select}" in directives(described()[0].script(canned_job(nodes=nodes)))


def test_ranks_that_do_not_fit_one_node_are_spread_over_the_fewest():
    request = {"ranks": 6, "cpus": 12, "memory_mib": 3000, "time_s": 90, "cpu_time_s": 400000, "whole_node": True}
    script = described()[0].script(canned_job(request=request, nodes={"entry/n1": ["n1", "n2"]}, extra=["-l a=b"]))
    assert directives(script) >= {
        "-l select=2:mpiprocs=3:ncpus=8:mem=1500mb:arch=linux:model=rome",
        *("-l place=scatter:exclhost", "-l walltime=00:01:30", "-l cput=111:06:40", "-l a=b", "-r n", "-q entry"),
    }


@pytest.mark.parametrize("option", ["-l select=2", "-lselect", "-l a=b,walltime=5", "-W block=true", "-J 1-4", "-r y"])
def test_options_that_conflict_are_refused(option):
    with pytest.raises(JobRefused, match="conflicts"):
        described()[0].script(canned_job(request={"time_s": 9}, nodes={"private": ["n4"]}, extra=[option]))


def test_torques_nodes_and_terms():
    adapter, description = described("6.1.2", pbsnodes=TORQUE_NODES)
    kind = description.classes[0]
    assert (list(kind.nodes), kind.capacity["memory_mib"], kind.ad["Arch"]) == (["t1", "t2"], 8192, '"aarch64"')
    assert asyncio.run(adapter.free()) == {"t1": {"cpus": 3, "memory_mib": 6144, "gpus": 0}}
    nodes = {"entry": ["t1", "t2"]}
    script = adapter.script(canned_job(request={"nodes": 2, "cpus": 4, "memory_mib": 100}, nodes=nodes))
    assert directives(script) >= {"-l nodes=2:ppn=2", "-l mem=100mb"}
    with pytest.raises(JobRefused, match="disks"):
        adapter.script(canned_job(request={"disk_mib": 1}, nodes=nodes))


@pytest.mark.parametrize(
    ("version", "lines", "state"),
    [
        ("19.1", ["job_state = E"], NativeState.ENDING),
        ("19.1", ["job_state = S"], NativeState.SUSPENDED),
        ("19.1", ["job_state = H", "Hold_Types = u"], NativeState.HELD),
        ("19.1", ["job_state = H", "Hold_Types = s", "comment = Job held by root on Sat Jan  2"], NativeState.HELD),
        ("19.1", ["job_state = H", "Hold_Types = s", "depend = afterok:6.head"], NativeState.HELD),
        ("19.1", ["job_state = H", "Hold_Types = s", f"comment = {GAVE_UP}"], NativeState.ERROR),
        ("19.1", ["job_state = F", "Hold_Types = s", f"comment = {GAVE_UP} and terminated"], NativeState.ERROR),
        ("19.1", ["job_state = W"], NativeState.PENDING),
        ("19.1", ["job_state = F", "Exit_status = -29"], NativeState.TIMED_OUT),
        ("19.1", ["job_state = F", "Exit_status = -27"], NativeState.OUT_OF_MEMORY),
        ("19.1", ["job_state = F", "Exit_status = -11"], NativeState.LOST),
        ("19.1", ["job_state = F", "Exit_status = 143", "comment = Job run and termi\n\tnated"], NativeState.CANCELLED),
        ("4.2.10", ["job_state = C", "exit_status = -11"], NativeState.TIMED_OUT),
        ("4.2.10", ["job_state = C", "exit_status = -10"], NativeState.OUT_OF_MEMORY),
    ],
)
def test_states(version, lines, state):
    listing = "\n    ".join(["Job Id: 7.head", *lines, "Variable_List = A=b,ANYQ_T\n\tAG=t-1,C=d\n\n"])
    listing += "Job Id: 8.head\n    job_state = Q\n    Variable_List = A=b\\,ANYQ_TAG=t-2\n"
    adapter, _ = described(version, pbsnodes="", qselect="7.head\n8.head\n9.head\n", **{"qstat -f": listing})
    assert [(job.id, job.tag, job.state) for job in asyncio.run(adapter.survey())] == [("7.head", "t-1", state)]


@pytest.mark.parametrize(
    "answers",
    [
        {"qselect": "Welcome!"},
        {"qselect": "7.head", "qstat -f": "Welcome!"},
        {"qselect": "7.head", "qstat -f": Completed(1, "", "qstat: Unknown Job Id 6.head\nqstat: End of File\n")},
    ],
)
def test_a_garbled_or_broken_listing_is_not_an_empty_one(answers):
    with pytest.raises(PoolUnreachable):
        asyncio.run(described(**answers)[0].survey())


@pytest.mark.parametrize(
    ("version", "complaint", "kinds"),
    [
        ("pbs_version = 20.0.1\n", "qstat: cannot connect to server head (errno=111)", ["pbs"]),
        ("Version: 6.1.2\n", "qstat: cannot connect to server localhost (errno=111) Connection refused", []),
        ("pbs_version = 20.0.1\n", "Unknown Host.\nqstat: cannot connect to server CHANGE_THIS (errno=15008)", []),
        ("Usage:\n    pbsnodes [-a] [node_id ...]\n", "qstat: cannot connect to server head (errno=111)", []),
    ],
)
def test_a_server_that_is_down_counts_but_a_bare_client_or_an_imitation_does_not(version, complaint, kinds):
    runner = CannedRunner({"pbsnodes": version, "qstat": Completed(255, "", complaint), "": missing})
    assert asyncio.run(detect(runner)) == kinds
