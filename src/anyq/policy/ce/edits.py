"""What a CE's route does to a job's attributes, as anyq's edits."""

import re
from collections.abc import Callable

from anyq.adtext import quote
from anyq.config.routes import FIXED_ATTRIBUTES
from anyq.formats.overrides import all_of
from anyq.matching.clauses import reads, split
from anyq.policy.ce.expressions import is_about_nodes, unquoted
from anyq.policy.ce.settings import Unconvertible
from anyq.policy.ce.syntax import Statement
from anyq.policy.drafts import is_standard

_RENAMED = {
    "xcount": "RequestCpus",
    "maxmemory": "RequestMemory",
    "maxwalltime": "MaxRuntime",
    "batchruntime": "MaxRuntime",
    "batchproject": "AcctGroup",
    "accountinggroup": "AcctGroup",
    "dockerimage": "ContainerImage",
    "wantwholenode": "RequestWholeNode",
    **dict.fromkeys(("queue", "remote_queue", "batchqueue", "batch_queue"), "AnyqPartition"),
}
DEFAULTS = ("default_xcount", "default_maxmemory", "default_maxwalltime", "default_queue")
_WITHOUT_EFFECT = {
    r"periodic_?(hold|remove|release)\w*|onexit\w*|minwalltime": "anyq has no rules for holding or removing a job",
    r"env|environment|default_pilot_job_env": "a route does not change a job's environment",
    r"cmd|args|arguments|iwd|wantdocker|wantcontainer": "a route does not change how a job is started",
    r"\w*cerequirements|remote_\w+|batchextrasubmitargs": "give native options in the pool's `options`",
    r"jobprio": "a route does not change a job's priority",
    r"user|acctgroupuser|anyq\w+|x509\w+|authtoken\w+|" + "|".join(FIXED_ATTRIBUTES): "anyq sets that itself",
}
_OWN_REQUIREMENTS = re.compile(r"(?i)(my\.)?requirements|true")
_WITH_OWNER = re.compile(r'(?i)strcat\((.*?)(?:, "\."|\.("))(?:, (?:MY\.)?Owner| ?, MY\.Owner \?: "", "")\)')


def edits_for(statement: Statement, translate: Callable[[str], str]) -> list[str]:
    verb, name, value = statement.verb, statement.name, statement.value
    if not all(each.isidentifier() and each.isascii() for each in (name, *[value] * (verb in ("copy", "rename")))):
        raise Unconvertible("an edit in anyq names one attribute")
    if verb in ("copy", "rename"):
        source, target = translate(name), _ours(value)
        is_plain = source == name and target == value
        edits = [f"copy {name} to {value}"] if is_plain else _assigned("evaluate", value, source)
        return edits + ([_deletion(name)] if verb == "rename" else [])
    if verb == "delete":
        return [_deletion(name)]
    if name.lower() in DEFAULTS:
        verb, name = "default", name[len("default_") :]
        is_word = statement.verb in ("option", "variable") and name.lower() == "queue"
        value = quote(unquoted(value)) if is_word else value
    is_standard_or_added = is_standard(_ours(name)) or name.lower() == "requirements"
    expression = translate(value)
    if verb == "set" and not is_standard_or_added:
        # A macro has the value of the moment, and no pool could evaluate anyq's own attributes.
        names = reads(expression).names
        if ("$(" in value or any(each.startswith("anyq") for each in names)) and not is_about_nodes(expression):
            verb = "evaluate"
        elif "$(" in value and name.lower() in names:
            raise Unconvertible(f"{name} would be defined by itself")
    return _assigned(verb, name, expression)


def _ours(name: str) -> str:
    if name.lower() in _RENAMED:
        return _RENAMED[name.lower()]
    for pattern, cause in _WITHOUT_EFFECT.items():
        if re.fullmatch(pattern, name.lower()):
            raise Unconvertible(cause)
    return name


def _deletion(name: str) -> str:
    if name.lower() == "requirements":
        raise Unconvertible("a route keeps a job's requirements")
    return f"delete {_ours(name)}"


def _assigned(verb: str, theirs: str, expression: str) -> list[str]:
    name = _ours(theirs)
    if name.lower() == "requirements":
        if verb != "set":
            raise Unconvertible("a route can only add to a job's requirements")
        added = [each for each in split(expression) if not _OWN_REQUIREMENTS.fullmatch(each)]
        if any("requirements" in reads(each).names for each in added):
            raise Unconvertible("a route can only add to a job's requirements")
        return [f"set Requirements = {all_of(*added)}"] if added else []
    if is_about_nodes(expression) and (is_standard(name) or verb == "evaluate"):
        raise Unconvertible(f"{name} gets its value before a node is chosen")
    if theirs.lower() == "maxwalltime":
        expression = str(60 * int(expression)) if expression.isdecimal() else f"60 * ({expression})"
    if theirs.lower() == "accountinggroup":  # There it ends in the user's name, which a pool adds by itself.
        if not (found := _WITH_OWNER.fullmatch(expression)):
            raise Unconvertible("set AcctGroup to the group alone: the pool adds the user's name")
        group = found[1] + (found[2] or "")
        expression = group if re.fullmatch(r'"[^"]*"', group) else f"strcat({group})"
    return [f"{verb} {name} = {expression}"]
