"""Writing submit files."""

import re
from collections.abc import Collection

from anyq.adtext import quote
from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.htcondor.expressions import IDENTIFIER, MACRO, submit_expression, submit_string
from anyq.pools.htcondor.jobs import CPU_TIME_SUBCODE, TAG_ATTRIBUTE, TAG_VARIABLE, HoldCode, Status
from anyq.pools.htcondor.slots import DEVICE_NAME_SEPARATORS
from anyq.pools.text import is_plain_path, label, launcher, one_line
from anyq.spec import Request

Commands = dict[str, str]

ID_VARIABLE = "ANYQ_NATIVE_ID"

# A job is matched to a partitionable slot, and then again to the dynamic slot that is cut from it.
_SLOT_NAME = (
    r'ifThenElse(TARGET.DynamicSlot =?= true, regexps("^([^@]*)_[0-9]+(@.*)", TARGET.Name, "\\1\\2"), TARGET.Name)'
)
# Once it is evicted or held it may not start again, so it need not stay. A person's hold must stay to be seen.
_CANNOT_RUN_AGAIN = (
    f"NumJobStarts > 0 && (JobStatus == {Status.IDLE}"
    f" || (JobStatus == {Status.HELD} && HoldReasonCode =!= {HoldCode.USER_REQUEST}))"
)
_REQUEST_ATTRIBUTES = {"requestcpus", "requestmemory", "requestdisk", "requestgpus"}  # Already in the request.
# These would change what runs, how often, or how anyq knows it.
_OWN_ATTRIBUTES = {
    TAG_ATTRIBUTE.lower(), "cmd", "args", "arguments", "env", "environment", "iwd", "owner", "user", "clusterid",
    "procid", "jobstatus", "jobuniverse", "numjobstarts", "requirements", "onexitremove", "periodicremove",
    "shouldtransferfiles", "killsig", "removekillsig",
}  # fmt: skip
_FORBIDDEN_COMMANDS = {
    "queue", "include", "if", "elif", "else", "endif", "use", "error", "warning", "output", "input", "args", "env",
    "max_retries", "retry_until", "on_exit_remove", "max_materialize", "max_idle", "checkpoint_exit_code",
}  # fmt: skip
_COMBINED = {"requirements": "&&", "require_gpus": "&&", "periodic_remove": "||", "periodic_hold": "||"}


def write_submit_file(job: NativeRequest, slots: Collection[str]) -> str:
    """`slots` are the names of all the pool's nodes."""
    shell_code = launcher(job).replace("'", "''").replace('"', '""')
    commands = {
        "universe": "vanilla",
        "executable": "/bin/sh",
        "arguments": f"\"-c '{shell_code}'\"",
        "initialdir": job.folder if is_plain_path(job.folder) else "/",
        "environment": f'"{ID_VARIABLE}=$(Cluster).$(Process) {TAG_VARIABLE}={job.tag}"',
        "should_transfer_files": "NO",
        "transfer_executable": "false",
        "kill_sig": "SIGTERM",
        "MY.JobBatchName": submit_string(label(job.name)),
        f"MY.{TAG_ATTRIBUTE}": submit_string(job.tag),
        **_resources(job.request),
        **_limits(job.request),
        "requirements": " && ".join(f"({clause})" for clause in _requirements(job, slots)),
        "periodic_remove": _CANNOT_RUN_AGAIN,
    }
    if job.rank:
        commands["rank"] = submit_expression(job.rank)
    if job.account:
        if not re.fullmatch(r"[\w.@-]+", job.account):
            raise JobRefused(f"{job.account!r:.100} cannot be the name of an accounting group in HTCondor")
        commands["accounting_group"] = job.account
    for name, text in job.attributes.items():
        if name.lower() not in _REQUEST_ATTRIBUTES:
            commands[_attribute(name)] = submit_expression(text)
    _add_extra(commands, job.extra)
    return "".join(f"{name} = {value}\n" for name, value in commands.items()) + "queue\n"


