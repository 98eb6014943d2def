"""Keeps a store in PostgreSQL to one active server, and lets others stand by.

The active server counts a row up. Whoever has seen it stand still for SILENT_S takes it, and then a new epoch. Each
goes by its own clock, and the holder stops acting before that time is up, unless it has counted again.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from anyq.agent import processes
from anyq.errors import InputError
from anyq.paths import BEAT_S, DEAD_S, OUTAGE_S, Paths
from anyq.server import ownership
from anyq.server.engine import log
from anyq.store.backend import REMEDY, DatabaseAway, backend_at
from anyq.store.duty import DutyRow

COUNT_EVERY_S, TRUSTED_S, SILENT_S = 0.5, 3, 4
LOOK_EVERY_S = 0.2
STUCK_S = 2 * OUTAGE_S  # A server whose event loop stands still for so long gives way.
_BEATS_TO_SETTLE = 10  # By then the holder has left its marks in the state folder.


class Duty:
    def __init__(self, paths: Paths, url: str) -> None:
        self.paths, self.row = paths, DutyRow(backend_at(url))
        self.host = os.uname().nodename
        self._machine = f"{self.host} {processes.boot_id()} {os.readlink('/proc/self/ns/pid')}"
        self._name = json.dumps([self._machine, os.getpid(), processes.uptime_s()])
        self._lock = ownership.lock_host(paths, fcntl.LOCK_SH)
        self._counting = threading.Lock()
        self._counted_at, self._is_lost = 0.0, False
        self._on_knock: Callable[[], object] = lambda: None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pings_unanswered = 0
        self._on_loss: Callable[[], object] = lambda: None
        if os.path.exists(paths.database):
            raise InputError(f"server.store is set, but the jobs are in {paths.database}; run `anyq server move-store`")

    def take(self, stands_by: bool = False, by_force: bool = False, checks_folder: bool = True) -> None:
        """Unless it `stands_by`, raises AlreadyRunning or DatabaseAway rather than wait."""
        problem = None
        while True:
            try:
                self._watch(stands_by, by_force, checks_folder and not by_force)
                break
            except DatabaseAway as error:
                if not stands_by:
                    raise
                if str(error) != problem:
                    log.warning("%s", problem := str(error))
                time.sleep(COUNT_EVERY_S)
        ownership.proclaim(self.paths)

    def _watch(self, stands_by: bool, by_force: bool, checks_folder: bool) -> None:
        seen, still_since, beats = ("", -1), 0.0, 0
        while True:
            asked_at = ownership.now()
            holder, beat = found = self.row.read()
            still_since += ownership.now() - asked_at  # While the database hangs, the holder cannot count either.
            if found != seen:
                beats = beats + 1 if holder == seen[0] else 0
                seen, still_since = found, ownership.now()
                if holder and beats == 1:
                    if not stands_by:
                        raise ownership.AlreadyRunning
                    log.info("standing by for the server on %s", json.loads(holder)[0].split()[0])
                    self.row.stand_by(self.host)
                if checks_folder and beats and beats % _BEATS_TO_SETTLE == 0:
                    self._check_folder(is_in_use=True)
            if by_force or self._is_vacant(holder) or ownership.now() - still_since > SILENT_S:
                if checks_folder:
                    self._check_folder(is_in_use=False)
                self._counted_at = ownership.now()
                if self.row.pass_on(holder, self._name, None if by_force else beat):
                    self.row.stand_by(None)
                    return
            time.sleep(LOOK_EVERY_S)

    def _is_vacant(self, holder: str) -> bool:
        if holder in ("", self._name):
            return True
        machine, pid, born_by_s = json.loads(holder)
        return machine == self._machine and not processes.is_alive(pid, born_by_s)

    def _check_folder(self, is_in_use: bool) -> None:
        """With another folder, a server would find no gate closed, and run forwarded jobs again."""
        instance, marked, state = self.row.instance(), self.paths.marked_instance(), self.paths.state
        if instance is None and marked is not None:
            raise InputError(
                f"server.store: the database {self.row.backend.name} is empty, but {state} belongs to a store in "
                f"PostgreSQL. Correct the setting, or {REMEDY}"
            )
        if instance != marked or (is_in_use and self.paths.last_beat()[1] > DEAD_S):
            raise InputError(
                f"the store in {self.row.backend.name} is served from another state folder than {state}; "
                "every server of a store must share one folder, not a copy of it"
            )

    def is_held(self) -> bool:
        """It costs nothing unless a beat is late. While the database is away, it waits."""
        return self._count() if ownership.now() - self._counted_at > TRUSTED_S else not self._is_lost

    def _count(self) -> bool:
        with self._counting:
            deadline, was_away = ownership.now() + OUTAGE_S, False
            while not self._is_lost:
                began_at = ownership.now()
                try:
                    if self.row.pass_on(self._name, self._name):
                        self._counted_at = began_at
                        if was_away:
                            log.info("the database is back")
                        return True
                    self.give_up("another server has taken over")
                except DatabaseAway as error:
                    if began_at > deadline:
                        self.give_up(str(error))
                    elif not was_away:
                        log.warning("%s", error)
                    was_away = True
                    time.sleep(LOOK_EVERY_S)
            return False

    def give_up(self, reason: str) -> None:
        self._is_lost = True
        log.error("%s", reason)
        self._on_loss()

    def attend(self, loop: asyncio.AbstractEventLoop, on_knock: Callable[[], object]) -> None:
        self._loop, self._on_knock = loop, on_knock
        self._fall_silent_unless_held(loop)

    def _fall_silent_unless_held(self, loop: asyncio.AbstractEventLoop) -> None:
        """This blocks the loop, on purpose: callers leave only a server that answers nothing, not even TLS."""
        if self.is_held():
            loop.call_later(COUNT_EVERY_S, self._fall_silent_unless_held, loop)

    def _ping(self) -> None:
        def answer() -> None:
            self._pings_unanswered = 0

        if self._loop and not self._loop.is_closed():
            self._pings_unanswered += 1
            if self._pings_unanswered * COUNT_EVERY_S > STUCK_S:
                self.give_up(f"this server has answered nothing for {STUCK_S} s, and gives way")
            self._loop.call_soon_threadsafe(answer)

    def keep_beating(self, on_loss: Callable[[], object]) -> None:
        """The state folder is touched by the same thread, so a host that has lost it gives way too."""
        self._on_loss = on_loss

        def beat() -> None:
            touched_at = ownership.now()
            while not self._is_lost:
                time.sleep(COUNT_EVERY_S)
                try:
                    self._ping()
                    if self._count() and ownership.now() - touched_at > BEAT_S:
                        touched_at = ownership.now()
                        Path(self.paths.heartbeat).touch()
                        with contextlib.suppress(FileNotFoundError):
                            os.unlink(self.paths.knock)
                            self._on_knock()
                except Exception as error:  # Such as a full disk.
                    log.warning("cannot show that this server is alive: %s", getattr(error, "orig", error))
                    time.sleep(BEAT_S)

        threading.Thread(target=beat, daemon=True).start()

    def release(self) -> None:
        """A standby need not wait, then."""
        with self._counting:
            if not self._is_lost:
                self._is_lost = True
                with contextlib.suppress(DatabaseAway):
                    if self.row.pass_on(self._name, self._name):
                        Path(self.paths.owner).unlink(missing_ok=True)
                        self.row.pass_on(self._name, "")
            self.row.close()
        os.close(self._lock)
