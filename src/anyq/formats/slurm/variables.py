"""The environment of an sbatch script: what --export lets through, and Slurm's own variables."""

from __future__ import annotations

import os
import re

from anyq.formats.environment import captured, name_variables, of_a_login
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.arrays import Array
    from anyq.formats.slurm.directives import Directives
    from anyq.formats.submission import Submission
    from anyq.spec import JobSpec


def exported(job: JobSpec, directives: Directives, submission: Submission) -> dict[str, str]:
    everything = captured(submission.environ)
    kept = {name: value for name, value in everything.items() if name.startswith("SLURM_")}
    entries = directives.get("export", _export_entries) or ["ALL"]
    if "export-file" in directives:
        listed = _from_export_file(directives, submission)
        name_variables(job, listed)
        return kept | listed
    keywords = {entry.upper() for entry in entries} & {"ALL", "NONE", "NIL"}
    if "ALL" in keywords:
        kept = dict(everything)
    elif "NIL" not in keywords:
        kept |= of_a_login(everything)
    for entry in entries:
        name, equals, value = entry.partition("=")
        if equals:
            kept[name] = value
        elif name in everything:
            kept[name] = everything[name]
    name_variables(job, kept.keys() & {entry.partition("=")[0] for entry in entries})
    return kept


def _export_entries(text: str) -> list[str]:
    entries: list[str] = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    for entry in entries:
        if entry.startswith("="):
            raise ValueError(f"{shown(entry)} names no variable")
    return entries


def _from_export_file(directives: Directives, submission: Submission) -> dict[str, str]:
    path = directives.values["export-file"]
    try:
        with open(submission.absolute(path), "rb") as file:
            entries = os.fsdecode(file.read(2**24)).split("\0")
    except OSError as error:
        raise directives.error("export-file", f"cannot read {shown(path)}: {error.strerror}") from None
    return captured(dict(entry.split("=", 1) for entry in entries if entry.find("=") > 0))


def submission_variables(name: str, array: Array | None, cwd: str) -> dict[str, str]:
    """Those that Slurm would get wrong even for a task that it runs, since it sees each as a job of its own."""
    variables = {
        "SLURM_JOB_NAME": literal(name),
        "SLURM_SUBMIT_DIR": literal(cwd),
        "SLURM_SUBMIT_HOST": literal(os.uname().nodename),
    }
    if array:
        variables |= {
            "SLURM_ARRAY_JOB_ID": "{alias}",
            "SLURM_ARRAY_TASK_ID": "{task}",
            "SLURM_ARRAY_TASK_COUNT": str(array.count),
            "SLURM_ARRAY_TASK_MIN": str(array.ranges[0][0]),
            "SLURM_ARRAY_TASK_MAX": str(array.ranges[-1][-1]),
            "SLURM_ARRAY_TASK_STEP": str(array.ranges[0].step if len(array.ranges) == 1 else 1),
        }
    return variables


def allocation_variables(job: JobSpec, submission: Submission) -> dict[str, str]:
    """Those that a real Slurm job gets by itself, but for the sizes, which `Layout` gives."""
    queues = submission.overrides.get("queues") or job.get("queues")
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), "{task_alias}"),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "{node}"),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), "0"),
        "SLURM_CLUSTER_NAME": "{pool}",
        "SLURM_JOB_PARTITION": literal(queues[0]) if queues else "{pool}",
        "SLURM_JOB_USER": literal(submission.user()),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "ENVIRONMENT": "BATCH",
    }
    if account := submission.overrides.get("account") or job.get("account"):
        variables["SLURM_JOB_ACCOUNT"] = literal(account)
    if "TMPDIR" not in job["environment"]:
        variables["TMPDIR"] = "/tmp"
    return variables
