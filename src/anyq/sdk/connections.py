"""Connections that any thread may borrow."""

import contextlib
import os
from collections.abc import Iterator

from anyq.client.api import Client
from anyq.errors import AnyqError, UnavailableError

_CHOICE_OF_SERVER = ("ANYQ_SERVER", "ANYQ_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "HOME")

_idle: dict[tuple[str | None, ...], list[Client]] = {}
os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def borrowed() -> Iterator[Client]:
    """To the server that a command would reach now. One that is interrupted may owe an answer, and is dropped."""
    idle = _idle.setdefault(tuple(map(os.environ.get, _CHOICE_OF_SERVER)), [])
    try:
        client = idle.pop().afresh()
    except IndexError:
        client = Client()
    try:
        yield client
    except BaseException as error:
        if isinstance(error, UnavailableError) or not isinstance(error, AnyqError):
            client.close()
        raise
    finally:
        idle.append(client)
