"""A worker. Its main thread runs one call after another, and a second talks to the executor."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import pickle
import queue
import select
import socket
import sys
import threading
import time
import traceback
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from anyq.agent.dial import at_home, from_afar
from anyq.executor.wire import SETUP, Hello, Order, Refused, Result, Setup, Wire, await_answer

FIRST_PATIENCE_S, PATIENCE_S = 60, 300  # Without a server, before and after the first contact.
RETRY_S = 0.25
REPORT_EVERY_S = 0.02
GIVE_BACK_AFTER_S = 0.2  # When a call takes this long, those behind it go to other workers.
_NEVER = float("inf")
_CONSTANT = (types.FunctionType, types.ModuleType, type, str, bytes, int, float, tuple, frozenset, type(None))


class _Unpickler(pickle.Unpickler):
    """Each copy of a function of __main__ has globals of its own. This finds them, however deep the function is."""

    def __init__(self, pickled: bytes, on_globals: Callable[[dict[str, Any]], object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._on_globals = on_globals

    def find_class(self, module: str, name: str) -> Any:
        found, on_globals = super().find_class(module, name), self._on_globals

        def set_state(function: types.FunctionType, state: object) -> None:
            found(function, state)
            if function.__globals__.get("__name__") == "__main__":
                on_globals(function.__globals__)

        return set_state if module.startswith("cloudpickle") and name == "_function_setstate" else found


class Runner:
    """Turns pickled calls into pickled results."""

    def __init__(self) -> None:
        self._dumps: Callable[[object], bytes] = pickle.dumps
        self._last: tuple[bytes, Any] = (b"", None)
        self._main_globals: dict[str, Any] = {}

    def prepare(self, setup: Setup) -> None:
        if setup.folder:
            with contextlib.suppress(OSError):  # Otherwise it stays in its scratch folder.
                os.chdir(setup.folder)
        theirs = setup.path if sys.executable == setup.python else setup.own_path
        sys.path[:] = dict.fromkeys([*filter(os.path.exists, theirs), os.getcwd(), *sys.path[1:]])
        self._dumps = _cloudpickle(setup).dumps
        if setup.initializer:
            self._initialize(*setup.initializer)

    def _initialize(self, pickled_function: bytes, pickled_arguments: bytes) -> None:
        """From now on, the globals that it has set, or may have changed in place, are this worker's own."""
        copies: list[dict[str, Any]] = []
        function = _Unpickler(pickled_function, copies.append).load()
        arguments, _ = pickle.loads(pickled_arguments)
        before = [dict(each) for each in copies]
        function(*arguments)
        self._main_globals = {
            name: value
            for old, new in zip(before, copies, strict=True)
            for name, value in new.items()
            if not name.startswith("__") and (old.get(name, self) is not value or not isinstance(value, _CONSTANT))
        }

    def _load(self, pickled: bytes) -> Any:
        if not self._main_globals:
            return pickle.loads(pickled)
        return _Unpickler(pickled, lambda copy: copy.update(self._main_globals)).load()

    def call(self, pickled_function: bytes, pickled_arguments: bytes) -> object:
        if pickled_function is self._last[0]:
            function = self._last[1]
        else:
            function = self._load(pickled_function)
            if isinstance(function, types.FunctionType) and not function.__closure__:  # Others carry state.
                self._last = (pickled_function, function)
        arguments, keywords = self._load(pickled_arguments)
        return function(*arguments, **keywords)

    def attempt(self, number: int, action: Callable[..., object], *arguments: object) -> Result:
        started_at = time.monotonic()
        try:
            return number, self._dumps(action(*arguments)), None, time.monotonic() - started_at
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            story = "".join(traceback.format_exception(type(error), error, frames))
            try:
                pickled = self._dumps(error)
            except Exception:
                pickled = b""
            return number, pickled, story, time.monotonic() - started_at


def _cloudpickle(setup: Setup) -> Any:
    """Pickles are good only for the version that made them."""
    with contextlib.suppress(ImportError):
        if (installed := importlib.import_module("cloudpickle")).__version__ == setup.version:
            return installed
    modules = {name: types.ModuleType(name) for name in setup.cloudpickle}
    modules["cloudpickle"].__path__, modules["cloudpickle"].__package__ = [], "cloudpickle"
    sys.modules.update(modules)
    for name, source in setup.cloudpickle.items():
        exec(compile(source, name, "exec"), vars(modules[name]))
    return modules["cloudpickle"]


