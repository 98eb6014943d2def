"""Dividing a request among ranks and nodes."""

from anyq.spec import Request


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
