"""The commands that a shell script runs, as opposed to the words in its comments, strings and here-documents.

This is a scanner, not a shell: it follows no branch, and never fails on text that it does not understand.
"""

from __future__ import annotations

import os
import re

from anyq.formats.body import SHELLS

_TOKEN = re.compile(
    r"""(?x)
    (?P<space> [ \t]+ | \\\n )
  | (?P<comment> \#[^\n]* )
  | (?P<heredoc> <<-?[ \t]*(?P<quote>["'\\]?)(?P<end>[^\s"'<>;&|()]+)["']? )
  | (?P<redirect> [0-9]*(?:<<<|[<>]&|&?>>?\|?|<>?)(?!\() )
  | (?P<operator> ;;&? | [<>]?\( | [\n;&|)] )
    """
)
_PLAIN = re.compile(r"""[^\s"'`$\\;&|()<>]+""")
_QUOTED = re.compile(r"""[^"`$\\]+""")
_NAME = re.compile(r"\$\{?[#!]?(\w+)")
_ASSIGNMENT = re.compile(r"(\w+)\+?=")
_KEYWORDS = frozenset(("if", "then", "elif", "else", "while", "until", "do", "!", "{", "}"))
# Programs that run another, and those of their options that take a separate value.
_WRAPPERS = {
    "time": "of",
    "exec": "a",
    "env": "uC",
    "nohup": "",
    "nice": "n",
    "ionice": "cn",
    "timeout": "sk",
    "stdbuf": "ioe",
    "setsid": "",
    "taskset": "",
    "numactl": "",
    "command": "",
    "builtin": "",
    "xargs": "InPLadsE",
    "parallel": "jaSNn",
}
_MAX_DEPTH = 30
_MAX_VALUE_CHARS = 4096


