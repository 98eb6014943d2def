"""Figures for a large laboratory, beside HTCondor. ANYQ_LABORATORY=0.1 runs them at a tenth of the size."""

import os
import statistics
from dataclasses import replace

from benchmarks import filling, negotiator, queueing
from benchmarks.big_site import Laboratory
from benchmarks.harness import apart, compare

SITE = Laboratory().scaled(float(os.environ.get("ANYQ_LABORATORY", "1")))
FILL, PASS, MEMORY = "fill every core, s", f"after {filling.ENDING} tasks end, ms", "memory, with the helper's, MiB"


def _medians(title, rounds, measure, *arguments):
    found = [apart(measure, *arguments) for _ in range(rounds)]
    figures = {name: statistics.median(each[name] for each in found) for name in found[0]}
    print(f"  {title}")
    for name, value in figures.items():
        print(f"    {name:44}{value:12,.2f}", flush=True)
    return figures


def laboratory(rounds):
    """filling 12,500 nodes from 1,000,000 tasks, beside one cycle of condor_negotiator"""
    ours = _medians("anyq", rounds, filling.fill, SITE)
    # The negotiator tries every node for each user, so it is also shown at its best.
    for title, site in [("on the same ads", SITE), ("if all jobs were one user's", replace(SITE, users=1))]:
        theirs = _medians(f"HTCondor {title}", 1, negotiator.cycle, site)
        compare(f"times as fast as the negotiator {title}", theirs["one cycle, s"] / ours[FILL], 10)
    compare("a pass, in ms", ours[PASS], "under 20")


def separate_jobs(rounds):
    """100,000 separate jobs, beside the schedd, and a restart with 1,000,000 tasks queued"""
    ours = _medians("anyq", rounds, queueing.queue, SITE)
    theirs = _medians("HTCondor", 1, negotiator.separate_jobs, SITE, queueing.rows(SITE))
    for name, goal in {"submit, s": 5, "list, s": 2, "added memory, MiB": 1}.items():
        compare(f"HTCondor's figure over anyq's, for {name}", theirs[name] / ours[name], goal)


def growth(_):
    """filling at ten times the nodes and tasks, and with 20 times the distinct shapes"""
    base = _medians("as it is", 1, filling.fill, SITE)
    for title, site, factor in [("ten times", SITE.scaled(10), 10), ("20,000 shapes", replace(SITE, kinds=20_000), 20)]:
        figures = _medians(title, 1, filling.fill, site)
        for name in ("connect the nodes, s", FILL, PASS, MEMORY):
            compare(f"growth of {name}", figures[name] / base[name], f"at most {factor}")
