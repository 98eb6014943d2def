"""Node ads by attribute: for each name, its distinct expressions and which of them every row has."""

from collections.abc import Sequence
from itertools import chain, count

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from anyq.matching.clauses import Reads, is_literal, reads
from anyq.nodes import Ad

Rows = NDArray[np.intp]


class NodeGroup(Struct):
    """Rows that share a template, but for the attributes that each has its own text for, and then its own ad."""

    template: Ad
    rows: list[int]
    varying: dict[str, Sequence[str]] = {}  # In the order of `rows`.
    own: dict[int, Ad] = {}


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

    def set_each(self, rows: Rows, texts: Sequence[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._code_of]:
            self._code_of.update(zip(new, count(len(self.texts))))
            self.texts += new
            self._reads = None
        self.codes[rows] = list(map(self._code_of.__getitem__, texts))

    def forget_unused(self) -> None:
        used = np.union1d(self.codes, [0])
        self.texts = [self.texts[code] for code in used.tolist()]
        self.codes = np.searchsorted(used, self.codes).astype(np.int32)
        self._code_of = {text: code for code, text in enumerate(self.texts) if text is not None}
        self._reads = None

    @property
    def reads(self) -> Reads:
        """What any of its expressions may read."""
        if self._reads is None:
            found = [reads(text) for text in self._code_of if not is_literal(text)]
            names = frozenset[str]().union(*(each.names for each in found))
            self._reads = Reads(names, any(each.anything for each in found), any(each.volatile for each in found))
        return self._reads


class Columns:
    def __init__(self) -> None:
        self.size = self.version = 0
        self.by_name: dict[str, Column] = {}
        self.present = np.zeros(0, np.bool_)
        self._kinds: dict[tuple[str, ...], tuple[Rows, Rows]] = {}

    def update(self, size: int, cleared: list[int], groups: list[NodeGroup]) -> None:
        changed = {name.lower() for each in groups for name in chain(each.template, each.varying, *each.own.values())}
        is_same_rows = size == self.size and not cleared
        self._kinds = {names: each for names, each in self._kinds.items() if is_same_rows and changed.isdisjoint(names)}
        self.version += 1
        if size > self.size:
            self.present = np.pad(self.present, (0, size - self.size))
            for column in self.by_name.values():
                column.codes = np.pad(column.codes, (0, size - self.size))
        self.size, rows = size, np.array(cleared, np.intp)
        self.present[rows] = False
        for column in self.by_name.values():
            column.codes[rows] = 0
        for group in groups:
            rows = np.array(group.rows, np.intp)
            self.present[rows] = True
            for name, text in group.template.items():
                column = self._column(name)
                column.codes[rows] = column.code(text)
            for name, texts in group.varying.items():
                self._column(name).set_each(rows, texts)
            for row, own in group.own.items():
                for name, text in own.items():
                    column = self._column(name)
                    column.codes[row] = column.code(text)
        for column in self.by_name.values():
            if len(column.texts) > 2 * size + 100:
                column.forget_unused()

    def _column(self, name: str) -> Column:
        return self.by_name.get(name.lower()) or self.by_name.setdefault(name.lower(), Column(self.size))

    def has_kinds(self, names: tuple[str, ...], kind: Rows) -> bool:
        """Whether what `kinds` once said still holds."""
        return names in self._kinds and self._kinds[names][1] is kind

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
