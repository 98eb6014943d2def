"""This host's accounts. A directory service may be slow, so answers are kept for a while."""

import asyncio
import contextlib
import grp
import os
import pwd
import time
from typing import NamedTuple

KEPT_S = 30
NOBODY = 65534


class Account(NamedTuple):
    name: str
    uid: int
    home: str
    groups: tuple[str, ...]


_known: dict[int | str, tuple[float, Account]] = {}


def _look_up(who: int | str) -> Account | None:
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        _known.pop(who, None)
        return None
    groups = set()
    for gid in os.getgrouplist(entry.pw_name, entry.pw_gid):
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    account = Account(entry.pw_name, entry.pw_uid, entry.pw_dir, tuple(sorted(groups)))
    _known[who] = _known[entry.pw_name] = (time.monotonic(), account)
    return account


async def fresh(who: int | str) -> Account | None:
    if who in _known and time.monotonic() < _known[who][0] + KEPT_S:
        return _known[who][1]
    return await afresh(who)


async def afresh(who: int | str) -> Account | None:
    return await asyncio.to_thread(_look_up, who)


def last_known(name: str) -> Account | None:
    return _known[name][1] if name in _known else _look_up(name)


def folder_of(name: str, kind: str, instance: str) -> str:
    """Where a shared server keeps something for a user."""
    account = last_known(name)
    return os.path.join(account.home if account else "/nonexistent", ".anyq", f"{kind}-{instance}")


def may_own_jobs(account: Account, min_uid: int) -> bool:
    return account.uid >= min_uid and account.uid not in (os.geteuid(), NOBODY)
