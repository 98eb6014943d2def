"""What a script's body needs from the place where it runs."""

from __future__ import annotations

import os
import re

from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from anyq.spec import JobSpec

SHELLS = frozenset(("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"))
MPI_LAUNCHERS = (
    *("mpirun", "mpiexec", "mpiexec.hydra", "mpirun_rsh", "mpprun", "orterun", "oshrun", "prterun", "ibrun", "aprun"),
    *("charmrun", "gerun", "mpirun.openmpi", "mpirun.mpich", "mpiexec.openmpi", "mpiexec.mpich"),
)
_SLURM_PROGRAMS = (
    *("srun", "scontrol", "sbcast", "sgather", "sattach", "sbatch", "salloc", "scancel", "squeue", "sinfo", "sacct"),
    *("sstat", "seff", *MPI_LAUNCHERS),
)


def is_capturable(text: str) -> bool:
    """Whether this is a script that can travel with its job."""
    return text.startswith("#!") and "\0" not in text and len(text) <= MAX_SCRIPT_BYTES


def interpreter(text: str) -> list[str]:
    """The words of the #! line, as the kernel reads it: a program, and at most one argument."""
    return text.partition("\n")[0][2:].strip().split(None, 1) if text.startswith("#!") else []


def interpreter_words(text: str) -> list[str]:
    """The name of the program that really reads the script, looking through `env`, and its options."""
    words = " ".join(interpreter(text)).split() or ["sh"]
    if os.path.basename(words[0]) == "env":
        start = next((n for n, word in enumerate(words) if n and word[0] != "-" and "=" not in word), 0)
        words = words[start:]
    return [os.path.basename(words[0]), *words[1:]]


def is_shell(text: str) -> bool:
    return interpreter_words(text)[0] in SHELLS


def calls(text: str, programs: Collection[str]) -> list[list[str]]:
    """The script's commands that run one of `programs`. Outside shell scripts, their arguments are not known."""
    if not any(program in text for program in programs):
        return []
    if is_shell(text):
        from anyq.formats.shell import Script

        commands = Script(text).commands
    else:  # In other languages, a command is a string that starts with its name.
        commands = [[name] for name in re.findall(r"""["'`]([\w.]+)(?=["'` ])""", re.sub(r"(?m)^[ \t]*#.*", "", text))]
    return [words for words in commands if os.path.basename(words[0]) in programs]


def slurm_programs(text: str) -> list[str]:
    """The programs that the script runs which work only inside a Slurm job."""
    return [os.path.basename(words[0]) for words in calls(text, _SLURM_PROGRAMS)]


def restrict(job: JobSpec, system: str, reason: str) -> None:
    """Keep the job to one kind of pool. The first reason stands."""
    if "system" not in job:
        job["system"], job["system_reason"] = system, reason


def add_software(job: JobSpec, text: str, cwd: str, variables: dict[str, str] | None = None) -> None:
    """Record the site software that a script uses. It runs with the job's environment, then `variables`."""
    if not any(word in text for word in ("module", "ml", "conda", "mamba", "activate")) or not is_shell(text):
        return
    from anyq.formats.software import site_software

    used = site_software(text[:MAX_SCRIPT_BYTES], job.get("environment", {}) | (variables or {}), cwd)
    if used:
        earlier = {name: name in job.get("software_here", ()) for name in job.get("software", ())}
        merged = earlier | {name: is_here and earlier.get(name, True) for name, is_here in used.items()}
        job["software"] = list(merged)
        job["software_here"] = [name for name, is_here in merged.items() if is_here]
