"""The server process."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop
from sqlalchemy.exc import DBAPIError

from anyq.errors import AnyqError
from anyq.paths import Paths, short_path
from anyq.server import api
from anyq.server.engine import Engine, log
from anyq.server.ownership import Ownership
from anyq.server.site import Site
from anyq.store.database import Store


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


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
        settings = uvicorn.Config(
            api.create(engine, site),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=3600,
            timeout_graceful_shutdown=1,
        )
        http = _HttpServer(settings)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(short_path(folder, "server.sock"))
        serving = asyncio.create_task(http.serve([listener]))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, engine.stopping.set)
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        log.info(
            "serving %s as process %d, with the pools %s", engine.paths.state, os.getpid(), ", ".join(site.config.pools)
        )
        await engine.stopping.wait()
        engine.release_watchers()
        http.should_exit = True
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
