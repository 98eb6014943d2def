"""Starts the first process of a task."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import signal
import time
from collections.abc import Iterator

from anyq.agent import earlier_output, hostfile, imitations, shortage, sources, stepping, streams
from anyq.agent.child import interruptible
from anyq.agent.container import Container
from anyq.agent.environment import abroad, in_container
from anyq.agent.furnishing import Furnishing
from anyq.agent.recipe import WAY_HOME, Json, Site, Task, command_of, fields, marker, stream_path
from anyq.agent.shortage import Shortage
from anyq.agent.staging import Scratch, scratch_for

# Naming them all saves the C library from asking the kernel about each.
_SIGNALS = tuple(map(int, signal.valid_signals()))
_OF_GPUS = ("CUDA_VISIBLE_DEVICES", "ANYQ_GPUS")
_NEVER_INHERITED = (*_OF_GPUS, *hostfile.VARIABLES, *imitations.VARIABLES)


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Launcher:
    """Does once what a recipe's tasks have in common. It changes the folder and umask of this process."""

    def __init__(self, recipe: Json, site: Site, native: dict[str, str] | None = None) -> None:
        """`native` has the variables of the batch job that we run in, if the task is that job."""
        self.recipe, self.site = recipe, site
        self.imitates = not recipe.get("is_native")
        inherited, native = recipe["environment"], native or {}
        if recipe.get("container"):
            inherited = in_container(inherited)
            native = in_container(native) | {name: native[name] for name in _OF_GPUS if name in native}
        elif recipe.get("own_software"):
            inherited = abroad(inherited, os.environ)
        variables = {
            **{name: value for name, value in inherited.items() if name not in _NEVER_INHERITED},
            **native,
            "ANYQ_JOB_ID": str(recipe["job"]),
            "ANYQ_POOL": site.pool,
        }
        if WAY_HOME in variables:
            variables[WAY_HOME] = site.way_home
        self.environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        os.umask(recipe.get("umask", 0o077))
        self.programs: dict[tuple[str, bytes], str] = {}
        self.script = self._srun = self._steps = ""
        self.furnishing = Furnishing()
        self.scratch: Scratch | None = None
        self.container: Container | None = None
        self.stderr = os.devnull
        self.default_logs: dict[str, str] = {}  # By stream.
        self.written: list[str] = []  # The task's folder and the files of its output.

    def start(self, task: Task, gpus: str | None) -> int:
        """Return the process id. `gpus` is None on a node that has none.

        Raises CannotStart, Shortage, or Interrupted if we are told to end it while its files are being copied.
        """
        self.scratch, self.stderr, self.default_logs = None, os.devnull, {}
        opened: list[int] = []
        try:
            return self._start(task, gpus, opened)
        except BaseException as error:
            if self.scratch:
                self.scratch.remove()
            if isinstance(error, OSError) and error.errno in shortage.DISK_ERRORS:
                raise CannotStart(f"cannot start: {self._lack_of_room(error)}") from error
            if isinstance(error, (OSError, ValueError)):
                raise CannotStart(f"cannot start: {explain(error)}") from error
            raise
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def _lack_of_room(self, error: OSError) -> str | None:
        """Raises Shortage if anyq's own disk is full even without this task's files."""
        own_folder = os.path.dirname(self.site.folder)
        if shortage.full_disk(own_folder):
            self._check_for_shortage(error, own_folder)
        path = error.filename2 or error.filename or (self.scratch.folder if self.scratch else own_folder)
        return shortage.cause_of(error, os.fsdecode(path))

    def tidy(self) -> list[str]:
        """Call after each `start`, once the task's processes are gone. Return the streams that have left a log."""
        self.furnishing.remove()
        if self.container:
            self.container.remove()
            self.container = None
        if self._steps:
            with contextlib.suppress(OSError):
                os.unlink(self._steps)
        logged = []
        for stream, path in self.default_logs.items():
            with contextlib.suppress(OSError):
                if os.path.getsize(path):
                    logged.append(stream)
                else:  # Quiet tasks would otherwise use up a home's quota of files.
                    os.unlink(path)
        return logged

    def _start(self, task: Task, gpus: str | None, opened: list[int]) -> int:
        recipe, site = self.recipe, self.site
        if "script" in recipe and not os.path.exists(self.script):
            self.script = self._keep(recipe["script"], "script")
        command, values = command_of(recipe, task), fields(recipe, task, site.pool, site.node, self.script)
        if "keep_since" in recipe:
            with self._writing_in(recipe["logs"]), interruptible():
                for path in earlier_output.keep(recipe, task, values):
                    os.unlink(path)
        workdir = command["cwd"].format_map(values)
        os.chdir(workdir)
        if "refusal" in command:
            raise CannotStart(command["refusal"])
        argv = [argument.format_map(values) for argument in command["argv"]]
        if is_captured := argv[0] in recipe.get("executables", ()):
            argv[0] = self._as_submitted(argv[0])
        if "staging" in command:
            self.scratch = scratch_for(command["staging"], values, workdir, recipe.get("submitted_at", time.time()))
            with interruptible():
                argv[0] = self.scratch.fill(argv[0] if command["staging"].get("executable") else None) or argv[0]
            workdir = self.scratch.folder
            os.chdir(workdir)
        if "sources" in command and (complaint := sources.complaint(command)):
            raise CannotStart(complaint)
        self.written = [workdir]
        actions = self._streams(command, values, opened)
        values["workdir"] = workdir
        environment = self.environment.copy()
        if b"PWD" in environment:
            environment[b"PWD"] = os.fsencode(workdir)
        for group in ("imitated", "env") if self.imitates else ("env",):
            for name, value in command.get(group, {}).items():
                environment[os.fsencode(name)] = os.fsencode(value.format_map(values))
        if recipe.get("own_steps"):
            self._provide_srun(task, environment)
        if self.imitates:
            environment |= self.furnishing.provide(command, values, bool(recipe.get("container")))
        if "hosts" in recipe:
            imitated = command.get("imitated", {}) if self.imitates else {}
            with self._writing_in(site.folder):
                published = hostfile.publish(site, task.attempt, recipe["hosts"], imitated)
            for name, value in published.items():
                environment[os.fsencode(name)] = os.fsencode(value)
        environment[b"ANYQ_TASK_ID"] = b"%d" % task.number
        environment[b"ANYQ_ATTEMPT"] = marker(site.instance, task.attempt)
        if gpus is not None:
            environment[b"CUDA_VISIBLE_DEVICES"] = environment[b"ANYQ_GPUS"] = gpus.encode()
        for name, value in recipe.get("variables", {}).items():
            environment[os.fsencode(name)] = os.fsencode(value)
        if recipe.get("container"):
            command = {**command, "own_program": True} if is_captured else command
            return self._spawn_container(command, argv, workdir, environment, actions)
        return self._spawn(argv, environment, actions)

    def _provide_srun(self, task: Task, environment: dict[bytes, bytes]) -> None:
        if not os.path.exists(self._srun):
            self._srun = self._keep(stepping.srun_program().decode("utf-8", "surrogateescape"), "srun")
        folder = os.path.dirname(self._srun)
        with self._writing_in(self.site.folder):
            os.close(os.open(os.path.join(folder, imitations.MARK), os.O_CREAT, 0o600))
        self._steps = os.path.join(self.site.folder, f"steps-{task.attempt}")
        variables = {
            "PATH": f"{folder}:{os.fsdecode(environment.get(b'PATH', b'')) or os.defpath}",
            imitations.STEPS: self._steps,
            imitations.SUPERVISOR: str(os.getpid()),
        }
        if not self.imitates:
            variables[imitations.NATIVE_ID] = os.fsdecode(environment.get(b"SLURM_JOB_ID", b""))
            variables |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(task.alias))
        environment |= {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}

    def _spawn_container(
        self, command: Json, argv: list[str], workdir: str, inner: dict[bytes, bytes], actions: list[tuple[int, ...]]
    ) -> int:
        self.container = container = Container(self.recipe, inner[b"ANYQ_ATTEMPT"])
        image = self.recipe["container"]
        image = (self.scratch and self.scratch.copy_of(image)) or image
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in inner.items()}
        files = [self.script, *self.furnishing.files, variables["ANYQ_HOSTFILE"] if "hosts" in self.recipe else ""]
        files += [variables[WAY_HOME]] if os.path.exists(variables.get(WAY_HOME, "")) else []
        argv, outer = container.wrap(image, command, argv, workdir, variables, [each for each in files if each])
        environment = {os.fsencode(name): os.fsencode(value) for name, value in outer.items()}
        os.chdir(container.folder)  # Podman leaves a file there when memory runs out.
        container.client = self._spawn(argv, environment, actions)
        return container.client

    def _streams(self, command: Json, values: Json, opened: list[int]) -> list[tuple[int, ...]]:
        """Ours are all /dev/null, so only the others need an action."""
        actions: list[tuple[int, ...]] = []
        outputs: dict[str, int] = {}
        logs = self.recipe["logs"]
        for number, stream in ((2, "stderr"), (1, "stdout"), (0, "stdin")):
            path = stream_path(command, stream, values) if stream in command else os.devnull
            if path == os.devnull:
                continue
            is_log = bool(number and logs and path.startswith(logs + "/"))
            if number == 0 or path not in outputs:
                writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if command.get("append") else os.O_TRUNC)
                try:
                    outputs[path] = streams.open_file(
                        path, writing if number else os.O_RDONLY, logs if is_log else None
                    )
                except OSError as error:
                    if is_log:
                        self._check_for_shortage(error, logs)
                    raise
                opened.append(outputs[path])
                if number:
                    self.written.append(path)
            if is_log:
                self.default_logs[stream] = path
            if number == 2:
                self.stderr = path
            actions.append((os.POSIX_SPAWN_DUP2, outputs[path], number))
        return actions

    def _spawn(self, argv: list[str], environment: dict[bytes, bytes], actions: list[tuple[int, ...]]) -> int:
        program = argv[0] if "/" in argv[0] else self._find(argv[0], environment.get(b"PATH", os.defpath.encode()))
        try:
            return os.posix_spawn(
                program, argv, environment, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=_SIGNALS
            )
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # A script without a #! line, which a shell would run too.
                return self._spawn(["/bin/sh", program, *argv[1:]], environment, actions)
            if error.errno == errno.EAGAIN:
                raise Shortage(shortage.NO_PROCESSES) from error
            missing = error.errno == errno.ENOENT
            cause = (
                "the interpreter in its #! line is missing" if missing and os.path.exists(program) else error.strerror
            )
            raise CannotStart(f"cannot run {argv[0]}: {cause}", 127 if missing else 126) from error

    def _find(self, name: str, path: bytes) -> str:
        found = self.programs.get((name, path)) or shutil.which(name, path=os.fsdecode(path))
        if found is None:
            raise CannotStart(f"{name}: command not found", 127)
        if os.path.isabs(found):
            self.programs[name, path] = found
        return found

    def _as_submitted(self, path: str) -> str:
        """The script in its own place, where it finds its neighbours, unless it is no longer what was submitted."""
        text = self.recipe["executables"][path]
        try:
            with open(path, "rb") as file:
                if file.read() == _encoded(text) and os.access(path, os.X_OK):
                    return path
        except OSError:
            pass
        return self._keep(text, os.path.basename(path))

    def _keep(self, text: str, name: str) -> str:
        content = _encoded(text)
        path = os.path.join(self.site.folder, hashlib.sha256(content).hexdigest()[:24], name)
        if not os.path.exists(path):
            partial = f"{path}.{os.getpid()}"
            with self._writing_in(self.site.folder):
                with open(streams.open_file(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
                    file.write(content)
                os.chmod(partial, 0o700)
                os.replace(partial, path)
        return path

    @contextlib.contextmanager
    def _writing_in(self, folder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._check_for_shortage(error, folder)
            raise

    def _check_for_shortage(self, error: OSError, folder: str) -> None:
        """`folder` is anyq's own. On a node that users share it is one user's, whose quota must not close the node."""
        is_one_users = self.recipe.get("is_shared") and not self.site.is_pilot
        if error.errno in shortage.DISK_ERRORS and not is_one_users:
            raise Shortage(shortage.cause_of(error, folder)) from error


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
