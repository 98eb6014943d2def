"""Writing qsub scripts for Grid Engine."""

import shlex

from msgspec import Struct
from msgspec.structs import replace

from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.gridengine.complexes import Complex, complex_for
from anyq.pools.queued.directives import Dialect, Option, account_option, assigned, plain_name
from anyq.pools.queued.hosts import Queue, clock
from anyq.pools.queued.plan import Plan
from anyq.pools.shares import share, with_margin
from anyq.pools.text import is_plain_path, launcher

_DIALECT = Dialect(
    system="Grid Engine",
    prefix="#$",
    forbidden=frozenset(
        [
            "-t",
            "-tc",
            "-b",
            "-sync",
            "-now",
            "-verify",
            "-w",
            "-clear",
            "-C",
            "-e",
            "-cwd",
            "-masterq",
            "-ckpt",
            "-help",
        ]
    ),
    repeatable=frozenset(["-l", "-hold_jid"]),
)

# Grid Engine ends a job with SIGKILL. Most sites send it to all the job's processes, and some only to the script's
# process group. For those, the command stays out of that group, and a guard asks it to end once the script has gone.
# Statuses 99 and 100 would requeue or park the job.
_BODY = """\
trap : USR1 USR2 XCPU
setsid /bin/sh -c {command} &
child=$!
setsid /bin/sh -c 'trap "" USR1 USR2 XCPU; while kill -0 $0; do sleep 1; done; kill $1' $$ $child 2>/dev/null &
guard=$!
while wait $child; status=$?; kill -0 $child 2>/dev/null; do :; done
kill $guard
case $status in 99 | 100) status=1 ;; esac
exit $status"""


class Site(Struct, frozen=True):
    complexes: dict[str, Complex] = {}
    environments: dict[str, dict[str, str]] = {}  # By queue, each parallel environment's allocation rule.
    projects: frozenset[str] = frozenset()
    subordinates: frozenset[str] = frozenset()  # Queues whose jobs are suspended to make room for another's.


CPU_TIME_MARGIN_S = 30


def write_script(job: NativeRequest, plan: Plan, site: Site) -> str:
    resources = _resources(job, plan, site)
    plan = _without_forced(job, plan, site, resources)
    queue = plan.queue.name
    options: list[Option] = [
        ("-N", plain_name(job.name)),
        ("-hold_jid", job.tag),  # No job has this name. Unlike a job's context, it shows in qstat's listing.
        ("-r", "n"),
        ("-S", "/bin/sh"),
        ("-wd", "/"),
        ("-j", "y"),
        ("-o", job.log if is_plain_path(job.log) else "/dev/null"),
        ("-q", ",".join(f"{queue}@{host.name}" for host in plan.hosts) if plan.others else queue),
        *_parallel(plan, site),
        *(("-l", f"{name}={value}") for name, value in resources.items()),
        *account_option("-P" if job.account in site.projects else "-A", job.account),
    ]
    return _DIALECT.script(job, options, _BODY.format(command=shlex.quote(launcher(job))))


def _parallel(plan: Plan, site: Site) -> list[Option]:
    cpus = plan.chunk["cpus"]
    if cpus * plan.nodes == 1:
        return []
    suitable = ["$pe_slots", str(cpus)] if plan.nodes == 1 else [str(cpus)]
    for rule in suitable:
        for name, its_rule in site.environments[plan.queue.name].items():
            if its_rule == rule:
                return [("-pe", name, str(cpus * plan.nodes))]
    where = "one host" if plan.nodes == 1 else "each host"
    raise JobRefused(f"the queue {plan.queue.name} has no parallel environment that gives {cpus} slots on {where}")


def _resources(job: NativeRequest, plan: Plan, site: Site) -> dict[str, str]:
    request = job.request
    shared = frozenset.intersection(*(host.resources for host in plan.hosts))
    offered = [site.complexes[name] for name in sorted(shared)]
    needs = {name: amount for name, amount in plan.chunk.items() if name != "cpus"}
    if request.get("whole_memory") and any(each.amount_name == "memory_mib" for each in offered):
        least_mib = min(host.capacity["memory_mib"] for host in plan.hosts)
        needs["memory_mib"] = least_mib - least_mib % plan.chunk["cpus"]

    resources: dict[str, str] = {}
    for need, amount in needs.items():
        if consumables := [each for each in offered if each.amount_name == need]:
            resources |= {each.name: _value(each, amount, plan) for each in consumables}
        elif need == "memory_mib":
            # Nothing is set aside. A limit is per slot, and a load value is what the host has free at the start.
            name = complex_for(need, site.complexes, "mem_free")
            resources[name] = f"{share(amount, plan.chunk['cpus']) if name.startswith(('h_', 's_')) else amount}M"
        else:
            raise JobRefused(f"the queue {plan.queue.name} has no consumable for {need.removesuffix('_mib')}")
    if plan.is_exclusive:
        resources |= {each.name: "true" for each in offered if each.relation == "EXCL"}
    if "time_s" in request:
        resources[complex_for("time_s", site.complexes, "h_rt")] = clock(
            _time_to_ask_s(request["time_s"], plan.queue, site)
        )
    if "cpu_time_s" in request:
        # It kills without a trace of why, so the wrapper's own limit must come first.
        name = complex_for("cpu_time_s", site.complexes, "h_cpu")
        resources[name] = clock(request["cpu_time_s"] + CPU_TIME_MARGIN_S)
    return resources


def _time_to_ask_s(time_s: int, queue: Queue, site: Site) -> int:
    """Grid Engine counts the time for which a job is suspended. The wrapper, which enforces `time_s`, does not."""
    if queue.max_time_s and queue.name in site.subordinates:
        return max(time_s, queue.max_time_s)
    return with_margin(time_s, [queue.max_time_s])


def _value(consumable: Complex, amount: int, plan: Plan) -> str:
    """Grid Engine multiplies most consumables by the number of slots."""
    if consumable.consumable == "JOB" and plan.nodes > 1:
        raise JobRefused(f"Grid Engine sets {consumable.name} aside only on a job's first host")
    parts = plan.chunk["cpus"] if consumable.consumable == "YES" else 1
    if consumable.type == "MEMORY":
        return f"{amount // parts}M" if amount % parts == 0 else f"{amount * 1024 // parts}K"
    return f"{amount * 10**6 // parts / 10**6:f}".rstrip("0").removesuffix(".")


def _without_forced(job: NativeRequest, plan: Plan, site: Site, resources: dict[str, str]) -> Plan:
    """A host with a forced resource takes only jobs that ask for it."""
    asked = {
        *resources,
        *(name for option in _DIALECT.extra(job) if option[0] == "-l" for name in assigned(option[1:])),
    }
    forced = {c.name for c in site.complexes.values() if c.requestable == "FORCED" and not asked & {c.name, c.shortcut}}
    hosts = [host for host in plan.hosts if not host.resources & forced]
    if len(hosts) < plan.nodes:
        names = ", ".join(sorted({name for host in plan.hosts for name in host.resources & forced}))
        raise JobRefused(f"the queue {plan.queue.name} takes only jobs that ask for {names}")
    return replace(plan, hosts=hosts)
