"""The server process."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from functools import partial
from typing import Any

import uvloop
from sqlalchemy.exc import DBAPIError

from anyq import config as configuration
from anyq.config import Config
from anyq.errors import AnyqError, InputError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.paths import Paths, short_path
from anyq.server import api, listeners, opening, usher
from anyq.server.disk import Disk, is_lack_of_room
from anyq.server.duty import Duty
from anyq.server.engine import Engine, log
from anyq.server.loops import forever
from anyq.server.ownership import Ownership
from anyq.server.site import Site
from anyq.server.standby import standing_by
from anyq.server.store_record import Recorder
from anyq.server.thread_pool import ThreadPool
from anyq.store.backend import cause_of

CANCEL_AGAIN_S = 0.5
WATCH_EVERY_S = 1
WITHDRAW_PILOTS_S = 15

GC_THRESHOLDS = (3000, 3, 1000)  # With larger young generations, their collection would hold requests up.


def run(take_over: bool, stands_by: bool = False) -> None:
    """Serve until stopped. Raises AnyqError if the server cannot start. Only with PostgreSQL can it stand by."""
    paths = Paths()
    paths.create()
    os.chdir("/")
    for name in ("PWD", "OLDPWD"):  # Every shell that inherits these looks at them, and their mount may hang one day.
        os.environ.pop(name, None)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    config = configuration.read(paths.config)
    disk = Disk(paths)
    try:
        _run(paths, config, disk, take_over, stands_by)
    except OSError as error:
        if not is_lack_of_room(error):
            raise
        raise AnyqError(f"the server cannot start, since {disk.message}") from error


def _run(paths: Paths, config: Config, disk: Disk, take_over: bool, stands_by: bool) -> None:
    try:
        with standing_by(paths) if stands_by and config.server.store else contextlib.nullcontext() as public:
            owner = _take_duty(paths, config, take_over, stands_by) if config.server.store else _own(paths, take_over)
    except DBAPIError as error:
        raise AnyqError(f"cannot use the database: {cause_of(error)}") from error
    try:
        store = opening.open_store(paths, config.server.store, disk, owner.is_held)
        try:
            engine = Engine(paths, store, owner.is_held)
            engine.retention_clock = opening.retention_clock(paths, store)
            if isinstance(owner, Duty):
                engine.on_deposed = owner.give_up
            uvloop.run(_serve(engine, owner, public))
        finally:
            if not owner.is_held():
                log.error("another server has taken over")
                _vanish()
            opening.close_store(store, disk)
    finally:
        owner.release()


def _vanish() -> None:
    """Even closing a store, a socket or a pool's connection could undo what the next server has done."""
    os._exit(1)


def _own(paths: Paths, take_over: bool) -> Ownership:
    owner = Ownership(paths, take_over)
    if paths.marked_instance() is not None:
        owner.release()
        raise InputError(f"server.store: {paths.state} belongs to a store in PostgreSQL, so the setting must stay")
    return owner


def _take_duty(paths: Paths, config: Config, take_over: bool, stands_by: bool) -> Duty:
    duty = Duty(paths, config.server.store or "")
    duty.take(stands_by, by_force=take_over)
    duty.keep_beating(_vanish)
    return duty


