"""What Slurm's accounting database says about a user's rights and limits."""

import re

from msgspec import Struct

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.commands import output, reading
from anyq.pools.runner import Runner
from anyq.pools.slurm.nodes import listed


class Rights(Struct, frozen=True):
    """An empty set means that nothing is known."""

    accounts: frozenset[str] = frozenset()
    parent_accounts: frozenset[str] = frozenset()
    qos: frozenset[str] = frozenset()
    max_jobs: int | None = None


async def query_rights(runner: Runner, configuration: str) -> Rights:
    """`configuration` is what `scontrol show config` prints."""
    settings = _settings(configuration)
    enforced = settings.get("AccountingStorageEnforce", "")
    if "associations" not in enforced:
        return Rights()
    try:
        with reading("sacctmgr"):
            return await _query(runner, settings["ClusterName"], has_limits="limits" in enforced)
    except PoolUnreachable:
        return Rights()  # The controller takes jobs while its database is away.


async def check_sees_all_jobs(runner: Runner, configuration: str) -> None:
    """Where jobs are private, squeue leaves other users' out without a word, and they would seem to be gone."""
    settings = _settings(configuration)
    is_privileged = runner.user in ("root", settings.get("SlurmUser", "").partition("(")[0])
    if is_privileged or "jobs" not in listed(settings.get("PrivateData", "")):
        return
    done = await runner.run(["sacctmgr", "--noheader", "--parsable2", "show", "user", runner.user, "format=AdminLevel"])
    if not re.search(r"Operator|Administrator", done.stdout):
        raise PoolUnreachable(
            f"Slurm hides other users' jobs from {runner.user} (PrivateData=jobs): give it AdminLevel=Operator"
        )


def _settings(configuration: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(.*)$", configuration, re.MULTILINE))


async def _query(runner: Runner, cluster: str, has_limits: bool) -> Rights:
    async def table(*words: str) -> list[list[str]]:
        listing = await output(runner, ["sacctmgr", "--noheader", "--parsable2", "show", *words])
        return [line.split("|") for line in listing.splitlines()]

    associations = ("associations", f"cluster={cluster}")
    own = await table(*associations, f"user={runner.user}", "format=Account,QOS,DefaultQOS,MaxSubmit,GrpSubmit")
    if not own:
        return Rights()
    parents = {name: parent for name, parent in await table(*associations, "format=Account,ParentName") if parent}
    qos_limits = dict(await table("qos", "format=Name,MaxSubmitJobsPerUser"))

    limits: list[float] = []
    for _, names, default, own_limit, group_limit in own:
        qos = default or (names if len(listed(names)) == 1 else "normal")
        stated = [qos_limits.get(qos) or own_limit, group_limit]  # A QOS's limit replaces the association's.
        limits.append(min((int(limit) for limit in stated if limit), default=float("inf")))
    # The most generous one: under a tighter association the pool says when it is full.
    limit = max(limits)

    accounts = frozenset(row[0] for row in own)
    above: set[str] = set()
    for account in accounts:
        while account in parents and (account := parents[account]) not in above:
            above.add(account)
    return Rights(
        accounts=accounts,
        parent_accounts=frozenset(above),
        qos=frozenset(name for row in own for name in listed(row[1])),
        max_jobs=int(limit) if has_limits and limit != float("inf") else None,
    )
