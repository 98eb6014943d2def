"""Scripts whose options are comment lines such as `#PBS -q long`."""

import re
import shlex
from collections.abc import Iterable

from msgspec import Struct

from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.text import label, one_line

Option = tuple[str, ...]  # Its name, with the dash, and its values.


class Dialect(Struct, frozen=True, kw_only=True):
    system: str
    prefix: str
    forbidden: frozenset[str]  # With these there would not be exactly one job that runs our command once.
    repeatable: frozenset[str]  # These add to anyq's own. In a list of `name=value`, the names must differ.

    def script(self, job: NativeRequest, own: list[Option], body: str) -> str:
        extra = [option for option in self.extra(job) if option not in own]
        taken = {key for option in own for key in self._keys(option)}
        for option in extra:
            if option[0] in self.forbidden or not taken.isdisjoint(self._keys(option)):
                raise self.conflict(" ".join(option))
        lines = (" ".join([self.prefix, *map(self._word, option)]) for option in (*own, *extra))
        return "\n".join(["#!/bin/sh", *lines, body, ""])

    def extra(self, job: NativeRequest) -> list[Option]:
        return [self._option(line) for line in job.extra]

    def conflict(self, text: str) -> JobRefused:
        return JobRefused(f"the option {text:.100} cannot be passed on to {self.system}: it conflicts with anyq's own")

    def _option(self, line: str) -> Option:
        try:
            name, *values = shlex.split(one_line(line, f"an option for {self.system}"))
        except ValueError:
            name, values = "", []
        if not re.fullmatch(r"-[A-Za-z]\w*", name) or any(re.match(r"-[A-Za-z@-]", value) for value in values):
            raise JobRefused(f"{line!r:.100} cannot be passed on to {self.system}: write one option, as -name value")
        return (name, *values)

    def _keys(self, option: Option) -> list[str]:
        if option[0] not in self.repeatable:
            return [option[0]]
        return [f"{option[0]} {name}" for name in assigned(option[1:])]

    def _word(self, text: str) -> str:
        """The systems disagree on escapes and comments, so what would need either is refused."""
        if re.fullmatch(r"[\w/.,:=+@%-]+", text, re.ASCII):
            return text
        if not re.fullmatch(r'[^"\\$`#]+', one_line(text, f"an option for {self.system}")):
            raise JobRefused(f"{text!r:.100} cannot be written in an option for {self.system}")
        return f'"{text}"'


def assigned(values: Iterable[str]) -> list[str]:
    """The names in lists such as `a=1,b`."""
    return [name for value in values for name in re.findall(r"(?:^|,)([\w.-]+)(?==|,|$)", value)]


def plain_name(name: str) -> str:
    """A job's name in the characters that all these systems take literally, starting with a letter."""
    plain = re.sub(r"[^\w.+-]+", "_", label(name), flags=re.ASCII)
    return plain if plain[0].isalpha() and plain.lower() not in ("none", "all", "template") else f"job_{plain}"


def account_option(name: str, account: str | None) -> list[Option]:
    if account and not re.fullmatch(r"\w[\w.@+/-]*", account, re.ASCII):
        raise JobRefused(f"{account!r:.100} cannot be the name of an account")
    return [(name, account)] if account else []
