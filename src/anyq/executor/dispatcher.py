"""The thread that hands calls to workers and settles their futures. It never waits for the server."""

import contextlib
import itertools
import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from anyq.executor.calls import BrokenExecutorError, Call, WorkerLostError, remote_exception
from anyq.executor.wire import SETUP, Hello, Result, Setup, Wire
from anyq.executor.worker import GIVE_BACK_AFTER_S

WINDOW_S = 0.1  # A worker holds this much work, or else one call.
LEAST_COST_S = 0.00005
BYTES_PER_S = 2e7
BACKLOG_PER_WORKER_S = 0.5  # Waiting work that is worth another worker.
PURGE_EVERY_S = 0.05


class Bell:
    """Wakes a thread that polls."""

    def __init__(self) -> None:
        self._ear, self._mouth = socket.socketpair()
        self._is_rung = False

    def fileno(self) -> int:
        return self._ear.fileno()

    def ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            with contextlib.suppress(OSError):  # Its thread may have ended.
                self._mouth.send(b".")

    def reset(self) -> None:
        """Before the thread looks at what it was woken for."""
        os.read(self.fileno(), 4096)
        self._is_rung = False

    def close(self) -> None:
        self._mouth.close()
        self._ear.close()


class Hand:
    """A worker, as the executor knows it."""

    def __init__(self, hello: Hello) -> None:
        self.job, self.task, self.attempt = hello.job, hello.task, hello.attempt
        self.name = f"task {hello.job}.{hello.task} in pool {hello.pool}"
        self.wire: Wire | None = None
        self.is_ready = False
        self.held: dict[int, Call] = {}
        self.load_s = self.progress_at = 0.0


