"""Both syntaxes of a route, read into the same statements."""

import re

from msgspec import Struct

from anyq.errors import InputError
from anyq.formats.expressions import tokens
from anyq.policy.ce.expressions import rewritten, unquoted
from anyq.policy.ce.settings import Branches, Setting, Settings, Unconvertible, assignment, lines_of, with_earlier

_OLD_VERBS = {"copy_": "copy", "delete_": "delete", "set_": "set", "eval_set_": "evaluate"}  # In their order.
_NEW_VERBS = {"set": "set", "default": "default", "evalset": "evaluate", "copy": "copy", "rename": "rename"}
_NEW_VERBS |= {"delete": "delete"}
_COMMANDS = ("requirements", "universe", "name")
Ad = dict[str, tuple[str, str]]  # By name in lower case: the name, and its expression.


class Statement(Struct):
    written: str
    verb: str  # That of an edit, or "rename", "option", "variable" or "unknown".
    name: str
    value: str = ""  # For a copy, the new name.
    obstacle: str | None = None  # What is known to keep it from being converted.


class Route(Struct):
    name: str
    statements: list[Statement]
    is_old: bool = False


def old_ads(settings: Settings, setting: Setting | None) -> list[Ad]:
    """The ClassAds in brackets that a setting lists."""
    if setting is None:
        return []
    where = f"{setting.where}: {setting.name}"
    try:
        text = settings.expanded(setting.value, {"job_router_defaults_generated": ""})
    except Unconvertible as error:
        raise InputError(f"{where}: {error}; name the file that has it too") from error
    ads, words, depth = list[Ad](), list[str](), 0
    for _, word in tokens(text):
        if not depth:
            if word != "[":
                raise InputError(f"{where}: {word!r:.50} is outside the [ ] of any route")
            ads.append({})
        elif depth > 1 or word not in (";", "]"):
            words.append(word)
        elif words:
            if len(words) < 3 or words[1] != "=":
                raise InputError(f"{where}: {' '.join(words)!r:.100} is not like name = value")
            if "=" in words[2:] and "[" not in words:
                raise InputError(f"{where}: a ';' is missing in {' '.join(words)!r:.100}")
            ads[-1][words[0].lower()], words = (words[0], rewritten(words[2:])), []
        depth += {"[": 1, "]": -1}.get(word, 0)
    if depth:
        raise InputError(f"{where}: a '[' is not closed")
    return ads


def old_route(ad: Ad) -> Route:
    statements = []
    for key, (name, value) in ad.items():
        prefix = next((each for each in _OLD_VERBS if key.startswith(each)), "")
        verb = _OLD_VERBS.get(prefix, "option")
        meant = {"copy": unquoted(value), "delete": ""}.get(verb, value)
        statements.append(Statement(f"{name} = {value}", verb, name[len(prefix) :], meant))
    statements.sort(key=lambda each: ["option", *_OLD_VERBS.values()].index(each.verb))
    return Route(unquoted((ad.get("name") or ad.get("gridresource") or ("", "unnamed"))[1]), statements, True)


def new_route(settings: Settings, name: str, setting: Setting) -> Route:
    """Its variables are options, unless its other lines use them."""
    local, statements = dict[str, str](), list[Statement]()
    branches, used = Branches(settings, local), set(re.findall(r"(?:\$\w*\(|defined\s+)(\w+)", setting.value.lower()))
    for line in _whole_lines(setting.value):
        try:
            if branches.follow(line) or not (branches.is_taken or branches.is_unknown):
                continue
        except Unconvertible:
            continue  # Each line under it is named.
        statement = _statement(line)
        key = statement.name.lower()
        if branches.is_unknown:
            statement.obstacle = "it is under an `if` that cannot be decided here"
        if statement.verb == "option" and key == "requirements" and (macro := re.search(r"\$\w*\(.*?\)", line)):
            statement.obstacle = f"HTCondor does not expand {macro[0]} in a requirement, so this matches no job"
        if statement.verb == "option":
            statement.value = with_earlier(key, statement.value, local.get(key))
            local[key] = f"$UNKNOWN({key})" if statement.obstacle else statement.value
            if key in used and not statement.obstacle:
                statement.verb = "variable"
        try:
            statement.name, statement.value = (
                settings.expanded(each, local) for each in (statement.name, statement.value)
            )
        except Unconvertible as error:
            statement.obstacle = statement.obstacle or str(error)
        statements.append(statement)
    if branches.is_open:
        raise InputError(f"{setting.where}: {setting.name}: an `if` has no `endif`")
    return Route(name, statements)


def _whole_lines(text: str) -> list[str]:
    """Sites break long expressions after an operator or a comma, as HTCondor-CE's manual does."""
    lines: list[str] = []
    for _, line in lines_of(text):
        if lines and (lines[-1].endswith((",", "&&", "||", "(")) or line.startswith(("&&", "||", ")"))):
            lines[-1] += f" {line}"
        else:
            lines.append(line)
    return lines


def _statement(line: str) -> Statement:
    if found := assignment(line):
        return Statement(line, "option", *found)
    word, rest = [*line.split(None, 1), ""][:2]
    if command := re.fullmatch(rf"(?i)({'|'.join(_COMMANDS)})\b\s*(.*)", line):
        return Statement(line, "option", command[1], command[2])
    if not (parts := re.fullmatch(r"([^\s=]+)\s*=?\s*(.*)", rest)) or word.lower() not in (*_NEW_VERBS, "evalmacro"):
        return Statement(line, "unknown", word, obstacle="anyq does not know this statement")
    if word.lower() == "evalmacro":
        return Statement(line, "option", parts[1], obstacle="anyq's routes have no variables")
    return Statement(line, _NEW_VERBS[word.lower()], parts[1], parts[2])
