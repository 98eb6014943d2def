"""Whose task an agent may run, and becoming that user."""

from __future__ import annotations

import functools
import grp
import os
import pwd
import re
import stat
import time

from anyq.agent import processes

USERS_GROUP = "anyq-users"
_REMEMBERED_S = 30
_HARMLESS_VARIABLE = re.compile(
    r"PATH|LANG|LC_\w+|TZ|TMPDIR|LD_LIBRARY_PATH|CONTAINERS_\w*CONF|DOCKER_HOST|APPTAINER_(BIND|BINDPATH|CONFIG_FILE)"
    r"|\w+_(proxy|PROXY)"
)


class Refusal(Exception):
    pass


def switch_for(user: str | None, is_shared: bool, node: str) -> str | None:
    """The account to switch to, or None if the task runs as the agent does."""
    own = os.geteuid()
    if not is_shared and (own != 0 or user in (None, "root")):
        return None
    uid = _uid_of(user or "", int(time.monotonic() / _REMEMBERED_S))
    if uid is None:
        raise Refusal(f"{node} has no account named {user}")
    if uid == 0 and is_shared:
        raise Refusal("a shared server's jobs never run as root")
    if is_shared and own == 0 and not _is_ordinary(user or "", int(time.monotonic() / _REMEMBERED_S)):
        raise Refusal(f"{user} is a system account on {node}, or is not in its group {USERS_GROUP}")
    if own not in (0, uid):
        raise Refusal(f"the agent on {node} runs only the jobs of the user who started it, not those of {user}")
    return None if uid == own else user


@functools.lru_cache(1024)
def _uid_of(user: str, _period: int) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


@functools.lru_cache(1024)
def _is_ordinary(user: str, _period: int) -> bool:
    """The node decides this, so that even its server cannot have a service's account."""
    account = pwd.getpwnam(user)
    try:
        return grp.getgrnam(USERS_GROUP).gr_gid in os.getgrouplist(user, account.pw_gid)
    except KeyError:
        return account.pw_uid >= 1000 and not 60_000 <= account.pw_uid < 2**16  # Distributions keep those.


def harmless_environment() -> dict[str, str]:
    """Of the agent's. An address with "@" may have a password in it."""
    kept = {name: value for name, value in os.environ.items() if _HARMLESS_VARIABLE.fullmatch(name)}
    return {name: value for name, value in kept.items() if "@" not in value or "PATH" in name}


def become(user: str) -> None:
    """For good. The user can then signal this process, but neither read its memory nor reach its descriptors."""
    account, kept = pwd.getpwnam(user), harmless_environment()
    os.chdir("/")
    os.initgroups(user, account.pw_gid)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, 0)  # The saved id keeps him out until the next line does.
    processes.forbid_inspection()
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)
    os.environ.clear()
    os.environ.update(kept, HOME=account.pw_dir, USER=user, LOGNAME=user, SHELL=account.pw_shell or "/bin/sh")


def provide_folder(path: str, user: str) -> None:
    """Its parent is open to everybody, so one that is there already may be a trap."""
    account = pwd.getpwnam(user)
    try:
        os.mkdir(path, 0o700)
        os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)
    except FileExistsError:
        found = os.lstat(path)
        if found.st_uid != account.pw_uid or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(0, f"it is not a folder of {user}'s", path) from None
