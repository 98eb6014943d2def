"""What a running server does for its own upkeep: it hands out backups, and prunes history."""

import asyncio
import base64
import contextlib
import os
import tempfile
import time
from typing import Annotated

from litestar import delete, get, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, QueryParameter
from sqlalchemy.exc import DBAPIError

from anyq.errors import AnyqError, NotFoundError, UnavailableError
from anyq.server import archive, retention
from anyq.server.engine import Engine, log
from anyq.server.loops import forever
from anyq.server.site import Site
from anyq.server.web import Reply, reply

PIECE_BYTES = 2**20
WAIT_S = 20  # For a backup to be ready, within one request.
ABANDONED_S = 60
PRUNE_EVERY_S = 3600
LOOK_EVERY_S = 1

Offset = Annotated[int, QueryParameter(ge=0, le=2**50)]


class Backup:
    """It lies in a file without a name, from which the caller fetches it in pieces."""

    def __init__(self, engine: Engine, number: int) -> None:
        self.number, self.asked_at = number, time.monotonic()
        self.file = tempfile.TemporaryFile(dir=engine.paths.state)  # noqa: SIM115
        self.making = asyncio.create_task(asyncio.to_thread(archive.pack, engine.store, engine.paths, self.file))

    async def piece(self, offset: int) -> bytes | None:
        """None while it is being made, and nothing at its end."""
        await asyncio.wait([self.making], timeout=WAIT_S)
        self.asked_at = time.monotonic()
        if not self.making.done():
            return None
        try:
            self.making.result()
        except (OSError, DBAPIError) as error:
            raise UnavailableError(f"the backup could not be made: {getattr(error, 'orig', error)}") from error
        return os.pread(self.file.fileno(), PIECE_BYTES, offset)


class Upkeep:
    def __init__(self, engine: Engine, site: Site) -> None:
        self.engine, self.site = engine, site
        self._backup: Backup | None = None
        self._pruned_at = time.monotonic() - PRUNE_EVERY_S

    def begin_backup(self, number: int) -> None:
        """The caller picks the number, so that the request is safe to repeat."""
        if self._backup is None:
            self._backup = Backup(self.engine, number)
            log.info("making a backup")
        elif self._backup.number != number:
            raise AnyqError("another backup is under way; try again in a minute")

    def backup(self, number: int) -> Backup:
        if self._backup is None or self._backup.number != number:
            raise NotFoundError("the server has dropped this backup, or was restarted; try again")
        return self._backup

    def drop_backup(self, number: int) -> None:
        if self._backup and self._backup.number == number:
            self._backup.asked_at = float("-inf")
            self._drop_if_abandoned()

    def _drop_if_abandoned(self) -> None:
        if self._backup and self._backup.making.done() and time.monotonic() - self._backup.asked_at > ABANDONED_S:
            backup, self._backup = self._backup, None
            with contextlib.suppress(OSError):  # What a full disk refused, it refuses again.
                backup.file.close()

    async def tidy(self) -> None:
        await asyncio.sleep(LOOK_EVERY_S)
        self._drop_if_abandoned()
        config = self.site.config.upkeep
        if time.monotonic() - self._pruned_at > min(PRUNE_EVERY_S, config.keep_history / 10):
            self._pruned_at = time.monotonic()
            with contextlib.suppress(UnavailableError):  # The engine has logged why it could not commit.
                if await retention.prune(self.engine, config):
                    self.site.storage.forget_edits()


def routes(engine: Engine, site: Site) -> list[HTTPRouteHandler]:
    """This also starts the loop that prunes."""
    upkeep = Upkeep(engine, site)
    site.loops.append(forever("upkeep", upkeep.tidy))

    @post("/server/backups/{backup:int}", opt={"scope": "administer", "gives": dict[str, str]})
    async def begin_backup(backup: FromPath[int]) -> Reply:
        """Begin a backup. The caller picks its number."""
        upkeep.begin_backup(backup)
        return reply({})

    @get("/server/backups/{backup:int}", opt={"scope": "administer", "gives": bytes | None})
    async def fetch_backup(backup: FromPath[int], offset: Offset = 0) -> Reply:
        """Give a piece of a backup, in base64. It is null while the backup is being made, and empty at its end."""
        piece = await upkeep.backup(backup).piece(offset)
        return reply(None if piece is None else base64.b64encode(piece).decode())

    @delete("/server/backups/{backup:int}", status_code=200, opt={"scope": "administer", "gives": dict[str, str]})
    async def drop_backup(backup: FromPath[int]) -> Reply:
        """Let the server drop a backup."""
        upkeep.drop_backup(backup)
        return reply({})

    return [begin_backup, fetch_backup, drop_backup]
