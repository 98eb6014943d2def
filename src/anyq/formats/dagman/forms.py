"""The tasks of each node's job. A submit file is read once, however many nodes use it.

Most of a node's VARS act like a queue statement's variables, so only the commands that use them are read again. One
that an `if`, an `include`, the queue statement or a setting of the whole job looks at gives a form for each value.
"""

from __future__ import annotations

import copy
import os
import re

from anyq.errors import InputError
from anyq.formats.dagman.lines import Description
from anyq.formats.htcondor.items import Queue
from anyq.formats.htcondor.launch import Launch, analyse_scripts
from anyq.formats.htcondor.macros import MAX_WORK, Macros, NeedsTaskNumber
from anyq.formats.htcondor.needs import read_needs
from anyq.formats.htcondor.parts import Memo, Section
from anyq.formats.htcondor.policy import Policy
from anyq.formats.htcondor.statements import Statements
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.dagman.lines import Files
    from anyq.formats.dagman.steps import Step
    from anyq.formats.htcondor.needs import Needs
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec

_WORK_PER_FORM, _WORK_PER_LINE, _WORK_PER_TASK = 1000, 100, 8
# The server fills these in, when a task is sent off.
_MARKS = {"retry": "retry", "dagmanjobid": "dag", "dag_status": "dag_status", "failed_count": "failed_count"}
_NAMES_OF_THE_JOB = ("batch_name", "jobbatchname", "my.jobbatchname")
_NOT_HONOURED = {"throttle": "max_materialize", "begin_at": "deferral_time"}
# What these find cannot be checked again when the node's turn comes.
_LOOKS_AROUND = r"(?im)^[ \t]*(?:include[ \t]+command\b|(?:include|queue)\b.*\|[ \t]*$|queue\b.*?\bmatching\b)"


class Form:
    """A submit description, read up to its queue statement."""

    def __init__(self, macros: Macros, description: Description, step: Step, is_later: bool) -> None:
        self.macros = macros
        self.job: JobSpec = {"format": "htcondor", "name": "", "parts": [], "environment": {}}
        self._variables = set(step.variables)
        self.paths = macros.submission.paths_read  # Its file, and that one's includes and item lists.
        for key, field in _MARKS.items():
            macros.define(key, f"\0{field}\0", step.where)
        for key, definition in step.variables.items():
            if key not in step.appended:
                macros.define(*definition)
        self.queue = self._only_queue(description, step)
        for key in _NAMES_OF_THE_JOB:
            macros.table.pop(key, None)
        self.size = self.queue.count * len(self.queue.items)
        if not self.size:
            raise InputError(f"{self.queue.where}: nothing is queued for node {shown(step.node['name'])}")
        self._policy = Section(Policy(macros, self.job).read, is_exact=True)
        macros.row = self._row(0, 0)
        self._policy.result(macros)
        # What was looked at by now, or what the file has redefined, cannot be changed by a row.
        self.fixed = tuple(
            key
            for key, (_, value, where) in step.variables.items()
            if key in macros.used or macros.table.get(key, ())[:2] != (value, where)
        )
        self._free = [key for key in step.variables if key not in self.fixed]
        self._needs = Memo(lambda: read_needs(macros))
        self._sections = [Section(each, is_exact=True) for each in Launch(macros, self.job, is_later).readers]
        self._first_row = macros.row
        self.shell_lines: dict[str, Command] = {}

    def _only_queue(self, description: Description, step: Step) -> Queue:
        macros = self.macros
        statements = Statements(macros, [step.variables[key] for key in sorted(step.appended)])
        queues = statements.queues(description.name, description.text, first_line=description.first_line)
        queue = next(queues, None) or Queue(f"{description.name}:{description.first_line}", 1, [], [(0, "")])
        statements.append()
        table = dict(macros.table)
        if second := next(queues, None):
            raise InputError(f"{second.where}: a node's submit file may have only one queue statement")
        macros.table = table
        return queue

    def _row(self, item: int, step: int) -> dict[str, str]:
        index, text = self.queue.items[item]
        numbers = {"#row": str(index), "#process": str(item * self.queue.count + step), "#step": str(step)}
        return {"#where": self.queue.where, **numbers, **self.queue.values(text)}

    def task(self, step: Step, number: int) -> tuple[Needs, Command]:
        macros, variables = self.macros, step.variables
        row = macros.row = {key: variables[key][1] for key in self._free}
        row |= self._row(*divmod(number, self.queue.count)) if number else self._first_row
        if number:
            self._policy.result(macros)
        command: Command = {}
        for section in self._sections:
            command.update(section.result(macros))
        if command["argv"][:2] == ["/bin/sh", "-c"]:
            self.shell_lines["".join(command["argv"][2:3])] = command
        return self._needs.result(macros), command

    def finish(self) -> None:
        """Call this when all its tasks have been read."""
        macros, job = self.macros, self.job
        commands: list[Command] = list(self.shell_lines.values()) or [{"argv": [""]}]
        job["parts"] = [{"count": 1, "command": each} for each in commands]
        analyse_scripts(job, macros.submission.cwd)
        for key in macros.table:
            if key not in self._variables and key not in _MARKS and key not in self.queue.variables:
                macros.note_if_unused(key)
        for field, command in _NOT_HONOURED.items():
            if field in job:
                macros.submission.note(self.queue.where, f"{command} is not honoured in a DAG")


