"""What must travel for one task on a node that does not see this host's disks."""

import os

from anyq.agent.depot import STREAMS
from anyq.agent.placing import Author
from anyq.agent.recipe import Json, Task, command_of, fields, stream_path
from anyq.agent.routes import Routes
from anyq.formats.templates import literal

_ON_WAYBILL = ("job", "alias", "logs", "submitted_at", "keep_since", "command")


class Shipment:
    def __init__(self, recipe: Json, task: Task, pool: str, node: str) -> None:
        self.task, self.command = task, command_of(recipe, task)
        # All that it takes to make this again, in a deputy.
        self.waybill = ({name: recipe[name] for name in _ON_WAYBILL if name in recipe}, task, pool, node)
        self.has_earlier_output = "keep_since" in recipe
        self.author = Author(recipe["job"], task.number, recipe["logs"], recipe["submitted_at"])
        command, values = self.command, fields(recipe, task, pool, node, "")
        staging = command.get("staging")
        self.routes = None if staging is None else Routes(staging, values, command["cwd"].format_map(values))
        # Without staging the task's folder is shared, and only anyq's own is not.
        travelling = [name for name in STREAMS if name in command and (self.routes or "{logs}" in command[name])]
        paths = {name: stream_path(command, name, values) for name in travelling}
        self.streams = {name: path for name, path in paths.items() if path != os.devnull}
        self.inputs: list[tuple[str, str]] = []  # Where each lands in the scratch folder, and its path here.
        self.program: str | None = None
        self.notes = f"{recipe['logs']}/.appended-{task.attempt}-"
        if self.routes:
            self.inputs += self.routes.inputs
            program = command["argv"][0].format_map(values)
            if command["staging"].get("executable") and program not in recipe.get("executables", ()):
                self.program = os.path.basename(program)
                self.inputs.append((self.program, os.path.join(self.routes.home, program)))
            if stream_path(command, "stdin", values) != os.devnull:
                self.inputs.append((f"../{task.attempt}.stdin", stream_path(command, "stdin", values)))
            self.inputs += [
                (f"../{task.attempt}.sources/{n}", path) for n, path in enumerate(command.get("sources", ()))
            ]

    def __bool__(self) -> bool:
        return bool(self.routes or self.streams or self.has_earlier_output)

    def abroad(self, depot: str, parcels: dict[str, str]) -> Task:
        """The task as the node is to run it. `parcels` has the cached name of each input."""
        work = f"{depot}/work/{self.task.attempt}"
        changes: Json = {name: literal(f"{work}.{name}") for name in self.streams}
        if len(changes) == 2 and self.streams["stdout"] == self.streams["stderr"]:
            changes["stderr"] = changes["stdout"]
        if self.routes:
            landed = [[landing, f"{depot}/cache/{parcels[path]}"] for landing, path in self.inputs]
            changes |= {
                "cwd": literal(depot),
                "staging": {**self.command["staging"], "parcels": landed, "folder": work, "home": self.routes.home},
            }
            if f"../{self.task.attempt}.stdin" in dict(self.inputs):
                changes["stdin"] = literal(f"{work}.stdin")
            if "sources" in self.command:
                changes["copies"] = {path: f"{work}.sources/{n}" for n, path in enumerate(self.command["sources"])}
            if self.program:
                changes["argv"] = [literal(f"{work}/{self.program}"), *self.command["argv"][1:]]
                changes["staging"] |= {"executable": False, "program": self.program}
        return self.task._replace(variant={**(self.task.variant or {}), **changes})

    def refused(self, depot: str, reason: str) -> Task:
        return self.task._replace(variant={"cwd": literal(depot), "refusal": reason})

    def kept_notes(self) -> list[str]:
        """To be removed when its end is committed."""
        return [self.notes + name for name in self.streams if self.command.get("append")]
