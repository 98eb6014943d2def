"""PRE and POST scripts as commands."""

from __future__ import annotations

import os

from anyq.errors import InputError
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.dagman.steps import Step
    from anyq.formats.submission import Submission
    from anyq.spec import Command

_OF_ANY_SCRIPT = {
    "$RETRY": "{retry}",
    "$DAGID": "{dag}",
    "$DAG_STATUS": "{dag_status}",
    "$FAILED_COUNT": "{failed_count}",
}
_OF_A_POST_SCRIPT = {"$RETURN": "{return}", "$SUCCESS": "{success}", "$CLUSTERID": "{alias}"}
_REFUSED = ("$QUEUED_COUNT", "$DONE_COUNT", "$FUTILE_COUNT", "$EXIT_CODES", "$EXIT_CODE_COUNTS", "$JOB_ABORT_COUNT")


def script_command(step: Step, kind: str, nodes: int, submission: Submission) -> Command:
    """Call this when the node's job has been counted. A macro must be a whole argument."""
    script, node, folder = step.scripts[kind], step.node, submission.absolute(step.folder)
    program, *arguments = script.words
    name = literal(node["name"])
    macros = {"$JOB": name, "$NODE": name, "$MAX_RETRIES": str(node.get("retries", 0)), "$NODE_COUNT": str(nodes)}
    macros |= _OF_ANY_SCRIPT
    if kind == "post":
        count = node.get("count", 1)
        macros |= _OF_A_POST_SCRIPT | {"$JOBID": f"{{alias}}.{count - 1}", "$JOB_COUNT": str(count)}
        macros["$PRE_SCRIPT_RETURN"] = "0" if "pre" in step.scripts else "-1"
    argv = [literal(os.path.join(folder, program))]
    for word in arguments:
        if word.upper() in _REFUSED:
            raise InputError(f"{script.where}: anyq cannot fill in {word}")
        if word.startswith("$") and word.upper() not in macros:
            submission.note(script.where, f"{word} is no macro of a {kind.upper()} script, so it is passed as it is")
        argv.append(macros.get(word.upper()) or literal(word))
    if kind == "pre" and step.description in arguments:
        submission.note(script.where, "the submit file is read now, so the node fails if this script changes it")
    command: Command = {"argv": argv, "cwd": literal(folder), "stdout": "{logs}/{task}.out"}
    command["stderr"] = "{logs}/{task}.err"
    if script.streams:
        command["append"] = True
        command.update({stream: literal(path) for stream, path in script.streams.items()})  # type: ignore[typeddict-item]
    return command
