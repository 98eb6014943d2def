"""The server's routes as methods."""

from __future__ import annotations

import json
import os
import time

from anyq.agent import dial
from anyq.client.http import Connection
from anyq.client.named import NamedServer, named_server
from anyq.errors import (
    AnyqError,
    ForbiddenError,
    InputError,
    NotFoundError,
    SignInError,
    TooManyRequestsError,
    UnavailableError,
)
from anyq.limits import MAX_JOBS_AT_ONCE, MAX_REQUEST_BYTES
from anyq.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Iterable, Iterator
    from typing import Any

    from anyq.spec import JobSpec, Overrides

    Json = dict[str, Any]

ANSWER_TIMEOUT_S = 300
LONGEST_WAIT_S = 60
MAX_TRIES = 8
PAGE_SIZE = 1000
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 30
RESTART_S = 60  # How long a command that is under way waits for a shared server to come back.
STANDBY_NOTICES_S = 1  # That the active server has been stopped.
FINAL_STATES = ("done", "failed", "cancelled")
_PLAIN = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"
_ERRORS = {
    error.http_status: error
    for error in (InputError, SignInError, ForbiddenError, NotFoundError, TooManyRequestsError, UnavailableError)
}


class NotRunning(UnavailableError):
    def __init__(
        self, message: str = "the server is stopped; jobs that are running go on, and any anyq command starts it again"
    ) -> None:
        super().__init__(message)


def connect(paths: Paths) -> Connection:
    """Raises OSError if no server is running, here or on another host that shares the state folder."""
    if paths.owning_host() not in (None, os.uname().nodename):
        from anyq.client.elsewhere import reach

        if connection := reach(paths):
            return connection
    return Connection(dial.at_home(os.path.join(paths.state, "server.sock")), is_deserted=paths.watch_owner())


def _pause(retry_after: bytes) -> None:
    """The spread keeps commands that were refused together from coming back together."""
    seconds = min(int(retry_after), LONGEST_PAUSE_S) if retry_after.isdigit() else 1
    time.sleep(seconds * (1 + os.urandom(1)[0] / 512))


def _quoted(text: str) -> str:
    """Importing `urllib.parse` would slow every submission."""
    return "".join(chr(byte) if byte in _PLAIN else f"%{byte:02X}" for byte in text.encode(errors="backslashreplace"))


def _encoded(path: str, body: object, query: dict[str, object]) -> tuple[str, bytes]:
    pairs = (
        f"{name}={_quoted(str(each))}"
        for name, value in query.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    )
    content = b"" if body is None else json.dumps(body).encode()
    if len(content) > MAX_REQUEST_BYTES:
        raise InputError(f"the job's description is larger than {MAX_REQUEST_BYTES // 2**20} MiB; split it")
    return f"{path}?{'&'.join(pairs)}", content


def _error(status: int, reply: bytes) -> AnyqError:
    try:
        message = json.loads(reply)["error"]
    except (ValueError, LookupError, TypeError):
        message = f"the answer, with HTTP status {status}, is not an anyq server's"
    return _ERRORS.get(status, AnyqError)(message)


def environment_for(verb: str) -> Json:
    """A part of an action's body. A job that runs again may need secret variables that the server no longer keeps."""
    return {"environment": dict(os.environ)} if verb in ("retry", "requeue", "release") else {}


