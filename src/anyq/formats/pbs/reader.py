"""A script for OpenPBS, PBS Professional or Torque as a job."""

from __future__ import annotations

import os
import re

from anyq.formats.arrays import Array
from anyq.formats.body import interpreter
from anyq.formats.pbs.resources import Resources
from anyq.formats.scripts import values
from anyq.formats.scripts.directives import Syntax
from anyq.formats.scripts.reader import ScriptReader
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Option
    from anyq.formats.submission import Submission
    from anyq.spec import Command, Condition, JobSpec

_CONDITIONS: dict[str, Condition] = {"after": "started", "afterok": "done", "afternotok": "failed", "afterany": "ended"}
_COPIED = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
_NOT_HONOURED = {
    "block": "anyq run waits for a job",
    "umask": "the job has the umask that it is submitted with",
    "run_count": "anyq counts the attempts itself",
    "sandbox": "--input and --fetch run a task in a scratch folder",
}


class _Syntax(Syntax):
    prefix, system = "#PBS", "PBS"
    flags = ("-f", "-h", "-I", "-n", "-V", "-x", "-X", "-z")
    valued = tuple(f"-{letter}" for letter in "aAcCdejJklmMNopPqrRStuvwW")
    obeys_indented = continues_lines = True
    passed_on = ("-m", "-M", "-P", "-c")
    not_honoured = {  # noqa: RUF012
        "-k": "output is written straight to its file",
        "-R": "output files are kept",
        "-C": "only #PBS lines are read",
        "-z": "anyq submit prints the job's id",
        "-f": "it concerns qsub itself",
    }
    refused = {  # noqa: RUF012
        **dict.fromkeys(("-I", "-X", "-x"), "it runs no interactive jobs"),
        "-u": "a job runs as the user who submits it",
    }


