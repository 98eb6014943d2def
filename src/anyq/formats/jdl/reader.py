"""A gLite or DIRAC job description as a job. A collection's nodes, or a parameter's values, are its tasks."""

from __future__ import annotations

import re

from anyq.formats.described import add_tasks, local_path, new_job
from anyq.formats.jdl import launch, needs, parameters
from anyq.formats.jdl.syntax import Value, parse
from anyq.formats.submission import shown
from anyq.limits import MAX_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.described import Task
    from anyq.formats.jdl.syntax import Record
    from anyq.formats.submission import Submission
    from anyq.spec import JobSpec, Part

_COST_OF_EXPRESSIONS = 20  # Analysing a character takes about this many times as long as copying it.
_WHOLE_JOB = ("jobname", "queuename", "priority", "retrycount", "max_nodes_running", "max_running_nodes")
_OTHERS_READ = ("type", "jobtype", "nodes", "nodename", "file", "shallowretrycount")
_INHERITED = ("inputsandbox", "inputsandboxbaseuri", "outputsandboxbasedesturi", "requirements", "rank")
_NOT_HONOURED = {
    **dict.fromkeys(("inputdata", "datarequirements"), "anyq has no file catalogue, so the job must fetch its data"),
    **dict.fromkeys(("outputse", "outputpath"), "anyq has no storage elements"),
    **dict.fromkeys(("virtualorganisation", "virtualorganization"), "that comes from how you sign in"),
    "myproxyserver": "--credential x509 carries a proxy",
    "platform": "--requires can ask for an Arch or OpSysAndVer",
}


