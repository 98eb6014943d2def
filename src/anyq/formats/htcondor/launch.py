"""How a submit file's tasks start: the program, its folder, streams and variables, and the files that travel."""

from __future__ import annotations

import os

from anyq.errors import InputError
from anyq.formats.body import add_software, is_capturable, restrict
from anyq.formats.htcondor import values
from anyq.formats.htcondor.macros import template
from anyq.formats.submission import read_text, shown
from anyq.formats.templates import literal
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from anyq.formats.htcondor.macros import Macros
    from anyq.spec import Command, JobSpec, Staging

_FOLDER = ("initialdir", "iwd", "initial_dir", "job_iwd")
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/")
_MAX_CHECKS = 2000  # Of the files that names with $(Process) or $(Step) stand for, beyond each item's first task.


class Launch:
    """Each of `readers` gives some keys of a Command. They are apart so that what no item changes is read once."""

    def __init__(self, macros: Macros, job: JobSpec, is_later: bool = False) -> None:
        """`is_later`: other nodes of a DAG come first, and may make the files that this one names."""
        self._macros = macros
        self._is_later = is_later
        self._job = job
        self._cwd = macros.submission.cwd
        self._programs: dict[str, str] = {}  # Paths, by the names that the file gives.
        self._existing: set[str] = set()
        self._checks_left = _MAX_CHECKS
        self.readers: list[Callable[[], Command]] = [
            self._argv,
            self._place,
            self._stdout,
            self._stderr,
            self._variables,
            self._log,
        ]

    def _argv(self) -> Command:
        macros, has_image = self._macros, "container" in self._job
        if line := macros.get(values.filled, "shell"):
            return {"argv": ["/bin/sh", "-c", template(line)]}
        is_in_image = has_image and not self._transfers_program()
        program = macros.get(macros.concrete if is_in_image else self._program, "executable") or ""
        if not program and not has_image:
            where = macros.table["executable"][1] if "executable" in macros.table else macros.row["#where"]
            raise InputError(f"{where}: no executable is given")
        if has_image and not is_in_image and program.startswith(_SYSTEM_FOLDERS):
            macros.note(
                f"this host's {program} runs in the container; for the image's, set transfer_executable = false"
            )
        arguments = macros.get(self._arguments, "arguments", "args") or ()
        command: Command = {"argv": [literal(program), *map(template, arguments)]}
        if has_image and not is_in_image:
            command["own_program"] = True
        is_of_docker = has_image and macros.get(str, "docker_image") is not None
        if is_of_docker and not self._flag("docker_override_entrypoint"):
            command["via_entrypoint"] = True
        return command

    def _arguments(self, text: str) -> list[str]:
        if " #" in text and not text.startswith('"'):
            self._macros.note("what follows the # is passed as arguments, as it is by condor_submit")
        return values.arguments(text)

    def _program(self, text: str) -> str:
        if text in self._programs:
            return self._programs[text]
        macros = self._macros
        path = self._programs[text] = macros.submission.absolute(values.local_path(macros.concrete(text)))
        if not os.path.isfile(path):
            if self._is_later:
                macros.note(f"there is no file {shown(path)} yet, so an earlier step must make it")
            elif self._transfers_program():
                raise ValueError(f"there is no file {shown(path)}")
            return path
        try:
            script = read_text(path, MAX_SCRIPT_BYTES)
        except OSError as error:
            if os.access(path, os.X_OK):
                return path
            raise ValueError(f"cannot read {shown(path)}: {error.strerror}") from None
        if "\0" not in script and not script.startswith("#!"):
            macros.note("the executable has no #! line, so /bin/sh runs it")
            script = "#!/bin/sh\n" + script
        if is_capturable(script):
            self._job.setdefault("executables", {})[path] = script
        return path

    def _transfers_program(self) -> bool:
        is_wanted = self._flag("transfer_executable", "transferexecutable") is not False
        return is_wanted and self._macros.get(str, "executable") is not None

    def _travelling_image(self) -> list[str]:
        image = self._job.get("container", "")
        is_own_file = image.startswith("/") and not image.startswith("/cvmfs/") and os.path.isfile(image)
        return [literal(image)] if is_own_file and self._flag("transfer_container") is not False else []

    def _flag(self, *keys: str) -> bool | None:
        return self._macros.get(lambda text: values.boolean(self._macros.concrete(text)), *keys)

    def _stdout(self) -> Command:
        path = self._macros.get(values.local_path, "output", "stdout")
        return {"stdout": self._at_home(path)} if path else {}

    def _stderr(self) -> Command:
        path = self._macros.get(values.local_path, "error", "stderr")
        return {"stderr": self._at_home(path)} if path else {}

    def _log(self) -> Command:
        path = self._macros.get(values.local_path, "log", "userlog")
        if not path or path == os.devnull:
            return {}
        if self._flag("log_xml"):
            self._macros.note("log_xml is not honoured: the log is plain text")
        self._job["has_log"] = True
        return {"log": self._at_home(path)}

    def _at_home(self, path: str) -> str:
        """The template of a file that is in initialdir, even if the task starts elsewhere."""
        if self._macros.get(str, "remote_initialdir"):
            path = os.path.join(self._cwd, self._macros.get(values.filled, *_FOLDER) or "", path)
        return template(path)

    def _variables(self) -> Command:
        macros = self._macros

        def parse(text: str) -> dict[str, str]:
            return {macros.concrete(name): template(value) for name, value in values.variables(text).items()}

        variables = macros.get(parse, "environment", "env")
        return {"env": variables} if variables else {}

    def _place(self) -> Command:
        macros = self._macros

        def existing_folder(text: str) -> str:
            return self._must_exist(os.path.join(self._cwd, values.filled(text)).rstrip("/") or "/")

        folder = macros.get(existing_folder, *_FOLDER) or self._cwd
        command: Command = {"cwd": template(folder)}
        if stdin := macros.get(lambda text: self._input(folder, values.local_path(text)), "input", "stdin"):
            command["stdin"] = stdin
        if (staging := self._staging(folder)) is not None:
            command["staging"] = staging

        def elsewhere(text: str) -> str:
            if staging is not None:
                raise ValueError("a task whose files are transferred starts in a scratch folder")
            return template(os.path.join(folder, values.filled(text)))

        if start := macros.get(elsewhere, "remote_initialdir"):
            if stdin:
                command["stdin"] = os.path.join(command["cwd"], stdin)
            command["cwd"] = start
        return command

    def _staging(self, folder: str) -> Staging | None:
        macros = self._macros
        mode = macros.get(_transfer_mode, "should_transfer_files", "shouldtransferfiles")
        macros.get(self._note_eviction, "when_to_transfer_output", "whentotransferoutput")
        keeps_paths = self._flag("preserve_relative_paths", "preserverelativepaths")
        transfers_program = self._transfers_program() and not macros.get(str, "shell")

        def existing_inputs(text: str) -> list[str]:
            return [] if mode == "no" else [self._input(folder, path) for path in values.paths(text)]

        inputs = macros.get(existing_inputs, "transfer_input_files", "transferinputfiles")
        outputs = macros.get(values.paths, "transfer_output_files", "transferoutputfiles")
        remaps = macros.get(values.remaps, "transfer_output_remaps", "transferoutputremaps")
        is_declared = inputs is not None or outputs is not None or remaps is not None
        if mode == "no" and is_declared:
            macros.note("no files are transferred, since should_transfer_files is NO")
        if mode == "no" or not (is_declared or mode == "yes"):
            return None
        staging: Staging = {"executable": transfers_program}
        if inputs := [*(inputs or ()), *self._travelling_image()]:
            staging["inputs"] = inputs
        if outputs is not None:
            staging["outputs"] = [template(path) for path in outputs]
        if remaps:
            staging["remaps"] = {template(name): template(path) for name, path in remaps.items()}
        if keeps_paths:
            staging["keep_paths"] = True
        return staging

    def _note_eviction(self, text: str) -> None:
        if text.upper() not in ("ON_EXIT", "ON_EXIT_OR_EVICT", "ON_SUCCESS", "NEVER"):
            raise ValueError(f"{shown(text)} is none of ON_EXIT, ON_EXIT_OR_EVICT and ON_SUCCESS")
        if text.upper() != "ON_EXIT":
            self._macros.note(f"when_to_transfer_output = {text} is not honoured: output comes back when a task exits")

    def _input(self, folder: str, path: str) -> str:
        self._must_exist(os.path.join(folder, path))
        return template(path)

    def _must_exist(self, path: str) -> str:
        macros = self._macros
        if self._is_later or path in self._existing or "\0alias" in path or ("\0" in path and macros.is_exact):
            return path
        paths = [path]
        if "\0" in path:
            first = int(macros.row["#process"])
            macros.read["#process"] = macros.row["#process"]  # So that the next item's files are checked too.
            more = min(int(macros.row["#following"]), self._checks_left)
            self._checks_left -= more
            paths = [template(path).format(task=first + step, step=step) for step in range(more + 1)]
        else:
            self._existing.add(path)
        missing = next((each for each in paths if not os.path.exists(each)), None)
        if missing and not self._flag("skip_filechecks"):
            raise ValueError(f"{shown(missing)} does not exist")
        return path