class Worker:
    def __init__(self, credentials: dict[str, str]) -> None:
        self._credentials, self._way_home = credentials, os.environ.pop("ANYQ_WAY_HOME")
        job, task, attempt = (os.environ[f"ANYQ_{name}"] for name in ("JOB_ID", "TASK_ID", "ATTEMPT"))
        self._identity = (int(job), int(task), int(attempt.rpartition("-")[2]), os.environ["ANYQ_POOL"])
        self._setups: queue.SimpleQueue[Setup] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._results: deque[Result] = deque()
        self._unconfirmed: deque[list[Result]] = deque()  # A connection that is lost may have swallowed them.
        self._held: set[int] = set()
        self._busy_since = _NEVER
        self._is_ready = self._is_leaving = False
        self._bell, self._clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> int:
        talker = threading.Thread(target=self._keep_in_touch, daemon=True)
        talker.start()
        born_at, runner, setup = time.monotonic(), Runner(), self._setups.get()
        self._busy_since = born_at
        prepared = runner.attempt(SETUP, runner.prepare, setup)
        self._is_ready = prepared[2] is None
        self._deliver(prepared)
        with contextlib.suppress(queue.Empty):
            while self._is_ready and (order := self._orders.get(timeout=setup.idle_s)):
                self._busy_since = time.monotonic()
                self._deliver(runner.attempt(order[0], runner.call, order[1], order[2]))
                if time.monotonic() > born_at + setup.life_s:
                    break
        self._is_leaving = True
        self._ring()
        talker.join()
        return int(not self._is_ready)

    def _deliver(self, result: Result) -> None:
        self._busy_since = _NEVER
        self._results.append(result)
        if self._orders.empty():
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._clapper, b".")

    def _keep_in_touch(self) -> None:
        give_up_at = time.monotonic() + FIRST_PATIENCE_S
        while True:
            try:
                with await_answer(self._dial()) as connection:
                    try:
                        return self._talk(Wire(connection))
                    finally:
                        give_up_at = time.monotonic() + PATIENCE_S
            except Refused as refusal:
                _quit(f"the server refused this worker: {refusal}")
            except OSError as error:
                if time.monotonic() > give_up_at:
                    _quit(f"cannot reach the server: {error}")
                if self._is_leaving and not (self._results or self._unconfirmed):
                    return None
            time.sleep(RETRY_S)

    def _dial(self) -> socket.socket:
        way = self._way_home
        if way.endswith(".sock"):
            connection = at_home(way)
            connection.sendall(json.dumps(self._credentials).encode() + b"\n")
            return connection
        if not way:
            raise Refused("its agent is of an older release")
        if way.startswith("/"):
            os.listdir(os.path.dirname(way))  # NFS may remember that a file was absent until its folder is read.
            with open(way) as file:
                way = file.read()
        return from_afar({**self._credentials, "addresses": json.loads(way)})

    def _talk(self, wire: Wire) -> None:
        """Until the executor has let us go."""
        sent = [result[0] for results in self._unconfirmed for result in results]
        wire.send("hello", *Hello(*self._identity, self._is_ready, [*self._held, *sent]))
        for results in self._unconfirmed:
            wire.send("results", results)
        poller, has_said_goodbye = select.poll(), False
        poller.register(self._bell, select.POLLIN)
        while True:
            is_leaving, has_orders = self._is_leaving, not self._orders.empty()  # Before we look at the results.
            self._report(wire)
            if is_leaving and not has_said_goodbye:
                wire.send("goodbye")
                has_said_goodbye = True
            poller.register(wire.socket, wire.events())
            if self._bell in dict(poller.poll(1000 * REPORT_EVERY_S if has_orders else None)):
                os.read(self._bell, 4096)
            wire.flush()
            for verb, *content in wire.receive():
                if verb == "calls":
                    for order in content[0]:
                        self._held.add(order[0])
                        self._orders.put(order)
                elif verb == "received":
                    self._unconfirmed.popleft()
                elif verb == "setup":
                    self._setups.put(Setup(*content))
                elif self._is_leaving or (self._is_ready and not self._held):
                    self._orders.put(None)
                    return
                else:
                    _quit("")

    def _report(self, wire: Wire) -> None:
        if results := [self._results.popleft() for _ in range(len(self._results))]:
            self._held.difference_update(result[0] for result in results)
            self._unconfirmed.append(results)
            wire.send("results", results)
        returned = []
        with contextlib.suppress(queue.Empty):
            while time.monotonic() > self._busy_since + GIVE_BACK_AFTER_S and (order := self._orders.get_nowait()):
                returned.append(order[0])
        if returned:
            self._held.difference_update(returned)
            wire.send("returned", returned)


def _quit(problem: str) -> NoReturn:
    """At once, though a call may be running."""
    if problem:
        print(f"anyq worker: {problem}", file=sys.stderr, flush=True)
    os._exit(int(bool(problem)))
