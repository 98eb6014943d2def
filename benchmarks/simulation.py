"""`anyq simulate` on public traces: how well the default schedules, and how long that takes."""

import gzip
import json
import tempfile
from pathlib import Path

from benchmarks.harness import TRACES, anyq, in_turns, seconds

KTH, LCG, NASA = (TRACES / f"{name}.swf.gz" for name in ("KTH-SP2-1996", "LCG-2005", "NASA-iPSC-1993-3.1-cln"))


def squeezed(trace, factor, path):
    """The same jobs, with the time between submissions multiplied by `factor`."""
    records = [line.split() for line in gzip.decompress(trace.read_bytes()).decode().splitlines()]
    records = [each for each in records if each and not each[0].startswith(";")]
    path.write_text("".join(f"{n} {round(int(at) * factor)} {' '.join(rest)}\n" for n, at, *rest in records))
    return path


def traces(_rounds):
    """mean bounded slowdown, mean wait in minutes and longest wait in hours, under EASY and under the default"""
    with tempfile.TemporaryDirectory() as folder:
        cases = {"KTH, 100 cores": (KTH, 100), "LCG, 1,800 cores": (LCG, 1800), "NASA, 128 cores": (NASA, 128)}
        for factor in (0.8, 0.6):
            cases[f"NASA in {factor} of the time"] = (squeezed(NASA, factor, Path(folder, str(factor))), 128)
        for name, (trace, cpus) in cases.items():
            for each in json.loads(anyq("simulate", trace, "--cpus", cpus, "--policy", "easy,default", "--json")):
                figures = (each["mean_bounded_slowdown"], each["mean_wait_s"] / 60, each["max_wait_s"] / 3600)
                print(f"  {name:26}{each['name']:9}", *(f"{figure:9.2f}" for figure in figures), flush=True)


def simulate(rounds):
    """seconds for the whole command"""
    cases = {
        "KTH (goal: 15)": (KTH, "--cpus", 100),
        "LCG, 170 sites of 24,515 cores (goal: 60)": (LCG, "--cpus", 24515, "--by-site"),
        "LCG, 170 sites of 2,000 cores": (LCG, "--cpus", 2000, "--by-site"),
    }
    in_turns({name: lambda case=case: seconds(anyq, "simulate", *case) for name, case in cases.items()}, rounds)
