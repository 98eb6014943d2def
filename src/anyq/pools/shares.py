"""Dividing a request among ranks and nodes."""

from collections.abc import Iterable

from anyq.spec import Request

TIME_MARGIN_S = 600


def share(total: int, parts: int) -> int:
    return -(-total // parts)


def node_count(request: Request) -> int | None:
    """None where the pool may choose."""
    ranks = request.get("ranks", 1)
    if "nodes" in request:
        return request["nodes"]
    if "ranks_per_node" in request:
        return share(ranks, request["ranks_per_node"])
    return 1 if ranks <= 1 else None


def rank_count(request: Request) -> int:
    return request.get("ranks") or request.get("nodes", 1) * request.get("ranks_per_node", 1)


def with_margin(time_s: int, queue_limits_s: Iterable[int | None]) -> int:
    """A native time limit that leaves room for what a task's own limit does not count."""
    whole_hours_s = share(time_s, 3600) * 3600  # A site may have limits that we cannot see, usually at whole hours.
    return max(time_s, min(time_s + TIME_MARGIN_S, whole_hours_s, *filter(None, queue_limits_s)))
