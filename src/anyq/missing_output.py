"""Tells an attempt that wrote nothing from one whose output is missing. It runs where the files are, as their owner."""

import os
import time
from typing import Any

OPENING_S = 5  # A task counts as started a moment before its files appear.
_MAY_NOT_HAVE_DELIVERED = ("lost", "broken", "out of contact")


def problem(attempt: dict[str, Any], stream: str) -> str | None:
    """Why the stream's file is not there, unless that is as it should be. `attempt` is as the API gives it."""
    path, state = attempt[stream], attempt["state"]
    try:
        os.stat(path)
        return None
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"
    is_running = state in ("running", "suspended")
    logs = attempt.get("logs")
    if logs and path.startswith(f"{logs}/") and stream not in attempt.get("logged", ()):
        # An empty file there is removed when its task ends, but the folder stays.
        has_delivered = state not in _MAY_NOT_HAVE_DELIVERED and os.path.isdir(logs)
        other = attempt["stderr" if stream == "stdout" else "stdout"]
        if is_running or has_delivered or (other.startswith(f"{logs}/") and os.path.exists(other)):
            return None
    elif is_running and time.time() < attempt["started_at"] + OPENING_S:
        return None
    if state == "out of contact":
        return f"{path} is not there, and {attempt['node'] or 'pool ' + attempt['pool']} is out of contact"
    if state in _MAY_NOT_HAVE_DELIVERED:
        return f"{path} is not there: {attempt['reason']}"
    return f"{path} is not there"
