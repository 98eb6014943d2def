"""Times, sizes and sets of indices, as Slurm prints them."""

from __future__ import annotations

import os
import time

UNITS = "KMGTP"


def duration(seconds: float, padded: bool = False) -> str:
    """As squeue has it, or with `padded` as sacct and scontrol do."""
    days, hours, minutes, rest = (
        int(seconds // 86400),
        int(seconds // 3600 % 24),
        int(seconds // 60 % 60),
        int(seconds % 60),
    )
    if days:
        return f"{days}-{hours:02}:{minutes:02}:{rest:02}"
    if padded or hours:
        return f"{hours:0{1 + padded}}:{minutes:02}:{rest:02}"
    return f"{minutes}:{rest:02}"


def moment(at: float | None, unknown: str) -> str:
    pattern = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(pattern if "%" in pattern else "%Y-%m-%dT%H:%M:%S", time.localtime(at)) if at else unknown


def now_as_heading() -> str:
    return time.strftime("%a %b %d %H:%M:%S %Y")


def size(mebibytes: float, unit: str = "") -> str:
    """Without a `unit`, in the largest that loses nothing."""
    if not unit:
        unit = next(
            (each for each, half in (("T", 2**19), ("G", 2**9)) if mebibytes > half and not mebibytes % half), "M"
        )
    amount = mebibytes * 1024 / 1024 ** UNITS.index(unit)
    return "0" if not amount else f"{amount:.0f}{unit}" if amount % 1 == 0 else f"{amount:.2f}{unit}"


def indices(runs: list[range]) -> str:
    """Slurm writes a step only for a set that is long and wholly regular."""
    first, last, count = runs[0][0], runs[-1][-1], sum(map(len, runs))
    if len(runs) == 1 and runs[0].step > 1 and count > 5 and last - first > 10:
        return f"{first}-{last}:{runs[0].step}"
    spans: list[list[int]] = []
    for run in runs:
        for low, high in [(run[0], run[-1])] if run.step == 1 else zip(run, run, strict=True):
            if spans and spans[-1][1] == low - 1:
                spans[-1][1] = high
            else:
                spans.append([low, high])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
