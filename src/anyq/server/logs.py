"""The server's log: records that no user's text can forge, in a file of bounded size."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
from datetime import datetime

from anyq.config import Config
from anyq.paths import Paths

MAX_MESSAGE_CHARS = 10_000
_STDERR = 2
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def set_up(config: Config) -> None:
    """At each start and reload. What a call to the logger gives as `extra` becomes the record's fields."""
    handler = _BoundedLog(Paths().log, config.upkeep.log_size * 2**20)
    handler.setFormatter(_Json() if config.upkeep.log_format == "json" else _Text())
    handler.addFilter(_is_no_cancellation)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("anyq").setLevel(logging.INFO)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """At a stop, uvicorn cuts off a stream whose reader has stalled, says so, and then adds a traceback."""
    return not (record.name == "uvicorn.error" and record.exc_info and record.exc_info[0] is asyncio.CancelledError)


class _Text(logging.Formatter):
    """Only the first line of a record starts with a time."""

    def format(self, record: logging.LogRecord) -> str:
        fields = [f"{name}={json.dumps(value, default=str)}" for name, value in _fields(record).items()]
        lines = [" ".join([_time(record), record.levelname, _message(record), *fields])]
        if record.exc_info and record.exc_info[0]:
            lines += [f"  | {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(_escaped, lines))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": _message(record)}
        if record.exc_info and record.exc_info[0]:
            entry["exception"] = self.formatException(record.exc_info)
        fields = {"logger": record.name, "pid": record.process, **_fields(record)}
        return json.dumps({**entry, "fields": fields}, default=str)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")


def _message(record: logging.LogRecord) -> str:
    return record.getMessage()[:MAX_MESSAGE_CHARS]


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


def _escaped(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _BoundedLog(logging.Handler):
    """Writes to the file, and to standard error where that is something else, such as the journal."""

    def __init__(self, path: str, max_bytes: int) -> None:
        super().__init__()
        self._path, self._max_bytes = path, max_bytes

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode()
        except Exception:
            self.handleError(record)
            return
        is_stderr = False
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:  # The disk may be full.
            is_stderr = os.path.sameopenfile(file.fileno(), _STDERR)
            if file.tell() + len(line) > self._max_bytes:
                # Not a rename: this host's agents have the file open, and would go on filling the old one.
                with contextlib.suppress(OSError):
                    shutil.copyfile(self._path, f"{self._path}.old")
                file.truncate(0)
            file.write(line)
        if not is_stderr:
            with contextlib.suppress(OSError):
                os.write(_STDERR, line)
