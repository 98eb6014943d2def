"""The server as a client starts it. Standard output is a pipe to that client, for the reason why we did not start."""

import contextlib
import gc
import os
import sys

from anyq.errors import AnyqError
from anyq.server.ownership import AlreadyRunning
from anyq.server.thread_pool import load_numpy


def main() -> None:
    if os.fork():
        return  # So that the server is nobody's child to wait for.
    os.setsid()
    client = os.dup(1)
    os.dup2(2, 1)
    gc.set_threshold(1_000_000)  # Until it serves: what the imports and the store make is not garbage.
    try:
        load_numpy()
        from anyq.server.main import run

        run("--take-over" in sys.argv)
        verdict = "0"
    except AlreadyRunning:
        verdict = "0"
    except AnyqError as error:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            os.write(2, f"{error}\n".encode(errors="replace"))
        verdict = f"{error.exit_status}{error}"
    with contextlib.suppress(OSError):
        os.write(client, verdict.encode(errors="replace"))
        sys.stderr.flush()
    os._exit(0)  # A thread that hangs on a pool's file system must not keep us.


if __name__ == "__main__":
    main()
