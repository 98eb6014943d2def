"""Which of a job's variables are secrets, and how they are taken out of its description."""

import re
import string
from collections.abc import Iterator

from anyq.spec import Command, JobSpec, Part

# Each of these is matched against a name in upper case, in which "_" stands for any separator.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|SSHPASS|(API|ACCESS|PRIVATE|SECRET)_?KEYS?)(?![A-Z])"
    r"|(?<![A-Z])(PASS|JWT)(?![A-Z])|_(PWD|PW)$"
)
_DOUBTFUL_NAME = re.compile(
    r"(?<![A-Z])(KEYS?|AUTH|AUTHORIZATION|CREDENTIALS?|CREDS|COOKIES?|PAT|WEBHOOK)(?![A-Z])|^(BW|OP)_SESSION"
)
_NAME_OF_A_SETTING = re.compile(
    r"_(FILE|FILENAME|PATH|DIR|SOCK|SOCKET|ENDPOINT|HOST|TYPE|NAME|METHOD|CMD|COMMAND|PROVIDER|EXPIRATION)$"
    r"|(?<!WEBHOOK)_UR[LI]$|PUBLIC_KEY|^GPG_KEY$"
)
_SHORTEST_DOUBTFUL_CHARS = 12
_SWITCH = re.compile(r"\d{0,3}|true|false|yes|no|on|off", re.IGNORECASE)
# A key in base64 may begin with a slash too, but has no dot.
_PATH = re.compile(r"~?/[^.]*\..*|(~|/home|/root|/etc|/run|/var|/tmp|/opt|/usr)/.*", re.DOTALL)
_SECRET_VALUE = re.compile(
    r"://[^\s/:@]{0,256}+:[^\s/@]{1,4096}+@"  # A URL with a password.
    r"|(?i:password|passwd|token|secret|api_?key|accountkey|accesskey|;pwd|[?&]sig|signature)\"?(=|\": ?\")[^\s$\"';&]"
    r"|PRIVATE KEY( BLOCK)?-----"
    r"|\b(Bearer [\w.~+/-]{16}|eyJ[\w-]{8,4096}+\.eyJ|A[KS]IA[A-Z0-9]{16}\b)"
    r"|\b(gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_(?=[A-Za-z]{30})|sk-(?=[\w-]{32})|pypi-AgE)[\w-]{20}"
)
_LONGEST_VARIABLE_CHARS = 2**17  # Linux starts no process with a longer one.

# Most submissions repeat the variables of earlier ones, and need not be searched again.
_known_plain: set[tuple[str, str]] = set()
_MAX_KNOWN = 2000
_LONGEST_KNOWN_CHARS = 8192


def is_secret(name: str, value: str) -> bool:
    if (name, value) in _known_plain:
        return False
    if _is_secret(name, value[:_LONGEST_VARIABLE_CHARS]):
        return True
    if len(_known_plain) >= _MAX_KNOWN:
        _known_plain.clear()
    if len(name) + len(value) <= _LONGEST_KNOWN_CHARS:
        _known_plain.add((name, value))
    return False


def _is_secret(name: str, value: str) -> bool:
    if name.startswith("BASH_FUNC_") or _SWITCH.fullmatch(value):
        return False
    if _SECRET_VALUE.search(value):
        return True
    words = re.sub(r"[^A-Z0-9]", "_", name.upper())
    if _NAME_OF_A_SETTING.search(words):
        return False
    if _SECRET_NAME.search(words):
        return True
    return bool(_DOUBTFUL_NAME.search(words)) and len(value) >= _SHORTEST_DOUBTFUL_CHARS and not _PATH.fullmatch(value)


def split(variables: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The plain variables, and the secret ones."""
    secrets = {name: value for name, value in variables.items() if is_secret(name, value)}
    if not secrets:
        return variables, secrets
    return {name: value for name, value in variables.items() if name not in secrets}, secrets


def take_out(spec: JobSpec) -> dict[str, str]:
    """Remove the secrets from a valid spec, leave their names in it, and return them."""
    _move_stated_secrets(spec)
    spec["environment"], secrets = split(spec.get("environment", {}))
    spec.pop("secret_variables", None)
    if secrets:
        spec["secret_variables"] = sorted(secrets)
    return secrets


def kept_back(spec: JobSpec) -> list[str]:
    """The secrets that tasks in a remote pool do not get."""
    named = set(spec.get("named_variables", ()))
    return [name for name in spec.get("secret_variables", ()) if name not in named]


def _move_stated_secrets(spec: JobSpec) -> None:
    """From its commands to the job's environment, as for `environment = "TOKEN=$ENV(TOKEN)"` in a submit file."""
    stated = _stated_secrets(spec)
    if not stated:
        return
    environment = spec.get("environment", {})
    for part in spec["parts"]:
        own = {name for command in _commands(part) for name in command.get("env", {}) if name in stated}
        if "inherits" in part or not own.issuperset(stated):
            part["inherits"] = sorted(own.union(part.get("inherits", environment)))
    for part in spec["parts"]:
        for command in _commands(part):
            if "env" in command:
                command["env"] = {name: value for name, value in command["env"].items() if name not in stated}
    spec["environment"] = environment | stated
    spec["named_variables"] = sorted({*spec.get("named_variables", ()), *stated})


def _stated_secrets(spec: JobSpec) -> dict[str, str]:
    """Those with one value for the whole job. One that differs between tasks is a parameter, like an argument."""
    templates: dict[str, str] = {}
    varying = set()
    for part in spec.get("parts", ()):
        for command in _commands(part):
            for name, template in command.get("env", {}).items():
                if templates.setdefault(name, template) != template:
                    varying.add(name)
    found = {}
    for name, template in templates.items():
        if name in varying or not is_secret(name, template):
            continue
        if any(field is not None for _, field, _, _ in string.Formatter().parse(template)):
            continue
        value = template.format()
        if spec.get("environment", {}).get(name, value) == value or not _is_inherited(spec, name):
            found[name] = value
    return found


def _is_inherited(spec: JobSpec, name: str) -> bool:
    """Whether any task takes the variable from the job's environment, rather than from its own command."""
    for part in spec["parts"]:
        default = part["command"].get("env", {})
        is_stated_by_all = all(name in command.get("env", default) for command in _commands(part))
        if not is_stated_by_all and name in part.get("inherits", [name]):
            return True
    return False


def _commands(part: Part) -> Iterator[Command]:
    yield part["command"]
    yield from part.get("variants", ())
