"""The running jobs of all users, as squeue lists them."""

import math
import re
from collections.abc import Collection, Iterator

from anyq.pools.adapter import DirectJob
from anyq.pools.direct import direct_job
from anyq.pools.slurm.jobs import rows
from anyq.pools.text import is_tag

DIRECT_FIELDS = (
    "JobID", "Account", "UserName", "Comment", "NumCPUs", "NumNodes", "NumTasks", "tres-alloc", "tres-per-job",
    "tres-per-node", "tres-per-task",
)  # fmt: skip


def parse_direct_jobs(
    listing: str, terminator: str, accounts: Collection[str], tag_prefix: str, known: Collection[str]
) -> Iterator[DirectJob]:
    spellings = {account.lower(): account for account in accounts}  # Slurm's accounting keeps them in lower case.
    for row in rows(listing, terminator, len(DIRECT_FIELDS)):
        native_id, account, user, comment, cpus, nodes, tasks, allocated, per_job, per_node, per_task = row
        if account.lower() not in spellings or native_id in known or is_tag(comment, tag_prefix):
            continue
        amounts = dict(re.findall(r"([^,=]+)=([^,]*)", allocated))
        typed_gpus = sum(int(amount) for name, amount in amounts.items() if name.startswith("gres/gpu:"))
        # GPUs are in the allocation only where AccountingStorageTRES names them.
        asked_gpus = max(_gpus(per_job), _gpus(per_node) * _count(nodes), _gpus(per_task) * _count(tasks))
        gpus = int(amounts.get("gres/gpu", 0)) or typed_gpus or asked_gpus
        yield direct_job(spellings[account.lower()], user, int(cpus), _mib(amounts.get("mem", "0")), gpus)


def _gpus(request: str) -> int:
    """Versions differ: `gpu:2`, `gres:gpu:a100:2`, `gres/gpu=2`, or `gres/gpu` for one."""
    found = (re.fullmatch(r"(?:gres[:/])?gpu(?::[^:=]+)??(?:[:=](\d+))?", term) for term in request.split(","))
    return sum(int(each[1] or 1) for each in found if each)


def _count(text: str) -> int:
    return int(text) if text.isdigit() else 1


def _mib(text: str) -> int:
    digits = text.rstrip("KMGTP")
    return math.ceil(float(digits) * 1024.0 ** ("KMGTP".index(text[len(digits) :] or "M") - 1))
