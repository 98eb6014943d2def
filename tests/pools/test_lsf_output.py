"""LSF's output, written after its manuals, and what is written for it. No real LSF has seen this."""

import asyncio
import json

import pytest

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import Spelling, detect, make_adapter
from anyq.pools.runner import Completed
from tests.pools.harness import CannedRunner, canned_job, missing

QUEUES = """\
QUEUE: normal
  -- For ordinary work.  This is one of the default queues.

PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV
 30   20  Open:Inact        -    -    -    -     0     0     0     0     0    0

DEFAULT LIMITS:
 RUNLIMIT
 10.0 min of hostA

MAXIMUM LIMITS:
 CPULIMIT                 RUNLIMIT
 20.0 min of hostA        200.0 min of hostA

SCHEDULING POLICIES:  EXCLUSIVE
HOSTS:  all ~spare/
-------------------------------------------------------------------------------

QUEUE: shut
 30   20  Closed:Active     -    -    -    -     0     0     0     0     0    0
HOSTS:  all
-------------------------------------------------------------------------------

QUEUE: terminal
 30   20  Open:Active       -    -    -    -     0     0     0     0     0    0
SCHEDULING POLICIES:  ONLY_INTERACTIVE
"""
HISTORY = """
Job <5>, Job Name <n>, User <ana>, Project <default>, Command <true>, Job Descri
                     ption <t-5>
Mon Mar  2 10:15:00: Submitted from host <hostA>, to Queue <normal>;
Mon Mar  2 10:25:00: Exited with exit code 140. The CPU time used is 0.2 seconds;
Mon Mar  2 10:25:00: Completed <exit>; TERM_RUNLIMIT: job killed after reaching
                      LSF run time limit;
------------------------------------------------------------------------------

Job <6>, User <ana>, Project <default>, Command <true>
Mon Mar  2 10:25:00 2026: Exited by signal 11. The CPU time used is 0.2 seconds;
------------------------------------------------------------------------------

Job <7>, User <ana>, Project <default>, Command <true>
Mon Mar  2 10:15:00: Submitted from host <hostA>, to Queue <normal>;
Mon Mar  2 10:16:00: Exited with exit code 99. The CPU time used is 0.2 seconds;
Mon Mar  2 10:16:00: Pending: Job has been requeued;
Mon Mar  2 10:17:00: Dispatched 1 Task(s) on Host(s) <hostA>;
"""
STATUSES = {"hostA": "ok", "hostB": "closed_Excl", "hostC": "unavail", "hostD": "ok", "hostW": "ok"}


def records(*rows):
    return json.dumps({"COMMAND": "any", "RECORDS": rows})


def described(**answers):
    counts = {"MAX": "-", "NJOBS": "3", "NGPUS": "-", "NGPUS_ALLOC": "-"}
    facts = {"type": "LINUXPPC64LE", "ncpus": "8", "maxmem": "30.5G", "maxtmp": "-", "RESOURCES": "(mg docker)"}
    odd = {"hostC": {"maxmem": "-", "type": "UNKNOWN"}, "hostW": {"type": "NTX64"}}
    site = {
        "bhosts -X": records(*({"HOST_NAME": name, "STATUS": status, **counts} for name, status in STATUSES.items())),
        "lshosts -o": records(*({"HOST_NAME": name, **facts, **odd.get(name, {})} for name in STATUSES)),
        "bqueues": QUEUES,
        "bmgroup": "GROUP_NAME   HOSTS\nspare        hostD\n",
        "bhosts -s": "RESOURCE   TOTAL   RESERVED   LOCATION\nSolver   3.0   2.0   hostA hostB\n      hostC\n",
        "": Completed(255, "", "No such thing is configured\n"),
    }
    adapter = make_adapter("lsf", CannedRunner(answers | site), "t-")
    return adapter, asyncio.run(adapter.describe()).classes


def test_open_batch_queues_and_their_linux_hosts_are_described():
    adapter, (normal,) = described()
    assert (list(normal.nodes), normal.is_default, normal.max_time_s) == (["hostA", "hostB", "hostC"], True, 12000)
    assert normal.capacity == {"cpus": 8, "memory_mib": 31232, "gpus": 0, "solver": 5}
    assert (normal.ad["Arch"], normal.ad["Features"]) == ('"ppc64le"', '"docker,mg"')
    assert {name: free["cpus"] for name, free in asyncio.run(adapter.free()).items()} == {"hostA": 5, "hostB": 0}


