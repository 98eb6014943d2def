"""Lets a browser use the server with this user's rights, through a port on the loopback address.

Other users and other sites can reach that port, so each request needs a key, which a link that works once gives to the
page. It travels in a header: a cookie would go to every other port of this host as well.
"""

import contextlib
import hmac
import json
import re
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anyq import page
from anyq.client.api import Client
from anyq.errors import AnyqError, ForbiddenError, InputError, NotFoundError, SignInError

ADDRESS = "127.0.0.1"
LINK_LIFE_S = 600
IDLE_S = 60
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")  # Any port, since SSH may forward another.
_QUERY = r"(\?[\w%&=+*.~-]*)?"
_PASSED_ON = {  # What the page needs. Nothing here submits a job or makes a token.
    "GET": re.compile(rf"/(server|leases|page/\w+|jobs(/[0-9]+(/\w+)*)?){_QUERY}", re.ASCII),
    "POST": re.compile(rf"/jobs/[0-9]+/actions/(cancel|hold|release){_QUERY}", re.ASCII),
}


class Gateway(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int, files: dict[str, str]) -> None:
        try:
            super().__init__((ADDRESS, port), _Visit)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {port}: {getattr(error, 'strerror', error)}") from error
        self.files = files
        self.was_entered = threading.Event()
        self._key = secrets.token_urlsafe(32)
        self._codes: dict[str, float] = {}

    def new_link(self) -> str:
        self._codes[code := secrets.token_urlsafe(18)] = time.time() + LINK_LIFE_S
        return f"http://{ADDRESS}:{self.server_port}/#code={code}"

    def redeem(self, code: str) -> str:
        if self._codes.pop(code, 0) < time.time():
            raise SignInError("that link has been used, or has expired")
        self.was_entered.set()
        return self._key

    def check_key(self, key: str) -> None:
        if not hmac.compare_digest(key.encode(), self._key.encode()):
            raise SignInError("this browser has not been let in")


class _Visit(BaseHTTPRequestHandler):
    """One connection of a browser, with its own connection to the server."""

    server: Gateway
    protocol_version = "HTTP/1.1"
    timeout = IDLE_S
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.closing(Client(may_start=False)) as self._client, contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        try:
            self._check_origin()
            name = page.INDEX if self.path == "/" else self.path.removeprefix("/static/")
            if self.command == "GET" and name in self.server.files:
                self._send(200, page.media_type(name), self.server.files[name])
            else:
                self._send(200, "application/json", json.dumps(self._answer()))
        except AnyqError as error:
            self._send(error.http_status, "application/json", json.dumps({"error": str(error)}))

    do_POST = do_GET

    def _check_origin(self) -> None:
        host = self.headers.get("Host", "")
        if self.headers.get("Content-Length", "0") != "0" or "Transfer-Encoding" in self.headers:
            self.close_connection = True
            raise InputError("no request here has a body")
        if not _HOST.fullmatch(host) or self.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise ForbiddenError("only the page that `anyq web` has opened may ask")

    def _answer(self) -> object:
        proof = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if (self.command, self.path) == ("POST", "/key"):
            return self.server.redeem(proof)
        self.server.check_key(proof)
        if not _PASSED_ON[self.command].fullmatch(self.path):
            raise NotFoundError("`anyq web` passes on only what the page needs")
        try:
            return self._client.request(self.command, self.path)
        except SignInError as error:  # The browser's key is still good, and the remedy is in the terminal.
            raise AnyqError(f"the server refuses the credential of `anyq web`: {error}") from error

    def _send(self, status: int, media_type: str, text: str) -> None:
        content = text.encode()
        self.send_response_only(status)
        own = {"Content-Type": f"{media_type}; charset=utf-8", "Content-Length": str(len(content))}
        for name, value in (page.HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
