"""The steps by which a #PBS, #$ or #BSUB script becomes a job. Each system fills in its own."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.arrays import array_option
from anyq.formats.body import MPI_LAUNCHERS, add_software, calls, interpreter, interpreter_words, is_shell, restrict
from anyq.formats.environment import captured, name_variables, of_a_login
from anyq.formats.scripts import values
from anyq.formats.scripts.directives import Directives
from anyq.formats.scripts.needs import Needs
from anyq.formats.sizes import resize_variables
from anyq.formats.submission import require_text
from anyq.formats.templates import literal
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from anyq.formats.arrays import Array
    from anyq.formats.scripts.directives import Option, Syntax
    from anyq.formats.submission import Submission
    from anyq.spec import Command, Format, JobSpec

_LOGIN_SHELLS = ("bash", "sh", "dash", "ksh", "zsh")  # Those that take -l along with -c.
_COUNTS = frozenset(("-n", "-np", "--n", "--np", "-machinefile", "--machinefile", "-hostfile", "--hostfile", "-f"))


class ScriptReader:
    format: Format
    syntax: Syntax
    own_programs: tuple[str, ...]  # They work only with the system itself.
    host_variables: tuple[str, ...]  # They list the job's hosts.

    def __init__(self, name: str, text: str, submission: Submission) -> None:
        require_text(name, text, MAX_SCRIPT_BYTES)
        self.name, self.text, self.submission = name, text, submission
        self.directives = Directives(name, text, self.syntax, submission)
        self.job: JobSpec = {"format": self.format, "name": os.path.basename(name), "parts": [], "script": text}
        self.needs = Needs(self.job, self.syntax.system, submission.overrides.get("request", {}))
        self.home = submission.environ.get("HOME", "")
        self.home = self.home if self.home.startswith("/") else os.path.expanduser("~")
        self.array: Array | None = None
        self.is_login = False  # Whether a login shell sets up the environment.
        # Without a directive, its options were given on a command line, and may well have been these.
        self.is_bare = not self.directives.options
        self._calls = calls(text, (*MPI_LAUNCHERS, *self.own_programs))
        self.uses_mpi = any(os.path.basename(words[0]) in MPI_LAUNCHERS for words in self._calls)

    def read(self, args: list[str]) -> JobSpec:
        job, overrides = self.job, self.submission.overrides
        self._sort_unread_options()
        self.read_policy()
        job["name"] = overrides.get("name") or job["name"]
        self.array = array_option(overrides) or self.array
        self.read_needs()
        self._restrict_for_the_body()
        job["environment"] = self.exported()
        folder = self.start_folder()
        if folder is None:  # Files that are fetched come back to where the task would have started.
            is_staged = overrides.get("inputs") or overrides.get("fetch")
            folder = self.submission.cwd if is_staged or self.is_bare else self.home
        program = self.interpreter()
        command: Command = {"argv": [*map(literal, self._started(program)), "{script}", *map(literal, args)]}
        command["cwd"] = literal(folder)
        self.read_streams(command)
        part = self.needs.part({"count": self.array.count if self.array else 1, "command": command})
        self.describe(command)
        resize_variables(command, part["request"] | self.needs.wanted)
        job["parts"].append(part)
        if self.array:
            self.array.describe_in(job)
        first_line = " ".join(["#!" + program[0], *program[1:], *["-l"] * self.is_login])
        known = {name: text.replace("{{", "{").replace("}}", "}") for name, text in command["env"].items()}
        add_software(job, f"{first_line}\n{self.text}", folder, known)
        return job

    def read_policy(self) -> None:
        """The job's name, array, queues, account and waits."""
        raise NotImplementedError

    def read_needs(self) -> None:
        raise NotImplementedError

    def start_folder(self) -> str | None:
        """None for the user's home."""
        raise NotImplementedError

    def read_streams(self, command: Command) -> None:
        raise NotImplementedError

    def describe(self, command: Command) -> None:
        """Give the command the system's variables. Those for sizes are filled in afterwards."""
        raise NotImplementedError

    def exported(self) -> dict[str, str]:
        """qsub's rule: all with -V, and otherwise a login's and what -v names."""
        everything = captured(self.submission.environ)
        self.is_login = not (self.directives.last("-V") or self.is_bare)
        kept = of_a_login(everything) if self.is_login else dict(everything)
        for option in self.directives.all("-v"):
            kept |= self.listed_variables(option, option.value, everything)
        return kept

    def listed_variables(self, option: Option, text: str, everything: Mapping[str, str]) -> dict[str, str]:
        listed = {}
        for name, value in option.parsed(values.assignments, text):
            if value is None and name not in everything:
                option.note(f"names {name}, which is not set here")
            else:
                listed[name] = everything[name] if value is None else value
        name_variables(self.job, listed)
        return listed

    def interpreter(self) -> list[str]:
        return interpreter(self.text) or self.default_shell("/bin/sh")

    def default_shell(self, path: str) -> list[str]:
        self.submission.note(f"{self.name}:1", f"there is no #! line, so {path} runs this script")
        return [path]

    def login_shell(self) -> str:
        shell = self.submission.environ.get("SHELL", "")
        return shell if shell.startswith("/") and is_shell(f"#!{shell}") else "/bin/sh"

    def set_streams(self, command: Command, stdout: str, stderr: str | None, is_named: bool, appends: bool) -> None:
        """`stderr` is None if it joins `stdout`, and `is_named` unless it has its default name."""
        command["stdout"] = stdout
        if "output" not in self.submission.overrides or (stderr and is_named):  # Otherwise --output takes both.
            command["stderr"] = stderr or stdout
        paths = {stdout, stderr or stdout} - {os.devnull}
        is_shared = self.array and self.array.count > 1 and any("{task" not in path for path in paths)
        if is_shared and not appends:
            remark = "an output file's name lacks the index, so all tasks append to it"
            self.submission.note(f"{self.name}:1", remark)
        if appends or is_shared:
            command["append"] = True

    def folder(self, option: Option) -> str:
        """The absolute path of the folder that the option names."""
        known = {"HOME": self.home, "USER": self.submission.user(), "PWD": self.submission.cwd}
        known |= dict.fromkeys(("PBS_O_WORKDIR", "SGE_O_WORKDIR", "LS_SUBCWD"), self.submission.cwd)

        def expand(found: re.Match[str]) -> str:
            if (name := found[1] or found[2] or "HOME") not in known:
                raise InputError(
                    f"{option.where}: {option.name}: anyq cannot fill in ${name}; change folder in the script"
                )
            return known[name]

        return self.submission.absolute(re.sub(r"^~(?=/|$)|\$(\w{1,60})|\$\{(\w{1,60})\}", expand, option.value))

    def file_name(self, option: Option, symbols: Mapping[str, str], folder: str, inside: str) -> str:
        """The template for `[host:]path`, which starts in `folder`. A path that is a folder gets the name `inside`."""
        text = re.sub(r"^[\w.-]*:(?=.)", "", option.value)
        text = re.sub(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)", lambda _: self.home, text)
        pieces = re.split(f"({'|'.join(map(re.escape, sorted(symbols, key=len, reverse=True)))})", text)
        template = "".join(symbols[piece] if n % 2 else literal(piece) for n, piece in enumerate(pieces))
        if unknown := re.search(r"\$\{?[A-Za-z_]\w{0,60}\}?", "".join(pieces[::2])):
            option.note(
                f"keeps {unknown[0]} as it is written: {self.syntax.system} does not expand it in a file's name"
            )
        if text.endswith("/") or os.path.isdir(os.path.join(folder, text)):
            return os.path.join(template, inside)
        return template

    def _started(self, program: list[str]) -> list[str]:
        """The words before the script's path. A container's image need have no shell."""
        if not self.is_login or self.submission.overrides.get("container"):
            return program
        if os.path.basename(program[0]) == "bash" and program[1:] not in (["-"], ["--"]):
            return [*program, "-l"]
        shell = self.login_shell()
        shell = shell if interpreter_words(f"#!{shell}")[0] in _LOGIN_SHELLS else "/bin/sh"
        return [shell, "-l", "-c", 'exec "$0" "$@"', *program]

    def _sort_unread_options(self) -> None:
        syntax = self.syntax
        for option in self.directives.options:
            if option.name in syntax.refused:
                raise option.error(f"anyq does not take this option: {syntax.refused[option.name]}")
            if option.name in syntax.not_honoured:
                option.note(f"is not honoured: {syntax.not_honoured[option.name]}")
            elif option.name in syntax.passed_on or option.name in syntax.restricting:
                self.needs.pass_on(option, is_needed=option.name in syntax.restricting)

    def _restrict_for_the_body(self) -> None:
        """Elsewhere a launcher works on one node, and only if it is told how many ranks to start."""
        request = self.needs.request | self.needs.wanted
        may_span = request.get("nodes", request.get("ranks", 1)) > 1
        for program, *args in self._calls:
            name = os.path.basename(program)
            if name not in MPI_LAUNCHERS or may_span or _COUNTS.isdisjoint(args):
                restrict(self.job, self.format, f"it calls {name}")
        for variable in self.host_variables if may_span else ():
            if variable in self.text:
                restrict(self.job, self.format, f"it spans nodes, and reads {variable}")
