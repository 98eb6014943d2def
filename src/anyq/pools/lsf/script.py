"""Writing bsub scripts."""

import re

from anyq.pools.adapter import NativeRequest
from anyq.pools.queued.directives import Dialect, Option, account_option, plain_name
from anyq.pools.queued.plan import Plan
from anyq.pools.shares import share
from anyq.pools.text import launcher

_DIALECT = Dialect(
    system="LSF",
    prefix="#BSUB",
    forbidden=frozenset(
        [
            "-I",
            "-Ip",
            "-Is",
            "-IS",
            "-ISp",
            "-ISs",
            "-IX",
            "-K",
            "-r",
            "-Q",
            "-m",
            "-e",
            "-eo",
            "-oo",
            "-pack",
            "-nnodes",
        ]
    ),
    repeatable=frozenset(["-R"]),
)
_KIB = {"KB": 1, "MB": 2**10, "GB": 2**20, "TB": 2**30}


def write_script(job: NativeRequest, plan: Plan, may_be_exclusive: bool, unit: str | None) -> str:
    for option in _DIALECT.extra(job):
        if option[0] == "-R" and re.search(r"\bspan *\[", " ".join(option)):
            raise _DIALECT.conflict(" ".join(option))
    cpus = plan.chunk["cpus"]
    options: list[Option] = [
        ("-J", plain_name(job.name)),
        ("-Jd", job.tag),
        ("-rn",),
        ("-cwd", "/"),
        ("-o", "/dev/null"),  # LSF would add a report of its own to the log, and without a file it sends mail.
        ("-q", plan.queue.name),
        ("-n", str(cpus * plan.nodes)),
        ("-R", "span[hosts=1]" if plan.nodes == 1 else f"span[ptile={cpus}]"),
        *_reservations(plan, unit),
        *_placement(plan),
        *account_option("-P", job.account),
    ]
    if plan.is_exclusive and may_be_exclusive:
        options.append(("-x",))
    for name, limit_s in (("-W", job.request.get("time_s")), ("-c", job.request.get("cpu_time_s"))):
        if limit_s is not None:
            options.append((name, str(max(1, share(limit_s, 60)))))
    return _DIALECT.script(job, options, launcher(job))


def _reservations(plan: Plan, unit: str | None) -> list[Option]:
    """Each amount says what it is per, and its unit unless the site's own is known: the defaults are the site's."""
    chunk, kib_each, suffix = plan.chunk, _KIB[unit or "MB"], "" if unit else "MB"

    def size(mib: int) -> str:
        return f"{share(mib * 1024 * 10**4, kib_each) / 10**4:.4f}".rstrip("0").removesuffix(".") + suffix

    spellings = {name.lower(): name for name in plan.hosts[0].resources}
    terms = [
        f"{name}={size(chunk[need])}" for need, name in (("memory_mib", "mem"), ("disk_mib", "tmp")) if need in chunk
    ]
    terms += [f"{spellings[name]}={count}" for name, count in plan.named.items()]
    options: list[Option] = [("-R", f"rusage[{':'.join(f'{term}/host' for term in terms)}]")] if terms else []
    if "memory_mib" in chunk:  # A site may apply this limit to the whole job.
        options.append(("-M", f"{share(chunk['memory_mib'] * plan.nodes * 1024, kib_each)}{suffix}"))
    if "gpus" in chunk:
        options.append(("-gpu", f"num={chunk['gpus']}/host:j_exclusive=yes"))
    return options


def _placement(plan: Plan) -> list[Option]:
    """Unless told otherwise, LSF picks only hosts of the submitting host's type."""
    others = plan.others
    if len(others) >= len(plan.hosts):
        return [("-R", "select[type==any]"), ("-m", " ".join(host.name for host in plan.hosts))]
    clauses = ["type==any", *(f"hname!='{host.name}'" for host in others)]
    return [("-R", f"select[{' && '.join(clauses)}]")]