def read_jdl(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    job = new_job("jdl", name, args, submission)
    root = parse(name, text, submission)
    reader = _Reader(job, root, submission)
    if _word(root.fields or {}, "type", "job") == "collection":
        reader.add_collection()
    else:
        reader.add(root, root.fields or {})
    reader.read_policy()
    add_tasks(job, reader.tasks, root.where, submission)
    return job


class _Reader:
    def __init__(self, job: JobSpec, root: Value, submission: Submission) -> None:
        self.tasks: list[Task] = []
        self._job, self._root, self._fields, self._submission = job, root, root.fields or {}, submission
        self._files = launch.Files(job, submission)
        self._included: dict[str, Value] = {}
        self._known_needs: dict[str, tuple[Part, set[str]]] = {}
        self._characters = 0

    def add(self, record: Value, fields: Record) -> None:
        _refuse_what_cannot_run(fields)
        dirac = parameters.is_dirac(fields)
        rows, numbers = parameters.rows(fields, dirac)
        if len(self.tasks) + len(rows) > parameters.MAX_ROWS:
            raise record.error(f"it makes more than {parameters.MAX_ROWS:,} jobs")
        if numbers and record is self._root:
            self._job["indices"] = [(numbers[0], numbers[-1], numbers.step)]
        start = launch.Launch(record, fields, bool(dirac), self._files)
        wanted, referred = self._needs(record, fields)
        texts = [text for key, value in fields.items() if key in launch.KEYS for text in value.texts()]
        size, marks = len(texts) + sum(map(len, texts)), sum(len(parameters.MARK.findall(text)) for text in texts)
        self._spend(record, sum(size + marks * max(map(len, row.values()), default=0) for row in rows))
        for row in rows:
            command = start.command(row)
            self._spend(record, sum(map(len, command["staging"]["inputs"])))
            self.tasks.append((wanted, command))
        self._note_unread(fields, referred, is_root=record is self._root)

    def add_collection(self) -> None:
        nodes = self._fields.get("nodes")
        if nodes is None or not nodes.items:
            raise (nodes or self._root).error("a collection needs its jobs, as in Nodes = {[...], [...]}")
        inherited = {key: value for key, value in self._fields.items() if key in _INHERITED}
        for node in nodes.items:
            if node.fields is None:
                raise node.error("each is a job between [ and ]")
            fields = self._described(node.fields["file"]) if "file" in node.fields else node.fields
            if sandbox := fields.get("inputsandbox"):
                fields = fields | {"inputsandbox": self._resolved(sandbox)}
            self.add(node, inherited | fields)
        for key in (self._fields.keys() & {*launch.KEYS, *needs.KEYS}) - inherited.keys():
            self._fields[key].note("has no effect: a collection's nodes do not inherit it")
        self._note_unread(self._fields, set(), is_root=True)

    def read_policy(self) -> None:
        job, fields = self._job, self._fields
        if value := fields.get("jobname"):  # One name serves all tasks.
            name = parameters.MARK.sub("", value.string()) if len(self.tasks) > 1 else value.string()
            job["name"] = name.strip(" _-.") or job["name"]
        if value := fields.get("queuename"):
            job["queues"] = value.strings()
        if value := fields.get("priority"):
            job["priority"] = value.count(least=0) - 1  # DIRAC's default is 1.
        if (value := fields.get("max_nodes_running", fields.get("max_running_nodes"))) is not None:
            job["throttle"] = value.count()
        if value := fields.get("retrycount"):
            if value.count(least=-1) > 0:
                value.note("is not counted: anyq always reruns a task whose node is lost, and --retries one that fails")
            else:
                job["rerunnable"] = False

    def _needs(self, record: Value, fields: Record) -> tuple[Part, set[str]]:
        """A collection's nodes mostly need the same, so that is worked out once, unless it reads their attributes."""
        stated = repr([(key, value.is_string, value.texts()) for key, value in fields.items() if key in needs.KEYS])
        known = self._known_needs.get(stated)
        if known is None or not known[1].isdisjoint(fields.keys() - needs.KEYS):
            known = needs.read_needs(fields)
            self._spend(record, _COST_OF_EXPRESSIONS * len(repr(known[0])))
            if known[1].isdisjoint(fields.keys() - needs.KEYS):
                self._known_needs[stated] = known
        elif self.tasks[-1][0] is not known[0]:  # It starts another part.
            self._spend(record, len(stated))
        return known

    def _described(self, value: Value) -> Record:
        """A node that is in a file of its own."""
        try:
            path = local_path(value.string())
        except ValueError as error:
            raise value.error(str(error)) from None
        if path not in self._included:
            self._included[path] = parse(path, self._submission.read(path, value.where), self._submission)
        self._spend(value, len(self._included[path].source.text))
        return self._included[path].fields or {}

    def _resolved(self, value: Value) -> Value:
        """With the collection's own files for `root.InputSandbox` and `root.InputSandbox[0]`."""
        if value.items is not None:
            resolved = Value(value.source, value.name, value.offset)
            resolved.items = [self._resolved(item) for item in value.items]
            return resolved
        if value.is_string or not value.text.lower().startswith("root."):
            return value
        found = re.fullmatch(r"(?i)root\.inputsandbox *(?:\[ *([0-9]{1,9}) *\])?", value.text)
        shared = self._fields.get("inputsandbox")
        entries = [] if shared is None else [shared] if shared.items is None else shared.items
        if not found or shared is None or int(found[1] or 0) >= len(entries):
            raise value.error(f"{shown(value.text)} is no entry of the collection's InputSandbox")
        if found[1]:
            return entries[int(found[1])]
        self._spend(value, 100 * len(entries))
        return shared

    def _spend(self, value: Value, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_REQUEST_BYTES // 4:
            raise value.error(f"its tasks expand to more than {MAX_REQUEST_BYTES // 4 >> 20} MiB; split the job")

    def _note_unread(self, fields: Record, referred: set[str], is_root: bool) -> None:
        for key, value in fields.items():
            if value.is_string and not value.text:  # As DIRAC's generator writes what is not set.
                continue
            if key in _NOT_HONOURED:
                value.note(f"is not honoured: {_NOT_HONOURED[key]}")
            elif key in _WHOLE_JOB:
                if not is_root:
                    value.note("has no effect in a node: it holds for a whole collection")
            elif key in needs.KEYS:
                if any(map(parameters.MARK.search, value.texts())) and "parameters" in fields:
                    raise value.error("anyq cannot put a parameter here; make the jobs the nodes of a collection")
            elif not (key in launch.KEYS or key in _OTHERS_READ or key in referred or parameters.is_parameter(key)):
                value.note("has no effect: anyq has no use for it")


def _refuse_what_cannot_run(fields: Record) -> None:
    if _word(fields, "type", "job") != "job":
        raise fields["type"].error("anyq reads a Job or one Collection of jobs; write a DAG as a DAGMan file")
    if _word(fields, "jobtype", "") in ("mpich", "interactive", "checkpointable", "partitionable"):
        raise fields["jobtype"].error("anyq runs Normal and Parametric jobs; start MPI from a script of your own")
    for key in fields.keys() & {"prologue", "epilogue"}:
        raise fields[key].error("anyq runs only the Executable; call both from one script")
    if "nodes" in fields:
        raise fields["nodes"].error('it needs Type = "Collection"')


def _word(fields: Record, key: str, usual: str) -> str:
    return fields[key].string().strip().lower() if key in fields else usual
