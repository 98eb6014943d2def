"""Finds a cycle among a DAG's nodes, for the reader and for the server."""

from __future__ import annotations

Edge = tuple[list[int], list[int]]


def find_cycle(count: int, edges: list[Edge]) -> list[tuple[int, int]]:
    """Each node on one cycle, with the edge that leads from it to the next. Empty if there is none."""
    leaving: list[list[int]] = [[] for _ in range(count)]
    unmet, unpassed = [0] * count, [len(parents) for parents, _ in edges]
    for number, (parents, children) in enumerate(edges):
        for parent in parents:
            leaving[parent].append(number)
        for child in children:
            unmet[child] += 1
    passed = [node for node in range(count) if not unmet[node]]
    for node in passed:
        for number in leaving[node]:
            unpassed[number] -= 1
            if not unpassed[number]:
                for child in edges[number][1]:
                    unmet[child] -= 1
                    if not unmet[child]:
                        passed.append(child)
    return [] if len(passed) == count else _walk_back(edges, unmet)


def _walk_back(edges: list[Edge], unmet: list[int]) -> list[tuple[int, int]]:
    """Every node that is left has a parent that is left, so going from parent to parent must come round."""
    cause: dict[int, tuple[int, int]] = {}
    for number, (parents, children) in enumerate(edges):
        if (parent := next((each for each in parents if unmet[each]), None)) is not None:
            cause.update(dict.fromkeys(children, (parent, number)))
    node, seen = min(cause), dict[int, int]()
    while node not in seen:
        seen[node] = len(seen)
        node = cause[node][0]
    return [cause[each] for each in reversed(list(seen)[seen[node] :])]
