"""A Grid Engine script as a job."""

from __future__ import annotations

import os
import re
import signal

from anyq.formats.arrays import Array
from anyq.formats.body import interpreter
from anyq.formats.gridengine.resources import read_queues, read_resources, read_slots
from anyq.formats.scripts import values
from anyq.formats.scripts.directives import Syntax
from anyq.formats.scripts.reader import ScriptReader
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Option
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec

_COPIED = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
_NOTICE_S = 60  # The default of a queue's `notify`.


class _Syntax(Syntax):
    prefix, system = "#$", "Grid Engine"
    flags = ("-clear", "-cwd", "-h", "-hard", "-soft", "-notify", "-terse", "-V", "-verify", "-help")
    valued = (
        *("-a", "-ac", "-A", "-ar", "-b", "-c", "-C", "-ckpt", "-dc", "-dl", "-e", "-hold_jid", "-hold_jid_ad", "-i"),
        *("-j", "-jc", "-js", "-jsv", "-l", "-m", "-M", "-masterq", "-N", "-now", "-o", "-p", "-P", "-q", "-r", "-R"),
        *("-S", "-sc", "-shell", "-sync", "-t", "-tc", "-v", "-w", "-wd", "-@"),
    )
    pairs = ("-pe",)
    open_ended = ("-binding",)
    attaches_values = False
    obeys_late = True
    passed_on = ("-m", "-M", "-R", "-js", "-dl", "-c", "-binding", "-ac", "-dc", "-sc")
    restricting = ("-ar", "-jc", "-jsv")
    not_honoured = {  # noqa: RUF012
        "-sync": "anyq run waits for a job",
        "-now": "the job waits for its turn",
        "-terse": "anyq submit prints the job's id alone anyway",
        "-w": "anyq plan says where a job fits",
        "-C": "only #$ lines are read",
        "-ckpt": "anyq takes no checkpoints",
        "-masterq": "all of a job's nodes are in one queue",
        **dict.fromkeys(("-b", "-shell"), "the file is run as a script"),
    }
    refused = {  # noqa: RUF012
        **dict.fromkeys(("-verify", "-help"), "use anyq plan to submit nothing"),
        "-@": "put that file's options in the script",
    }


