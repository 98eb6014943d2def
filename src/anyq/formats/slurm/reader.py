"""An sbatch script as a job."""

from __future__ import annotations

import os
import re
import time

from anyq.adtext import quote
from anyq.agent.imitations import without_imitations
from anyq.errors import InputError
from anyq.formats.arrays import Array, array_option
from anyq.formats.body import add_software, calls, interpreter, restrict, slurm_programs
from anyq.formats.image import located
from anyq.formats.overrides import all_of
from anyq.formats.slurm import values
from anyq.formats.slurm.directives import Directives
from anyq.formats.slurm.layout import Layout
from anyq.formats.slurm.options import NEEDING_SLURM, NOT_HONOURED, PASSED_ON, REFUSED
from anyq.formats.slurm.variables import allocation_variables, exported, submission_variables
from anyq.formats.submission import require_text, shown
from anyq.formats.templates import from_pattern, literal, number_field
from anyq.limits import MAX_EXPRESSION_CHARS, MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec, Part

_NO_ARRAY_INDEX = "4294967294"  # What Slurm writes for %a outside an array.
_CLIENTS = ("sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol")  # Unlike srun, they are not on every node.
_NEEDING_REAL_IDS = ("sbcast", "sgather", "sattach", "salloc", "sstat", "seff")


def _steps_for_slurm(text: str) -> list[str]:
    """The calls of srun that anyq's own would refuse."""
    steps = {tuple(words[1:]) for words in calls(text, ("srun",)) if any(each[:1] == "-" for each in words[1:2])}
    if not steps:
        return []
    from anyq.agent.srun import option_for_slurm

    return sorted(f"srun --{option}" for words in steps if (option := option_for_slurm(list(words))))


