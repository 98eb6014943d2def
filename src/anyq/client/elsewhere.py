"""Reaches a server that runs on another host of a shared home."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path

from anyq.agent import dial
from anyq.client.http import Connection
from anyq.errors import AnyqError
from anyq.paths import BEAT_S, DEAD_S, Paths


def reach(paths: Paths) -> Connection | None:
    """None if it turns out to be dead, or to have stopped. A dead one takes up to DEAD_S to tell from a slow one."""
    problem, first_beat, beats = "it does not listen", paths.last_beat()[0], set()
    while (owner := paths.owning_host()) not in (None, os.uname().nodename):
        stamp, age_s = paths.last_beat()
        if age_s > DEAD_S:
            break
        try:
            os.listdir(paths.state)  # NFS may remember that a file was absent until its folder is read.
            is_deserted = paths.watch_owner()
            return Connection(dial.from_afar(json.loads(Path(paths.contact).read_text())), is_deserted=is_deserted)
        except FileNotFoundError:
            with contextlib.suppress(OSError):
                Path(paths.knock).touch()
        except OSError as error:
            problem = str(error)
        beats |= {stamp} - {first_beat}
        if len(beats) > 3:
            raise AnyqError(
                f"the server runs on {owner}, and cannot be reached from here ({problem}). "
                "Work there, or set server.listen to an address that this host can reach."
            )
        time.sleep(BEAT_S / 10)
    return None
