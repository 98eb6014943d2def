"""`sinfo`. A pool is a partition, unless it has queues of its own."""

from __future__ import annotations

import os

from anyq import hostlist
from anyq.agent.switches import Switches
from anyq.client.api import Client
from anyq.compat.slurm import invocation, notation
from anyq.compat.slurm.columns import Table
from anyq.compat.slurm.invocation import listed
from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Nodes = list[dict[str, Any]]

_SWITCHES = Switches(
    "sinfo",
    """a:all e:exact o:format= O:Format= l:long N:Node n:nodes= h:noheader p:partition= S:sort= t:states= s:summarize
    hide local noconvert"""
    + invocation.COMMON,
    "M:clusters= d:dead federation i:iterate= json R:list-reasons T:reservation r:responding v:verbose yaml",
)
_USUAL = "%#P %.5a %.10l %.6D %.6t %N"
_SUMMARY = "%#P %.5a %.10l %.16F %N"
_LONG = "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
_BY_NODE = "%#N %.6D %.#P %6t"
_BY_NODE_LONG = "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
_SHORT = {"down": "down", "draining": "drng", "drained": "drain", "mixed": "mix", "allocated": "alloc", "idle": "idle"}


def _state(node: dict[str, Any]) -> str:
    is_idle = node["free_cpus"] >= node["cpus"]
    if node["state"] != "up":
        return "draining" if node["state"] == "drained" and not is_idle else str(node["state"])
    return "idle" if is_idle else "mixed" if node["free_cpus"] else "allocated"


def _least(name: str) -> Callable[[Nodes], str]:
    return lambda nodes: str(min(amounts := {node[name] for node in nodes})) + "+" * (len(amounts) > 1)


def _node_counts(nodes: Nodes) -> tuple[int, int, int, int]:
    states = list(map(_state, nodes))
    busy, idle = states.count("mixed") + states.count("allocated"), states.count("idle")
    return busy, idle, len(nodes) - busy - idle, len(nodes)


def _cpu_counts(nodes: Nodes) -> str:
    total = sum(node["cpus"] for node in nodes)
    busy = sum(node["cpus"] - node["free_cpus"] for node in nodes if node["state"] != "down")
    idle = sum(node["free_cpus"] for node in nodes if node["state"] == "up")
    return f"{busy}/{idle}/{total - busy - idle}/{total}"


def _limit(nodes: Nodes) -> str:
    return notation.duration(nodes[0]["max_time_s"]) if nodes[0]["max_time_s"] else "infinite"


_FIELDS: dict[str, tuple[str, str, Callable[[Nodes], object]]] = {
    "partition": ("P", "PARTITION", lambda nodes: nodes[0]["partition"] + "*" * nodes[0]["is_default"]),
    "partitionname": ("R", "PARTITION", lambda nodes: nodes[0]["partition"]),
    "available": ("a", "AVAIL", lambda _: "up"),
    "time": ("l", "TIMELIMIT", _limit),
    "defaulttime": ("L", "DEFAULTTIME", lambda _: "n/a"),
    "size": ("s", "JOB_SIZE", lambda _: "1-infinite"),
    "root": ("r", "ROOT", lambda _: "no"),
    "oversubscribe": ("h", "OVERSUBSCRIBE", lambda _: "NO"),
    "groups": ("g", "GROUPS", lambda _: "all"),
    "weight": ("w", "WEIGHT", lambda _: 1),
    "statecompact": ("t", "STATE", lambda nodes: _SHORT[_state(nodes[0])]),
    "statelong": ("T", "STATE", lambda nodes: _state(nodes[0])),
    "reason": ("E", "REASON", lambda nodes: {"up": "none", "down": "Not responding"}.get(nodes[0]["state"], "drained")),
    "features": ("f", "AVAIL_FEATURES", lambda nodes: nodes[0]["features"] or "(null)"),
    "gres": ("G", "GRES", lambda nodes: f"gpu:{nodes[0]['gpus']}" if nodes[0]["gpus"] else "(null)"),
    "nodehost": ("n", "HOSTNAMES", lambda nodes: nodes[0]["name"]),
    # The rest sum up a line's nodes, which need not agree in them.
    "nodes": ("D", "NODES", len),
    "nodelist": ("N", "NODELIST", lambda nodes: hostlist.compress(node["name"] for node in nodes)),
    "nodeai": ("A", "NODES(A/I)", lambda nodes: "{}/{}".format(*_node_counts(nodes))),
    "nodeaiot": ("F", "NODES(A/I/O/T)", lambda nodes: "{}/{}/{}/{}".format(*_node_counts(nodes))),
    "cpusstate": ("C", "CPUS(A/I/O/T)", _cpu_counts),
    "cpus": ("c", "CPUS", _least("cpus")),
    "socketcorethread": ("z", "S:C:T", lambda nodes: f"{_least('cpus')(nodes)}:1:1"),
    "memory": ("m", "MEMORY", _least("memory_mib")),
    "disk": ("d", "TMP_DISK", _least("disk_mib")),
}
_SORT_KEYS: dict[str, Callable[[Nodes], Any]] = {
    "c": lambda nodes: nodes[0]["cpus"],
    "m": lambda nodes: nodes[0]["memory_mib"],
    "l": lambda nodes: nodes[0]["max_time_s"] or float("inf"),
}
_SUMS = ("nodes", "nodelist", "nodeai", "nodeaiot", "cpusstate")
_SIZES = ("cpus", "socketcorethread", "memory", "disk")


def _states(names: list[str]) -> set[str]:
    states = set()
    for name in map(str.lower, names):
        found = {state for state, short in _SHORT.items() if name in (state, short) or (state[:5] == name == "drain")}
        if not found:
            raise InputError(f'Bad state string: "{name}"; anyq\'s nodes can be {",".join(_SHORT)}')
        states |= found
    return states


def main(words: list[str]) -> int:
    given, rest = invocation.read(_SWITCHES, words)
    if rest:
        raise InputError(f"Unrecognized option: {rest[0]}")
    options, partitions, states = dict(given), listed(given, "partition"), _states(listed(given, "states"))
    is_long, is_by_node = "long" in options, "Node" in options
    usual = (_BY_NODE_LONG if is_long else _BY_NODE) if is_by_node else _LONG if is_long else _USUAL
    usual = _SUMMARY if "summarize" in options else (not is_long and os.environ.get("SINFO_FORMAT")) or usual
    table = Table(_FIELDS, options.get("format", usual), options.get("Format"))
    try:
        names = set(hostlist.expand(options.get("nodes", "")))
    except ValueError as error:
        raise InputError(str(error)) from None
    merged = _SUMS + _SIZES * ("exact" not in options)
    telling = [_FIELDS[column.field][2] for column in table.columns if column.field not in merged]
    lines: dict[object, dict[str, Any]] = {}
    for node in Client().call("GET", "/imitated/nodes"):
        facts = ((node["partition"], partitions), (_state(node), states), (node["name"], names))
        if all(not wanted or fact in wanted for fact, wanted in facts):
            key = (node["name"], node["partition"]) if is_by_node else tuple(value([node]) for value in telling)
            lines.setdefault(key, {})[node["name"]] = node
    rows = [list(nodes.values()) for nodes in lines.values()]
    rows.sort(key=lambda nodes: nodes[0]["name"] if is_by_node else not nodes[0]["is_default"])
    table.sort(rows, options.get("sort", ""), _SORT_KEYS)
    if is_long and "noheader" not in options:
        print(notation.now_as_heading())
    table.print(rows, "noheader" not in options)
    return 0