class Forms:
    def __init__(self, files: Files, submission: Submission) -> None:
        self.all: list[Form] = []
        self._files, self._submission = files, submission
        self._descriptions: dict[tuple[str, str], Description] = {}
        self._known: dict[object, dict[tuple[str, ...], dict[tuple[str, ...], Form]]] = {}
        self._budget = MAX_WORK  # One for all the files, so that many small bombs are a large one.

    def description(self, step: Step) -> Description:
        if not isinstance(step.description, str):
            return step.description
        key = step.folder, step.description
        if key not in self._descriptions:
            path = os.path.normpath(os.path.join(*key))
            if not os.path.lexists(os.path.join(self._submission.cwd, path)):
                raise InputError(
                    f"{step.where}: there is no file {shown(path)}; anyq reads every submit file when the DAG is "
                    "submitted, so no step can make one"
                )
            self._descriptions[key] = Description(path, self._files.read(path, step.where))
        return self._descriptions[key]

    def tasks(self, step: Step, is_later: bool, room: int) -> tuple[Form, list[tuple[Needs, Command]] | None]:
        """No tasks if there are more than `room`."""
        form, description = None, self.description(step)
        try:
            form = self._form(description, step, is_later)
            if form.size > room:
                return form, None
            form.macros.budget = self._budget
            tasks = [self._task(form, step, number) for number in range(form.size)]
        except NeedsTaskNumber:
            raise InputError(
                f"{form.macros.where if form else step.where}: $(RETRY), $(DAG_STATUS), $(FAILED_COUNT) and "
                "$(DAGManJobId) can be used only as they are, in arguments, variables, names of files and expressions"
            ) from None
        except InputError as error:
            raise InputError(f"{error} (for node {shown(step.node['name'])})") from None
        self._budget = form.macros.budget
        return form, tasks

    def _task(self, form: Form, step: Step, number: int) -> tuple[Needs, Command]:
        form.macros.budget -= _WORK_PER_TASK * (len(step.variables) + len(form.macros.table))
        if form.macros.budget < 0:
            raise InputError(f"{step.where}: the DAG expands to more than can be submitted")
        return form.task(step, number)

    def _form(self, description: Description, step: Step, is_later: bool) -> Form:
        variables = step.variables
        known = self._known.setdefault((description, step.folder, is_later, step.appended, *variables), {})
        for fixed, forms in known.items():
            if form := forms.get(tuple([variables[key][1] for key in fixed])):
                return form
        submission = copy.copy(self._submission)
        submission.cwd = self._submission.absolute(step.folder)
        is_file = isinstance(step.description, str)
        submission.paths_read = [self._submission.absolute(description.name)] if is_file else []
        macros, text = Macros(description.name, submission), description.text
        macros.budget = self._budget - _WORK_PER_FORM - len(text) - _WORK_PER_LINE * (text.count("\n") + len(known))
        if is_later and (found := re.search(_LOOKS_AROUND, text)):
            where = f"{description.name}:{description.first_line + text.count(chr(10), 0, found.start())}"
            submission.note(where, "this is worked out now, not when the node's turn comes, so no earlier step counts")
        form = Form(macros, description, step, is_later)
        self._budget = macros.budget
        known.setdefault(form.fixed, {})[tuple(variables[key][1] for key in form.fixed)] = form
        self.all.append(form)
        return form
