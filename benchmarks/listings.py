"""Figures for the API's listings, and the commands that print them."""

import json
import statistics
import subprocess
from pathlib import Path

from anyq.agent.imitations import FIRST_ALIAS
from anyq.client.api import connect
from anyq.paths import Paths
from benchmarks.harness import anyq, compare, seconds
from benchmarks.stored import TASKS, filled_server

GOAL_MS = 200
STORES = {"2 arrays that have ended": (2, True), "100,000 jobs that have ended": (100_000, True)}
STORES["100,000 jobs that wait"] = (100_000, False)


def targets(jobs):
    """The largest pages, the last pages, and filters that must look at everything."""
    late = TASKS // jobs - 5
    of_jobs = ["limit=1000", "limit=1000&order=oldest&states=done&states=queued", "limit=1000&cursor=1000"]
    of_jobs += ["states=suspended", "search=nowhere", "search=SWEEP-7&limit=1000", "name=sweep-1", "owner=nobody"]
    of_jobs += ["group=none", "limit=1000&" + "&".join(f"ids={each}" for each in range(1, 100_000, 100))]
    of_a_job = ["", "/status", "/why", f"?task={late}", "?result=failed&limit=1000", "/attempts?limit=1000"]
    of_a_job += [
        f"/attempts?cursor={late}.0",
        "/attempts?result=cancelled",
        "/tasks?limit=1000",
        f"/tasks?cursor={late}",
    ]
    of_a_job += [f"/tasks?limit=1000&states={each}" for each in ("failed", "running", "done&states=queued")]
    others = ["pools", "nodes", "shares", "usage?by=user", "history", "history?since=9999999999", "guarantees"]
    others += ["drains", "leases", "credentials", "server", "metrics", "events/next", "imitated/nodes"]
    return [
        *(f"/jobs?{each}" for each in of_jobs),
        *(f"/jobs/{jobs}{each}" for each in of_a_job),
        *(f"/{each}" for each in others),
    ]


def queries():
    """What squeue, sacct and condor_q ask, each as its path and its body."""
    ids = [{"id": FIRST_ALIAS + each} for each in range(0, TASKS, TASKS // 100)]
    of_jobs = [{}, {"ended_since": 0}, {"ended_since": 2**39}, {"ended_since": 0, "targets": ids}]
    of_clusters = [{}, {"with_ads": True}, {"constraint": "ProcId > 5"}, {"owners": ["nobody"]}]
    return [
        *(("/imitated/jobs", json.dumps(each)) for each in of_jobs),
        *(("/imitated/clusters", json.dumps(each)) for each in of_clusters),
    ]


def ask(connection, target, body=""):
    status, _, content = connection.request("POST" if body else "GET", target, body.encode(), 60)
    if status != 200:
        raise RuntimeError(f"{target}: {content}")


def first_output(*arguments):
    """`logs` then goes on through every task's files."""
    with subprocess.Popen(["anyq", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        process.kill()
    if not line:
        raise RuntimeError(f"anyq {arguments} printed nothing")


def measure(jobs, have_ended, rounds):
    def median_ms(action, *arguments):
        return 1000 * statistics.median(seconds(action, *arguments) for _ in range(rounds))

    connection = connect(Paths())
    times = {target: median_ms(ask, connection, target) for target in targets(jobs)}
    times |= {" ".join(query): median_ms(ask, connection, *query) for query in queries()}
    connection.close()
    commands = {f"anyq {line}": median_ms(anyq, *line.split()) for line in ("jobs", f"show {jobs}", f"why {jobs}")}
    if have_ended:
        (folder := Path(Paths().logs_of(jobs))).mkdir(parents=True, exist_ok=True)
        (folder / "0.out").write_text("0\n")
        commands[f"anyq logs {jobs}, to its first line"] = median_ms(first_output, "logs", jobs)
    return times, commands


def listings(rounds):
    """milliseconds for the API's listings, with 1,000,000 tasks stored"""
    for name, (jobs, have_ended) in STORES.items():
        with filled_server(jobs, have_ended):
            times, commands = measure(jobs, have_ended, rounds)
        print(f"  {name}: the slowest of {len(times)} requests, and whole commands")
        for target, ms in [*sorted(times.items(), key=lambda pair: -pair[1])[:5], *commands.items()]:
            print(f"    {target[:60]:60}{ms:10,.1f}")
        compare("slowest request, in ms", max(times.values()), f"under {GOAL_MS}")
