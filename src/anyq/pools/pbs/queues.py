"""The queues that an account may use, and the nodes that serve each."""

import re
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.pbs.nodes import Node
from anyq.pools.pbs.records import Record, is_true, items, members
from anyq.pools.queued.hosts import Cluster, Queue, seconds


class Account(Struct, frozen=True):
    user: str
    groups: Collection[str]


def build_cluster(server: Record, records: dict[str, Record], nodes: list[Node], account: Account | None) -> Cluster:
    """No account stands for anybody's."""
    usable = {name: record for name, record in records.items() if _may_use(record, account)}

    def queue(name: str, path: tuple[str, ...] = ()) -> Queue:
        record = usable[name]
        limits = members(server, "resources_max") | members(record, "resources_max")
        max_time_s = seconds(limits.get("walltime", ""))
        if record["queue_type"].lower().startswith("r"):  # It offers what its destinations do.
            onward = [each for each in items(record.get("route_destinations", "")) if each in usable]
            destinations = [queue(each, (*path, name)) for each in onward if each not in path]
            hosts = list({host.name: host for each in destinations for host in each.hosts}.values())
            if destinations and all(each.max_time_s for each in destinations):
                longest_s = max(each.max_time_s or 0 for each in destinations)
                max_time_s = min(max_time_s or longest_s, longest_s)
        else:
            hosts = [node.host for node in _serving(name, record, nodes)]
        max_nodes = int(limits["nodect"]) if limits.get("nodect", "").isdigit() else None
        return Queue(name=name, hosts=hosts, max_time_s=max_time_s, max_nodes=max_nodes)

    default = server.get("default_queue")
    direct = [name for name, record in usable.items() if not is_true(record.get("from_route_only", ""))]
    queues = [replace(queue(name), is_default=name == default) for name in direct]
    limits = (_max_jobs(record, account.user) for record in (server, usable.get(default or "", {})) if account)
    return Cluster(queues, min(filter(None, limits), default=None))


def check_sees_all_jobs(server: Record, user: str, is_torque: bool) -> None:
    """Hidden jobs would seem to be gone. Torque shows a job's variables, and so its tag, to no ordinary user."""
    is_privileged = user == "root" or any(_admits(server.get(role, ""), [user]) for role in ("operators", "managers"))
    if not is_privileged and (is_torque or not is_true(server.get("query_other_jobs", ""))):
        raise PoolUnreachable(
            f"PBS hides other users' jobs or their tags from {user}: add it to the server's operators"
        )


def _serving(name: str, record: Record, nodes: list[Node]) -> list[Node]:
    """Sites tie nodes to a queue by naming it on them, or by a default that only those nodes meet."""
    selectable = {selector.partition("=")[0] for node in nodes for selector in node.selectors}
    needed = {f"{key}={value}" for key, value in members(record, "default_chunk").items() if key in selectable}
    needed.update(re.findall(r"(?:^|:)([A-Za-z][\w.-]*)(?=:|$)", record.get("resources_default.neednodes", "")))
    candidates = [node for node in nodes if node.queue == name] or [node for node in nodes if node.queue is None]
    return [node for node in candidates if needed <= node.selectors]


def _may_use(record: Record, account: Account | None) -> bool:
    if account is None:
        return is_true(record.get("enabled", ""))
    verdicts = [
        _admits(record.get(f"acl_{kind}s", ""), names)
        for kind, names in (("user", [account.user]), ("group", account.groups))
        if is_true(record.get(f"acl_{kind}_enable", ""))
    ]
    either = is_true(record.get("acl_logic_or", "")) and any(verdicts)
    return is_true(record.get("enabled", "")) and (either or all(verdicts))


def _admits(access_list: str, names: Collection[str]) -> bool:
    """The first entry that matches decides."""
    for entry in items(access_list):
        name = entry.lstrip("+-").partition("@")[0]
        if name in ("*", "") or name in names:
            return not entry.startswith("-")
    return False


def _max_jobs(record: Record, user: str) -> int | None:
    limits = dict(re.findall(r"\[u:([^=\]]+)=(\d+)\]", record.get("max_queued", "")))
    limit = limits.get(user) or limits.get("PBS_GENERIC") or record.get("max_user_queuable", "")
    return int(limit) if limit.isdigit() else None
