"""A pool's node classes, gathered so that a shape is tried on many at once. Every agent is a class of its own."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from anyq.core.capacity import NodeTable, Numbers
from anyq.nodes import NodeClass


class Family(Struct):
    """Classes that can turn a shape away for the same reasons only, apart from their sizes."""

    largest: NodeClass  # With the most that any has of each resource.
    rows: Numbers
    capacity: dict[str, Numbers]  # For each of `rows`.


class Families:
    """Kept as nodes come and go, so that one more costs no look at all the others."""

    def __init__(self) -> None:
        self._table = NodeTable()
        self._rows: dict[object, dict[int, None]] = {}
        self._known: list[Family] | None = None

    def add(self, table: NodeTable, kind: NodeClass, rows: list[int]) -> None:
        if rows:
            self._rows.setdefault(terms_of(kind), {}).update(dict.fromkeys(rows))
        self._table, self._known = table, None

    def remove(self, kind: NodeClass, row: int) -> None:
        del (members := self._rows[terms_of(kind)])[row]
        if not members:
            del self._rows[terms_of(kind)]
        self._known = None

    def __iter__(self) -> Iterator[Family]:
        if self._known is None:
            self._known = [_family(self._table, np.fromiter(rows, np.int64)) for rows in self._rows.values()]
        return iter(self._known)


def terms_of(kind: NodeClass) -> object:
    return (kind.queue, kind.charge, kind.lease, kind.max_time_s, kind.max_nodes, kind.ad.get("ContainerRuntimes"))


def _family(table: NodeTable, rows: Numbers) -> Family:
    capacity = {name: column[rows] for name, column in table.total.items()}
    largest = {name: int(column.max()) for name, column in capacity.items()}
    return Family(replace(table[rows.item(0)].kind, capacity=largest), rows, capacity)
