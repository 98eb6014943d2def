"""Every node of every pool as a row, with a column for each resource."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from anyq.nodes import Amounts, NodeClass

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Scores = NDArray[np.float64]

UNSTATED = 2**60  # The disk of a node whose pool does not say.
EVERY_ROW = -1
LOOK_AHEAD = 1024
_COLUMNS = ("up", "barred", "leaving", "reserved", "draining", "closes_at", "ends_at", "last_gamble_at", "changed_in")


def bits_of(mask: Mask) -> int:
    """A set of rows as one number, which is far quicker to intersect."""
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Node(Struct, gc=False):
    row: int
    pool: str
    name: str
    kind: NodeClass
    twins: list[int]  # The rows of this same machine, one for each queue that it is in.


class NodeTable:
    def __init__(self) -> None:
        self.nodes: list[Node | None] = []
        self.total: dict[str, Numbers] = {"cpus": np.zeros(0, np.int64)}
        self.free: dict[str, Numbers] = {"cpus": np.zeros(0, np.int64)}
        self.up: Mask = np.zeros(0, np.bool_)
        self.barred: Mask = np.zeros(0, np.bool_)  # Suspected of failing everything, or drained by hand.
        self.leaving: Mask = np.zeros(0, np.bool_)
        self.reserved: Mask = np.zeros(0, np.bool_)  # These two follow `State.reserved`.
        self.draining: Mask = np.zeros(0, np.bool_)
        self.busy_hosts: dict[int, str] = {}  # Why each of these scavengers is giving way.
        self.closes_at: Scores = np.zeros(0)  # For maintenance.
        self._stirred, self._stirred_rows = EVERY_ROW, set[int]()
        self.ends_at: Scores = np.zeros(0)
        self.last_gamble_at: Scores = np.zeros(0)  # Until then it takes tasks of unknown length.
        self.cpus_charged = 0  # Only its changes mean anything.
        self.releases = 0  # Likewise: how often anything has been given back.
        self.touched: set[int] = set()  # Rows whose work has changed, until `broad_havens` has counted them.
        self.amended: dict[str, dict[int, str]] = {}  # By attribute and row: what the matcher has yet to hear.
        self.amendment = 0  # Counts the lots of those. They outdate verdicts, and nothing else.
        self.version = 0
        self.changed_in: Numbers = np.zeros(0, np.int64)  # The version in which each row got its present node.
        self._vacant: list[int] = []

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def stirred(self) -> int:
        """The rows that may have gained room since the last pass, as bits."""
        while self._stirred_rows and self._stirred != EVERY_ROW:
            self._stirred |= 1 << self._stirred_rows.pop()
        return self._stirred

    @stirred.setter
    def stirred(self, bits: int) -> None:
        self._stirred = bits
        self._stirred_rows.clear()

    def stir(self, row: int) -> None:
        self._stirred_rows.add(row)

    def __getitem__(self, row: int) -> Node:
        node = self.nodes[row]
        if node is None:
            raise LookupError(f"row {row} holds no node")
        return node

    def add(self, pool: str, name: str, kind: NodeClass, twins: list[int]) -> Node:
        if not self._vacant:
            self._grow()
        row = self._vacant.pop()
        twins.append(row)
        node = self.nodes[row] = Node(row, pool, name, kind, twins)
        for resource, amount in {"disk_mib": UNSTATED, **kind.capacity}.items():
            if resource not in self.total:
                self.total[resource], self.free[resource] = np.zeros((2, len(self)), np.int64)
            self.total[resource][row] = self.free[resource][row] = amount
        self.barred[row] = self.leaving[row] = False
        self.ends_at[row] = self.last_gamble_at[row] = self.closes_at[row] = np.inf
        self.version += 1
        self.changed_in[row] = self.version
        return node

    def remove(self, row: int) -> None:
        self.nodes[row] = None
        self.up[row] = False
        self.busy_hosts.pop(row, None)
        for texts in self.amended.values():
            texts.pop(row, None)
        for resource in self.total:
            self.total[resource][row] = self.free[resource][row] = 0
        self.version += 1
        self.changed_in[row] = self.version
        self._vacant.append(row)

    def _grow(self) -> None:
        old, extra = len(self), max(4, len(self) // 4)
        self.nodes += [None] * extra
        self._vacant += reversed(range(old, old + extra))
        for name in _COLUMNS:
            setattr(self, name, np.pad(getattr(self, name), (0, extra)))
        for columns in (self.total, self.free):
            for resource in columns:
                columns[resource] = np.pad(columns[resource], (0, extra))

    def room(self, rows: Numbers, need: Amounts, whole_node: bool = False) -> Numbers:
        """How many times `need` fits in what each row has free."""
        if whole_node:
            return (self.free["cpus"][rows] >= self.total["cpus"][rows]).astype(np.int64)
        room = self.free["cpus"][rows] // need["cpus"]
        for resource, amount in need.items():
            if resource != "cpus":
                np.minimum(room, self.free[resource][rows] // amount, out=room)
        return np.maximum(room, 0, out=room)

    def with_room(self, rows: Numbers, need: Amounts) -> Numbers:
        fits = self.free["cpus"][rows] >= need["cpus"]
        for resource, amount in need.items():
            if resource != "cpus":
                fits &= self.free[resource][rows] >= amount
        return rows if fits.all() else rows[fits]

    def while_free(self, rows: Numbers, need: Amounts) -> Iterator[int]:
        """Each of the rows that has room when its turn comes."""
        columns = [(self.free[resource], amount) for resource, amount in need.items()] if len(rows) else []
        place, stop = 0, len(rows)
        while place < stop:
            row = rows.item(place)
            for free, amount in columns:
                if free.item(row) < amount:
                    fits = free[rows[place : place + LOOK_AHEAD]] >= amount
                    place += int(fits.argmax()) or len(fits)
                    break
            else:
                yield row
                place += 1

    def charge(self, rows: Iterable[int], need: Amounts, times: int) -> None:
        """Take `need` from each row `times` times; a negative number gives it back."""
        free = self.free
        for row in rows:
            self.cpus_charged += need.get("cpus", 0) * times
            self.touched.add(row)
            if times < 0:
                self.stir(row)
                self.releases += 1
            for resource, amount in need.items():
                if (column := free.get(resource)) is not None:
                    column[row] = column.item(row) - amount * times

    def fitted(self, mask: Mask, version: int) -> Mask:
        """A verdict that was reached at `version`, for the rows as they are now."""
        if len(mask) < len(self):
            mask = np.concatenate([mask, np.zeros(len(self) - len(mask), np.bool_)])
        return mask if version == self.version else mask & (self.changed_in <= version)

    def mask_of(self, bits: int) -> Mask:
        packed = np.frombuffer(bits.to_bytes(len(self) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(self), bitorder="little").view(np.bool_)

    def free_on(self, row: int, names: Iterable[str]) -> Amounts:
        return {name: self.free[name].item(row) for name in names}
