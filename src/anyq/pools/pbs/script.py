"""Writing qsub scripts for PBS."""

import zlib
from collections.abc import Mapping

from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.pbs.jobs import TAG_VARIABLE
from anyq.pools.pbs.nodes import AMOUNT_NAMES, Node
from anyq.pools.queued.directives import Dialect, Option, account_option, assigned, plain_name
from anyq.pools.queued.hosts import clock
from anyq.pools.queued.plan import Plan, holds
from anyq.pools.text import launcher

Nodes = Mapping[str, Node]

_DIALECT = Dialect(
    system="PBS",
    prefix="#PBS",
    forbidden=frozenset(["-J", "-t", "-I", "-X", "-x", "-z", "-C", "-e", "-k", "-u"]),
    repeatable=frozenset(["-l"]),
)
_OWN_RESOURCES = {"select", "nodes", "procs", "ncpus", "block"}


def write_script(job: NativeRequest, plan: Plan, nodes: Nodes, is_torque: bool) -> str:
    for name, *values in _DIALECT.extra(job):
        # PBS reads -lselect=2 as -l select=2.
        if len(name) > 2 or (name in ("-l", "-W") and _OWN_RESOURCES.intersection(assigned(values))):
            raise _DIALECT.conflict(" ".join([name, *values]))
    options: list[Option] = [
        ("-N", plain_name(job.name)),
        ("-v", f"{TAG_VARIABLE}={job.tag}"),
        ("-r", "n"),
        ("-S", "/bin/sh"),
        ("-j", "oe"),
        ("-o", "/dev/null"),  # PBS would copy its own file over the log when the job ends.
        ("-q", plan.queue.name),
        *(_torque_resources if is_torque else _openpbs_resources)(job, plan, nodes),
        *account_option("-A", job.account),
    ]
    if "time_s" in job.request:
        options.append(("-l", f"walltime={clock(job.request['time_s'])}"))
    if "cpu_time_s" in job.request:
        options.append(("-l", f"cput={clock(job.request['cpu_time_s']).removeprefix('00:')}"))
    return _DIALECT.script(job, options, launcher(job))


def _openpbs_resources(job: NativeRequest, plan: Plan, nodes: Nodes) -> list[Option]:
    chunk = dict(plan.chunk)
    if job.request.get("whole_memory"):
        chunk["memory_mib"] = min(host.capacity["memory_mib"] for host in plan.hosts)
    shared = sorted(frozenset.intersection(*(host.resources for host in plan.hosts)))
    spellings = {AMOUNT_NAMES.get(resource, resource.lower()): resource for resource in shared}
    terms = [f"mpiprocs={plan.ranks}"] if plan.ranks > 1 else []
    for need, amount in chunk.items():
        if need not in spellings:
            raise JobRefused(f"the queue {plan.queue.name} has no resource for {need.removesuffix('_mib')}")
        terms.append(f"{spellings[need]}={amount}{'mb' if need.endswith('_mib') else ''}")
    selectors, pinned = _placement(job, plan, nodes)
    chunks = [["1", *terms, f"host={name}"] for name in pinned] or [[str(plan.nodes), *terms, *selectors]]
    place = ("scatter" if plan.nodes > 1 else "pack") + (":exclhost" if plan.is_exclusive else "")
    return [("-l", f"select={'+'.join(map(':'.join, chunks))}"), ("-l", f"place={place}")]


def _torque_resources(job: NativeRequest, plan: Plan, nodes: Nodes) -> list[Option]:
    terms = [f"ppn={plan.chunk['cpus']}", *([f"gpus={plan.chunk['gpus']}"] if "gpus" in plan.chunk else [])]
    selectors, pinned = _placement(job, plan, nodes)
    chunks = [[name, *terms] for name in pinned] or [[str(plan.nodes), *terms, *selectors]]
    options: list[Option] = [("-l", f"nodes={'+'.join(map(':'.join, chunks))}")]
    if "memory_mib" in plan.chunk:
        options.append(("-l", f"mem={plan.chunk['memory_mib'] * plan.nodes}mb"))
    if "disk_mib" in plan.chunk:
        if not all("disk_mib" in host.capacity for host in plan.hosts):
            raise JobRefused(f"the nodes of the queue {plan.queue.name} do not report their disks")
        options.append(("-l", f"file={plan.chunk['disk_mib']}mb"))
    if plan.is_exclusive:
        options.append(("-n",))
    return options


def _placement(job: NativeRequest, plan: Plan, nodes: Nodes) -> tuple[list[str], list[str]]:
    """PBS cannot exclude hosts. Return selectors that rule the others out or, failing that, hosts to insist on."""
    others = [nodes[host.name] for host in plan.others if holds(host, plan.chunk)]
    selectors: dict[str, str] = {}  # A chunk may name a resource only once.
    for selector in sorted(frozenset.intersection(*(nodes[host.name].selectors for host in plan.hosts))):
        resource = selector.partition("=")[0]
        if resource not in selectors and any(selector not in node.selectors for node in others):
            selectors[resource] = selector
            others = [node for node in others if selector in node.selectors]
    if not others:
        return list(selectors.values()), []

    def preference(name: str) -> tuple[bool, bool, int]:
        free = nodes[name].free
        has_room = free is not None and all(free.get(need, 0) >= amount for need, amount in plan.chunk.items())
        return free is None, not has_room, zlib.crc32(f"{job.tag}{name}".encode())  # The tag spreads jobs out.

    return [], sorted((host.name for host in plan.hosts), key=preference)[: plan.nodes]
