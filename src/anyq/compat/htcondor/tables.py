"""condor_q's tables. Their columns widen for anyq's long ids, as the real ones would."""

from __future__ import annotations

import os
import time

from anyq.compat.htcondor.attributes import plain
from anyq.printable import masked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Json = dict[str, Any]
    Ad = dict[str, str]

_LETTERS = {"1": "I", "2": "R", "5": "H", "7": "S"}


def totals(whose: str, counts: dict[str, int]) -> str:
    idle, running, held, suspended = (counts.get(each, 0) for each in ("queued", "running", "held", "suspended"))
    return (
        f"Total for {whose}: {idle + running + held + suspended} jobs; 0 completed, 0 removed, {idle} idle, "
        f"{running} running, {held} held, {suspended} suspended"
    )


def batches(clusters: list[Json]) -> list[str]:
    """A line for each job."""
    names = [masked(each["batch_name"] or f"ID: {each['cluster']}") for each in clusters]
    owner_width = max([5, *(len(each["owner"]) for each in clusters)])
    name_width = max([10, *map(len, names)]) + 1 if clusters else 13
    has_held = not clusters or any(each["counts"].get("held") for each in clusters)
    heads = f"  SUBMITTED   DONE   RUN    IDLE{'   HOLD' * has_held}  TOTAL JOB_IDS"
    lines = [f"{'OWNER':{owner_width}} {'BATCH_NAME':{name_width}} {heads}"]
    for each, name in zip(clusters, names, strict=True):
        counts, first, last = each["counts"], each["processes"][0][0], each["processes"][-1][1]
        figures = [each["done"], counts.get("running", 0) + counts.get("suspended", 0), counts.get("queued")]
        figures += [*[counts.get("held")] * has_held, each["size"]]
        ids = f"{each['cluster']}.{first}" + (f"-{last}" if last != first else "")
        cells = " ".join(f"{figure or '_':>6}" for figure in figures)
        lines.append(f"{each['owner']:{owner_width}} {name:{name_width}} {_date(each['submitted_at'])} {cells} {ids}")
    return lines


def _date(at: float) -> str:
    moment = time.localtime(at)
    return f"{moment.tm_mon:2}/{moment.tm_mday:<2} {moment.tm_hour:02}:{moment.tm_min:02}"


def _times(ad: Ad) -> str:
    days, seconds = divmod(max(0, int(ad.get("RemoteWallClockTime", 0))), 86400)
    return f"{_date(int(ad['QDate']))} {days:3}+{time.strftime('%H:%M:%S', time.gmtime(seconds))}"


def _usual(ad: Ad) -> str:
    command = f"{os.path.basename(plain(ad['Cmd']))} {plain(ad['Args'])}".rstrip()
    return f"{_times(ad)} {_LETTERS[ad['JobStatus']]:2} {ad['JobPrio']:3}  0.0 {command}"


def _held(ad: Ad) -> str:
    return f"{_date(int(ad['QDate']))} {ad['HoldReasonCode']:>4}     {plain(ad['HoldReason'])}"


def _running(ad: Ad) -> str:
    return f"{_times(ad)} {plain(ad.get('RemoteHost', '[????????????????]'))}"


def _idle(ad: Ad) -> str:
    return f"{'Vanilla':9} {ad['RequestCpus']:>4} {ad['RequestMemory']:>6} {0:6} undefined"


VIEWS: dict[int | None, tuple[str, Callable[[Ad], str]]] = {  # By the status that is asked for.
    None: ("  SUBMITTED     RUN_TIME ST PRI SIZE CMD", _usual),
    1: ("UNIVERSE  CPUS MEMORY STARTS LAST_HOST", _idle),
    2: ("  SUBMITTED     RUN_TIME HOST(S)", _running),
    5: ("HELD_SINCE  CODE/SUB HOLD_REASON", _held),
}


def jobs(ads: list[Ad], status: int | None) -> list[str]:
    """A line for each task."""
    heads, cells = VIEWS[status]
    ids = [f"{ad['ClusterId']:>4}.{ad['ProcId']:3}" for ad in ads]
    width = max([8, *map(len, ids)])
    rows = (f"{each:{width}} {plain(ad['Owner']):14} {cells(ad)}" for each, ad in zip(ids, ads, strict=True))
    return [f"{' ID':{width}} {'OWNER':14} {heads}", *map(masked, rows)]
