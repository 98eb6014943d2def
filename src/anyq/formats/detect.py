"""Which format a file is in, judged by its content alone."""

from __future__ import annotations

import os
import re

from anyq.formats.body import interpreter, is_shell
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from anyq.spec import Format

DIRECTIVE = r"(#PBS|#BSUB|#\$)[ \t]*[-\u2010-\u2015\u2212][A-Za-z]"  # In any letter case.
_BY_PREFIX: dict[str, Format] = {"#PBS": "pbs", "#BSUB": "lsf", "#$": "gridengine"}
_BY_VARIABLE: dict[str, Format] = {
    **dict.fromkeys(("PBS_O_WORKDIR", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "PBS_JOBID", "PBS_NODEFILE"), "pbs"),
    **dict.fromkeys(("SGE_O_WORKDIR", "SGE_TASK_ID", "NSLOTS"), "gridengine"),
    **dict.fromkeys(("LS_SUBCWD", "LSB_JOBINDEX", "LSB_JOBID", "LSB_DJOB_NUMPROC", "LSB_DJOB_HOSTFILE"), "lsf"),
}
_QUEUE = r"(?im)^[ \t]*queue(?:[ \t]*$|[ \t]+[^=\s]|\()"
_PROGRAM = r"(?im)^[ \t]*(?:executable|universe)[ \t]*="
_DAG = r"""(?imx) ^[ \t]* (?:
    (?:JOB|FINAL|(?-i:NODE)|SUBDAG[ \t]+EXTERNAL|SPLICE|SUBMIT-DESCRIPTION) [ \t]+ [^\s=]+ [ \t]+ [^\s=]
  | INCLUDE [ \t]+ [^\s:=]+ [ \t]*$ )"""
_JDL = r"""(?imx) (?:^|[;\[]) [ \t]* (?:Executable|JobType|Type(?=[ \t]*=[ \t]*")|(?:In|Out)putSandbox) [ \t]* =
    (?: [^\n;]{0,1000}; | [ \t]*"[^"\n]{0,1000}"\s{0,100}\] )"""
_JSDL = r"(?i)<(?:[\w.-]{1,100}:)?JobDefinition\b"


def detect(text: str) -> Format:
    if not text.startswith("#!") and "\0" in text:
        return "command"
    head = header(text)
    if "#SBATCH" in text and re.search(r"(?m)^[ \t]*#SBATCH", head):
        return "slurm"
    if not text.startswith("#!"):
        if found := _description_format(text, head):
            return found
    elif any(os.path.basename(word) == "condor_submit" for word in interpreter(text)):
        return "htcondor"
    return _script_format(text[:MAX_SCRIPT_BYTES], head)


def header(text: str) -> str:
    """The comments and blank lines before the first command."""
    end = 0
    while end < len(text):
        next_line = text.find("\n", end) + 1 or len(text)
        if text[end:next_line].lstrip(" \t\n\f\v")[:1] not in ("", "#"):
            break
        end = next_line
    return text[:end]


def _description_format(text: str, head: str) -> Format | None:
    if text.lstrip().startswith("<") and re.search(_JSDL, text):
        return "jsdl"
    queue = re.search(_QUEUE, text)
    if not queue and _by_directive(head, _comments(head)):
        return None  # A script's `executable=./fit` is an assignment.
    # A DAG may hold whole submit descriptions, and a submit file's item rows may begin with "job".
    if re.search(_DAG, text[: queue.start()] if queue else text):
        return "dagman"
    if not queue and re.search(_JDL, text):
        return "jdl"
    return "htcondor" if queue or re.search(_PROGRAM, text) else None


def _script_format(text: str, head: str) -> Format:
    clues = ("#SBATCH", "SLURM_", "srun", "#$", "xecutable", "XECUTABLE", *_BY_VARIABLE)
    lowered = text.lower()
    if not any(clue in text for clue in clues) and "#pbs" not in lowered and "#bsub" not in lowered:
        return "command"
    if is_shell(text):
        from anyq.formats.shell import Script

        script = Script(text)
        comments, variables = script.comments, script.variables
        programs = {os.path.basename(words[0]) for words in script.commands}
    else:
        comments, programs = _comments(head), set()
        variables = set(re.findall(r"""["'{$]([A-Z]\w+)""", re.sub(r"(?m)^[ \t]*#.*", "", text)))
    if any(text.startswith("#SBATCH", offset) for offset in comments):
        return "slurm"
    if found := _by_directive(text, comments):
        return found
    if "queue" in map(str.lower, programs) and re.search(_PROGRAM, text):
        return "htcondor"  # To condor_submit, a #! line is a comment.
    if not text.startswith("#!"):
        return "command"
    if "srun" in programs or any(name.startswith("SLURM_") and name != "SLURM_CONF" for name in variables):
        return "slurm"
    return next((found for name, found in _BY_VARIABLE.items() if name in variables), "command")


def _comments(head: str) -> list[int]:
    return [found.end() - 1 for found in re.finditer(r"(?m)^[ \t]*#", head)]


def _by_directive(text: str, comments: Iterable[int]) -> Format | None:
    """Of a script that has several systems' directives, the first."""
    directive = re.compile(DIRECTIVE, re.IGNORECASE | re.ASCII)
    matches = (directive.match(text, offset) for offset in comments)
    return next((_BY_PREFIX[found[1].upper()] for found in matches if found), None)