async def _serve(engine: Engine, owner: Ownership | Duty, public: socket.socket | None) -> None:
    site, loop = Site(engine), asyncio.get_running_loop()
    loop.set_default_executor(ThreadPool(None, "asyncio", ready=3))
    loop.set_exception_handler(_unless_a_caller_has_gone)
    knocked = partial(loop.call_soon_threadsafe, site.knocked)
    if isinstance(owner, Duty):
        owner.attend(loop, knocked)
    else:
        owner.keep_beating(knocked, lambda: loop.call_soon_threadsafe(engine.stopping.set))
    folder = os.open(engine.paths.state, os.O_PATH)
    own, for_agents = _bind(engine, "server.sock", folder), _bind(engine, "agents.sock", folder)
    recorder = Recorder(engine.paths, engine.store, engine.retention_clock)
    recorder.save()
    try:
        await site.start()
        site.door.name = site.config.server.name
        site.door.roles[usher.ROLE] = partial(usher.receive, site.door)
        if site.door.name:
            await site.door.open()
        servers = listeners.servers(api.create(engine, site), site.door.greet, own, site.config.server, public)
        agents = await asyncio.start_unix_server(
            lambda *stream: site.agents.serve(None, stream), sock=for_agents, limit=MAX_REQUEST_BYTES
        )
        engine.disk.make_spares()
        engine.is_disk_full()
        site.loops.append(forever("the state folder", partial(_watch_state_folder, engine, recorder)))
        cycles = asyncio.create_task(engine.run())
        cycles.add_done_callback(lambda _: engine.stopping.set())
        serving = asyncio.gather(*(each.serve(each.sockets) for each in servers))
        loop.add_signal_handler(signal.SIGHUP, lambda: engine.in_background(_reload(site)))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, engine.stopping.set)
        sys.setswitchinterval(0.0005)  # Or a busy thread would keep the loop waiting for 5 ms after each system call.
        gc.freeze()
        gc.set_threshold(*GC_THRESHOLDS)
        log.info(
            "serving %s as process %d, with the pools %s", engine.paths.state, os.getpid(), ", ".join(site.config.pools)
        )
        await engine.stopping.wait()
        engine.release_watchers()
        for each in servers:
            each.should_exit = True
        await serving
        agents.close()
        if cycles.done():
            cycles.result()
        else:
            with contextlib.suppress(AnyqError):
                await _withdraw_pilots(engine, site)
            with contextlib.suppress(AnyqError):
                await engine.durable()
            cycles.cancel()
    finally:
        await site.stop()
        await end_other_tasks()
    if engine.is_owner():
        with contextlib.suppress(AnyqError):
            await engine.between_commits(partial(recorder.save, is_last=True))
    log.info("stopped")


async def _withdraw_pilots(engine: Engine, site: Site) -> None:
    """Those that wait in a queue would start with no server to work for."""
    standbys = await engine.reader.look_up(engine.store.standbys)
    if standbys or engine.has_successor or not engine.is_owner():
        return
    withdrawals = {asyncio.create_task(driver.withdraw_pilots()): name for name, driver in site.drivers.items()}
    if withdrawals:
        await asyncio.wait(withdrawals, timeout=WITHDRAW_PILOTS_S)
    for task, pool in withdrawals.items():
        if not task.done() or task.exception():
            cause = task.exception() if task.done() else "it does not answer"
            log.warning("pool %s may keep pilots in its queue: %s", pool, cause)


def _bind(engine: Engine, name: str, folder: int) -> socket.socket:
    """It refuses callers until somebody listens on it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
    bound = socket.socket(socket.AF_UNIX)
    engine.disk.create(partial(bound.bind, short_path(folder, name)))
    return bound


async def _watch_state_folder(engine: Engine, recorder: Recorder) -> None:
    def look() -> None:
        has_news = recorder.is_due
        if has_news and engine.is_owner():
            recorder.save()
        engine.is_disk_full(thoroughly=has_news)

    await asyncio.sleep(WATCH_EVERY_S)
    await engine.between_commits(look)


async def end_other_tasks() -> None:
    """A task may miss a cancellation, as in Python 3.11's `wait_for`. The process would stay, and keep the store."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for each in others:
            each.cancel()
        await asyncio.wait(others, timeout=CANCEL_AGAIN_S)


def _unless_a_caller_has_gone(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop's TLS may write to a connection that has just closed, and calls that fatal. It is only a hang-up."""
    is_hang_up = str(context.get("exception")).endswith("the handler is closed")
    if not (is_hang_up and context["message"] == "Fatal error on SSL protocol"):
        loop.default_exception_handler(context)


async def _reload(site: Site) -> None:
    try:
        await site.reload()
        log.info("reloaded the configuration")
    except AnyqError as error:
        log.error("the configuration stays as it was: %s", error)
