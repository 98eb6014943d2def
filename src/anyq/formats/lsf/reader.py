"""A bsub script as a job."""

from __future__ import annotations

import os
import re
import signal

from anyq.formats.arrays import Array
from anyq.formats.environment import captured, of_a_login
from anyq.formats.lsf.resources import Resources
from anyq.formats.scripts import values
from anyq.formats.scripts.directives import Syntax
from anyq.formats.scripts.reader import ScriptReader
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Option
    from anyq.formats.submission import Submission
    from anyq.spec import Command, Condition, Dependency, JobSpec

_CONDITIONS: dict[str, Condition] = {"done": "done", "ended": "ended", "exit": "failed", "started": "started"}
_INTERACTIVE = ("-I", "-Ip", "-Is", "-IS", "-ISp", "-ISs", "-IX", "-XF")
_PASSED_ON = ("-u", "-g", "-G", "-sp", "-sla", "-We", "-t", "-C", "-D", "-F", "-S", "-p", "-T", "-v", "-Lp", "-k", "-s")
_RESTRICTING = (
    *("-a", "-app", "-E", "-Ep", "-U", "-alloc_flags", "-network", "-ext", "-data", "-stage", "-csm", "-cn_cu"),
    *("-cn_mem", "-ln_mem", "-ln_slots", "-jsm", "-hostfile"),
)


class _Syntax(Syntax):
    prefix, system = "#BSUB", "LSF"
    flags = ("-B", "-H", "-hl", "-K", "-N", "-Ne", "-r", "-rn", "-ti", "-ul", "-x", *_INTERACTIVE)
    valued = (
        *("-b", "-c", "-cwd", "-e", "-eo", "-env", "-f", "-gpu", "-i", "-is", "-J", "-Jd", "-L", "-m", "-M", "-n"),
        *("-nnodes", "-o", "-oo", "-outdir", "-P", "-q", "-Q", "-R", "-w", "-W", "-wa", "-wt", "-core_isolation"),
        "-rnc",
        *_PASSED_ON,
        *_RESTRICTING,
    )
    obeys_indented = obeys_late = continues_lines = has_spaced_prefix = True
    passed_on = ("-B", "-hl", "-N", "-Ne", "-ul", "-core_isolation", "-rnc", *_PASSED_ON)
    restricting = _RESTRICTING
    not_honoured = {  # noqa: RUF012
        "-K": "anyq run waits for a job",
        "-Q": "--retries reruns a task that fails",
        "-Jd": "anyq keeps no description",
        "-ti": "anyq decides itself what becomes of a job whose dependency fails",
        "-outdir": "give -o and -e their folders",
    }
    refused = {  # noqa: RUF012
        **dict.fromkeys(_INTERACTIVE, "it runs no interactive jobs"),
        "-f": "--input and --fetch copy files",
    }


