"""A JDL job's program, arguments, streams and sandboxes, as the command of each of its tasks."""

from __future__ import annotations

import glob
import os
import re
import shlex

from anyq.formats.described import capture, local_path
from anyq.formats.jdl.parameters import filled
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.jdl.parameters import Row
    from anyq.formats.jdl.syntax import Record, Value
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec, Staging

_SINGLE = ("executable", "arguments", "stdinput", "stdoutput", "stderror", "inputsandboxbaseuri")
_LISTS = ("inputsandbox", "outputsandbox", "outputsandboxdesturi", "outputdata", "environment", "executionenvironment")
KEYS = frozenset((*_SINGLE, *_LISTS, "outputsandboxbasedesturi"))
# What a shell would act on, once the quoted parts that it leaves alone are gone.
_INERT = r"""(?s)\\.|'[^']*+'|"(?:[^"\\$`]|\\.)*+\""""
_ACTIVE = r"[$`<>|;&*]"


class Files:
    """The input files of all tasks, each of which is looked at once."""

    def __init__(self, job: JobSpec, submission: Submission) -> None:
        self.job, self.submission = job, submission
        self.programs: set[str] = set()
        self._found: dict[str, list[str]] = {}

    def matching(self, name: str) -> list[str]:
        """Absolute paths. Raises ValueError if there is none."""
        if name not in self._found:
            path = self.submission.absolute(local_path(name))
            is_pattern = re.search("[*?]", name) and not os.path.exists(path)
            pattern = os.path.join(glob.escape(self.submission.cwd), local_path(name)) if is_pattern else ""
            self._found[name] = sorted(glob.glob(pattern)) if pattern else [path] * os.path.exists(path)
        if not self._found[name]:
            raise ValueError(f"there is no file {shown(name)}")
        return self._found[name]

    def take_program(self, path: str) -> None:
        if path not in self.programs:
            self.programs.add(path)
            capture(self.job, path, self.submission.cwd)