def read_script(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    return _Reader(name, text, submission).read(args)


class _Reader(ScriptReader):
    format, syntax = "pbs", _Syntax()
    own_programs = ("pbsdsh", "pbs_tmrsh", "pbs_attach", "qsub", "qstat", "qdel", "qalter", "qhold", "qrls", "pbsnodes")
    host_variables = ("PBS_NODEFILE",)

    def read_policy(self) -> None:
        job, directives = self.job, self.directives
        job["name"] = directives.get("-N", str) or job["name"]
        if array := directives.last("-J", "-t"):
            self.array = array.parsed(Array)
        if queue := (directives.get("-q", values.site_name) or "").partition("@")[0]:
            job["queues"] = [queue]
        if (option := directives.last("-q")) and "@" in option.value:
            option.note("names a server, which is not honoured: --pool chooses among pools")
        if account := directives.get("-A", values.site_name):
            job["account"] = account
        if priority := directives.get("-p", values.priority):
            job["priority"] = priority
        if begin_at := directives.get("-a", values.packed_moment):
            job["begin_at"] = begin_at
        if directives.last("-h"):
            job["hold"] = True
        if directives.get("-r", values.yes) is False:
            job["rerunnable"] = False
        for option in directives.all("-W"):
            self._read_attributes(option)

    def _read_attributes(self, option: Option) -> None:
        # A comma without a `name=` after it continues a value, as in depend=afterok:1,afterany:2.
        for term in re.split(r",(?=\w+=)", option.value):
            name, _, value = term.partition("=")
            key = name.lower()
            if key == "depend":
                self._read_dependencies(option, value)
            elif key == "max_run_subjobs":
                self.job["throttle"] = option.parsed(values.count, value)
            elif key in _NOT_HONOURED:
                option.note(f"{key} is not honoured: {_NOT_HONOURED[key]}")
            else:
                self.needs.pass_on(option, ["-W", term], is_needed=key in ("stagein", "stageout", "x"))

    def _read_dependencies(self, option: Option, text: str) -> None:
        for term in text.split(","):
            kind, *jobs = term.split(":")
            until = _CONDITIONS.get(kind.lower().replace("startarray", "").removesuffix("array"))
            ids = [re.fullmatch(r"([0-9]{1,18})(?:\[([0-9]*)\])?(?:[.@][\w.@-]+)?", job) for job in jobs]
            if not until or not ids or not all(ids):
                cause = "write after, afterok, afternotok or afterany, and ids, as in depend=afterok:12:13"
                raise option.error(f"{shown(term)} is not a dependency that anyq can keep; {cause}")
            if any(found and found[2] for found in ids):
                option.note("depend names single tasks, but anyq waits for the whole of their job")
            self.job.setdefault("after", []).extend({"job": int(found[1]), "until": until} for found in ids if found)

    def read_needs(self) -> None:
        self._resources = Resources(self.directives.all("-l"), self.needs)
        if self.directives.last("-n"):
            self.needs.request["whole_node"] = True

    def start_folder(self) -> str | None:
        if option := self.directives.last("-d"):
            return self.folder(option)
        return self.submission.cwd if self._resources.starts_here else None

    def interpreter(self) -> list[str]:
        """-S names the shell that starts the script, so a #! line wins over it."""
        shell = self.directives.get("-S", lambda text: text.split(",")[0].partition("@")[0])
        return interpreter(self.text) or ([shell] if shell else self.default_shell(self.login_shell()))

    def read_streams(self, command: Command) -> None:
        join = self.directives.get("-j", _join) or "n"
        stdout, stderr = self._stream("o", "OU"), self._stream("e", "ER")
        is_named = self.directives.last("-e") is not None
        self.set_streams(command, stderr if join == "eo" else stdout, stderr if join == "n" else None, is_named, False)

    def _stream(self, letter: str, suffix: str) -> str:
        """Relative names start in the submit folder, although the job does not."""
        is_torque_array = self.directives.last("-t") is not None
        name = literal(self.job["name"].replace("/", "_"))
        number = ("{alias}-{task}" if is_torque_array else "{alias}.{task}") if self.array else "{task_alias}"
        template = f"{name}.{letter}{number}"
        if option := self.directives.last(f"-{letter}"):
            known = {"PBS_JOBID": self._id(), "PBS_JOBNAME": name, "PBS_ARRAYID": "{task}"}
            known |= {"PBS_O_WORKDIR": literal(self.submission.cwd), "USER": literal(self.submission.user())}
            symbols = {form % key: text for key, text in known.items() for form in ("$%s", "${%s}")}
            symbols["^array_index^"] = "{task}"
            inside = template if is_torque_array or self._resources.is_torque else f"{self._id()}.{suffix}"
            template = self.file_name(option, symbols, self.submission.cwd, inside)
            if is_torque_array and "{task" not in template and template != os.devnull:
                template += "-{task}"
        return os.path.join(literal(self.submission.cwd), template)

    def _id(self) -> str:
        return "{alias}[{task}].anyq" if self.array else "{task_alias}.anyq"

    def describe(self, command: Command) -> None:
        submission, queues = self.submission, self.submission.overrides.get("queues") or self.job.get("queues")
        folder = self.directives.last("-w", "-d")
        told = {f"PBS_O_{name}": submission.environ[name] for name in _COPIED if name in submission.environ}
        told |= {"PBS_O_WORKDIR": self.folder(folder) if folder else submission.cwd}
        told |= {"PBS_O_HOST": os.uname().nodename, "PBS_O_SYSTEM": os.uname().sysname, "PBS_JOBNAME": self.job["name"]}
        env = command["env"] = {name: literal(text) for name, text in told.items()}
        if self.array:
            env |= {"PBS_ARRAY_INDEX": "{task}", "PBS_ARRAYID": "{task}", "PBS_ARRAY_ID": "{alias}[].anyq"}
        imitated = command["imitated"] = {
            "PBS_JOBID": self._id(),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBDIR": "{workdir}",
            **dict.fromkeys(("PBS_QUEUE", "PBS_O_QUEUE"), literal(queues[0]) if queues else "{pool}"),
            **dict.fromkeys(("NCPUS", "PBS_NP", "PBS_NUM_NODES", "PBS_NUM_PPN"), ""),
            "PBS_NODENUM": "0",
            "PBS_TASKNUM": "1",
            "ENVIRONMENT": "BATCH",
        }
        if self._resources.threads:
            env["OMP_NUM_THREADS"] = str(self._resources.threads)
        elif not self._resources.is_torque and "OMP_NUM_THREADS" not in self.job["environment"]:
            imitated["OMP_NUM_THREADS"] = ""
        command["imitated_files"] = {"PBS_NODEFILE": ""}


def _join(text: str) -> str:
    if text.lower() not in ("oe", "eo", "n"):
        raise ValueError(f"{shown(text)} is none of oe, eo and n")
    return text.lower()
