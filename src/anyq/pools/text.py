"""Putting users' text into job files, whose syntax has no way to quote some of it."""

import re
import shlex

from anyq.pools.adapter import JobRefused, NativeRequest

_MAX_LABEL_CHARS = 200


def launcher(job: NativeRequest) -> str:
    """Shell code that becomes `job.argv`: one line of printable ASCII, with nothing that a batch system expands."""
    code = f"cd {shlex.quote(job.folder)} && exec {shlex.join(job.argv)} >>{shlex.quote(job.log)} 2>&1"
    if "\0" in code:
        raise JobRefused("a command or a path cannot hold a NUL character")
    if not re.search(r"[^ -~]|[$\\]", code):
        return code
    return f"""eval "`printf '{octal(code, keep=r"[A-Za-z0-9 _./:=,+@&>-]")}'`\""""


def octal(text: str, keep: str) -> str:
    """`text` as UTF-8, with an octal escape for each byte that the pattern `keep` does not match."""
    return "".join(c if re.fullmatch(keep, c) else f"\\{ord(c):03o}" for c in _bytes_as_characters(text))


def _bytes_as_characters(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


def is_plain_path(path: str) -> bool:
    """Whether every batch system takes `path` literally. If not, `launcher` alone deals with it."""
    return re.fullmatch(r"[\w/.+=@-]+", path, re.ASCII) is not None


def told_folder(start: str) -> str:
    """NativeJob.folder for a job that starts in `start`. Ours start in / where `launcher` alone knows their folder."""
    return start if start.startswith("/") and start != "/" else ""


def label(name: str) -> str:
    """A job's name as a pool's listings can show it: on one line, and not too long."""
    return "".join(c if c.isprintable() else " " for c in name[:_MAX_LABEL_CHARS]).strip() or "anyq"


def is_tag(text: str, prefix: str) -> bool:
    return text.startswith(prefix) and re.fullmatch(r"[\w-]+", text) is not None


def one_line(text: str, what: str) -> str:
    if not text.replace("\t", " ").isprintable():
        raise JobRefused(f"{what} cannot hold a line break or another control character: {text!r:.100}")
    return text
