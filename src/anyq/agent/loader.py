"""The first thing that runs in an agent's VM. Boot data is too small for the agent, so this fetches it."""

from __future__ import annotations

import json
import os
import sys
import time

from anyq.agent import dial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.agent.recipe import Json

RETRY_S = 1
TRANSFER_TIMEOUT_S = 60


def main(text: str) -> None:
    invitation, folder = json.loads(text), os.path.dirname(os.path.abspath(sys.argv[0]))
    agent, orders = os.path.join(folder, "agent.pyz"), os.path.join(folder, "invitation.json")
    began_at = time.time()
    _write_privately(agent, _fetch_patiently(invitation))
    _write_privately(orders, json.dumps({**invitation, "born_at": began_at}).encode())
    os.execv(sys.executable, [sys.executable, "-I", agent, "vm", orders])


def _fetch_patiently(invitation: Json) -> bytes:
    deadline = time.monotonic() + invitation["patience_s"][0]
    while True:
        try:
            return _fetch(invitation)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise SystemExit(f"anyq agent: cannot reach the server: {error}") from error
        time.sleep(RETRY_S)


def _fetch(invitation: Json) -> bytes:
    with dial.from_afar(invitation, wants_agent=True) as connection, connection.makefile("rb") as stream:
        connection.settimeout(TRANSFER_TIMEOUT_S)
        if (line := stream.readline()).endswith(b"\n"):
            answer = json.loads(line)
            if "refused" in answer:
                raise SystemExit(f"anyq agent: the server refused this agent: {answer['refused']}")
            if len(agent := stream.read(answer["bytes"])) == answer["bytes"]:
                return agent
    raise ConnectionError("it hung up")


def _write_privately(path: str, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