def _resources(request: Request) -> Commands:
    ranks = request.get("ranks", 1)
    if request.get("nodes", 1) > 1 or ranks > request.get("ranks_per_node", ranks):
        raise JobRefused("it needs several nodes, and an HTCondor job runs on one")
    commands = {}
    cpus = request.get("cpus") or request.get("ranks") or request.get("ranks_per_node")
    memory_mib = request.get("memory_mib")
    if request.get("whole_node"):
        commands["request_cpus"] = f"max({{{cpus or 1}, int(TARGET.TotalSlotCpus ?: 0)}})"
    elif cpus:
        commands["request_cpus"] = str(cpus)
    if request.get("whole_memory"):
        commands["request_memory"] = f"max({{{memory_mib or 1}, int(TARGET.TotalSlotMemory ?: 0)}})"
    elif memory_mib:
        commands["request_memory"] = f"{memory_mib}M"
    if disk_mib := request.get("disk_mib"):
        commands["request_disk"] = f"{disk_mib}M"
    if gpus := request.get("gpus"):
        commands["request_gpus"] = str(gpus)
        if kind := request.get("gpu_type"):
            commands["require_gpus"] = (
                f'stringListIMember({submit_string(kind)}, DeviceName, "{DEVICE_NAME_SEPARATORS}")'
            )
    for name, count in request.get("resources", {}).items():
        if not IDENTIFIER.fullmatch(name) or f"request{name}" in _REQUEST_ATTRIBUTES:
            raise JobRefused(f"{name!r:.100} cannot be the name of a resource in HTCondor")
        if count:
            commands[f"request_{name}"] = str(count)
    return commands


def _limits(request: Request) -> Commands:
    commands = {}
    if "time_s" in request:
        commands["allowed_execute_duration"] = str(max(1, request["time_s"]))
    if "cpu_time_s" in request:
        exceeded = f"RemoteUserCpu + RemoteSysCpu > {request['cpu_time_s']}"
        commands["periodic_hold"] = exceeded
        commands["periodic_hold_subcode"] = f"ifThenElse({exceeded}, {CPU_TIME_SUBCODE}, 0)"
    return commands


def _requirements(job: NativeRequest, slots: Collection[str]) -> list[str]:
    clauses = []
    allowed = {name for names in job.nodes.values() for name in names}
    if job.requirements is not None:
        clauses.append(job.requirements)
    elif not allowed:
        raise JobRefused("no slot fits it")
    elif others := set(slots) - allowed:
        negation, names = ("", allowed) if len(allowed) <= max(len(others), 100) else ("!", others)
        clauses.append(f"{negation}member({_SLOT_NAME}, {{{', '.join(map(quote, sorted(names)))}}})")
    return [*map(submit_expression, clauses), "MY.NumJobStarts == 0"]


def _attribute(name: str) -> str:
    if not IDENTIFIER.fullmatch(name) or name.lower() in _OWN_ATTRIBUTES:
        raise JobRefused(f"the attribute {name!r:.100} cannot be set on a job that anyq hands to HTCondor")
    return f"MY.{name}"


def _add_extra(commands: Commands, lines: list[str]) -> None:
    """Each line is `name = value`, with its macros already expanded, except for $(Cluster)."""
    own = {name.lower() for name in commands}
    for line in lines:
        found = re.fullmatch(r"\s*(\+|(?i:my)\.)?([A-Za-z_]\w*)\s*=\s*(.*?)\s*", one_line(line, "a submit command"))
        if not found or found[3].endswith("\\"):
            raise JobRefused(f"{line!r:.100} cannot be passed on to HTCondor: write it as name = value")
        name, value = _attribute(found[2]) if found[1] else found[2].lower(), found[3]
        if MACRO.search(value):
            if "$$(" in value:
                raise JobRefused(f"{line!r:.100} cannot be passed on to HTCondor, which would expand its $$(")
            value = re.sub(r"\$(?!\(Cluster\))", "$(DOLLAR)", value)
        if name in _COMBINED and name in commands:
            commands[name] = f"({commands[name]}) {_COMBINED[name]} ({submit_expression(found[3])})"
        elif name in _FORBIDDEN_COMMANDS or (name.lower() in own and commands.get(name) != value):
            raise JobRefused(f"the command {found[2]} cannot be passed on to HTCondor: it conflicts with anyq's own")
        else:
            commands[name] = value
