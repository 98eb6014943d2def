"""Reaching the server: by its socket on its own host, and otherwise over TLS."""

from __future__ import annotations

import json
import os
import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.agent.recipe import Json

CONNECT_TIMEOUT_S = 5


def at_home(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        folder = os.open(os.path.dirname(path), os.O_PATH)
        try:  # A socket's path may have 107 bytes at most, and the state folder's may have more.
            connection.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        finally:
            os.close(folder)
    except OSError:
        connection.close()
        raise
    return connection


def from_afar(invitation: Json, **purpose: object) -> socket.socket:
    """`invitation` has `addresses` to try, the `pin` of the server's certificate, `who` we are, and our `secret`."""
    import hashlib  # `anyq submit` uses this module, and seldom this function.
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The pin does instead.
    problems = []
    for host, port in invitation["addresses"]:
        try:
            connection = context.wrap_socket(socket.create_connection((host, port), CONNECT_TIMEOUT_S))
            if hashlib.sha256(connection.getpeercert(True) or b"").hexdigest() != invitation["pin"]:
                connection.close()
                raise OSError("it is another server")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            credentials = {"who": invitation["who"], "secret": invitation["secret"], **purpose}
            connection.sendall(json.dumps(credentials).encode() + b"\n")
            connection.settimeout(None)
        except OSError as error:
            problems.append(f"{host}:{port}: {error.strerror or error}")
        else:
            return connection
    raise ConnectionError("; ".join(problems) or "it has given no address")
