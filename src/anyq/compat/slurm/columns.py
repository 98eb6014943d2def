"""The tables of squeue and sinfo: formats such as `%.18i %j`, or `JobID:.18,Name`, and orders such as `P,-t`."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.printable import masked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    # By long name: its letter, if it has one; its heading; its value for a row.
    Fields = Mapping[str, tuple[str, str, Callable[[Any], object]]]

_FITTED, _LEAST_FITTED = -1, 9


class Column:
    def __init__(self, field: str, width: int, is_right: bool, suffix: str) -> None:
        self.field, self.width, self.is_right, self.suffix = field, width, is_right, suffix


class Table:
    def __init__(self, fields: Fields, short: str, long: str | None) -> None:
        self._fields = fields
        self._by_letter = {letter: name for name, (letter, _, _) in fields.items() if letter}
        self._prefix = "" if long else short.partition("%")[0]
        self.columns = self._long(long) if long else self._short(short)
        if not self.columns:
            raise self._unsupported(repr(long or short))

    def _unsupported(self, field: str) -> InputError:
        return InputError(f"Invalid or unsupported format specification: {field}")

    def _short(self, text: str) -> list[Column]:
        if text == "%all":
            return [Column(name, 0, False, "|") for name in self._by_letter.values()]
        columns = []
        for dot, width, letter, suffix in re.findall(r"%(\.?)([0-9]{0,4}|#)([^0-9#%])([^%]*)", text):
            if letter not in self._by_letter:
                raise self._unsupported(f"%{letter}")
            chars = _FITTED if width == "#" else int(width or 0)
            columns.append(Column(self._by_letter[letter], chars, bool(dot), suffix))
        return columns

    def _long(self, text: str) -> list[Column]:
        columns = []
        for entry in filter(None, text.split(",")):
            found = re.fullmatch(r"([^:]*)(?:(:)(\.?)([0-9]{0,4})(.*))?", entry, re.DOTALL)
            if not found or found[1].lower() not in self._fields:
                raise self._unsupported(entry)
            columns.append(
                Column(found[1].lower(), int(found[4] or 0) if found[2] else 20, bool(found[3]), found[5] or "")
            )
        return columns

    def sort(self, rows: list[Any], order: str, keys: Mapping[str, Callable[[Any], Any]]) -> None:
        """`keys` is for the fields whose text does not sort as their values do."""
        for sign, letter in reversed(re.findall("([-+#]?)([^-+#,])", order)):
            if letter not in self._by_letter:
                raise InputError(f"Invalid or unsupported sort specification: {letter}")
            if sign != "#":
                rows.sort(key=keys.get(letter) or self._fields[self._by_letter[letter]][2], reverse=sign == "-")  # type: ignore[arg-type]

    def print(self, rows: Sequence[Any], with_heading: bool) -> None:
        pattern, columns = self._prefix, []
        for column in self.columns:
            _, heading, value = self._fields[column.field]
            texts = list(map(masked, map(str, map(value, rows))))
            width = max([_LEAST_FITTED, *map(len, texts)]) if column.width == _FITTED else column.width
            pattern += f"%{'' if column.is_right else '-'}{width}.{width}s" if width else "%s"
            pattern += column.suffix.replace("%", "%%")
            columns.append([heading] * with_heading + texts)
        print("".join([pattern % line + "\n" for line in zip(*columns, strict=True)]), end="")