def read_script(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    require_text(name, text, MAX_SCRIPT_BYTES)
    if not interpreter(text):
        raise InputError(f"{name}:1: the first line of an sbatch script must name its interpreter, as in #!/bin/bash")
    return Reader(name, text, submission, Directives(name, text, submission)).read(args)


class Reader:
    def __init__(
        self, name: str, text: str, submission: Submission, directives: Directives, has_commands: bool = False
    ) -> None:
        """With `has_commands`, the job will find anyq's own srun, scontrol and their like."""
        self._text = text
        self._submission = submission
        self._directives = directives
        self._has_commands = has_commands
        self._array = array_option(submission.overrides) or directives.get("array", Array)
        job_name = submission.overrides.get("name") or directives.values.get("job-name") or os.path.basename(name)
        self._job: JobSpec = {"format": "slurm", "name": job_name, "parts": [], "script": text}

    def read(self, args: list[str]) -> JobSpec:
        job, directives, submission = self._job, self._directives, self._submission
        programs = slurm_programs(self._text)
        self._sort_unread_options()
        self._place_by_programs(programs)
        self._read_policy()
        self._read_waits()
        job["environment"] = exported(job, directives, submission)
        if programs and "own_steps" not in job:
            job["environment"] = without_imitations(job["environment"])
        hosts = directives.get("nodelist", self._hosts) or directives.get("nodefile", self._hosts_in_file) or []
        layout = Layout(directives, submission.overrides.get("request", {}), len(hosts))
        if layout.ranks > 1 and "nodes" not in layout.request:
            self._settle_amounts_per_node(layout, can_spread=bool(programs))
        if layout.nodes > 1:
            restrict(job, "slurm", f"it spans {layout.nodes} nodes")
        if time_s := directives.get("time", values.seconds):
            layout.request["time_s"] = time_s
        folder = submission.absolute(directives.values.get("chdir", ""))
        command: Command = {
            "argv": [*map(literal, interpreter(self._text)), "{script}", *map(literal, args)],
            "cwd": literal(folder if directives.values.get("chdir") else submission.cwd),
            "env": submission_variables(job["name"], self._array, submission.cwd),
            "imitated": allocation_variables(job, submission) | layout.variables,
        }
        if "SLURM_CPUS_PER_TASK" in command["imitated"]:  # Slurm is not told of a single core, so it would not set it.
            command["env"]["SLURM_CPUS_PER_TASK"] = command["imitated"].pop("SLURM_CPUS_PER_TASK")
        self._read_streams(command)
        part: Part = {"count": self._array.count if self._array else 1, "command": command, "request": layout.request}
        if requirements := all_of(self._feature_clause(), *self._host_clauses(hosts, layout.nodes)):
            part["requirements"] = requirements
        job["parts"].append(part)
        if self._array:
            self._array.describe_in(job)
        add_software(job, self._text, folder, {"SLURM_SUBMIT_DIR": submission.cwd})
        return job

    def _place_by_programs(self, programs: list[str]) -> None:
        job = self._job
        if self._has_commands and "container" not in job and not any(each in _NEEDING_REAL_IDS for each in programs):
            job["own_steps"] = True
            if clients := sorted(set(programs).intersection(_CLIENTS)):
                job["software"], job["software_here"] = clients, clients.copy()
            programs = [each for each in programs if each not in ("srun", *_CLIENTS)]
            programs += _steps_for_slurm(self._text)
        if programs:
            restrict(job, "slurm", f"it calls {programs[0]}")

    def _settle_amounts_per_node(self, layout: Layout, can_spread: bool) -> None:
        """A request holds totals, and an amount per node has none while the number of nodes is open."""
        for option in ("mem", "gres", "gpus-per-node", "tmp"):
            if option == "mem" and option in self._directives and can_spread:
                layout.request["memory_per"] = "node"
            elif option in self._directives and can_spread:
                self._directives.note(option, "is taken as the total over all nodes; give --nodes to have it on each")
            elif option in self._directives:
                layout.request["nodes"] = 1

    def _sort_unread_options(self) -> None:
        directives = self._directives
        for option in ("time-min", "delay-boot"):
            directives.get(option, values.seconds)
        for option in ("ntasks-per-core", "ntasks-per-socket", "cores-per-socket", "threads-per-core"):
            directives.get(option, values.count)
        directives.get("mail-type", values.mail_events)
        for option in directives.values:
            if option in REFUSED:
                raise directives.error(option, f"anyq does not take this option: {REFUSED[option]}")
            if option in NOT_HONOURED:
                directives.note(option, f"is not honoured: {NOT_HONOURED[option]}")
            elif option == "container" and self._takes_image():
                continue
            elif option in PASSED_ON or option in NEEDING_SLURM:
                self._pass_on(option, is_needed=option in NEEDING_SLURM)

    def _takes_image(self) -> bool:
        """Slurm's own value is the folder of an OCI bundle, which only Slurm can run."""
        text = self._directives.values["container"]
        if "container" in self._submission.overrides:
            return True
        if "://" not in text and not text.endswith(".sif"):
            return False
        try:
            self._job["container"] = located(text, self._submission.cwd)
        except InputError as error:
            raise self._directives.error("container", str(error)) from None
        return True

    def _pass_on(self, option: str, is_needed: bool, value: str | None = None, is_noted: bool = True) -> None:
        value = self._directives.values[option] if value is None else value
        if option in ("bbf", "container"):
            value = self._submission.absolute(value)
        line = f"--{option}={value}" if value else f"--{option}"
        self._job.setdefault("native", {}).setdefault("slurm", []).append(line)
        if is_needed:
            restrict(self._job, "slurm", f"it uses --{option}")
        remark = "needs Slurm, so the job goes only to Slurm pools" if is_needed else "applies only on Slurm pools"
        if is_noted:
            self._directives.note(option, remark)

    def _read_policy(self) -> None:
        job, directives = self._job, self._directives
        if queues := directives.get("partition", _site_name):
            job["queues"] = [queue for queue in queues.split(",") if queue]
        if account := directives.get("account", _site_name):
            job["account"] = account
        if nice := directives.get("nice", values.nice):
            job["priority"] = -nice
        if "hold" in directives:
            job["hold"] = True
        if "no-requeue" in directives:
            job["rerunnable"] = False
        if comment := directives.values.get("comment"):
            job["comment"] = comment
        if notice := directives.get("signal", values.notice):
            if "for_steps" not in notice or "own_steps" in job:
                job["notice"] = notice
            if "for_steps" in notice:  # In a real Slurm job, only Slurm can reach them.
                self._pass_on("signal", is_needed=False, is_noted="own_steps" not in job)

    def _read_waits(self) -> None:
        job, directives = self._job, self._directives
        if begin_at := directives.get("begin", lambda text: values.moment(text, time.time())):
            job["begin_at"] = begin_at
        if waits := directives.get("dependency", values.dependencies):
            job["after"] = [{"job": other, "until": until} for other, until in waits]
        text = directives.values.get("dependency", "").lower()
        if "singleton" in text:
            job["singleton"] = True
        if "aftercorr" in text or re.search("_[0-9]", text):
            directives.note("dependency", "names single tasks, but anyq waits for the whole of their job")

    def _read_streams(self, command: Command) -> None:
        directives, overrides = self._directives, self._submission.overrides
        symbols = self._submission.symbols = self._symbols()

        def stream(option: str, override: str | None) -> str | None:
            if override is None:
                return directives.get(option, lambda text: "/dev/null" if text.lower() == "none" else translate(text))
            try:
                template = translate(override)
            except ValueError as error:
                raise InputError(f"--{option}: {error}") from None
            return os.path.join(literal(self._submission.cwd), template) if "chdir" in directives else template

        def translate(pattern: str) -> str:
            return from_pattern(pattern, symbols)

        default = "slurm-{alias}_{task}.out" if self._array else "slurm-{task_alias}.out"
        command["stdout"] = stream("output", overrides.get("output")) or default
        command["stderr"] = stream("error", overrides.get("error")) or command["stdout"]
        if stdin := stream("input", None):
            command["stdin"] = stdin
        if directives.get("open-mode", _appends):
            command["append"] = True
        for option in ("output", "error", "input", "chdir", "job-name"):
            if re.search(r"\$[{(A-Za-z_]|^~", directives.values.get(option, "")):
                directives.note(option, "is taken as it is written: as with sbatch, $ and ~ are not expanded")

    def _symbols(self) -> dict[str, Callable[[int], str]]:
        def last_digit(_: int) -> str:
            raise ValueError("anyq has no %b; use %a")

        return {
            "A": number_field("alias" if self._array else "task_alias"),
            "a": number_field("task") if self._array else lambda _: _NO_ARRAY_INDEX,
            "b": last_digit,
            "j": number_field("task_alias"),
            "J": number_field("task_alias"),
            "N": lambda _: "{node}",
            "n": "0".zfill,
            "s": lambda _: "batch",
            "t": "0".zfill,
            "u": lambda _: literal(self._submission.user()),
            "x": lambda _: literal(self._job["name"]),
        }

    def _feature_clause(self) -> str:
        if not self._directives.values.get("constraint"):
            return ""
        clause = self._directives.get("constraint", values.feature_requirement)
        if clause is None or len(clause) > MAX_EXPRESSION_CHARS // 4:
            self._pass_on("constraint", is_needed=True)
            return ""
        return clause

    def _host_clauses(self, hosts: list[str], nodes: int) -> list[str]:
        excluded = self._directives.get("exclude", self._hosts) or []
        option = "nodelist" if "nodelist" in self._directives else "nodefile"
        clauses = []
        for source, names, negation in ((option, hosts, ""), ("exclude", excluded, "!")):
            if not names:
                continue
            clause = f"{negation}stringListMember(TARGET.Machine, {quote(','.join(names))})"
            # With more nodes than names, the rest may be any: that is no condition on each node.
            if len(clause) > MAX_EXPRESSION_CHARS // 3 or (not negation and len(names) < nodes):
                from anyq.hostlist import compress

                self._directives.places.setdefault("nodelist", self._directives.places[source])
                self._pass_on("exclude" if negation else "nodelist", is_needed=True, value=compress(names))
            else:
                clauses.append(clause)
        return clauses

    def _hosts(self, text: str) -> list[str]:
        from anyq.hostlist import expand

        if "/" in text:
            return self._hosts_in_file(text)
        return list(dict.fromkeys(expand(_site_name(text))))

    def _hosts_in_file(self, path: str) -> list[str]:
        from anyq.hostlist import expand

        where = self._directives.places.get("nodefile") or self._directives.places.get("nodelist")
        text = self._submission.read(path, where or self._directives.places["exclude"])
        return list(dict.fromkeys(expand(re.sub("#.*", "", text))))


def _site_name(text: str) -> str:
    if re.search("[<>{}$=]", text):
        raise ValueError(f"{shown(text)} is not a name")
    return text


def _appends(mode: str) -> bool:
    if mode[:1].lower() not in ("a", "t"):
        raise ValueError(f"{shown(mode)} is neither append nor truncate")
    return mode[0].lower() == "a"
