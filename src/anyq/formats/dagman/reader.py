"""A DAG file as one job, whose tasks are its nodes' jobs and scripts."""

from __future__ import annotations

import os

from anyq import rescue
from anyq.errors import InputError
from anyq.formats.dagman.batches import Batch, Sorter
from anyq.formats.dagman.forms import Forms
from anyq.formats.dagman.outline import Outline
from anyq.formats.dagman.scripts import script_command
from anyq.formats.dagman.sources import Sources, runs_as_it_is
from anyq.formats.dagman.steps import SETTINGS
from anyq.formats.environment import captured, name_variables
from anyq.formats.submission import shown
from anyq.formats.templates import literal
from anyq.limits import MAX_DAG_LINKS, MAX_DAG_TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.dagman.forms import Form
    from anyq.formats.dagman.steps import Step
    from anyq.formats.submission import Submission
    from anyq.spec import Command, Graph, JobSpec

_OWN_NAME = ("JOB", "DAG_NODE_NAME")


def read_dag(name: str, text: str, args: list[str], submission: Submission, resumes: bool = True) -> JobSpec:
    """If it `resumes`, the nodes that the newest rescue file names are done."""
    if args:
        raise InputError(f"{name}: a DAG file takes no arguments, and was given {shown(args[0])}")
    if "array" in submission.overrides:
        raise InputError(f"{name}: --array does not apply to a DAG")
    outline, path = Outline(submission), submission.absolute(name)
    outline.read(name, text)
    graph: Graph = {"nodes": [step.node for step in outline.steps], "edges": outline.edges}
    job: JobSpec = {"format": "dagman", "name": os.path.basename(path), "parts": [], "graph": graph, "environment": {}}
    if outline.final is not None:
        graph["final"] = outline.final
    if outline.limits:
        graph["limits"] = outline.limits
    if os.path.isfile(path) and not path.startswith(("/dev/", "/proc/")):
        graph["file"] = path
        if resumes and (found := rescue.existing(path)):
            _resume(outline, name + found[-1].removeprefix(path), submission)
    submission.environ = {**submission.environ, **outline.variables}
    forms = Forms(outline.files, submission)
    batches = _batches(outline, forms, submission)
    if any(step.scripts for step in outline.steps):
        job["environment"] = captured(submission.environ)
    for form in forms.all:
        _gather(job, form)
    name_variables(job, job["environment"].keys() & {*outline.variables, *outline.named_variables})
    Sorter(job, submission.overrides).sort(batches)
    return job


def _resume(outline: Outline, name: str, submission: Submission) -> None:
    steps: dict[str, list[Step]] = {}
    for step in (step for n, step in enumerate(outline.steps) if n != outline.final):
        whole = step.node["name"]
        while whole:  # To DAGMan, a SUBDAG is one node.
            steps.setdefault(whole, []).append(step)
            whole = whole.rpartition("+")[0]
    settings = {}
    for line in outline.files.lines(name, outline.files.read(name, f"{name}:1"), "", ()):
        if line.keyword not in ("DONE", "RETRY"):
            raise InputError(f"{line.where}: a rescue file has only DONE and RETRY lines")
        node, apply = SETTINGS[line.keyword](line)
        if node not in steps:
            raise InputError(f"{line.where}: the DAG has no node {shown(node)}; remove this line, or the file")
        settings[node, line.keyword] = apply
    for (node, _), apply in settings.items():
        for step in steps[node]:
            apply(step)
    if done := sum("is_done" in step.node for step in outline.steps):
        submission.note(
            name, f"{done:,} of the {len(outline.steps):,} nodes are done already; remove it to run them again"
        )


def _batches(outline: Outline, forms: Forms, submission: Submission) -> list[Batch]:
    batches, room, parents = [], MAX_DAG_TASKS, _ParentNames(outline)
    sources = Sources()
    nothing: Command = {"argv": ["true"], "cwd": literal(submission.cwd), "staging": {}}  # It must fit any pool.
    for number, step in enumerate(outline.steps):
        node = step.node
        scripts = () if node.get("is_done") else step.scripts
        room -= len(scripts)
        is_later = number in outline.children or "pre" in scripts or number == outline.final
        if node.get("is_done") or node.get("is_noop"):
            form, tasks = None, [(None, nothing)]
        else:
            for key in _OWN_NAME:
                step.variables.setdefault(key.lower(), (key, node["name"], step.where))
            parents.define(number, step, forms.description(step).text)
            form, tasks = forms.tasks(step, is_later, room)  # type: ignore[assignment]
        if tasks is None or (room := room - len(tasks)) < 0:
            raise InputError(f"{step.where}: the DAG has more than {MAX_DAG_TASKS:,} jobs and scripts")
        if form:
            _take_settings(step, form)
            if is_later or ("post" in scripts and node.get("retries")):
                for _, command in tasks:
                    sources.add_to(command, step, form)
        batches.append(Batch(step, "first", form, tasks))  # type: ignore[arg-type]
        for kind in scripts:
            command = script_command(step, kind, len(outline.steps), submission)
            if number in outline.children:
                sources.add_to(command, step, None)
            batches.append(Batch(step, kind, None, [(None, command)]))
    return batches


def _take_settings(step: Step, form: Form) -> None:
    if form.size > 1:
        step.node["count"] = form.size
    if "retries" in form.job:
        step.node["job_retries"] = form.job["retries"]
    if "hold" in form.job:
        step.node["hold"] = True
    step.priority = step.priority or form.job.get("priority", 0)


def _gather(job: JobSpec, form: Form) -> None:
    form.finish()
    job["environment"] |= form.job["environment"]
    name_variables(job, form.job.get("named_variables", ()))
    if form.job.get("has_log"):
        job["has_log"] = True
    for path, text in form.job.get("executables", {}).items():
        if not runs_as_it_is(path, text):  # Otherwise a node runs what is there when its turn comes, as in DAGMan.
            job.setdefault("executables", {})[path] = text


class _ParentNames:
    """$(DAG_PARENT_NAMES), only for the files that ask for it: two wide layers would make it huge."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._left = outline, MAX_DAG_LINKS
        self._is_asked: dict[str, bool] = {}
        self._lists: dict[int, list[list[int]]] | None = None

    def define(self, number: int, step: Step, text: str) -> None:
        if text not in self._is_asked:
            self._is_asked[text] = "dag_parent_names" in text.lower()
        if not self._is_asked[text]:
            return
        if self._lists is None:
            self._lists = {}
            for parents, children in self._outline.edges:
                for child in children:
                    self._lists.setdefault(child, []).append(parents)
        own = self._lists.get(number, [])
        self._left -= sum(map(len, own))
        if self._left < 0:
            raise InputError(f"{step.where}: $(DAG_PARENT_NAMES) comes to more than {MAX_DAG_LINKS:,} names")
        names = {self._outline.steps[each].node["name"]: None for parents in own for each in parents}
        step.variables.setdefault("dag_parent_names", ("DAG_PARENT_NAMES", ",".join(names), step.where))