def test_needs_are_in_lsfs_own_terms():
    adapter, (normal,) = described()
    request = {"nodes": 2, "memory_mib": 4000, "disk_mib": 10, "resources": {"solver": 2}, "whole_node": True}
    job = canned_job(request=request | {"time_s": 61, "cpu_time_s": 5}, nodes={"normal": list(normal.nodes)})
    assert {line.removeprefix("#BSUB ") for line in adapter.script(job).splitlines()} >= {
        *("-n 16", '-R "span[ptile=8]"', "-M 4000MB", "-x", "-W 2", "-c 1", "-rn", "-Jd t-1"),
        '-R "rusage[mem=2000MB/host:tmp=5MB/host:Solver=1/host]"',
        "-R \"select[type==any && hname!='hostW']\"",
    }
    with pytest.raises(JobRefused, match="conflicts"):
        adapter.script(canned_job(nodes=job.nodes, extra=['-R "span[ptile=1]"']))


@pytest.mark.parametrize(
    ("word", "reason", "state"),
    [
        ("UNKWN", "", NativeState.RUNNING),
        ("SSUSP", "", NativeState.SUSPENDED),
        ("PSUSP", "Job was suspended by the user while pending;", NativeState.HELD),
        ("PSUSP", "The job's pre-exec command exited with non-zero status;", NativeState.ERROR),
        ("PEND", "The job's pre-exec command exited with non-zero status;", NativeState.PENDING),
        ("EXIT", "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit", NativeState.OUT_OF_MEMORY),
        ("EXIT", "job killed after reaching LSF run time limit", NativeState.TIMED_OUT),
        ("EXIT", "TERM_PREEMPT: job killed after preemption", NativeState.LOST),
        ("EXIT", "TERM_REQUEUE_OWNER: job killed and requeued by owner", NativeState.LOST),
        ("EXIT", "TERM_ADMIN: job killed by root or an LSF administrator", NativeState.CANCELLED),
    ],
)
def test_states(word, reason, state):
    row = {"JOBID": "4", "USER": "ana", "STAT": word, "JOB_DESCRIPTION": "t-1", "EXIT_CODE": "", "EXIT_REASON": reason}
    row["PEND_REASON"] = reason
    assert [job.state for job in asyncio.run(described(bjobs=records(row))[0].survey())] == [state]


def test_history_has_only_jobs_that_have_ended():
    jobs = asyncio.run(described(bhist=HISTORY)[0].history(["5", "6", "7"]))
    assert [(job.id, job.tag, job.state, job.signal) for job in jobs] == [
        ("5", "t-5", NativeState.TIMED_OUT, None),
        ("6", "", NativeState.EXITED, 11),
    ]


@pytest.mark.parametrize("answer", [Completed(255, "", "No job found\n"), Completed(255, records(), ""), records()])
def test_no_jobs(answer):
    assert asyncio.run(described(bjobs=answer)[0].survey()) == []


@pytest.mark.parametrize(
    "answer", ["", "Welcome!", '{"RECORDS": [', Completed(255, "", "LSF is down. Please wait ...")]
)
def test_a_garbled_listing_is_not_an_empty_one(answer):
    with pytest.raises(PoolUnreachable):
        asyncio.run(described(bjobs=answer)[0].survey())


@pytest.mark.parametrize(
    ("answer", "kinds"),
    [
        (Completed(255, "", "lsid: ls_getentitlementinfo() failed: LIM is down; try later"), ["lsf"]),
        (Completed(255, "", "lsid: ls_getentitlementinfo() failed: Unable to open file lsf.conf"), []),
        ("Slurm 22.05.8, Feb 1 2023\nCopyright SchedMD LLC\n\nMy cluster name is lab\n", []),
    ],
)
def test_a_cluster_that_is_down_counts_but_a_bare_client_or_an_imitation_does_not(answer, kinds):
    assert asyncio.run(detect(CannedRunner({"lsid": answer, "": missing}))) == kinds


@pytest.mark.parametrize(
    ("unit", "reserved", "limit"),
    [(None, "1536MB", "1536MB"), ("KB", "1572864", "1572864"), ("MB", "1536", "1536"), ("GB", "1.5", "2")],
)
def test_sizes_are_in_the_sites_unit(stand_in_pool, unit, reserved, limit):
    pool = stand_in_pool("lsf")
    adapter = make_adapter("lsf", pool.runner, pool.prefix, spelling=Spelling(memory_unit=unit))
    asyncio.run(adapter.describe())
    script = adapter.script(pool.job(request={"memory_mib": 1536}))
    assert f"rusage[mem={reserved}/host]" in script
    assert f"#BSUB -M {limit}\n" in script
