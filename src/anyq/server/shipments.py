"""What must travel for one task on a node that does not see this host's disks, and its safe arrival home."""

import contextlib
import ctypes
import io
import os
import shutil
from pathlib import Path
from typing import IO

from anyq.agent import parcel
from anyq.agent.depot import STREAMS
from anyq.agent.launcher import explain
from anyq.agent.recipe import Json, Task, command_of, fields, stream_path
from anyq.agent.staging import Routes
from anyq.formats.templates import literal

MAX_SEPARATE_SYNCS = 50


class Shipment:
    def __init__(self, recipe: Json, task: Task, pool: str, node: str) -> None:
        self.task, self.command = task, command_of(recipe, task)
        # All that it takes to make this again, in a deputy.
        self.waybill = ({name: recipe[name] for name in ("job", "alias", "logs", "command")}, task, pool, node)
        command, values = self.command, fields(recipe, task, pool, node, "")
        staging = command.get("staging")
        self.routes = None if staging is None else Routes(staging, values, command["cwd"].format_map(values))
        # Without staging the task's folder is shared, and only anyq's own is not.
        travelling = [name for name in STREAMS if name in command and (self.routes or "{logs}" in command[name])]
        paths = {name: stream_path(command, name, values) for name in travelling}
        self.streams = {name: path for name, path in paths.items() if path != os.devnull}
        self.inputs: dict[str, str] = {}  # By where they land in the scratch folder.
        self.program: str | None = None
        self.notes = f"{recipe['logs']}/.appended-{task.attempt}-"
        if self.routes:
            self.inputs = {
                self.routes.landing(name): os.path.join(self.routes.home, name) for name in self.routes.inputs
            }
            program = command["argv"][0].format_map(values)
            if command["staging"].get("executable") and program not in recipe.get("executables", ()):
                self.program = os.path.basename(program)
                self.inputs[self.program] = os.path.join(self.routes.home, program)
            if stream_path(command, "stdin", values) != os.devnull:
                self.inputs[f"../{task.attempt}.stdin"] = stream_path(command, "stdin", values)
            self.inputs |= {f"../{task.attempt}.sources/{n}": path for n, path in enumerate(command.get("sources", ()))}

    def __bool__(self) -> bool:
        return bool(self.routes or self.streams)

    def abroad(self, depot: str, parcels: dict[str, str]) -> Task:
        """The task as the node is to run it. `parcels` has the cached name of each input."""
        work = f"{depot}/work/{self.task.attempt}"
        changes: Json = {name: literal(f"{work}.{name}") for name in self.streams}
        if len(changes) == 2 and self.streams["stdout"] == self.streams["stderr"]:
            changes["stderr"] = changes["stdout"]
        if self.routes:
            landed = [[landing, f"{depot}/cache/{parcels[path]}"] for landing, path in self.inputs.items()]
            changes |= {
                "cwd": literal(depot),
                "staging": {**self.command["staging"], "parcels": landed, "folder": work},
            }
            if f"../{self.task.attempt}.stdin" in self.inputs:
                changes["stdin"] = literal(f"{work}.stdin")
            if "sources" in self.command:
                changes["copies"] = {path: f"{work}.sources/{n}" for n, path in enumerate(self.command["sources"])}
            if self.program:
                changes["argv"] = [literal(f"{work}/{self.program}"), *self.command["argv"][1:]]
                changes["staging"] |= {"executable": False, "program": self.program}
        return self.task._replace(variant={**(self.task.variant or {}), **changes})

    def refused(self, depot: str, reason: str) -> Task:
        return self.task._replace(variant={"cwd": literal(depot), "refusal": reason})

    def receive(self, source: IO[bytes], written: list[str]) -> str | None:
        """Take in the task's results, and say what went wrong if they cannot be put in place.

        Nothing takes its name until the whole parcel is there and sound. `written` gains the files' paths.
        """
        incoming, partials, problem = parcel.Incoming(source), dict[str, str](), None
        folders: set[str] = set()

        def path_for(name: str, size: int) -> str | None:
            target, is_folder = self._target(name), size == parcel.FOLDER
            if not size and name in self.streams and "{logs}" in self.command[name] and not os.path.exists(target):
                return None
            if is_folder or (os.path.exists(target) and not os.path.isfile(target)):
                return target if is_folder else None  # A rename would replace a device such as /dev/null.
            folder = os.path.dirname(target)
            if folder not in folders:
                os.makedirs(folder, 0o700 if folder == self.waybill[0]["logs"] else 0o777, exist_ok=True)
                folders.add(folder)
            partial = f"{folder}/.anyq-{self.task.attempt}-{len(partials)}"
            partials[partial] = target
            return partial

        try:
            try:
                parcel.unpack(io.BufferedReader(incoming, 2**16), path_for)
            finally:
                incoming.finish()
            for partial, target in list(partials.items()):
                self._put_in_place(partial, target)
                written.append(partials.pop(partial))
        except (ConnectionError, parcel.Damaged):
            raise
        except (OSError, ValueError) as error:
            problem = explain(error)
        finally:
            for partial in partials:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
        return problem

    def _put_in_place(self, partial: str, target: str) -> None:
        streams = [name for name, path in self.streams.items() if path == target]
        if not (self.command.get("append") and streams):
            os.replace(partial, target)
            return
        note = self.notes + streams[0]  # After a crash the same output is fetched again, and must not go in twice.
        with open(partial, "rb") as new, open(target, "a+b") as old:
            if not (os.path.islink(note) and _continues_with(old, int(os.readlink(note)), new)):
                os.makedirs(os.path.dirname(note), exist_ok=True)
                Path(note).unlink(missing_ok=True)
                os.symlink(str(old.seek(0, os.SEEK_END)), note)
                new.seek(0)
                shutil.copyfileobj(new, old)
        os.unlink(partial)

    def kept_notes(self) -> list[str]:
        """To be removed when its end is committed."""
        return [self.notes + name for name in self.streams if self.command.get("append")]

    def _may_write_below(self, path: str, routes: Routes) -> bool:
        """Not through a link that leads out of the job's folder, unless the job itself named that as an input."""
        folder = os.path.dirname(os.path.join(routes.home, path))
        return any(_is_within(folder, root) for root in (routes.home, *self.inputs.values()))

    def _target(self, name: str) -> str:
        """The other side names only what the job asked for, or new files in its folder: it never chooses a place."""
        if name in self.streams:
            return self.streams[name]
        routes, path = self.routes, name.removeprefix("outputs/")
        if routes is not None and path != name:
            is_plain = not {"", ".", ".."} & set(path.split("/")) and (routes.keep_paths or "/" not in path)
            if routes.outputs is None and is_plain and "/" in path and not self._may_write_below(path, routes):
                is_plain = False
            declared = [path] if routes.outputs is None and is_plain else routes.outputs
            for output in declared or ():
                root = routes.target(output)
                if path == output:
                    is_into_folder = root.endswith("/") or (output in routes.remaps and os.path.isdir(root))
                    return os.path.join(root, os.path.basename(output)) if is_into_folder else root
                if path.startswith(f"{output}/") and routes.outputs is not None:
                    target = os.path.join(root, path[len(output) :].lstrip("/"))
                    if _is_within(os.path.dirname(target), root) and os.path.basename(target) not in ("..", "."):
                        return target
        raise ValueError(f"it sent back {name!r}, which would land outside its outputs")


def _continues_with(file: IO[bytes], offset: int, content: IO[bytes]) -> bool:
    file.seek(offset)
    return all(file.read(len(chunk)) == chunk for chunk in iter(lambda: content.read(parcel.CHUNK), b""))


def _is_within(folder: str, root: str) -> bool:
    return (os.path.realpath(folder) + "/").startswith(os.path.realpath(root).rstrip("/") + "/")


def make_durable(paths: list[str]) -> None:
    """Before the other copy is removed. For many files, one sync of their file system is the quicker."""
    folders = {os.path.dirname(path) for path in paths}
    is_few = len(paths) <= MAX_SEPARATE_SYNCS
    for path in [*paths, *folders] if is_few else {os.stat(each).st_dev: each for each in folders}.values():
        with contextlib.suppress(PermissionError, FileNotFoundError):  # Its mode, or its owner, may be in the way.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if is_few:
                    os.fsync(descriptor)
                elif ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
            finally:
                os.close(descriptor)