def read_script(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    return _Reader(name, text, submission).read(args)


class _Reader(ScriptReader):
    format, syntax = "gridengine", _Syntax()
    own_programs = ("qrsh", "qmake", "qsub", "qstat", "qdel", "qalter", "qhold", "qrls", "qconf", "qacct", "qhost")
    host_variables = ("PE_HOSTFILE",)

    def __init__(self, name: str, text: str, submission: Submission) -> None:
        super().__init__(name, text, submission)
        kept: list[Option] = []
        soft_line = None  # -soft lasts to the end of its line.
        for option in self.directives.options:
            if option.name == "-clear":
                kept = []
            elif option.name in ("-soft", "-hard"):
                soft_line = option.where if option.name == "-soft" else None
            elif option.where == soft_line and option.name in ("-l", "-q"):
                option.note("follows -soft, so it is only a wish, and anyq does not honour those")
            else:
                kept.append(option)
        self.directives.options = kept

    def read_policy(self) -> None:
        job, directives = self.job, self.directives
        job["name"] = directives.get("-N", str) or job["name"]
        self.array = directives.get("-t", _array)
        if throttle := directives.get("-tc", lambda text: values.count(text, least=0)):
            job["throttle"] = throttle
        if queues := read_queues(directives.all("-q"), self.needs):
            job["queues"] = queues
        if account := directives.get("-P", values.site_name) or directives.get("-A", values.site_name):
            job["account"] = account
        if (option := directives.last("-A")) and directives.last("-P"):
            option.note("is not honoured: a job has one account, and that is the project")
        if priority := directives.get("-p", values.priority):
            job["priority"] = priority
        if begin_at := directives.get("-a", values.packed_moment):
            job["begin_at"] = begin_at
        if directives.last("-h"):
            job["hold"] = True
        if directives.get("-r", values.yes) is False:
            job["rerunnable"] = False
        if directives.last("-notify"):
            job["notice"] = {"signal": int(signal.SIGUSR2), "before_s": _NOTICE_S}
        for option in directives.all("-hold_jid", "-hold_jid_ad"):
            for other in re.findall(r"[^,\s]+", option.parsed(values.site_name)):
                number = int(other) if re.fullmatch("[0-9]{1,18}", other) else None
                job.setdefault("after", []).append({"job": other if number is None else number, "until": "ended"})
            if option.name == "-hold_jid_ad":
                option.note("pairs single tasks, but anyq waits for the whole of their job")

    def read_needs(self) -> None:
        if option := self.directives.last("-pe"):
            read_slots(option, self.needs, self.uses_mpi)
        read_resources(self.directives.all("-l"), self.needs, self.job)

    def start_folder(self) -> str | None:
        option = self.directives.last("-cwd", "-wd")
        return self.folder(option) if option else None

    def interpreter(self) -> list[str]:
        shell = self.directives.get("-S", lambda text: text.split(",")[0].rpartition(":")[2])
        return [shell] if shell else interpreter(self.text) or self.default_shell("/bin/bash")

    def read_streams(self, command: Command) -> None:
        folder, name = command["cwd"].format(), literal(self.job["name"].replace("/", "_"))
        number = "{alias}" if self.array else "{task_alias}"
        symbols = {"$JOB_ID": number, "$JOB_NAME": name, "$TASK_ID": "{task}" if self.array else "0"}
        symbols |= {"$USER": literal(self.submission.user()), "$HOSTNAME": "{node}"}

        def stream(letter: str) -> str:
            default = f"{name}.{letter}{number}" + (".{task}" if self.array else "")
            option = self.directives.last(f"-{letter}")
            return self.file_name(option, symbols, folder, default) if option else default

        stderr = None if self.directives.get("-j", values.yes) else stream("e")
        self.set_streams(command, stream("o"), stderr, self.directives.last("-e") is not None, appends=True)
        if self.directives.last("-i"):
            command["stdin"] = stream("i")

    def describe(self, command: Command) -> None:
        submission, queues = self.submission, self.submission.overrides.get("queues") or self.job.get("queues")
        told = {f"SGE_O_{name}": submission.environ[name] for name in _COPIED if name in submission.environ}
        told |= {"SGE_O_WORKDIR": submission.cwd, "SGE_O_HOST": os.uname().nodename}
        told |= dict.fromkeys(("JOB_NAME", "REQUEST", "REQNAME"), self.job["name"])
        env = command["env"] = {name: literal(text) for name, text in told.items()}
        env |= {"SGE_CWD_PATH": "{workdir}", "JOB_SCRIPT": "{script}", **self._task_variables()}
        imitated = command["imitated"] = {
            "JOB_ID": "{alias}" if self.array else "{task_alias}",
            "QUEUE": literal(queues[0]) if queues else "{pool}",
            "SGE_ACCOUNT": literal(submission.overrides.get("account") or self.job.get("account", "sge")),
            "HOSTNAME": "{node}",
            "NQUEUES": "1",
            "RESTARTED": "0",
            "ENVIRONMENT": "BATCH",
            **dict.fromkeys(("NSLOTS", "NHOSTS"), ""),
        }
        if self.array and not self.uses_mpi:  # On Grid Engine each task is a job, and only MPI needs that one's id.
            env["JOB_ID"] = imitated.pop("JOB_ID")
        command["imitated_files"] = {}
        if option := self.directives.last("-pe"):
            imitated["PE"] = literal(option.values[0])
            command["imitated_files"]["PE_HOSTFILE"] = ""

    def _task_variables(self) -> dict[str, str]:
        names = ("SGE_TASK_ID", "SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")
        if not self.array:
            return dict.fromkeys(names, "undefined")
        ranges = self.array.ranges
        # The last is the bound as it was written, which a step may pass over.
        numbers = (ranges[0].start, ranges[-1].stop - 1, ranges[0].step if len(ranges) == 1 else 1)
        return dict(zip(names, ("{task}", *map(str, numbers)), strict=True))


def _array(text: str) -> Array:
    if "%" in text:
        raise ValueError(f"{shown(text)} has a %, but Grid Engine's limit on running tasks is -tc")
    array = Array(text)
    if array.ranges[0].start == 0:
        raise ValueError("Grid Engine's tasks start at 1")
    return array
