"""How every command ends: with an exit status, and a message in place of a traceback."""

from __future__ import annotations

import os
import sys

from anyq.errors import AnyqError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def run_and_exit(command: Callable[[], int], describe: Callable[[AnyqError | OSError], tuple[str, int]]) -> None:
    """`describe` gives a failure's message and exit status."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    except (AnyqError, OSError) as error:
        message, status = describe(error)
        print(message, file=sys.stderr)
    sys.exit(status)
