"""`squeue`."""

from __future__ import annotations

import os
import sys
import time

from anyq.agent.switches import Switches
from anyq.client.api import Client
from anyq.compat.main import Verbatim
from anyq.compat.slurm import invocation, notation
from anyq.compat.slurm.columns import Table
from anyq.compat.slurm.invocation import listed
from anyq.compat.slurm.listing import Listing
from anyq.compat.slurm.records import RECENT_S, SHORT_STATES, UNFINISHED, Record, matching, recent, state_named
from anyq.errors import InputError
from anyq.hostlist import expand

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SWITCHES = Switches(
    "squeue",
    """A:account= a:all r:array o:format= O:Format= j:jobs= job= l:long me n:name= w:nodelist= h:noheader p:partition=
    S:sort= t:states= state= u:user= users= M:clusters= local hide"""
    + invocation.COMMON,
    """array-unique federation i:iterate= json L:licenses= noconvert P:priority q:qos= R:reservation=
    sibling start s:steps=? v:verbose yaml""",
)
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_MAX_ROWS = 1_000_000
_OF_THE_SPEC = ("comment", "workdir", "stdout", "stderr")
_WITH_REASON = ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")


def _limit(record: Record, used_s: float = 0) -> str:
    return notation.duration(max(0, record.time_s - int(used_s))) if record.time_s else "UNLIMITED"


def _gres(record: Record) -> str:
    return f"gres:gpu:{gpus // record.node_count}" if (gpus := record.request.get("gpus")) else "N/A"


