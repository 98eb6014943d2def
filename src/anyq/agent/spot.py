"""EC2 gives two minutes' notice before it takes a spot instance back, through the instance's metadata service."""

from __future__ import annotations

import calendar
import contextlib
import http.client
import json
import os
import signal
import time

from anyq.agent.supervisor import GRACE_S

POLL_EVERY_S = 5  # As EC2 recommends.
TIMEOUT_S = 2
MARGIN_S = GRACE_S + 15  # To end the tasks and report them.


def watch(host: str, port: int, agent: int) -> None:
    """On notice the agent takes nothing more. Just before the end, it gives up what still runs."""
    while (ends_at := _notice(host, port)) is None:
        time.sleep(POLL_EVERY_S)
    os.kill(agent, signal.SIGUSR1)
    time.sleep(max(0, ends_at - MARGIN_S - time.time()))
    os.kill(agent, signal.SIGTERM)


def _notice(host: str, port: int) -> float | None:
    def ask(method: str, path: str, headers: dict[str, str]) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)) as connection:
            connection.request(method, f"/latest/{path}", headers=headers)
            answer = connection.getresponse()
            if answer.status != http.client.OK:
                raise LookupError(path)
            return answer.read()

    try:
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}).decode()
        action = json.loads(ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}))
        return calendar.timegm(time.strptime(action["time"], "%Y-%m-%dT%H:%M:%SZ"))
    except (OSError, http.client.HTTPException, LookupError, ValueError):
        return None
