"""The same laboratory in a real HTCondor, whose nodes are only ads in its collector."""

import contextlib
import re
import socket
import time
from datetime import datetime

import psutil

from benchmarks.big_site import GROUPS
from benchmarks.harness import seconds
from tests import testbed

MOST_PER_SUBMIT, MOST_PER_OWNER = 20_000, 100_000
TUNING = """
NEGOTIATOR_CONSIDER_PREEMPTION = false
NEGOTIATOR_INFORM_STARTD = false
NEGOTIATOR_MATCHLIST_CACHING = true
NEGOTIATOR_RESOURCE_REQUEST_LIST_SIZE = 1000
NEGOTIATOR_PREFETCH_REQUESTS = true
NEGOTIATOR_NUM_THREADS = $(DETECTED_CORES)
NEGOTIATOR_PRE_JOB_RANK =
NEGOTIATOR_POST_JOB_RANK =
NEGOTIATOR_MAX_TIME_PER_SCHEDD = 1200
NEGOTIATOR_MAX_TIME_PER_SUBMITTER = 1200
NEGOTIATOR_MAX_TIME_PER_PIESPIN = 1200
NEGOTIATOR_DEBUG =
MAX_NEGOTIATOR_LOG = 0
NEGOTIATOR_INTERVAL = 3600
MAX_CONCURRENT_UPLOADS = 0
MAX_CONCURRENT_UPLOADS_PER_USER = 0
CURB_MATCHMAKING = false
MAX_JOBS_RUNNING = 200000
CLASSAD_LIFETIME = 7200
SCHEDD_INTERVAL = 30
"""


@contextlib.contextmanager
def idle_pool(laboratory):
    """It has no node and no negotiator."""
    groups = [f"group{each}" for each in range(min(GROUPS, laboratory.users))]
    config = TUNING + f"GROUP_NAMES = {', '.join(groups)}\nGROUP_ACCEPT_SURPLUS = true\n"
    config += "".join(f"GROUP_QUOTA_{each} = {laboratory.nodes // len(groups)}\n" for each in groups)
    with testbed.started("htcondor", config) as bed:
        for daemon in ("negotiator", "startd"):
            bed.run("condor_off", "-fast", "-daemon", daemon, root=True)
        testbed.wait_until(lambda: not _daemon(bed, "negotiator") and not _daemon(bed, "startd"))
        yield bed


def _daemon(bed, name):
    master = psutil.Process(int((bed.folder / "master.pid").read_text().split()[0]))
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((each for each in master.children(recursive=True) if each.name() == f"condor_{name}"), None)
    return None


def _submit(bed, rows):
    """Each row is a user, a group, a kind and the job's argument."""
    head = """
        executable = /bin/true
        transfer_executable = false
        should_transfer_files = YES
        arguments = $(argument)
        accounting_group = $(team)
        accounting_group_user = $(person)
        request_memory = $(mib)
        request_disk = $(kib)
        +MaxRuntime = $(limit)
        +Experiment = "$(trial)"
        requirements = $(needs)
        rank = $(likes)
        queue argument, team, person, mib, kib, limit, trial, likes, needs from (
    """
    lines = [
        f"{argument} {group} {user} {kind.memory_mib} {kind.disk_mib * 1024} {kind.time_s} {kind.experiment} "
        f"{(kind.rank or '0').replace(' ', '')} {kind.requirements}\n"
        for user, group, kind, argument in rows
    ]
    for first in range(0, len(lines), MOST_PER_SUBMIT):
        bed.run("condor_submit", "-terse", "-", input=head + "".join(lines[first : first + MOST_PER_SUBMIT]) + ")\n")


def _advertise(bed, laboratory, port):
    address, now = f'"<127.0.0.1:{port}>"', str(int(time.time()))
    version = bed.run("condor_version").stdout.splitlines()[0]
    own = {"MyAddress": address, "StartdIpAddr": address, "MyCurrentTime": now, "CondorVersion": f'"{version}"'}
    own["SlotWeight"] = "1"  # Or a match would use up a whole node's cores of a group's demand, and few be made.
    with open(path := bed.folder / "nodes.ads", "w") as file:
        for ad in laboratory.node_ads():
            file.writelines(f"{name} = {text}\n" for name, text in (ad | own).items() if name != "LastHeardFrom")
            file.write("\n")
    secure = {"_CONDOR_SEC_CLIENT_AUTHENTICATION": "REQUIRED"}
    advertise = ("condor_advertise", "-tcp", "-multiple", "-fake-private-ad", "UPDATE_STARTD_AD", path)
    bed.run(*advertise, root=True, env=secure)
    testbed.wait_until(lambda: _count(bed, "-constraint", "Rack >= 0") == laboratory.nodes)


def _count(bed, *selection):
    return len(bed.run("condor_status", *selection, "-af", "Name").stdout.splitlines())


def cycle(laboratory):
    """Figures by name. A cycle gives each node one match, so twice as many jobs as nodes are enough."""
    workload = list(laboratory.workload())
    each = max(1, min(2 * laboratory.nodes, MOST_PER_OWNER) // len(workload))
    # The schedd tries to claim what it is given. The nodes' address is ours, and refuses it.
    with idle_pool(laboratory) as bed, socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        _submit(bed, [(user, group, kind, n) for user, group, kind, _ in workload for n in range(each)])
        _advertise(bed, laboratory, nowhere.getsockname()[1])
        bed.run("condor_reschedule", root=True, check=False)
        testbed.wait_until(lambda: _count(bed, "-submitters") >= laboratory.users, 600)
        log = bed.folder / "log" / "NegotiatorLog"
        log.write_text("")
        bed.run("condor_on", "-daemon", "negotiator", root=True)
        while b"Finished Negotiation Cycle" not in log.read_bytes():
            time.sleep(0.5)
        cpu_s = sum(_daemon(bed, "negotiator").cpu_times()[:2])
        text = log.read_text().partition("Finished Negotiation Cycle")[0]
    began, ended = (
        datetime.strptime(stamp, "%m/%d/%y %H:%M:%S")
        for stamp in (re.search(r"(.{17}) -+ Started Negotiation Cycle", text)[1], text.splitlines()[-1][:17])
    )
    figures = {"one cycle, s": (ended - began).total_seconds(), "one cycle, CPU s": cpu_s}
    return figures | {"matches": text.count("Successfully matched with")}


def _cpu_s(schedd):
    """Of the schedd, and of the commands and its workers that have ended."""
    return sum(schedd.cpu_times()[:4]) + sum(psutil.Process().cpu_times()[2:4])


def separate_jobs(laboratory, rows):
    with idle_pool(laboratory) as bed:
        schedd = _daemon(bed, "schedd")
        before, cpu_s = schedd.memory_info().rss, _cpu_s(schedd)
        figures = {"submit, s": seconds(_submit, bed, rows), "submit, CPU s": _cpu_s(schedd) - cpu_s}
        figures["added memory, MiB"] = (schedd.memory_info().rss - before) / 2**20
        cpu_s, start = _cpu_s(schedd), time.perf_counter()
        listed = bed.run("condor_q", "-af:j", "Cmd", "JobStatus", "QDate").stdout
        figures |= {"list, s": time.perf_counter() - start, "list, CPU s": _cpu_s(schedd) - cpu_s}
        assert listed.count("\n") == len(rows)
        return figures