_FIELDS: dict[str, tuple[str, str, Callable[[Record], object]]] = {
    "jobarrayid": ("i", "JOBID", Record.id),
    "jobid": ("A", "JOBID", lambda r: r.alias),
    "arrayjobid": ("F", "ARRAY_JOB_ID", lambda r: r.job["alias"]),
    "arraytaskid": ("K", "ARRAY_TASK_ID", lambda r: r.indices() if r.job["is_array"] else "N/A"),
    "name": ("j", "NAME", lambda r: r.name),
    "partition": ("P", "PARTITION", lambda r: r.partition),
    "username": ("u", "USER", lambda r: r.user),
    "userid": ("U", "UID", lambda r: r.account_ids()[0]),
    "groupid": ("G", "GROUP", lambda r: r.account_ids()[1]),
    "groupname": ("g", "GROUP", lambda r: r.account_ids()[2]),
    "account": ("a", "ACCOUNT", lambda r: r.job["account"] or "(null)"),
    "comment": ("k", "COMMENT", lambda r: r.job["comment"] or "(null)"),
    "qos": ("q", "QOS", lambda r: "normal"),
    "statecompact": ("t", "ST", lambda r: SHORT_STATES[r.state]),
    "state": ("T", "STATE", lambda r: r.state),
    "reason": ("r", "REASON", Record.reason),
    "reasonlist": ("R", "NODELIST(REASON)", lambda r: f"({r.reason()})" if r.state in _WITH_REASON else r.node_list()),
    "nodelist": ("N", "NODELIST", Record.node_list),
    "batchhost": ("B", "EXEC_HOST", lambda r: r.nodes[0] if r.nodes else "n/a"),
    "dependency": ("E", "DEPENDENCY", Record.dependency),
    "timeused": ("M", "TIME", lambda r: notation.duration(r.ran_s)),
    "timelimit": ("l", "TIME_LIMIT", _limit),
    "timeleft": ("L", "TIME_LEFT", lambda r: _limit(r, r.ran_s)),
    "submittime": ("V", "SUBMIT_TIME", lambda r: notation.moment(r.job["submitted_at"], "N/A")),
    "starttime": ("S", "START_TIME", lambda r: notation.moment(r.started_at or r.ended_at or r.job["begin_at"], "N/A")),
    "endtime": ("e", "END_TIME", lambda r: notation.moment(r.expected_end(), "N/A")),
    "numnodes": ("D", "NODES", lambda r: r.node_count),
    "numcpus": ("C", "CPUS", lambda r: r.cpus),
    "numtasks": ("", "TASKS", lambda r: r.request.get("ranks", 1)),
    "mincpus": ("c", "MIN_CPUS", lambda r: r.cpus // r.request.get("ranks", r.node_count)),
    "minmemory": ("m", "MIN_MEMORY", Record.memory),
    "mintmpdisk": ("d", "MIN_TMP_DISK", lambda r: notation.size(r.request.get("disk_mib", 0) // r.node_count)),
    "tres-per-node": ("b", "TRES_PER_NODE", _gres),
    "nice": ("y", "NICE", lambda r: -r.job["priority"]),
    "prioritylong": ("Q", "PRIORITY", lambda r: r.job["priority"]),
    "workdir": ("Z", "WORK_DIR", lambda r: r.job["cwd"]),
    "exit_code": ("", "EXIT_CODE", lambda r: r.status()[0] << 8 | r.status()[1]),
    "stdout": ("", "STDOUT", lambda r: r.job["streams"]["stdout"]),
    "stderr": ("", "STDERR", lambda r: r.job["streams"]["stderr"]),
}
_SORT_KEYS: dict[str, Callable[[Record], Any]] = {
    "i": lambda r: (r.job["alias"], r.runs[0][0]),
    "M": lambda r: r.ran_s,
    "l": lambda r: r.time_s or float("inf"),
    "L": lambda r: (r.time_s or float("inf")) - r.ran_s,
    "m": lambda r: r.request.get("memory_mib", 0),
}


def _states(names: list[str]) -> list[str]:
    if "all" in map(str.lower, names):
        return list(SHORT_STATES)
    for name in names:
        if not state_named(name):
            valid = f"squeue: error: Valid job states include: {','.join(SHORT_STATES)}\n"
            raise Verbatim(f"squeue: error: Invalid job state specified: {name}\n{valid}")
    return [state_named(name) or "" for name in names] or list(UNFINISHED)


def _users(names: list[str]) -> list[str]:
    for name in names:
        if not invocation.user_name(name):
            print(f"squeue: error: Invalid user: {name}\n", file=sys.stderr)
    return [invocation.user_name(name) or name for name in names]


def _from_variables(options: dict[str, str]) -> list[tuple[str, str]]:
    """The command line wins over them."""
    names = {"STATES": "states", "USERS": "user", "PARTITION": "partition", "NAMES": "name", "ACCOUNT": "account"}
    names |= {"SORT": "sort", "ARRAY": "array"}
    if not options.keys() & {"format", "Format", "long"}:
        names |= {"FORMAT": "format", "FORMAT2": "Format"}
    found = {option: os.environ.get(f"SQUEUE_{name}") for name, option in names.items() if option not in options}
    return [(option, value) for option, value in found.items() if value]


def main(words: list[str]) -> int:
    given, rest = invocation.read(_SWITCHES, words)
    if rest:
        raise InputError(f"Unrecognized option: {rest[0]}")
    given = [({"job": "jobs", "state": "states", "users": "user"}.get(name, name), value) for name, value in given]
    given += _from_variables(dict(given))
    options, ids, states = dict(given), listed(given, "jobs"), _states(listed(given, "states"))
    invocation.check_clusters(options, ids)
    table = Table(_FIELDS, options.get("format", _LONG if "long" in options else _USUAL), options.get("Format"))
    targets = list(map(invocation.target, ids))
    if None in targets:
        raise InputError(f"Invalid job id: {ids[targets.index(None)]}")
    since = time.time() - RECENT_S if set(states) - {*UNFINISHED, "COMPLETING", "CONFIGURING"} else None
    with_paths = any(column.field in _OF_THE_SPEC for column in table.columns) or "sort" in options
    only_started = set(states) <= {"RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING"}
    client = Client()
    listing = Listing(client, targets, since, with_paths=with_paths, only_started=only_started)
    records = list(recent(listing))
    if len(targets) == 1 and targets[0] and not records and not _is_remembered(client, targets[0]["id"]):
        raise Verbatim("slurm_load_jobs error: Invalid job id specified")
    try:
        nodes = expand(options.get("nodelist", ""))
    except ValueError as error:
        raise InputError(str(error)) from None
    wanted = {
        "users": _users(listed(given, "user")) + [listing.user] * ("me" in options),
        "names": options["name"].split(",") if "name" in options else [],
        "accounts": listed(given, "account"),
        "partitions": listed(given, "partition"),
    }
    rows = list(matching(records, states=states, nodes=nodes, **wanted))
    rows = _spread(rows, "array" in options, {each["id"] for each in targets if each and "tasks" in each})
    rows.sort(key=lambda r: (r.partition, SHORT_STATES[r.state], r.is_held, -r.job["priority"], r.alias))
    table.sort(rows, options.get("sort", ""), _SORT_KEYS)
    if "long" in options and "noheader" not in options:
        print(notation.now_as_heading())
    table.print(rows, "noheader" not in options)
    return 0


def _is_remembered(client: Client, job: int) -> bool:
    """Workflow tools learn that a job is over from the error that they get once it is not."""
    for since in (None, time.time() - RECENT_S):  # The first is quick for a large array that has not ended.
        if any(recent(Listing(client, [{"id": job}], since, with_paths=False))):
            return True
    return False


def _spread(rows: list[Record], all_arrays: bool, arrays: set[int]) -> list[Record]:
    """A line for each waiting task of some arrays."""
    chosen = [all_arrays or row.job["alias"] in arrays for row in rows]
    if sum(len(run) for row, is_chosen in zip(rows, chosen, strict=True) if is_chosen for run in row.runs) > _MAX_ROWS:
        raise InputError(f"--array would print more than {_MAX_ROWS:,} lines")
    spread = (row.each_task() if is_chosen else [row] for row, is_chosen in zip(rows, chosen, strict=True))
    return [each for tasks in spread for each in tasks]
