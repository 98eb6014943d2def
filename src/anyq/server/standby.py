"""What a server does before it has the duty: it checks that it could serve, and keeps its host's users served."""

import contextlib
import errno
import signal
import socket
from collections.abc import Iterator

from anyq import config as configuration
from anyq.clouds import registry as clouds
from anyq.config import Config, LocalConfig
from anyq.config.clouds import CloudConfig
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.server import listeners, sharing
from anyq.server.engine import log
from anyq.server.signin.checks import SignIn
from anyq.server.usher import Usher


@contextlib.contextmanager
def standing_by(paths: Paths) -> Iterator[socket.socket | None]:
    """Yields the users' socket, if the server is shared. It stays open, so that no command finds it closed."""
    config = _checked(paths)
    if any(isinstance(each, LocalConfig) for each in config.pools.values()):
        log.warning("the tasks of a local pool stay out of contact while the server is on another host")
    signal.signal(signal.SIGHUP, lambda *_: _check_again(paths))
    public = _public_socket(config)
    with contextlib.closing(Usher(paths, public)) if public else contextlib.nullcontext():
        yield public
    signal.signal(signal.SIGHUP, lambda *_: None)  # It is about to read the file. Children would inherit SIG_IGN.


def _checked(paths: Paths) -> Config:
    """What may be wrong on this host alone would otherwise come to light when the other has died."""
    config = configuration.read(paths.config)
    try:
        sharing.prepare(config, paths)
        listeners.check(config.server)
        SignIn(paths).configure(config.signin)
        for pool in [each for each in config.pools.values() if isinstance(each, CloudConfig)]:
            clouds.require_library(pool.kind)
    except InputError as error:
        raise InputError(f"{paths.config}: {error}") from error
    return config


def _check_again(paths: Paths) -> None:
    try:
        _checked(paths)
        log.info("the configuration is read afresh at a take-over, and suits this host")
    except AnyqError as error:
        log.error("with this configuration, a take-over would fail: %s", error)


def _public_socket(config: Config) -> socket.socket | None:
    try:
        return listeners.public_socket(config.server.socket) if config.server.shared else None
    except InputError as error:
        if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
            raise
        return None  # Another server on this host has it.