class Dispatcher:
    """Other threads use `add`, `shut`, `post` and `note_cancel`, and read the attributes that have no underscore."""

    def __init__(self, setup: Setup, retries: int, on_news: Callable[[], None]) -> None:
        self._setup, self._retries, self._on_news = setup, retries, on_news
        self.hands: dict[int, Hand] = {}  # By attempt, as are the next.
        self.ever_ready: set[int] = set()
        self.wanted = 0  # Workers that there is work for.
        self.is_finished = False  # It has no calls, and will get none.
        self.error: BrokenExecutorError | None = None
        self._bell, self._poller = Bell(), select.poll()
        self._incoming: deque[Call] = deque()
        self._errands: deque[Callable[[], None]] = deque()
        self._waiting: deque[Call] = deque()
        self._lines: dict[int, tuple[Wire, Hand | None]] = {}  # By descriptor.
        self._dismissed: set[int] = set()
        self._numbers = itertools.count(SETUP + 1)
        self._purge_at = math.inf
        self._is_shut = self._is_closed = self._is_dismissing = self._is_stopped = False
        self._door = threading.RLock()  # No call slips in after the last look. A finalizer may come in as it is held.

    def add(self, call: Call | None) -> None:
        """Raises if no more are taken, which is all that it does with None."""
        with self._door:
            if self.error:
                raise self.error
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if call:
                self._incoming.append(call)
        self._bell.ring()

    def shut(self, cancels: bool = False) -> None:
        with self._door:
            self._is_shut = True
        self.post(self._close, cancels)

    def post(self, method: Callable[..., None], *arguments: Any) -> None:
        """Have this thread call one of its methods."""
        self._errands.append(lambda: method(*arguments))
        self._bell.ring()

    def note_cancel(self) -> None:
        self._purge_at = min(self._purge_at, time.monotonic() + PURGE_EVERY_S)
        self._bell.ring()

    def run(self) -> None:
        self._poller.register(self._bell, select.POLLIN)
        while not self._is_stopped:
            try:
                self._turn()
            except BaseException as error:  # As from a future's callback. Nobody may be left waiting.
                self.break_down(f"it met an internal error: {error!r}", error)
        for wire, _ in list(self._lines.values()):
            self._hang_up(wire)
        self._bell.close()

    def _turn(self) -> None:
        has_timer = self._waiting or self._purge_at < math.inf
        for descriptor, _ in self._poller.poll(1000 * PURGE_EVERY_S if has_timer else None):
            if descriptor == self._bell.fileno():
                self._bell.reset()
            elif descriptor in self._lines:
                self._listen(*self._lines[descriptor])
        while self._errands:
            self._errands.popleft()()
        self._admit()
        if time.monotonic() >= self._purge_at:
            self._purge_at = math.inf
            self._waiting = deque(call for call in self._waiting if not call.cancelled() or call.begin())
        self._deal()
        self._take_stock()

    def _admit(self) -> None:
        self._waiting.extend(self._incoming.popleft() for _ in range(len(self._incoming)))
        while self.error and self._waiting:
            self._waiting.popleft().fail(self.error)

    def _take_stock(self) -> None:
        busy = sum(bool(hand.held) for hand in self.hands.values())
        pace_s = self._waiting[0].pace.seconds if self._waiting else None
        share = 1 if pace_s is None else min(1, max(pace_s, LEAST_COST_S) / BACKLOG_PER_WORKER_S)
        before, self.wanted = self.wanted, busy + math.ceil(len(self._waiting) * share)
        was_finished, self.is_finished = self.is_finished, self._is_closed and not self.wanted
        if self.wanted > max(before, len(self.hands)) or self.is_finished != was_finished:
            self._on_news()

    def _deal(self) -> None:
        if not self._waiting:
            return
        now = time.monotonic()
        hands = [
            hand
            for hand in self.hands.values()
            if hand.wire and hand.is_ready and (not hand.held or now < hand.progress_at + GIVE_BACK_AFTER_S)
        ]
        for place, hand in enumerate(sorted(hands, key=lambda hand: hand.load_s)):
            if not hand.held:
                hand.progress_at = now
            if (calls := self._take_for(hand, math.ceil(len(self._waiting) / (len(hands) - place)))) and hand.wire:
                self._send(hand.wire, "calls", [(call.number, call.function, call.arguments) for call in calls])

    def _take_for(self, hand: Hand, most: int) -> list[Call]:
        calls: list[Call] = []
        while self._waiting and len(calls) < most:
            call = self._waiting[0]
            pace_s = WINDOW_S if call.pace.seconds is None or call.is_suspect else call.pace.seconds
            call.cost_s = LEAST_COST_S + pace_s + len(call.arguments) / BYTES_PER_S
            if hand.held and hand.load_s + call.cost_s > WINDOW_S:
                break
            if self._waiting.popleft().begin():
                call.number = next(self._numbers)
                hand.held[call.number] = call
                hand.load_s += call.cost_s
                calls.append(call)
        return calls

    def _send(self, wire: Wire, *message: object) -> None:
        try:
            wire.send(*message)
            self._poller.modify(wire.socket, wire.events())
        except OSError:
            self._hang_up(wire)

    def _listen(self, wire: Wire, hand: Hand | None) -> None:
        try:
            messages = wire.receive()
            for verb, *content in messages:
                if verb == "hello":
                    hand = self._greet(wire, Hello(*content))
                elif hand is None or hand.wire is not wire:
                    pass
                elif verb == "results":
                    self._send(wire, "received")
                    self._settle(hand, content[0])
                elif verb == "returned":
                    self._take_back(hand, content[0])
                    hand.progress_at = -math.inf
                    for call in itertools.islice(hand.held.values(), 1):
                        call.pace.seconds = max(call.pace.seconds or 0, GIVE_BACK_AFTER_S)
                else:
                    self.dismiss(hand)
            if wire.socket.fileno() in self._lines:
                wire.flush()
                self._poller.modify(wire.socket, wire.events())
        except OSError:
            self._hang_up(wire)

    def _greet(self, wire: Wire, hello: Hello) -> Hand | None:
        if self._is_dismissing or hello.attempt in self._dismissed:
            self.ever_ready.add(hello.attempt)
            self._send(wire, "leave")
            return None
        hand = self.hands.setdefault(hello.attempt, Hand(hello))
        if hand.wire:
            self._hang_up(hand.wire)
        hand.wire, hand.is_ready, self._lines[wire.socket.fileno()] = wire, hello.is_ready, (wire, hand)
        self._take_back(hand, sorted(hand.held.keys() - hello.held))
        if hello.is_ready:
            self.ever_ready.add(hand.attempt)
        else:
            self._send(wire, "setup", *self._setup)
        return hand

    def _settle(self, hand: Hand, results: list[Result]) -> None:
        hand.progress_at = time.monotonic()
        for number, pickled, story, seconds in results:
            if call := self._release(hand, number):
                call.pace.note(seconds)
                call.settle(pickled, story, hand.name)
            elif number == SETUP and story is None:
                hand.is_ready = True
                self.ever_ready.add(hand.attempt)
            elif number == SETUP and story:
                cause = remote_exception(pickled, story, hand.name)
                self.break_down(f"the initializer of its workers failed: {cause!r}", cause)

    def _release(self, hand: Hand, number: int) -> Call | None:
        if call := hand.held.pop(number, None):
            hand.load_s = hand.load_s - call.cost_s if hand.held else 0
        return call

    def _take_back(self, hand: Hand, numbers: list[int]) -> None:
        self._waiting.extendleft(filter(None, [self._release(hand, number) for number in reversed(numbers)]))

    def _hang_up(self, wire: Wire) -> None:
        """Its worker keeps its calls: it may call again, and if it has died, the server will say how."""
        if line := self._lines.pop(wire.socket.fileno(), None):
            self._poller.unregister(wire.socket)
            wire.socket.close()
            if line[1] and line[1].wire is wire:
                line[1].wire = None
            self._on_news()

    def take_line(self, connection: socket.socket) -> None:
        wire = Wire(connection)
        self._lines[connection.fileno()] = (wire, None)
        self._poller.register(connection, select.POLLIN)
        self._listen(wire, None)  # TLS may hold its first words already.

    def dismiss(self, hand: Hand, cause_of_death: str | None = None) -> None:
        """Its calls go to others. A death counts against the call that it had, if that was the only one."""
        self.hands.pop(hand.attempt, None)
        self._dismissed.add(hand.attempt)
        for call in list(hand.held.values()) if cause_of_death else ():
            call.is_suspect, call.deaths = True, call.deaths + (len(hand.held) == 1)
            if call.deaths > self._retries:
                self._release(hand, call.number)
                times = f", as had {call.deaths - 1} before it" * (call.deaths > 1)
                call.fail(WorkerLostError(f"its worker, {hand.name}, died during the call{times}: {cause_of_death}"))
        self._take_back(hand, list(hand.held))
        wire, hand.wire = hand.wire, None
        if wire:
            self._send(wire, "leave")
        self._on_news()

    def dismiss_all(self) -> None:
        self._is_dismissing = True
        for hand in list(self.hands.values()):
            self.dismiss(hand)

    def _close(self, cancels: bool) -> None:
        self._is_closed = True
        self._admit()
        for call in list(self._waiting) if cancels else ():
            call.cancel()

    def break_down(self, problem: str, cause: BaseException | None = None) -> None:
        error = BrokenExecutorError(f"the executor is broken: {problem}")
        error.__cause__ = cause
        with self._door:
            self.error = self.error or error
        self.dismiss_all()
        self._admit()
        self._on_news()

    def stop(self) -> None:
        self._is_stopped = True
