"""Moves a stopped server's store from SQLite to PostgreSQL."""

import contextlib
import os
import time

from msgspec import Struct
from sqlalchemy.exc import DBAPIError

from anyq import config as configuration
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.server.ownership import AlreadyRunning, alone
from anyq.store import copying
from anyq.store.backend import backend_at, cause_of
from anyq.store.database import Store
from anyq.store.duty import DutyRow


class Moved(Struct):
    database: str
    rows: dict[str, int]  # By table.
    kept: str


def move(paths: Paths) -> Moved:
    if (url := configuration.read(paths.config).server.store) is None:
        raise InputError(f"set server.store in {paths.config} to the database's URL first")
    if not os.path.exists(paths.database):
        raise InputError(f"there is nothing to move: {paths.database} does not exist")
    paths.create()
    try:
        with alone(paths):
            return _move(paths, url)
    except AlreadyRunning:
        raise AnyqError("a server is running; stop it before you move its store") from None
    except DBAPIError as error:
        raise AnyqError(f"the store was not moved: {cause_of(error)}") from error


def _move(paths: Paths, url: str) -> Moved:
    target = backend_at(url)
    with contextlib.closing(DutyRow(target)) as row:
        if row.instance() is not None:
            raise InputError(f"server.store: the database {target.name} has a store already; name an empty one")
    with contextlib.closing(Store(paths.database, paths.secrets)) as store:
        store.check()
        rows = copying.copy(store.backend, target)
    paths.mark_instance(store.instance)
    kept = time.strftime(f"{paths.database}.moved-%Y%m%d-%H%M%S")
    os.rename(paths.database, kept)
    return Moved(target.name, rows, kept)
