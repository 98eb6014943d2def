"""The server process."""

import asyncio
import contextlib
import gc
import logging
import os
import signal

import uvloop
from sqlalchemy.exc import DBAPIError

from anyq.errors import AnyqError
from anyq.paths import Paths, short_path
from anyq.server import api, listeners
from anyq.server.engine import Engine, log
from anyq.server.ownership import Ownership
from anyq.server.site import Site
from anyq.store.database import Store


def run(take_over: bool) -> None:
    """Serve until stopped. Raises AnyqError if the server cannot start."""
    paths = Paths()
    paths.create()
    os.chdir("/")
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    owner = Ownership(paths, take_over)
    try:
        try:
            store = Store(paths.database)
        except DBAPIError as error:
            raise AnyqError(f"cannot open {paths.database}: {error.orig}") from error
        try:
            uvloop.run(_serve(Engine(paths, store, owner.is_held), owner))
        finally:
            if not owner.is_held():
                log.error("another server has taken over")
                os._exit(1)  # Even closing the store would write to it.
            store.close()
    finally:
        owner.release()


async def _serve(engine: Engine, owner: Ownership) -> None:
    site, loop = Site(engine), asyncio.get_running_loop()
    owner.keep_beating(
        lambda: loop.call_soon_threadsafe(site.knocked), lambda: loop.call_soon_threadsafe(engine.stopping.set)
    )
    folder = os.open(engine.paths.state, os.O_PATH)
    for name in ("server.sock", "agents.sock"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
    try:
        await site.start()
        agents = await site.agents.listen(short_path(folder, "agents.sock"))
        cycles = asyncio.create_task(engine.run())
        cycles.add_done_callback(lambda _: engine.stopping.set())
        own_path = short_path(folder, "server.sock")
        servers = listeners.servers(api.create(engine, site), site.door.greet, own_path, site.config.server)
        serving = asyncio.gather(*(each.serve(each.sockets) for each in servers))
        loop.add_signal_handler(signal.SIGHUP, lambda: engine.in_background(_reload(site)))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, engine.stopping.set)
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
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
                await engine.durable()
            cycles.cancel()
    finally:
        await site.stop()
    log.info("stopped")


async def _reload(site: Site) -> None:
    try:
        await site.reload()
        log.info("reloaded the configuration")
    except AnyqError as error:
        log.error("the configuration stays as it was: %s", error)