class Script:
    def __init__(self, text: str) -> None:
        self.commands: list[list[str]] = []  # Words without quotes, from the program on. Inner commands come first.
        self.comments: list[int] = []  # The offsets of comments that have a line to themselves.
        self.variables: set[str] = set()  # The names that are read.
        self.functions: set[str] = set()  # The names that are defined.
        self._values: dict[str, str] = {}
        self._text = text
        self._budget = 4 * len(text) + 100_000  # For text that is scanned again, as by `eval`.
        self._list(text, 0, 0, nested=False)

    def _list(self, text: str, at: int, depth: int, nested: bool) -> int:
        """Scan commands to the end of the text or, if `nested`, to the closing bracket. Returns where it stopped."""
        words: list[str] = []
        heredocs: list[re.Match[str]] = []
        is_target = in_pattern = False
        while at < len(text):
            token = _TOKEN.match(text, at)
            if not token:
                word, at = self._word(text, at, depth)
                if not is_target and (words or word not in _KEYWORDS):
                    words.append(word)
                is_target = False
                if words == ["esac"] or (len(words) == 3 and words[0] == "case"):
                    in_pattern, words = words[0] == "case", []
                elif len(words) == 2 and words[0] == "function":
                    self.functions.add(words[1])
                    words = []
                continue
            at = token.end()
            if token["comment"] and text is self._text and not words:
                self.comments.append(token.start())
            elif token["heredoc"]:
                heredocs.append(token)
            elif token["redirect"]:
                is_target = True
            elif token["operator"]:
                operator = token["operator"]
                if in_pattern:
                    in_pattern = operator != ")"
                elif operator == "(" and text.startswith(")", at):
                    self.functions.update(words)
                    at += 1
                elif operator == "(" and text.startswith("(", at):
                    at = self._arithmetic(text, at)
                else:
                    self._run(words, depth)
                    if operator == ")" and nested:
                        return at
                    if operator.endswith("(") and depth < _MAX_DEPTH:
                        at = self._list(text, at, depth + 1, nested=True)
                    in_pattern = operator.startswith(";;")
                words, is_target = [], False
                if operator == "\n":
                    for heredoc in heredocs:
                        at = self._skip_heredoc(text, at, heredoc, depth)
                    heredocs = []
        self._run(words, depth)
        return at

    def _word(self, text: str, at: int, depth: int) -> tuple[str, int]:
        pieces = []
        start = at
        while at < len(text):
            char = text[at]
            if found := _PLAIN.match(text, at):
                piece, at = found[0], found.end()
            elif char == "'":
                end = _after(text, "'", at + 1)
                piece, at = text[at + 1 : end - 1], end
            elif char == '"':
                piece, at = self._quoted(text, at + 1, depth, closing='"')
            elif char in "$`\\":
                piece, at = self._expansion(text, at, depth, in_quotes=False)
            elif char == "(" and text[at - 1] == "=":  # An array is data, until it is used as a command.
                end = _after(text, ")", at)
                piece, at = text[at + 1 : end - 1], end
            else:
                break
            pieces.append(piece)
        return "".join(pieces), max(at, start + 1)

    def _quoted(self, text: str, at: int, depth: int, closing: str) -> tuple[str, int]:
        pieces = []
        while at < len(text) and text[at] != closing:
            if found := _QUOTED.match(text, at):
                piece, at = found[0], found.end()
            else:
                piece, at = self._expansion(text, at, depth, in_quotes=True)
            pieces.append(piece)
        return "".join(pieces), at + 1

    def _expansion(self, text: str, at: int, depth: int, in_quotes: bool) -> tuple[str, int]:
        """Scan from a $, backquote or backslash. Substitutions stay in the word as they were written."""
        end = at + 1
        if text[at] == "\\":
            return text[end : end + 1].strip("\n"), end + 1
        if text[at] == "`":
            end = _after(text, "`", end)
            self._scan_again(text[at + 1 : end - 1], depth)
        elif text.startswith("$((", at):
            end = self._arithmetic(text, at)
        elif text.startswith("$(", at) and depth < _MAX_DEPTH:
            end = self._list(text, at + 2, depth + 1, nested=True)
        elif text.startswith("$'", at) and not in_quotes:
            end = at + 2
            while end < len(text) and text[end] != "'":
                end += 2 if text[end] == "\\" else 1
            end += 1
        elif found := _NAME.match(text, at):
            self.variables.add(found[1])
            end = found.end()
        return text[at:end], end

    def _arithmetic(self, text: str, at: int) -> int:
        end = _after(text, "))", at)
        self.variables.update(re.findall(r"[A-Za-z_]\w*", text[at:end]))
        while text.count("(", at, end) > text.count(")", at, end) and text.startswith(")", end) and end - at < 1000:
            end += 1
        return end

    def _skip_heredoc(self, text: str, at: int, heredoc: re.Match[str], depth: int) -> int:
        start = end = at
        while at < len(text):
            end, at = at, _after(text, "\n", at)
            if text[end:at].strip() == heredoc["end"]:
                break
        if not heredoc["quote"] and depth < _MAX_DEPTH:  # Its substitutions still run.
            self._quoted(text[start:end], 0, depth + 1, closing="")
        return at

    def _scan_again(self, text: str, depth: int) -> None:
        self._budget -= len(text)
        if depth < _MAX_DEPTH and self._budget > 0:
            self._list(text, 0, depth + 1, nested=False)

    def _run(self, words: list[str], depth: int) -> None:
        """Record a simple command, and any that it runs in turn."""
        start = 0
        while start < len(words) and _ASSIGNMENT.match(words[start]):
            start += 1
        if start == len(words) or words[0] in ("export", "local", "declare", "readonly"):
            self._assign(words)
            return
        program, *args = words[start:]
        name = os.path.basename(program)
        variable = _NAME.match(program)
        if variable and variable[1] in self._values and program[variable.end() :] in ("", "}", "[@]}", "[*]}"):
            self._scan_again(" ".join([self._values[variable[1]], *args]), depth)
            return
        self.commands.append([program, *args])
        if name == "eval":
            self._scan_again(" ".join(args), depth)
        elif name in SHELLS:
            for n, word in enumerate(args[:-1]):
                if word.startswith("-") and word[1:].isalpha() and word.endswith("c"):
                    self._scan_again(args[n + 1], depth)
        elif name in _WRAPPERS and not (name == "command" and args[:1] in (["-v"], ["-V"])) and depth < _MAX_DEPTH:
            inner = _without_options(args, _WRAPPERS[name])
            if name == "parallel":
                self._scan_again(" ".join(inner), depth)
            else:
                self._run(inner, depth + 1)

    def _assign(self, words: list[str]) -> None:
        assignments = [word for word in words if _ASSIGNMENT.match(word)]
        for word in assignments:
            name, _, value = word.partition("=")
            self._values[name] = value[:_MAX_VALUE_CHARS]
        if assignments:
            self.commands.append(["export", *assignments])


def _after(text: str, closing: str, at: int) -> int:
    found = text.find(closing, at)
    return len(text) if found < 0 else found + len(closing)


def _without_options(args: list[str], valued: str) -> list[str]:
    at = 0
    while at < len(args) and (args[at].startswith("-") or args[at][:1].isdigit()):
        at += 2 if len(args[at]) == 2 and args[at][0] == "-" and args[at][1] in valued else 1
    return args[at:]
