"""A server that is not the user's own: which one, and how to reach it on this host."""

from __future__ import annotations

import os

from anyq.agent import dial
from anyq.client.http import Connection
from anyq.errors import InputError
from anyq.paths import SHARED_SOCKET, Paths


class NamedServer:
    """Behind a Unix socket, where the kernel says who we are."""

    is_remote = False
    patience_s = 0  # How long a new command waits for it, in case a standby is taking over.

    def __init__(self, address: str) -> None:
        self.address = address

    def connect(self) -> Connection:
        return Connection(dial.at_home(self.address))

    def authorization(self) -> str | None:
        """For one request."""
        if not os.environ.get("ANYQ_TOKEN"):
            return None
        from anyq.client.bearer import header

        return header(os.environ["ANYQ_TOKEN"], "ANYQ_TOKEN")

    def has_another_way(self, refusal: str) -> bool:
        """After the server has refused the last `authorization`."""
        return False


def named_server(paths: Paths) -> NamedServer | None:
    """None means the personal server."""
    name = os.environ.get("ANYQ_SERVER")
    if not name:
        is_personal = os.environ.get("ANYQ_HOME") or os.path.exists(paths.config)
        return None if is_personal or not os.path.exists(SHARED_SOCKET) else NamedServer(SHARED_SOCKET)
    if name.lower().startswith("https://"):
        from anyq.client.remote import RemoteServer

        return RemoteServer(name, paths)
    if os.path.isabs(path := name.removeprefix("unix:")):
        return NamedServer(path)
    why = "plain HTTP would show your credentials to the network; " * name.lower().startswith("http://")
    raise InputError(f"ANYQ_SERVER is {name!r}: {why}write https://HOST[:PORT], or the absolute path of a socket")
