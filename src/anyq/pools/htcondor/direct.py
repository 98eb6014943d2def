"""The running jobs of all users, as condor_q lists them."""

import math
from collections.abc import Collection, Iterable, Iterator

from anyq.pools.adapter import DirectJob
from anyq.pools.direct import direct_job
from anyq.pools.htcondor.ads import JsonAd, lowered

# Without the ids, condor_q drops some of the jobs.
DIRECT_ATTRIBUTES = (
    "ClusterId,ProcId,Owner,AcctGroup,AccountingGroup,CurrentHosts,CpusProvisioned,RequestCpus,MemoryProvisioned,"
    "RequestMemory,GPUsProvisioned,RequestGPUs"
)
# Running, sending its output or suspended, and not in the scheduler, grid or local universe, which take no slot.
CHARGED_FOR_A_SLOT = (
    "member(JobStatus, {2, 6, 7}) && !member(JobUniverse, {7, 9, 12})"
    " && (AcctGroup =!= undefined || AccountingGroup =!= undefined)"
)


def parse_direct_jobs(ads: Iterable[JsonAd], accounts: Collection[str], known: Collection[str]) -> Iterator[DirectJob]:
    spellings = {account.lower(): account for account in accounts}  # The negotiator ignores the case of groups.
    for ad in map(lowered, ads):
        # AccountingGroup ends with the user's name, and jobs that set it themselves have no AcctGroup.
        charged = str(ad.get("accountinggroup") or "")
        group = str(ad.get("acctgroup") or charged.rpartition(".")[0] or charged).lower()
        if group in spellings and f"{ad.get('clusterid')}.{ad.get('procid')}" not in known:
            slots = _number(ad, "currenthosts") or 1
            amounts = (_number(ad, f"{name}provisioned", f"request{name}") for name in ("cpus", "memory", "gpus"))
            yield direct_job(spellings[group], ad["owner"], *(amount * slots for amount in amounts))


def _number(ad: JsonAd, *names: str) -> int:
    """The first that is not an expression."""
    values = (ad.get(name) for name in names)
    return next((math.ceil(value) for value in values if isinstance(value, int | float) and math.isfinite(value)), 0)
