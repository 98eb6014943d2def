"""Command lines as Slurm's commands read them, with their messages for a bad one."""

from __future__ import annotations

import getopt
import re


class BadSwitch(Exception):
    """Its text is the whole message."""


class Switches:
    """A table has entries such as `j:jobs=`: a letter, a name, and `=` for a value or `=?` for an optional one."""

    def __init__(self, program: str, supported: str, unsupported: str = "") -> None:
        self.program = program
        self._supported = supported.split()
        self._names: dict[str, str] = {}
        self._short, self._long = "", list[str]()
        self._optional: set[str] = set()
        self._unsupported: set[str] = set()
        for table in (supported, unsupported):
            for letter, name, rule in re.findall(r"(?:(\w):)?([\w-]+)(=\??)?", table):
                self._names |= {f"--{name}": name, f"-{letter}": name}
                self._short += letter and letter + ":" * (rule == "=")
                self._long.append(name + rule[:1])
                if rule == "=?":
                    self._optional.add(f"--{name}")
                if table is unsupported:
                    self._unsupported.add(name)

    def read(self, words: list[str], in_any_order: bool = True) -> tuple[list[tuple[str, str]], list[str]]:
        """The options by their long names, and the other words. Unless `in_any_order`, the first of those ends them."""
        spelt = [f"{word}=" if word in self._optional else word for word in words]
        try:
            found, rest = (getopt.gnu_getopt if in_any_order else getopt.getopt)(spelt, self._short, self._long)
        except getopt.GetoptError as error:
            hint = f'Try "{self.program} --help" for more information'
            raise BadSwitch(f"{self.program}: {_complaint(error)}\n{hint}") from None
        options = [(self._names[switch], value) for switch, value in found]
        for name, _ in options:
            if name in self._unsupported:
                raise BadSwitch(f"{self.program}: error: anyq's {self.program} does not support --{name}")
        return options, rest if in_any_order else words[len(words) - len(rest) :]

    def usage(self, arguments: str = "") -> str:
        lines = [
            f"Usage: {self.program} [OPTIONS] {arguments}".rstrip(),
            "This is anyq's. Of Slurm's options it takes:",
        ]
        for entry in self._supported:
            letter, _, name = entry.rpartition(":")
            spelt = re.sub("=$", "=VALUE", name).replace("=?", "[=VALUE]")
            lines.append(f"  -{letter}, --{spelt}" if letter else f"      --{spelt}")
        return "\n".join(lines)


def _complaint(error: getopt.GetoptError) -> str:
    is_long, name = "--" in error.msg, error.opt
    if "requires" in error.msg:
        return f"option '--{name}' requires an argument" if is_long else f"option requires an argument -- '{name}'"
    if "must not" in error.msg:
        return f"option '--{name}' doesn't allow an argument"
    if "unique" in error.msg:
        return f"option '--{name}' is ambiguous"
    return f"unrecognized option '--{name}'" if is_long else f"invalid option -- '{name}'"
