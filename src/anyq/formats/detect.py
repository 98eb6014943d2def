"""Which format a file is in, judged by its content alone."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.body import interpreter, is_shell
from anyq.formats.submission import place
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.spec import Format

_UNREAD_DIRECTIVES = (
    ("#PBS", r"#PBS[ \t]+-", "PBS scripts"),
    ("#BSUB", r"#BSUB[ \t]+-", "LSF scripts"),
    ("#$", r"#\$[ \t]*-[A-Za-z]", "Grid Engine scripts"),
)
_QUEUE = r"(?im)^[ \t]*queue(?:[ \t]*$|[ \t]+[^=\s]|\()"
_PROGRAM = r"(?im)^[ \t]*(?:executable|universe)[ \t]*="
_DAG = r"(?im)^[ \t]*(?:JOB|SUBDAG[ \t]+EXTERNAL|SPLICE)[ \t]+[^\s=]+[ \t]+[^\s=]"
_JDL = r"(?im)^[ \t\[]*(?:Executable|JobType|Type|(?:In|Out)putSandbox)[ \t]*=.*;[ \t\]]*$"
_JSDL = r"<(?:[\w.-]+:)?JobDefinition\b"


def detect(name: str, text: str) -> Format:
    """Raises InputError for a format that is known but not read: running it as a script would drop its requests."""
    if not text.startswith("#!") and "\0" in text:
        return "command"
    head = header(text)
    if "#SBATCH" in text and re.search(r"(?m)^[ \t]*#SBATCH", head):
        return "slurm"
    if not text.startswith("#!"):
        if found := _description_format(name, text):
            return found
    elif any(os.path.basename(word) == "condor_submit" for word in interpreter(text)):
        return "htcondor"
    return _script_format(name, text[:MAX_SCRIPT_BYTES], head)


def header(text: str) -> str:
    """The comments and blank lines before the first command."""
    end = 0
    while end < len(text):
        next_line = text.find("\n", end) + 1 or len(text)
        if text[end:next_line].lstrip(" \t\n\f\v")[:1] not in ("", "#"):
            break
        end = next_line
    return text[:end]


def _description_format(name: str, text: str) -> Format | None:
    if text.lstrip().startswith("<") and (found := re.search(_JSDL, text)):
        raise _unread(name, text, found.start(), "JSDL documents")
    queue = re.search(_QUEUE, text)
    # A DAG may hold whole submit descriptions, and a submit file's item rows may begin with "job".
    if (found := re.search(_DAG, text[: queue.start()] if queue else text)) is not None:
        raise _unread(name, text, found.start(), "DAGMan files")
    if not queue and (found := re.search(_JDL, text)):
        raise _unread(name, text, found.start(), "JDL files")
    return "htcondor" if queue or re.search(_PROGRAM, text) else None


def _script_format(name: str, text: str, head: str) -> Format:
    clues = ("#SBATCH", "SLURM_", "srun", "#PBS", "#BSUB", "#$", "xecutable", "XECUTABLE")
    if not any(clue in text for clue in clues):
        return "command"
    shell = is_shell(text)
    if shell:
        from anyq.formats.shell import Script

        script = Script(text)
        comments = script.comments
        programs = {os.path.basename(words[0]) for words in script.commands}
        uses_slurm = "srun" in programs or any(_is_job_variable(variable) for variable in script.variables)
    else:
        comments = [found.end() - 1 for found in re.finditer(r"(?m)^[ \t]*#", head)]
        programs = set()
        code = re.sub(r"(?m)^[ \t]*#.*", "", text)
        uses_slurm = any(map(_is_job_variable, re.findall(r"""["'{$](SLURM_\w+)""", code)))
    if any(text.startswith("#SBATCH", offset) for offset in comments):
        return "slurm"
    for prefix, pattern, kind in _UNREAD_DIRECTIVES:
        for offset in comments:
            if text.startswith(prefix, offset) and re.compile(pattern).match(text, offset):
                raise _unread(name, text, offset, kind)
    if "queue" in map(str.lower, programs) and re.search(_PROGRAM, text):
        return "htcondor"  # To condor_submit, a #! line is a comment.
    return "slurm" if uses_slurm and text.startswith("#!") else "command"


def _is_job_variable(name: str) -> bool:
    return name.startswith("SLURM_") and name != "SLURM_CONF"


def _unread(name: str, text: str, offset: int, kind: str) -> InputError:
    return InputError(f"{place(name, text, offset)}: anyq does not read {kind} yet")
