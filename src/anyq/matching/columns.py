"""Node ads by attribute: for each name, its distinct expressions and which of them every row has."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from anyq.matching.clauses import Reads, reads
from anyq.nodes import Ad

Rows = NDArray[np.intp]


class NodeGroup(Struct):
    """Rows that share a template, each with its differences from it."""

    template: Ad
    rows: dict[int, Ad]


class Column:
    def __init__(self, size: int) -> None:
        self.texts: list[str | None] = [None]
        self.codes = np.zeros(size, np.int32)
        self._code_of: dict[str, int] = {}
        self._reads: Reads | None = None

    def code(self, text: str) -> int:
        if text not in self._code_of:
            self._code_of[text] = len(self.texts)
            self.texts.append(text)
            self._reads = None
        return self._code_of[text]

    @property
    def reads(self) -> Reads:
        """What any of its expressions may read."""
        if self._reads is None:
            found = [reads(text) for text in self._code_of]
            names = frozenset[str]().union(*(each.names for each in found))
            self._reads = Reads(names, any(each.anything for each in found), any(each.volatile for each in found))
        return self._reads


class Columns:
    def __init__(self) -> None:
        self.size = 0
        self.by_name: dict[str, Column] = {}
        self.present = np.zeros(0, np.bool_)
        self._kinds: dict[tuple[str, ...], tuple[Rows, Rows]] = {}

    def update(self, size: int, cleared: list[int], groups: list[NodeGroup]) -> None:
        self._kinds.clear()
        self.present = np.pad(self.present, (0, size - self.size))
        self.present[cleared] = False
        for column in self.by_name.values():
            column.codes = np.pad(column.codes, (0, size - self.size))
            column.codes[cleared] = 0
        self.size = size
        for group in groups:
            rows = np.fromiter(group.rows, np.intp)
            self.present[rows] = True
            for name, text in group.template.items():
                self._set(name, rows, text)
            for row, differences in group.rows.items():
                for name, text in differences.items():
                    self._set(name, row, text)

    def _set(self, name: str, rows: Rows | int, text: str) -> None:
        column = self.by_name.get(name.lower()) or self.by_name.setdefault(name.lower(), Column(self.size))
        column.codes[rows] = column.code(text)

    def kinds(self, names: tuple[str, ...]) -> tuple[Rows, Rows]:
        """One row of each kind that these attributes tell apart, and every row's kind."""
        if names not in self._kinds:
            kind = np.zeros(self.size, np.intp)
            examples = np.zeros(min(1, self.size), np.intp)
            for name in names:
                column = self.by_name[name]
                if column.codes.any() and (column.codes != column.codes[0]).any():
                    combined = kind * len(column.texts) + column.codes
                    _, examples, kind = np.unique(combined, return_index=True, return_inverse=True)
            if len(self._kinds) > 1000:
                self._kinds.clear()
            self._kinds[names] = (examples, kind)
        return self._kinds[names]

    def texts(self, names: tuple[str, ...], row: int) -> tuple[str | None, ...]:
        return tuple(self.by_name[name].texts[self.by_name[name].codes[row]] for name in names)
