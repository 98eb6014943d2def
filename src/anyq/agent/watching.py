"""Tells whether a program has been run on this node, by whatever path."""

from __future__ import annotations

import ctypes
import os
import select
import shutil
from collections.abc import Iterable

_IN_OPEN = 0x20


class ProgramWatch:
    """It may be wrong only one way: another process's use counts too, and so does a watch that cannot be set."""

    def __init__(self, names: Iterable[str], search_paths: Iterable[str]) -> None:
        found = {shutil.which(name, path=search_path) for search_path in search_paths for name in names}
        paths = [path for path in found if path]
        self._descriptor = -1
        self._is_blind = False
        if paths:
            libc = ctypes.CDLL(None)
            self._descriptor = libc.inotify_init1(os.O_CLOEXEC)
            watches = [libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_OPEN) for path in paths]
            self._is_blind = min(watches) < 0

    def may_have_run(self) -> bool:
        return self._is_blind or (self._descriptor >= 0 and bool(select.select([self._descriptor], [], [], 0)[0]))
