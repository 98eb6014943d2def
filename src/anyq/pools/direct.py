"""What the adapters share in reporting jobs that did not come through them."""

from anyq.pools.adapter import DirectJob


def direct_job(account: str, user: str, cpus: int, memory_mib: int = 0, gpus: int = 0) -> DirectJob:
    """0 stands for an amount that is not known. A running job has at least one core."""
    others = {name: amount for name, amount in (("memory_mib", memory_mib), ("gpus", gpus)) if amount > 0}
    return DirectJob(account=account, user=user, amounts={"cpus": max(1, cpus), **others})