class Client:
    def __init__(self, may_start: bool = True) -> None:
        self.paths = Paths()
        self._named = named_server(self.paths)
        self.is_named = self._named is not None  # It is not the personal server, and `paths` are not its own.
        self.is_remote = self._named is not None and self._named.is_remote
        self.may_start = may_start
        self._connection: Connection | None = None
        self.has_lost_an_answer = False  # An answer to the last request was lost, so it may have taken effect.
        self._was_connected = False
        self._asked: tuple[str, str, bytes] | None = None  # Its answer has not been read.

    def close(self) -> None:
        self._asked = None
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def afresh(self) -> Client:
        """What comes next is as a new command: it starts a server that has been stopped, and waits for none."""
        self._was_connected = False
        return self

    def open(self) -> Connection:
        """Connect now, which may start a server. Otherwise the first request does."""
        if self._connection is None:
            self._connection = self._connect()
            self._was_connected = True
        return self._connection

    def _reach(self, server: NamedServer) -> Connection:
        began_at, patience_s = time.monotonic(), RESTART_S * (self._was_connected and self.may_start)
        while True:
            try:
                return server.connect()
            except OSError as error:
                if time.monotonic() - began_at >= max(patience_s, server.patience_s):
                    problem = error.strerror or error
                    raise NotRunning(f"cannot reach the shared server at {server.address}: {problem}") from error
            time.sleep(0.5)

    def _connect(self) -> Connection:
        if self._named:
            return self._reach(self._named)
        try:
            return connect(self.paths)
        except PermissionError as error:
            raise AnyqError(f"{self.paths.state} belongs to another user; set ANYQ_HOME to your own folder") from error
        except OSError as error:
            if self._was_connected and self.may_start and self.paths.marked_instance():
                time.sleep(STANDBY_NOTICES_S)
            is_moving = os.path.exists(self.paths.residence)
            was_stopped = self._was_connected and not is_moving and not os.path.islink(self.paths.owner)
            if was_stopped or not self.may_start:
                raise NotRunning from error
        from anyq.client.start import start_server

        return start_server(self.paths)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        return self.request(method, *_encoded(path, body, query))

    def ask_ahead(self, method: str, path: str, body: object = None, **query: object) -> None:
        """The server works on it meanwhile. If our next `call` is not the same, the answer is dropped."""
        if self._connection is not None and self._asked is None:
            self._asked = (method, *_encoded(path, body, query))
            try:
                self._connection.ask(*self._asked, ANSWER_TIMEOUT_S, self._authorization())
            except (OSError, AnyqError):  # The call will meet it again.
                self.close()

    def _authorization(self) -> str | None:
        return self._named.authorization() if self._named else None

    def pages(self, path: str, **query: object) -> Iterator[Any]:
        """The items of a listing, over all its pages."""
        query = {"limit": PAGE_SIZE, **query}
        while (page := self.call("GET", path, **query))["next"] is not None:
            query["cursor"] = page["next"]
            self.ask_ahead("GET", path, **query)
            yield from page["items"]
        yield from page["items"]

    def summaries(self, jobs: Iterable[int], **query: object) -> Iterator[Json]:
        """Of those jobs that exist, newest first, in one request for each page."""
        numbers = sorted(set(jobs), reverse=True)
        for first in range(0, len(numbers), PAGE_SIZE):
            yield from self.pages("/jobs", ids=numbers[first : first + PAGE_SIZE], **query)

    def request(self, method: str, target: str, content: bytes = b"") -> Any:
        """`target` is encoded already. If the server finds us too quick, slow down."""
        self.has_lost_an_answer = False
        key = None if method == "GET" else os.urandom(12).hex()
        for tries_left in reversed(range(MAX_TRIES)):
            status, headers, reply = self._exchange(method, target, content, key)
            if status < 300:
                try:
                    return json.loads(reply)
                except ValueError:
                    pass
            error = _error(status, reply)
            if (status == TooManyRequestsError.http_status or b"retry-after" in headers) and tries_left:
                _pause(headers.get(b"retry-after", b""))
            elif not (status == SignInError.http_status and self._named and self._named.has_another_way(str(error))):
                break
        raise error

    def _exchange(
        self, method: str, target: str, content: bytes, key: str | None
    ) -> tuple[int, dict[bytes, bytes], bytes]:
        """Try again if the server goes away. A route that is not safe to repeat by itself knows a repeat by `key`."""
        if self._asked not in (None, (method, target, content)):
            self.close()
        for failures in range(MAX_TRIES):
            if failures > 1:  # A server that is stopping may take connections for a second, only to close them.
                time.sleep(FIRST_PAUSE_S * 2 ** (failures - 2))
            connection = self.open()
            is_asked, self._asked = self._asked is not None, None
            authorization = None if is_asked else self._authorization()
            try:
                if not is_asked:
                    connection.ask(method, target, content, ANSWER_TIMEOUT_S, authorization, key)
                answer = connection.answer()
            except TimeoutError:
                self.close()
                self.has_lost_an_answer = True
                raise UnavailableError(f"the server has not answered in {ANSWER_TIMEOUT_S} s") from None
            except OSError:
                self.close()
                self.has_lost_an_answer = True
            else:
                self._was_connected = True
                if answer[1].get(b"connection") == b"close":  # The server is short of descriptors, or is stopping.
                    self.close()
                return answer
        if self._named:
            raise UnavailableError(f"the shared server at {self._named.address} keeps closing the connection")
        raise UnavailableError(f"the server keeps going away; see {self.paths.log}")

    def stop_server(self, hand_over: bool = False) -> None:
        """Never repeated: a server that stops may not answer, and a repeat would stop the one that takes over."""
        connection = self.open()
        try:
            target = f"/server/stop?hand_over={hand_over}"
            status, _, reply = connection.request("POST", target, b"", ANSWER_TIMEOUT_S, self._authorization())
        except OSError:
            return
        finally:
            self.close()
        if status >= 300:
            raise _error(status, reply)

    def line(self, credentials: Json) -> socket.socket:
        """A connection of its own, which carries no HTTP. `credentials` are as for the server's door."""
        connection = self._connect().detach()
        connection.sendall(json.dumps(credentials).encode() + b"\n")
        return connection

    def submit(self, spec: JobSpec, wait_s: float | None = None) -> Json:
        """With `wait_s`, the receipt has the job's `status` too. A key of our own makes a lost answer harmless."""
        receipt: Json = self.call("POST", "/jobs", {"key": os.urandom(12).hex(), **spec}, wait_s=wait_s)
        return receipt

    def submit_each(self, spec: JobSpec, commands: list[list[str]]) -> list[tuple[range, Json]]:
        """A separate job for each command, which is as a spec's `argv`. For each request, its ids and its receipt."""
        receipts = []
        for start in range(0, len(commands), MAX_JOBS_AT_ONCE):
            key = f"{spec['key']}/{start}" if "key" in spec else os.urandom(12).hex()
            some = commands[start : start + MAX_JOBS_AT_ONCE]
            receipt = self.call("POST", "/job-batches", {"job": {**spec, "key": key}, "commands": some})
            receipts.append((range(receipt["id"], receipt["id"] + len(some)), receipt))
        return receipts

    def plan(self, spec: JobSpec) -> Json:
        plan: Json = self.call("POST", "/plans", spec)
        return plan

    def edit(self, job: int, changes: Overrides) -> Json:
        receipt: Json = self.call("PATCH", f"/jobs/{job}", changes)
        return receipt

    def act(self, verb: str, job: int, task: int | None = None, force: bool = False) -> Json:
        receipt: Json = self.call(
            "POST", f"/jobs/{job}/actions/{verb}", environment_for(verb) or None, task=task, force=force
        )
        return receipt

    def act_on_each(self, verb: str, targets: list[tuple[int, int | None]], force: bool) -> Iterator[Json | AnyqError]:
        """For each job or task, its receipt or why it was refused. For one alone, that is raised."""
        if len(targets) == 1:
            yield self.act(verb, *targets[0], force)
            return
        for start in range(0, len(targets), MAX_JOBS_AT_ONCE):
            some = [{"job": job, "task": task} for job, task in targets[start : start + MAX_JOBS_AT_ONCE]]
            order = {"verb": verb, "targets": some, "force": force} | environment_for(verb)
            for each in self.call("POST", "/job-actions", order):
                yield each["receipt"] or _ERRORS.get(each["status"], AnyqError)(each["error"])

    def status(self, job: int, task: int | None = None, wait_s: float = 0, until_change: bool = False) -> Json:
        """With `wait_s`, the answer comes when the job ends or that time is up."""
        status: Json = self.call(
            "GET", f"/jobs/{job}/status", task=task, wait_s=f"{wait_s:.3f}", until_change=until_change
        )
        return status

    def wait(self, job: int, task: int | None = None) -> Json:
        while (status := self.status(job, task, LONGEST_WAIT_S))["state"] not in FINAL_STATES:
            pass
        return status
