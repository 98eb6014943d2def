"""The server's routes as methods."""

from __future__ import annotations

import json
import os

from anyq.agent import dial
from anyq.client.http import Connection
from anyq.errors import AnyqError, InputError, NotFoundError, UnavailableError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.spec import JobSpec, Overrides

    Json = dict[str, Any]

ANSWER_TIMEOUT_S = 300
LONGEST_WAIT_S = 60
MAX_TRIES = 8
FINAL_STATES = ("done", "failed", "cancelled")
_ERRORS = {error.http_status: error for error in (InputError, NotFoundError, UnavailableError)}


class NotRunning(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the server is stopped; jobs that are running go on, and any anyq command starts it again")


def connect(paths: Paths) -> Connection:
    """Raises OSError if no server is running, here or on another host that shares the state folder."""
    if paths.owning_host() not in (None, os.uname().nodename):
        from anyq.client.elsewhere import reach

        if connection := reach(paths):
            return connection
    return Connection(dial.at_home(os.path.join(paths.state, "server.sock")))


class Client:
    def __init__(self, may_start: bool = True) -> None:
        if os.environ.get("ANYQ_SERVER"):
            raise InputError("ANYQ_SERVER is set, but this release has personal servers only; unset it")
        self.paths = Paths()
        self._may_start = may_start
        self._connection: Connection | None = None
        self._was_connected = False

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> Connection:
        try:
            return connect(self.paths)
        except PermissionError as error:
            raise AnyqError(f"{self.paths.state} belongs to another user; set ANYQ_HOME to your own folder") from error
        except OSError as error:
            is_moving = os.path.exists(self.paths.residence)
            was_stopped = self._was_connected and not is_moving and not os.path.islink(self.paths.owner)
            if was_stopped or not self._may_start:
                raise NotRunning from error
        from anyq.client.start import start_server

        return start_server(self.paths)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Try again if the server goes away, since every route is safe to repeat."""
        target = (
            path
            + "?"
            + "&".join(
                f"{name}={each}"
                for name, value in query.items()
                for each in (value if isinstance(value, list) else [value])
                if each is not None
            )
        )
        content = b"" if body is None else json.dumps(body).encode()
        if len(content) > MAX_REQUEST_BYTES:
            raise InputError(f"the job's description is larger than {MAX_REQUEST_BYTES // 2**20} MiB; split it")
        for _ in range(MAX_TRIES):
            self._connection = self._connection or self._connect()
            self._was_connected = True
            try:
                status, reply = self._connection.request(method, target, content, ANSWER_TIMEOUT_S)
            except TimeoutError:
                self.close()
                raise UnavailableError(f"the server has not answered in {ANSWER_TIMEOUT_S} s") from None
            except OSError:
                self.close()
                continue
            if status >= 400:
                raise _ERRORS.get(status, AnyqError)(json.loads(reply)["error"])
            return json.loads(reply)
        raise UnavailableError(f"the server keeps going away; see {self.paths.log}")

    def submit(self, spec: JobSpec, wait_s: float | None = None) -> Json:
        """With `wait_s`, the receipt has the job's `status` too. A key of our own makes a lost answer harmless."""
        receipt: Json = self.call("POST", "/jobs", {"key": os.urandom(12).hex(), **spec}, wait_s=wait_s)
        return receipt

    def plan(self, spec: JobSpec) -> Json:
        plan: Json = self.call("POST", "/plans", spec)
        return plan

    def edit(self, job: int, changes: Overrides) -> Json:
        receipt: Json = self.call("PATCH", f"/jobs/{job}", changes)
        return receipt

    def act(self, verb: str, job: int, task: int | None = None, force: bool = False) -> Json:
        receipt: Json = self.call("POST", f"/jobs/{job}/actions/{verb}", task=task, force=force)
        return receipt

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