class Launch:
    def __init__(self, record: Value, fields: Record, is_dirac: bool, files: Files) -> None:
        if "executable" not in fields or not fields["executable"].string().strip():
            raise fields.get("executable", record).error("there is no Executable, or it is empty; name the program")
        self._fields, self._files, self._is_dirac = fields, files, is_dirac
        self._cwd = literal(files.submission.cwd)
        self._texts = {key: fields[key].string().strip() for key in _SINGLE if key in fields}
        if is_dirac:
            self._texts = {"stdoutput": "std.out", "stderror": "std.err"} | self._texts
        if (value := fields.get("outputdata")) and not any(item.fields is None for item in value.items or [value]):
            value.note("is not honoured: anyq has no storage elements, so list those files in OutputSandbox")
            fields = {key: each for key, each in fields.items() if key != "outputdata"}
        elif value and value.strings():
            value.note("comes back like OutputSandbox: anyq has no storage elements")
        self._lists = {key: fields[key].strings() for key in _LISTS if key in fields}
        self._variables = self._read_variables()
        base = fields.get("outputsandboxbasedesturi")
        self._home = _destination(base.string(), base) if base else ""
        arguments = self._texts.get("arguments", "")
        has_variables = any("$" in text for text in self._variables.values())
        self._needs_shell = has_variables or bool(re.search(_ACTIVE, re.sub(_INERT, "", arguments)))
        if self._needs_shell:
            cause = fields.get("environment", fields.get("executionenvironment")) if has_variables else None
            (cause or fields["arguments"]).note(
                "has characters that a shell acts on, so /bin/sh reads it, as on the grid"
            )

    def command(self, row: Row) -> Command:
        texts = {key: filled(text, row) for key, text in self._texts.items()}
        inputs = self._inputs(row, texts.get("inputsandboxbaseuri", ""))
        outputs = self._outputs(row)
        command: Command = {"cwd": self._cwd}
        staging: Staging = {}
        if stdin := texts.get("stdinput"):
            if not os.path.isabs(stdin) and stdin not in inputs:
                raise self._fields["stdinput"].error(f"{shown(stdin)} is not in the InputSandbox")
            command["stdin"] = literal(inputs.get(stdin, stdin))
        # Streams are written straight to where they would be brought, so that they can be followed.
        streams = [texts.get("stdoutput", ""), texts.get("stderror", "")]
        patterns = [name for name in outputs if "*" in name or "?" in name]
        for name in filter(None, streams if patterns else ()):
            outputs.setdefault(name, os.path.join(self._home, os.path.basename(name)))
        stdout, stderr = (outputs.get(name) for name in streams)
        command["stdout"] = self._template(stdout) if stdout else "{logs}/{task}.out"
        is_joined = streams[0] and streams[0] == streams[1]
        command["stderr"] = (
            self._template(stderr) if stderr else command["stdout"] if is_joined else "{logs}/{task}.err"
        )
        if patterns:
            listing = self._fields.get("outputsandbox") or self._fields["outputdata"]
            listing.note("has a wildcard, so every new file comes back")
            staging["keep_paths"] = any("/" in name for name in outputs)
            staging["remaps"] = {"": literal(os.path.join(self._home, ""))}
        else:
            files = {self._template(name): self._template(to) for name, to in outputs.items() if name not in streams}
            staging["outputs"] = list(files)
            if remaps := {name: target for name, target in files.items() if target != os.path.basename(name)}:
                staging["remaps"] = remaps
        self._start(command, staging, texts, inputs, row)
        staging["inputs"] = [literal(path) for path in inputs.values()]
        command["staging"] = staging
        return command

    def _start(
        self, command: Command, staging: Staging, texts: dict[str, str], inputs: dict[str, str], row: Row
    ) -> None:
        program, arguments = texts["executable"], texts.get("arguments", "").replace("\n", " ")
        own = self._own_program(program, inputs)
        variables = {name: filled(text, row) for name, text in self._variables.items()}
        if own:
            self._files.take_program(own)
        if self._needs_shell:
            name = f"./{os.path.basename(own)}" if own else program
            inputs |= {os.path.basename(own): own} if own else {}
            exports = [f"export {variable}={_with_variables(text)}" for variable, text in variables.items()]
            lines = [*exports, *['chmod +x "$0"'] * bool(own), f'"$0" {arguments}']
            command["argv"] = ["/bin/sh", "-c", self._template("; ".join(lines)), literal(name)]
            return
        if own:
            staging["executable"] = True
            inputs.pop(os.path.basename(own), None)
        try:
            words = shlex.split(arguments) if re.search(r"""["'\\]""", arguments) else arguments.split()
        except ValueError:
            raise self._fields["arguments"].error(f"a quote in {shown(arguments)} is not closed") from None
        command["argv"] = [literal(own or program), *map(self._template, words)]
        if variables:
            command["env"] = {name: self._template(text) for name, text in variables.items()}

    def _own_program(self, program: str, inputs: dict[str, str]) -> str | None:
        """The path of the user's file. Any other program is the node's."""
        if os.path.isabs(program):
            return None
        if path := inputs.get(os.path.normpath(program)):
            return path
        path = self._files.submission.absolute(program)
        if os.path.isfile(path):
            self._fields["executable"].note("is not in the InputSandbox, but it is here, so it is brought along")
            return path
        return None

    def _inputs(self, row: Row, base: str) -> dict[str, str]:
        """By the names that they get in the scratch folder."""
        inputs: dict[str, str] = {}
        for name in self._names("inputsandbox", row):
            try:
                paths = self._files.matching(
                    f"{base.rstrip('/')}/{name}" if base and not re.match("/|file:", name) else name
                )
            except ValueError as error:
                raise self._fields["inputsandbox"].error(str(error)) from None
            for path in paths:
                if inputs.setdefault(os.path.basename(path), path) != path:
                    cause = f"two files are called {shown(os.path.basename(path))}, which is ambiguous in one sandbox"
                    raise self._fields["inputsandbox"].error(cause)
        return inputs

    def _outputs(self, row: Row) -> dict[str, str]:
        """Where each file goes."""
        names, targets = self._names("outputsandbox", row), self._names("outputsandboxdesturi", row)
        outputs = {name: os.path.join(self._home, os.path.basename(name.rstrip("/"))) for name in names}
        if targets:
            value = self._fields["outputsandboxdesturi"]
            if len(targets) != len(names):
                raise value.error("it needs one entry for each of the OutputSandbox")
            outputs = {name: _destination(target, value) for name, target in zip(names, targets, strict=True)}
        for name in self._names("outputdata", row):
            outputs[os.path.basename(name)] = os.path.basename(name)
        return outputs

    def _names(self, key: str, row: Row) -> list[str]:
        return [name for text in self._lists.get(key, ()) for name in filled(text, row).split("\n") if name]

    def _read_variables(self) -> dict[str, str]:
        variables = {}
        for key in ("environment", "executionenvironment"):
            for entry in self._lists.get(key, ()):
                name, equals, text = entry.partition("=")
                if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name.strip(), re.ASCII):
                    raise self._fields[key].error(f"{shown(entry)} is not NAME=value")
                variables[name.strip()] = text
        return variables

    def _template(self, text: str) -> str:
        """DIRAC puts a job's id for %j."""
        return literal(text).replace("%j", "{task_alias}") if self._is_dirac else literal(text)


def _destination(text: str, value: Value) -> str:
    if text.rstrip("/").lower() == "gsiftp://localhost":  # CREAM's way to say that the user fetches them.
        return ""
    try:
        return local_path(text)
    except ValueError as error:
        raise value.error(str(error)) from None


def _with_variables(text: str) -> str:
    """A shell word in which only $NAME and ${NAME} are expanded."""
    return '"' + re.sub(r'["`\\]|\$(?![A-Za-z_]|\{\w+\})', r"\\\g<0>", text) + '"'
