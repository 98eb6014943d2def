"""Keeps a command that is interrupted from leaving a job behind whose id nobody has seen."""

from __future__ import annotations

import os
import sys

from anyq.client.handing import hand_in
from anyq.errors import UnavailableError
from anyq.exiting import Interrupted

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any

    from anyq.client.api import Client
    from anyq.spec import JobSpec

    Json = dict[str, Any]
else:
    import _signal as signal  # `signal` itself makes enums, which would slow every submission.

NOTICE_S = 1
PATIENCE_S = 30


class _Signals:
    """While it is entered, SIGINT, SIGTERM and SIGHUP raise Interrupted, unless they are deferred or were ignored."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._purpose: str | None = None  # Of what is being done while they are deferred.
        self._pending: int | None = None
        self._has_said_why = False

    def __enter__(self) -> _Signals:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, self._receive)
        self._handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._remind)
        return self

    def __exit__(self, *_: object) -> None:
        signal.alarm(0)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def defer(self, purpose: str) -> None:
        """Until `resume`, a second Ctrl-C, or PATIENCE_S after a signal."""
        self._purpose = purpose
        self._pending = None
        self._has_said_why = False

    def resume(self) -> None:
        signal.alarm(0)
        self._purpose = None
        if self._pending is not None:
            self._interrupt(self._pending)

    def _receive(self, number: int, _: object) -> None:
        """One cause may send several signals, so another counts only after the notice."""
        if self._purpose is None or (self._has_said_why and number == signal.SIGINT):
            self._interrupt(number)
        elif self._pending is None:
            self._pending = number
            signal.alarm(NOTICE_S)

    def _interrupt(self, number: int) -> None:
        self.defer("to finish")  # The next signal must not cut short what is done about this one.
        raise Interrupted(number)

    def _remind(self, *_: object) -> None:
        if self._pending is None:
            return
        if self._has_said_why:
            self._interrupt(self._pending)
        self._has_said_why = True
        _say_if_possible(f"waiting for the server {self._purpose}; Ctrl-C stops waiting")
        signal.alarm(PATIENCE_S)


def _say_if_possible(line: str) -> None:
    """The terminal or pipe may have gone. It is not buffered, since a signal handler may have interrupted a print."""
    try:  # noqa: SIM105 - Importing contextlib would slow every submission.
        os.write(2, f"anyq: {line}\n".encode(errors="backslashreplace"))
    except OSError:
        pass


def submit(
    client: Client, spec: JobSpec, announce: Callable[[Json], None], follow: Callable[[Json], int] | None = None
) -> int:
    """Submit a job that outlives the command. No signal comes between that and `announce`, which prints its id."""
    with _Signals() as signals:
        receipt = _hand_in(client, spec, signals)
        try:
            announce(receipt)
            sys.stdout.flush()
            signals.resume()
            return follow(receipt) if follow else 0
        except BaseException:
            _say_goes_on(receipt["id"])
            raise


def run(client: Client, spec: JobSpec, follow: Callable[[Json], int]) -> int:
    """Submit a job that is cancelled if the command is interrupted, or its output is closed."""
    with _Signals() as signals:
        receipt = _hand_in(client, spec, signals)
        try:
            signals.resume()
            return follow(receipt)
        except (Interrupted, BrokenPipeError):
            signals.defer(f"to cancel job {receipt['id']}")
            _cancel(client, receipt["id"])
            raise
        except BaseException:
            _say_goes_on(receipt["id"])
            raise


def create(client: Client, path: str, wishes: Json, announce: Callable[[Json], None]) -> None:
    """The same as `submit`, for what is not a job."""
    with _Signals() as signals:
        client.open()
        signals.defer("to confirm the request")
        announce(client.call("POST", path, wishes))
        sys.stdout.flush()
        signals.resume()


def _hand_in(client: Client, spec: JobSpec, signals: _Signals) -> Json:
    """It returns with the signals deferred."""
    client.open()  # This may take long, and nothing is submitted yet.
    signals.defer("to confirm the submission")
    try:
        return hand_in(client, spec)
    except (Interrupted, UnavailableError) as error:
        if isinstance(error, Interrupted) or client.has_lost_an_answer:
            _say_if_possible("the job may have been submitted; `anyq jobs` shows whether it was")
        raise


def _cancel(client: Client, job: int) -> None:
    client.close()  # It may be owed an answer.
    try:
        if client.afresh().act("cancel", job)["tasks"]:
            _say_if_possible(f"job {job} is cancelled")
    except BaseException:
        _say_if_possible(f"job {job} may not be cancelled; `anyq cancel {job}` does that")
        raise


def _say_goes_on(job: int) -> None:
    _say_if_possible(f"job {job} was submitted, and is not cancelled; see `anyq show {job}`")