def read_script(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    return _Reader(name, text, submission).read(args)


class _Reader(ScriptReader):
    format, syntax = "lsf", _Syntax()
    own_programs = ("blaunch", "jsrun", "lrun", "mpirun.lsf", "bsub", "bjobs", "bkill", "bmod", "bwait", "bpost")
    host_variables = ("LSB_DJOB_HOSTFILE", "LSB_DJOB_RANKFILE", "LSB_HOSTS", "LSB_MCPU_HOSTS")

    def read_policy(self) -> None:
        job, directives, environ = self.job, self.directives, self.submission.environ
        if option := directives.last("-J"):
            name, self.array = option.parsed(_name_and_array)
            job["name"] = name or job["name"]
        if queues := (directives.get("-q", values.site_name) or environ.get("LSB_DEFAULTQUEUE", "")).split():
            job["queues"] = queues
        if account := directives.get("-P", values.site_name) or environ.get("LSB_DEFAULTPROJECT"):
            job["account"] = account
        if begin_at := directives.get("-b", _moment):
            job["begin_at"] = begin_at
        if directives.last("-H"):
            job["hold"] = True
        if (option := directives.last("-r", "-rn")) and option.name == "-rn":
            job["rerunnable"] = False
        if option := directives.last("-w"):
            job["after"] = [_dependency(option, term) for term in option.value.split("&&")]
        if (option := directives.last("-wa", "-wt")) and not (directives.last("-wa") and directives.last("-wt")):
            raise option.error("-wa and -wt go together")
        if number := directives.get("-wa", _signal):
            job["notice"] = {"signal": number, "before_s": directives.get("-wt", _seconds) or 0}

    def read_needs(self) -> None:
        directives, needs = self.directives, self.needs
        Resources(directives, needs, self.uses_mpi)
        for option in filter(None, map(directives.last, ("-W", "-c"))):
            needs.put(option, "time_s" if option.name == "-W" else "cpu_time_s", option.parsed(_seconds))
        if directives.last("-x"):
            needs.request["whole_node"] = True
        if hosts := directives.last("-m"):
            names = [re.split("[+!]", name)[0] for name in hosts.value.split()]
            if "others" not in names:
                needs.require_hosts(hosts, names)
            hosts.note("is read as hosts' names: anyq knows no host groups, and prefers no host")

    def exported(self) -> dict[str, str]:
        """Everything, unless -L or -env says otherwise."""
        everything = captured(self.submission.environ)
        self.is_login = self.directives.last("-L") is not None
        option = self.directives.last("-env")
        if option is None:
            return of_a_login(everything) if self.is_login else everything
        left_out = re.findall(r"(?:^|,) *~(\w+)", option.value)
        text = re.sub(r"(?:^|,) *~\w+", "", option.value)
        found = re.match(r"(?i) *(all|none) *(?:,|$)", text)
        kept = everything if found and found[1].lower() == "all" else of_a_login(everything)
        kept = kept | self.listed_variables(option, text[found.end() if found else 0 :], everything)
        return {name: value for name, value in kept.items() if name not in left_out}

    def login_shell(self) -> str:
        return self.directives.get("-L", str) or super().login_shell()

    def start_folder(self) -> str:
        option = self.directives.last("-cwd")
        if option and re.search("%[A-Z]", option.value):
            raise option.error("anyq makes no folder for each job; make it in the script")
        return self.folder(option) if option else self.submission.cwd

    def read_streams(self, command: Command) -> None:
        """Output that LSF would send by mail goes where `anyq logs` finds it."""
        directives, folder = self.directives, command["cwd"].format()
        number = "{alias}" if self.array else "{task_alias}"
        symbols = {"%J": number, "%I": "{task}" if self.array else "0"}
        stem = number + (".{task}" if self.array else "")
        out, err = directives.last("-o", "-oo"), directives.last("-e", "-eo")
        stdout = self.file_name(out, symbols, folder, f"{stem}.out") if out else "{logs}/{task}.out"
        stderr = self.file_name(err, symbols, folder, f"{stem}.err") if err else None
        appends = any(option.name in ("-o", "-e") for option in (out, err) if option)
        for option in filter(None, (out, err) if appends else ()):
            if option.name in ("-oo", "-eo"):
                option.note("appends, since the other stream does")
        self.set_streams(command, stdout, stderr, True, appends)
        if stdin := directives.last("-i", "-is"):
            command["stdin"] = self.file_name(stdin, symbols, folder, "")

    def describe(self, command: Command) -> None:
        submission, name = self.submission, literal(self.job["name"])
        queues = submission.overrides.get("queues") or self.job.get("queues")
        env = command["env"] = {
            "LS_SUBCWD": literal(submission.cwd),
            "LS_EXECCWD": "{workdir}",
            "LSB_SUB_HOST": literal(os.uname().nodename),
            "LSB_JOBNAME": f"{name}[{{task}}]" if self.array else name,
            "LSB_JOBINDEX": "{task}" if self.array else "0",
        }
        imitated = command["imitated"] = {
            "LSB_JOBID": "{alias}" if self.array else "{task_alias}",
            "LSB_BATCH_JID": "{alias}[{task}]" if self.array else "{task_alias}",
            "LSB_QUEUE": literal(queues[0]) if queues else "{pool}",
            "LSB_PROJECT_NAME": literal(submission.overrides.get("account") or self.job.get("account", "default")),
            **dict.fromkeys(("LSB_DJOB_NUMPROC", "LSB_MAX_NUM_PROCESSORS", "LSB_HOSTS", "LSB_MCPU_HOSTS"), ""),
        }
        if self.array:
            ranges = self.array.ranges
            env |= {"LSB_JOBINDEX_END": str(ranges[-1][-1]), "LSB_JOBINDEX_STEP": str(ranges[0].step)}
            if "system" not in self.job:  # On LSF each task is a job, whose id only launchers need.
                env["LSB_JOBID"] = imitated.pop("LSB_JOBID")
        command["imitated_files"] = {"LSB_DJOB_HOSTFILE": ""}


def _name_and_array(text: str) -> tuple[str, Array | None]:
    name, bracket, indices = text.partition("[")
    if not bracket:
        return name, None
    if not re.fullmatch(r"[^\]]*\](?:%.*)?", indices):
        raise ValueError(f"{shown(text)} is not an array; write it like name[1-100]%10")
    array = Array(bracket + indices)
    if array.ranges[0].start == 0:
        raise ValueError("LSF's indices start at 1")
    return name, array


def _seconds(text: str) -> int:
    """From `[hours:]minutes[/host]`. The host, by whose speed LSF scales the limit, is left out."""
    found = re.fullmatch(r"(?:([0-9]{1,6}):)?([0-9]{1,9})(?:/[\w.-]+)?", text)
    if not found:
        raise ValueError(f"{shown(text)} is not a time; LSF writes MINUTES or H:MM, with no seconds")
    return int(found[1] or 0) * 3600 + int(found[2]) * 60


def _moment(text: str) -> float:
    if not re.fullmatch("[0-9]{1,4}(?::[0-9]{1,2}){1,4}", text):
        raise ValueError(f"{shown(text)} is not a time; write it as [[year:][month:]day:]hour:minute")
    return values.next_moment([int(field) for field in text.split(":")])


def _signal(text: str) -> int:
    known = signal.Signals.__members__.get("SIG" + text.upper().removeprefix("SIG"))
    if not known and not (re.fullmatch("[0-9]{1,2}", text) and 0 < int(text) < signal.NSIG):
        raise ValueError(f"{shown(text)} is not a signal")
    return int(known or text)


def _dependency(option: Option, term: str) -> Dependency:
    found = re.fullmatch(r"""(?:([A-Za-z]+) *\( *)?['"]?([^\s'"()|!,\[<>$]+)(\[[^\]]*\])?['"]? *\)?""", term.strip())
    until = found and _CONDITIONS.get((found[1] or "done").lower())
    if not found or not until:
        cause = "write done, ended, exit or started of an id or a name, and join them with &&"
        raise option.error(f"{shown(term.strip())} is not a dependency that anyq can keep; {cause}")
    if found[3]:
        option.note("names single tasks, but anyq waits for the whole of their job")
    return {"job": int(found[2]) if re.fullmatch("[0-9]{1,18}", found[2]) else found[2], "until": until}
