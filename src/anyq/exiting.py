"""How every command ends: with an exit status, and a message in place of a traceback."""

from __future__ import annotations

import os
import sys

from anyq.errors import AnyqError
from anyq.printable import escaped_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Interrupted(KeyboardInterrupt):
    """By the signal with this number."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def run_and_exit(command: Callable[[], int], describe: Callable[[AnyqError | OSError], tuple[str, int]]) -> None:
    """`describe` gives a failure's message and exit status."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command()
        sys.stdout.flush()
    except Interrupted as interruption:
        status = 128 + interruption.number
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        for descriptor in (1, 2):  # Or Python would fail again as it flushes them at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        status = 141
    except (AnyqError, OSError) as error:
        message, status = describe(error)
        print(escaped_message(message), file=sys.stderr)
    sys.exit(status)
