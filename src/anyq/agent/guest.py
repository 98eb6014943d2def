"""The agent in a VM that was started for it. The VM powers off when it leaves."""

from __future__ import annotations

import json
import math
import os
import signal

from anyq.agent import accounts, posts, processes, service
from anyq.agent.recipe import Json


class InVm(posts.ByHand):
    is_disposable = True
    warnings = (signal.SIGUSR1,)
    terminations = (signal.SIGTERM, signal.SIGINT, signal.SIGALRM)

    def __init__(self, invitation: Json, folder: str) -> None:
        # Tasks can read a VM's boot data, so it never serves more than one user.
        invitation = {**invitation, "home": ["", ""], "is_shared": False}
        super().__init__(invitation, invitation["name"].partition("#")[0], folder, {}, invitation.get("life_s"))
        self.name, self.born_at = invitation["name"], invitation["born_at"]
        self.first_patience_s, self.patience_s = invitation["patience_s"]


def run(path: str) -> int:
    with open(path) as file:
        invitation = json.load(file)
    try:
        post = InVm(invitation, os.path.dirname(path))
    except accounts.Refusal as refusal:
        raise SystemExit(f"anyq agent: {refusal}") from refusal
    if "spot_notices" in invitation:
        _heed_notices(*invitation["spot_notices"])
    agent = service.Service(post)
    if math.isfinite(post.life_s):
        signal.setitimer(signal.ITIMER_REAL, max(post.left_s(), 1))
    return agent.run()


def _heed_notices(host: str, port: int) -> None:
    """In a process of its own: the agent forks, and must not wait on the network."""
    agent = os.getpid()
    if os.fork() == 0:
        try:
            from anyq.agent import spot

            processes.end_with_parent()
            spot.watch(host, port, agent)
        finally:
            os._exit(0)
