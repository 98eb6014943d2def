"""Slurm's notation for sets of hosts, as in `gpu[01-04,09],login`."""

import re

TYPE_CHECKING = False  # The client loads this module, and importing `typing` would slow its start.
if TYPE_CHECKING:
    from collections.abc import Iterable

MAX_NAMES = 1_000_000
_MAX_CHARACTERS = 64 * MAX_NAMES

_PLAIN = r"[^\[\],\s]"
_ITEM = re.compile(rf"(?:{_PLAIN}|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})", re.DOTALL)


def expand(text: str) -> list[str]:
    """The names in `text`, in order. Raises ValueError if it is malformed or stands for more than MAX_NAMES."""
    if re.search(r"[^,\s]", _ITEM.sub("", text)):
        raise ValueError(f"{text[:80]!r} is not a list of hosts: its brackets do not match")
    names: list[str] = []
    characters = 0
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        groups = [[_numbers(term) for term in group.split(",")] for group in pieces[1::2]]
        count = 1
        for group in groups:
            count = min(count * sum(len(numbers) for numbers, _ in group), MAX_NAMES + 1)
        longest = sum(map(len, pieces[::2])) + sum(max(len(f"{n[-1]:0{w}}") for n, w in group) for group in groups)
        characters += count * longest
        if len(names) + count > MAX_NAMES or characters > _MAX_CHARACTERS or longest > 255:
            raise ValueError(f"{text[:80]!r} stands for too many hosts, or for too long a name")
        stems = [pieces[0]]
        for group, suffix in zip(groups, pieces[2::2], strict=True):
            stems = [f"{stem}{n:0{width}}{suffix}" for stem in stems for numbers, width in group for n in numbers]
        names += stems
    return names


def _numbers(term: str) -> tuple[range, int]:
    """The numbers of a term such as `01-04`, and the width that they are padded to."""
    found = _RANGE.fullmatch(term)
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise ValueError(f"{term[:80]!r} is not a range of host numbers; write it like 1-4 or 01-16")
    return range(int(found[1]), int(found[2] or found[1]) + 1), len(found[1])


def compress(names: "Iterable[str]") -> str:
    """A short text that `expand` turns into the same set of names."""
    items = []
    numbered: dict[str, list[str]] = {}
    for name in set(names):
        if found := _NUMBERED.fullmatch(name):
            numbered.setdefault(found[1], []).append(found[2])
        else:
            items.append(name)
    for stem, numbers in numbered.items():
        runs: list[list[str]] = []
        for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
            if runs and number == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
                runs[-1][1] = number
            else:
                runs.append([number, number])
        terms = ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
        items.append(stem + terms if len(numbers) == 1 else f"{stem}[{terms}]")
    return ",".join(sorted(items))
