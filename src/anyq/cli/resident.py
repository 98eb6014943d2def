"""The body of the server's own batch job: it asks whichever server is running to hand over, and takes its place."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from anyq.client.api import Client
from anyq.errors import AnyqError
from anyq.server.ownership import AlreadyRunning


def main(residence: str, identity: str, tag: str) -> None:
    from anyq.server.main import run
    from anyq.server.residence import MY_TAG, secrets_of

    while os.path.exists(residence) and (wish := json.loads(Path(residence).read_text()))["id"] == identity:
        os.environ.clear()
        os.environ.update(wish["environment"] | secrets_of(residence) | {MY_TAG: tag})
        with contextlib.suppress(AnyqError), contextlib.closing(Client(may_start=False)) as client:
            client.stop_server(hand_over=True)
        for _ in range(50):
            with contextlib.suppress(AlreadyRunning):
                run(take_over=False)
                return
            time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
