"""What a configuration must be like for a server that many users share."""

import os

from msgspec.structs import asdict, replace

from anyq.config import AgentsConfig, BatchConfig, Config, LocalConfig
from anyq.config.server import ServerConfig
from anyq.errors import InputError
from anyq.paths import Paths


def prepare(config: Config, paths: Paths) -> None:
    settings = config.server
    if not settings.shared:
        if os.path.exists(paths.shared_mark):
            raise InputError(f"server.shared: {paths.state} has many users' jobs, so it must stay true")
        if settings.https:
            raise InputError("server.https: a personal server refuses everyone else; set server.shared = true")
        return
    if os.geteuid() == 0:
        raise InputError("server.shared: a shared server does not run as root; give it an account of its own")
    if not os.path.isabs(settings.socket):
        raise InputError("server.socket: it must be an absolute path")
    for name, pool in config.pools.items():
        if isinstance(pool, BatchConfig) and not (pool.folder.startswith("~/") or "{user}" in pool.folder):
            raise InputError(f"pools.{name}.folder: each user needs their own; start it with ~/, or put {{user}} in it")
        if isinstance(pool, LocalConfig):  # Only root can change user, so root must start its agent.
            config.pools[name] = replace(AgentsConfig(**asdict(pool)), kind="agents", shares_software=True)


def check_reload(old: ServerConfig, new: ServerConfig) -> None:
    for key in ("shared", "socket", "https", "name", "store"):
        if getattr(old, key) != getattr(new, key):
            raise InputError(f"server.{key}: a change to it needs a restart of the server, which stops no running task")
