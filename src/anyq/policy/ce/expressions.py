"""Expressions about a job in an HTCondor-CE, as expressions about a job in anyq."""

import re
from collections.abc import Mapping

from anyq.adtext import quote
from anyq.formats.expressions import fault, tokens
from anyq.policy.ce.settings import Unconvertible

# What the CE leaves undefined, anyq has as "" or 0. So each has its stand-in, and a test of whether it is there.
_STAND_INS = {
    "x509userproxyvoname": ("AnyqOrganisation", 'AnyqOrganisation != ""'),
    "queue": ("AnyqQueue", 'AnyqQueue != ""'),
    "batchqueue": ("AnyqQueue", 'AnyqQueue != ""'),
    "batch_queue": ("AnyqQueue", 'AnyqQueue != ""'),
    "authtokengroups": ('join(",", AnyqMemberships)', "size(AnyqMemberships) > 0"),
    "requestgpus": ("RequestGPUs", "RequestGPUs > 0"),
    "wantwholenode": ("true", "RequestWholeNode"),
    "batchruntime": ("MaxRuntime", None),
    "dockerimage": ("ContainerImage", None),
}
# The CE vouches for these. In anyq they would be undefined, or whatever the user sets.
_UNVERIFIED = re.compile(
    r"x509\w*|authtoken\w*|scitokens?\w*|auth\w*identity|user|osuser|acctgroupuser|accountinggroup|cmd|args|arguments"
    r"|env|environment|iwd|clusterid|procid|globaljobid|qdate|jobstatus|jobprio|enteredcurrentstatus|numjobstarts"
    r"|route(d\w*|name)|gridresource|condorversion|condorplatform|remote(wallclocktime|host)|anyq\w*"
)
_EQUALS = ("==", "=?=", "is")
_COMPARISONS = (*_EQUALS, "!=", "=!=", "isnt")
_TELLING_UNDEFINED = {"!", "?", "?:", "true", "false", "undefined", "ifthenelse", "isundefined", "isboolean"}
_JOB_MACRO = re.compile(r"\$\((?i:my)\.(\w+)(?::([^()]*))?\)")


def unquoted(text: str) -> str:
    return text.strip().removeprefix('"').removesuffix('"')


def rewritten(words: list[str]) -> str:
    """Tokens as text."""
    text, previous = "", "("
    for word in words:
        is_call = word in ("(", "[") and previous.isidentifier() and previous.lower() not in _COMPARISONS
        is_close = previous in ("(", "{", ".", "!", "$") or word in (")", "}", ",", ".")
        text, previous = text + " " * (not is_call and not is_close) + word, word
    return text


def translated(text: str, organisations: Mapping[str, str], route: Mapping[str, str] | None = None) -> str:
    """With `route`, the attributes of an old route that is MY, while TARGET is the job."""
    words = _words(text)
    if route is not None:
        words = _in_the_job(words, route)
    plain = [word.lower() for word in words]
    is_positive = _TELLING_UNDEFINED.isdisjoint(plain)
    for index in reversed(range(len(words))):
        before, (following, value) = plain[max(0, index - 2) : index], [*plain[index + 1 : index + 3], "", ""][:2]
        name = plain[index].strip("'").removeprefix("orig_")
        if following == "(" and name in ("eval", "usermap"):
            raise Unconvertible(f"anyq cannot tell what {words[index]}() would read")
        if following == "(" or (before[-1:] == ["."] and before != ["my", "."]):
            continue
        is_named = following in _COMPARISONS and value.startswith('"') and value != '""'
        if name == "authtokenissuer":
            name = "x509userproxyvoname"
            if not is_named:
                raise Unconvertible(f"{words[index]} can only be compared with one issuer's address")
            if (issuer := unquoted(words[index + 2])) not in organisations:
                raise Unconvertible(f"anyq goes by an issuer's organisation; give --organisation {issuer}=NAME")
            words[index + 2] = quote(organisations[issuer])
        if name in _STAND_INS:
            ours, test = _STAND_INS[name]
            is_same = is_named and (following not in ("==", "!=") or (following == "==" and is_positive))
            words[index] = ours if test is None or is_same else f"({test} ? {ours} : undefined)"
            if before == ["my", "."]:
                words[index - 2 : index] = ["", ""]
        elif _UNVERIFIED.fullmatch(name):
            raise Unconvertible(f"anyq has no {words[index]} that it can vouch for")
    return rewritten([word for word in words if word])


def is_about_nodes(text: str) -> bool:
    return any(word.lower() == "target" for _, word in tokens(text))


def _words(text: str) -> list[str]:
    def joined(found: re.Match[str]) -> str:
        if not _JOB_MACRO.search(found[0]):
            return found[0]
        return "strcat(" + _JOB_MACRO.sub(lambda each: f'", MY.{each[1]} ?: {quote(each[2] or "")}, "', found[0]) + ")"

    text = re.sub(r'"(?:[^"\\]|\\.)*"', joined, text)
    text = _JOB_MACRO.sub(lambda each: f"(MY.{each[1]} ?: {each[2]})" if each[2] else f"MY.{each[1]}", text)
    if macro := re.search(r"\$[\w$]*\([^)]*\)", text):
        raise Unconvertible(f"{macro[0]} has no value here")
    if cause := fault(text):
        raise Unconvertible(cause)
    return [word for _, word in tokens(text)]


def _in_the_job(words: list[str], route: Mapping[str, str]) -> list[str]:
    found, index = list[str](), 0
    while index < len(words):
        is_scoped = words[index].lower() in ("my", "target") and words[index + 1 : index + 2] == ["."]
        scope, index = (words[index].lower(), index + 2) if is_scoped else ("", index)
        word, is_call = words[index], words[index + 1 : index + 2] == ["("]
        if scope != "target" and word.lower() in route and not is_call:
            others = {name: text for name, text in route.items() if name != word.lower()}
            meant = _in_the_job(_words(route[word.lower()]), others)
            found += meant if len(meant) == 1 else ["(", *meant, ")"]
        elif scope == "my":
            raise Unconvertible(f"MY is the route here, and it has no {word}")
        else:
            found.append(word)
        index += 1
    return found