def _transfer_mode(text: str) -> str:
    mode = {"true": "yes", "false": "no"}.get(text.lower(), text.lower())
    if mode not in ("yes", "no", "if_needed"):
        raise ValueError(f"{shown(text)} is none of YES, NO and IF_NEEDED")
    return mode


def analyse_scripts(job: JobSpec, cwd: str) -> None:
    """Record what the job's scripts and `shell` lines need."""
    commands = [part["command"] for part in job["parts"]]
    lines = {" ".join(command["argv"][2:3]) for command in commands if command["argv"][:2] == ["/bin/sh", "-c"]}
    for script in (*job.get("executables", {}).values(), *(f"#!/bin/sh\n{line}" for line in sorted(lines))):
        add_software(job, script, cwd, commands[0].get("env"))
        code = "\n".join(line for line in script.split("\n") if "CONDOR" in line.upper() and line.lstrip()[:1] != "#")
        for word in ("_CONDOR_JOB_AD", "_CONDOR_MACHINE_AD", "condor_chirp"):
            if word in code:
                restrict(job, "htcondor", f"it uses {word}")
        # Without staging there is only the user's own folder to offer, and scripts empty their scratch folder.
        if "_CONDOR_SCRATCH_DIR" in code and not all("staging" in command for command in commands):
            restrict(job, "htcondor", "it uses _CONDOR_SCRATCH_DIR and declares no file transfer")
