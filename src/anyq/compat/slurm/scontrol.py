"""`scontrol`."""

from __future__ import annotations

import os
import signal
import sys
import time

from anyq import hostlist
from anyq.agent.switches import Switches
from anyq.client.api import Client, environment_for
from anyq.compat.main import Verbatim
from anyq.compat.slurm import invocation, notation
from anyq.compat.slurm.listing import Listing
from anyq.compat.slurm.records import RECENT_S, Record, recent
from anyq.errors import InputError
from anyq.formats.templates import from_pattern
from anyq.printable import masked

_SWITCHES = Switches(
    "scontrol", "a:all d:details o:oneliner Q:quiet h:help V:version", "M:clusters= u:uid= v:verbose json"
)
_USAGE = "show job [JOB] | show hostnames [LIST] | show hostlist LIST | hold JOBS | release JOBS | requeue JOBS | ping"
_VERBS = {"hold": "hold", "uhold": "hold", "release": "release", "requeue": "requeue"}
_OF_SLURM = (
    *("create", "delete", "listpids", "notify", "reboot", "reconfigure", "requeuehold", "resume", "show"),
    *("shutdown", "suspend", "token", "top", "update", "wait_job", "write"),
)
_REFUSALS = {
    "unknown": "Invalid job id specified",
    "finished": "Job has already finished",
    "pending": "Job is pending execution",
    "forbidden": "Access/permission denied",
    "not rerunnable": "Requested operation is presently disabled",
    "done": "Requeuing after completion is not supported by anyq",
}


def main(words: list[str]) -> int:
    given, rest = invocation.read(_SWITCHES, words, _USAGE)
    verb, *arguments = rest or [""]
    verb, entity, _, value = verb.lower(), *"".join(arguments[:1]).partition("=")
    entity, names = entity.lower(), [value] * bool(value) + arguments[1:]
    if verb in _VERBS:
        return _act(verb, arguments)
    if verb == "show" and entity in ("job", "jobs", "jobid"):
        _show_jobs(names, "oneliner" in dict(given))
    elif verb == "show" and entity in ("hostname", "hostnames", "hostlist", "hostlistsorted"):
        _show_hosts(names[0] if names else os.environ.get("SLURM_JOB_NODELIST", ""), entity.startswith("hostlist"))
    elif verb == "ping":
        print(f"Slurmctld(primary) at {Client().call('GET', '/server')['host']} is UP")
    elif verb == "version":
        print(invocation.VERSION)
    elif verb in ("", *_OF_SLURM):
        raise InputError(f"anyq's scontrol does not support `{' '.join(rest[:2])}`; it has {_USAGE}")
    else:
        raise Verbatim(f"invalid keyword: {rest[0]}")
    return 0


def _show_hosts(text: str, as_one: bool) -> None:
    try:
        names = hostlist.expand(text)
    except ValueError as error:
        raise InputError(str(error)) from None
    if names:
        print(hostlist.compress(names) if as_one else "\n".join(names))
    else:
        print("scontrol: error: host list is empty", file=sys.stderr)


def _act(verb: str, arguments: list[str]) -> int:
    ids = invocation.listed([("", word.lower().removeprefix("jobid=").removeprefix("job=")) for word in arguments], "")
    if not ids:
        raise Verbatim(f"too few arguments for keyword:{verb}")
    own = os.environ.get("SLURM_JOB_ID")
    if own and own == os.environ.get("SLURM_ARRAY_JOB_ID"):  # The first task's id is also the whole array's.
        ids = [f"{own}_{os.environ.get('SLURM_ARRAY_TASK_ID')}" if text == own else text for text in ids]
    if verb == "requeue":  # A task that requeues itself is told to end, and must still see this succeed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    order = {"verb": _VERBS[verb], "targets": [invocation.target(text) or {"id": 0} for text in ids]}
    refusals = Client().call("POST", "/imitated/actions", order | environment_for(_VERBS[verb]))
    for text, refusal in zip(ids, refusals, strict=True):
        if refusal:
            print(f"{_REFUSALS[refusal]} for job {text}", file=sys.stderr)
    return int(any(refusals))


def _show_jobs(names: list[str], on_one_line: bool) -> None:
    targets = [invocation.target(text) or {"id": 0} for text in names]
    found = list(recent(Listing(Client(), targets, time.time() - RECENT_S)))
    if not found and names:
        raise Verbatim("slurm_load_jobs error: Invalid job id specified")
    for record in found:
        print((" " if on_one_line else "\n   ").join(map(masked, _lines(record))), end="\n" if on_one_line else "\n\n")
    if not found:
        print("No jobs in the system")


def _lines(record: Record) -> list[str]:
    job, (uid, gid, group) = record.job, record.account_ids()
    array = f" ArrayJobId={job['alias']} ArrayTaskId={record.indices()}" if job["is_array"] else ""
    throttle = f" ArrayTaskThrottle={job['throttle']}" if job["throttle"] else ""
    limit = notation.duration(record.time_s, True) if record.time_s else "UNLIMITED"
    start, end = (
        notation.moment(at, "Unknown") for at in (record.started_at or job["begin_at"], record.expected_end())
    )
    ranks, memory_unit = record.request.get("ranks", 1), "CPU" if record.request.get("memory_per") == "cpu" else "Node"
    streams, restarts = job["streams"], record.task.get("restarts", 0)
    if record.started_at:
        symbols = {
            "a": str(record.runs[0][0]).zfill,
            "j": str(record.alias).zfill,
            "N": "".join(record.nodes[:1]).zfill,
        }
        streams = {name: from_pattern(path, symbols).format() for name, path in streams.items()}
    return [
        f"JobId={record.alias}{array}{throttle} JobName={record.name}",
        f"UserId={record.user}({uid}) GroupId={group}({gid})",
        f"Nice={-job['priority']} Account={job['account'] or '(null)'} QOS=normal",
        f"JobState={record.state} Reason={record.reason()} Dependency={record.dependency()}",
        f"Requeue={job['rerunnable']:d} Restarts={restarts} BatchFlag=1 ExitCode={record.exit_code()}",
        f"RunTime={notation.duration(record.ran_s, True)} TimeLimit={limit}",
        f"SubmitTime={notation.moment(job['submitted_at'], '')}",
        f"StartTime={start} EndTime={end}",
        f"Partition={record.partition}",
        f"NodeList={record.node_list()}",
        *(f"BatchHost={name}" for name in record.nodes[:1]),
        f"NumNodes={record.node_count} NumCPUs={record.cpus} NumTasks={ranks} CPUs/Task={record.cpus // ranks}",
        f"TRES={record.resources()},billing={record.cpus}",
        f"MinMemory{memory_unit}={record.memory()}",
        f"WorkDir={job['cwd']}",
        *[f"Comment={job['comment']}"] * bool(job["comment"]),
        f"StdErr={streams['stderr']}",
        f"StdIn={streams['stdin']}",
        f"StdOut={streams['stdout']}",
    ]
