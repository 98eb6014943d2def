"""Whether a script's `module` and `conda` commands would work on this host.

Both are shell functions, which a batch shell has only if it inherits them or reads the file that defines them.
So this walks the script as its shell would, through the start-up files and whatever is sourced, running nothing.
"""

from __future__ import annotations

import os
import re

from anyq.formats.body import interpreter_words
from anyq.formats.shell import Script
from anyq.formats.submission import read_text

SYSTEM_PROFILE = "/etc/profile"
_SOFTWARE = {"module": "module", "ml": "module", "conda": "conda", "mamba": "conda", "micromamba": "conda"}
_CONDA_PROGRAMS = ("conda", "mamba", "micromamba")
# Where a file such as ~/.bashrc gives up on a shell that is not interactive.
_INTERACTIVE_ONLY = r"""(?mx) ^case\ "?\$-"?\ in [^$]{0,80} \breturn\b
    | ^(?:\[|test\b|if\ \[) [^\n]{0,20} (?:\$-|\$\{?PS1) [^\n]{0,40} (?:&&|\|\||then\s) \s* return\b"""
_MAX_FILES = 200
_MAX_FILE_CHARS = 200_000
_MAX_VALUE_CHARS = 100_000


def site_software(text: str, environment: dict[str, str], cwd: str) -> dict[str, bool]:
    """For each of "module" and "conda" that the script uses, whether every use would find it."""
    script = Script(text)
    if not any(_software_of(words) for words in script.commands):
        return {}
    shell = _Shell(interpreter_words(text), environment, cwd)
    shell.functions |= script.functions
    used: dict[str, bool] = {}
    for words in script.commands:
        if name := _software_of(words):
            used[name] = used.get(name, True) and shell.can_run(words)
        shell.follow(words)
    return used


def _software_of(words: list[str]) -> str | None:
    return "conda" if words[:2] in (["source", "activate"], [".", "activate"]) else _SOFTWARE.get(words[0])


class _Shell:
    def __init__(self, interpreter: list[str], environment: dict[str, str], cwd: str) -> None:
        self.variables = {"PATH": os.defpath, "HOME": os.path.expanduser("~"), **environment}
        self.functions: set[str] = set()
        self._cwd = cwd
        self._sourced: set[str] = set()
        self._has_loaded_modules = False
        name, *options = interpreter
        flags = "".join(option[1:] for option in options if option[:1] == "-" and option[1:].isalpha())
        self._is_interactive = "i" in flags
        is_bash = name == "bash" or (name == "sh" and os.path.realpath("/bin/sh").endswith("bash"))
        if is_bash:
            self.functions |= {key[10:].rstrip("%()") for key in environment if key.startswith("BASH_FUNC_")}
            if "__conda_activate" not in self.functions:  # The exported function is useless without its helpers.
                self.functions.discard("conda")
        if "l" in flags or "--login" in options:
            self._source(SYSTEM_PROFILE)
            profiles = ("~/.bash_profile", "~/.bash_login", "~/.profile") if is_bash else ("~/.profile",)
            self._source(next((path for path in profiles if os.path.isfile(self._path(path))), ""))
        if name == "bash":
            self._source("~/.bashrc" if self._is_interactive else environment.get("BASH_ENV", ""))

    def can_run(self, words: list[str]) -> bool:
        program = words[0]
        if program in self.functions or (program == "ml" and "module" in self.functions):
            return True
        if _software_of(words) == "conda" and self._has_loaded_modules:
            return True  # Sites provide conda as a module, and what one sets up cannot be seen from here.
        if program in ("source", "."):
            return "conda" in self.functions or self._find("activate") is not None
        if program in _CONDA_PROGRAMS and words[1:2] in (["activate"], ["deactivate"]):
            return False  # The program alone cannot change its caller's environment.
        return self._find(program) is not None or (program == "mamba" and "conda" in self.functions)

    def follow(self, words: list[str]) -> None:
        """Take on a command's effect on the shell."""
        program, *args = words
        name = os.path.basename(program)
        if program == "export":
            for assignment in args:
                variable, _, value = assignment.partition("=")
                self.variables[variable] = self._expand(value)
        elif program == "for" and args[1:2] == ["in"]:  # As in: for file in /etc/profile.d/*.sh
            self.variables[args[0]] = self._expand(args[2]) if len(args) > 2 else ""
        elif program in ("source", ".") and args:
            self._source(args[0])
        elif name in _CONDA_PROGRAMS and "hook" in args and self._find(program):
            self.functions.add(name)
        elif name.startswith("modulecmd") and "autoinit" in args and self._find(program):
            self.functions.add("module")
        elif program == "alias" and args:
            self.functions.add(args[0].partition("=")[0])
        elif program in ("module", "ml") and args and args[0] not in ("purge", "list", "avail", "unload", "use"):
            self._has_loaded_modules |= self.can_run(words)

    def _source(self, word: str) -> None:
        if not word:
            return
        if word.endswith("/etc/profile.d/conda.sh") and "conda info --base" in word and self._find("conda"):
            self.functions.add("conda")
        path = (self._find(word) if "/" not in word else None) or self._path(word)
        if "*" in path:
            import glob

            paths = sorted(glob.glob(path))
        else:
            paths = [path]
        for path in paths:
            if path not in self._sourced and len(self._sourced) < _MAX_FILES and os.path.isfile(path):
                self._sourced.add(path)
                self._read(path)

    def _read(self, path: str) -> None:
        try:
            text = read_text(path, _MAX_FILE_CHARS)
        except OSError:
            return
        if not self._is_interactive and (guard := re.search(_INTERACTIVE_ONLY, text)):
            text = text[: guard.start()]
        # The packages' own start-up files find the next one in ways that cannot be followed without running them.
        if re.search(r"(?i)(?:lmod|modules)[^/]*(?:\.c?sh|/init/\w+)$", path):
            self.functions.add("module")
        if path.endswith("/etc/profile.d/conda.sh"):
            self.functions.add("conda")
        script = Script(text)
        self.functions |= script.functions
        for words in script.commands:
            self.follow(words)

    def _find(self, program: str) -> str | None:
        program = self._expand(program)
        folders = [""] if "/" in program else self.variables["PATH"].split(":")
        paths = (os.path.join(self._cwd, folder, program) for folder in folders)
        return next((path for path in paths if os.path.isfile(path)), None)

    def _path(self, word: str) -> str:
        return os.path.join(self._cwd, self._expand(word))

    def _expand(self, word: str) -> str:
        if word.startswith("~/"):
            word = "$HOME" + word[1:]

        def value(found: re.Match[str]) -> str:
            return self.variables.get(found[1] or found[2]) or found[3] or ""

        return re.sub(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})", value, word, count=50)[:_MAX_VALUE_CHARS]
