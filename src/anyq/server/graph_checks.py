"""Checks on a submitted DAG, which the core then relies on."""

from anyq.core.graph import spans_of
from anyq.cycles import find_cycle
from anyq.errors import InputError
from anyq.limits import MAX_DAG_LINKS, MAX_DAG_TASKS
from anyq.spec import Graph, Node


def check_graph(graph: Graph, size: int) -> None:
    nodes, edges = graph["nodes"], graph["edges"]
    if size > MAX_DAG_TASKS or sum(len(each) for edge in edges for each in edge) > MAX_DAG_LINKS:
        raise InputError(f"a DAG may have {MAX_DAG_TASKS:,} tasks, and {MAX_DAG_LINKS:,} parents and children")
    covered = 0
    for start, stop in sorted(span for node in nodes for span in spans_of(node)):
        covered = stop if start == covered < stop else -(2**62)
    if covered != size:
        raise InputError("each task of a DAG must belong to exactly one of its nodes")
    linked = {node for edge in edges for each in edge for node in each}
    named = linked | {graph.get("final", 0)}
    if min(named) < 0 or max(named) >= len(nodes) or graph.get("final") in linked or not all(map(all, edges)):
        raise InputError("each edge of a DAG must join some of its nodes, and none the final one")
    if cycle := find_cycle(len(nodes), edges):
        raise InputError(f"the DAG has a cycle, through node {nodes[cycle[0][0]]['name'][:200]!r}")
    if min(graph.get("limits", {}).values(), default=1) < 1:
        raise InputError("the limit of a DAG's category must be 1 or more")
    if not all(path.startswith("/") and "\0" not in path for path in (graph.get("file", "/"), graph.get("log", "/"))):
        raise InputError("a DAG's file and log must be absolute paths")
    for node in nodes:
        _check_node(node)


def _check_node(node: Node) -> None:
    """A name goes into rescue files, as one word."""
    name = node["name"]
    if not (name.isprintable() and name.split() == [name]):
        raise InputError(f"{name[:200]!a} cannot be the name of a node")
    if not 0 <= node.get("retries", 0) <= 10**6 or node.get("job_retries", 0) < 0:
        raise InputError(f"the retries of node {name[:200]!r} must be from 0 to 1,000,000")
