"""The running jobs of all users, as `qstat -f -t` lists them."""

import re
from collections.abc import Collection, Iterator

from anyq.pools.adapter import DirectJob
from anyq.pools.direct import direct_job
from anyq.pools.pbs.jobs import job_tag, job_user
from anyq.pools.pbs.records import members, mib, parse_records
from anyq.pools.text import is_tag


def parse_direct_jobs(
    listing: str, accounts: Collection[str], tag_prefix: str, known: Collection[str], is_torque: bool
) -> Iterator[DirectJob]:
    for native_id, record in parse_records(listing, "Job Id: ").items():
        is_running = record["job_state"] in ("R", "E") and "[]" not in native_id  # An array is not one of its tasks.
        account = record.get("Account_Name", "")
        if not is_running or account not in accounts or native_id in known or is_tag(job_tag(record), tag_prefix):
            continue
        asked = members(record, "Resource_List")
        if is_torque:
            cpus, gpus = _count_devices(record.get("exec_host", "")), _count_devices(record.get("exec_gpus", ""))
        else:
            cpus, gpus = int(asked.get("ncpus", 0)), int(asked.get("ngpus", 0))
        memory_mib = mib(asked.get("mem", "")) or mib(asked.get("pmem", "")) * cpus
        yield direct_job(account, job_user(record), cpus, memory_mib, gpus)


def _count_devices(places: str) -> int:
    """Torque writes `a/0+a/1+b/0`, and from version 5 `a/0-1,4+b/0`."""
    ranges = re.findall(r"[/,](\d+)(?:-(\d+))?", places)
    return sum(int(last or first) - int(first) + 1 for first, last in ranges)
