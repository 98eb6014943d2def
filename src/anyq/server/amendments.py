"""Changes to nodes' attributes. They are gathered, since each lot that is put in force makes all shapes match anew."""

import asyncio
from collections.abc import Callable

from anyq.agent.attributes import MAX_ATTRIBUTES, is_reserved
from anyq.config import Config
from anyq.core import inventory
from anyq.nodes import Ad
from anyq.server.engine import Engine

Key = tuple[str, str]

LEAST_S, MOST_S, PER_SHAPE_S = 1.0, 60.0, 0.05
NODES_PER_TURN = 200


class Amendments:
    def __init__(self, engine: Engine, config: Callable[[], Config]) -> None:
        self.engine, self.config = engine, config
        self._gathered: dict[Key, Ad] = {}
        self._is_due = False

    def note(self, key: Key, changes: Ad) -> None:
        if (earlier := self._gathered.get(key)) is None:
            self._gathered[key] = changes
        elif len(earlier) <= MAX_ATTRIBUTES:
            earlier |= changes
        if not self._is_due:
            self._is_due = True
            self.engine.in_background(self._put_in_force())

    def forget(self, key: Key) -> None:
        """Its agent has said everything afresh."""
        self._gathered.pop(key, None)

    async def _put_in_force(self) -> None:
        try:
            while self._gathered:
                await asyncio.sleep(min(MOST_S, max(LEAST_S, PER_SHAPE_S * len(self.engine.state.waiting))))
                keys = list(self._gathered)
                for first in range(0, len(keys), NODES_PER_TURN):
                    self._amend(keys[first : first + NODES_PER_TURN])
                    await asyncio.sleep(0)
                inventory.amended(self.engine.state)
                self.engine.wake()
        finally:
            self._is_due = False

    def _amend(self, keys: list[Key]) -> None:
        state = self.engine.state
        overridden = {
            name: {each.lower() for each in (*pool.attributes, *getattr(pool, "resources", ()))}
            for name, pool in self.config().pools.items()
        }
        for key in keys:
            changes, agent = self._gathered.pop(key, None), state.agents.get(key)
            if changes and agent and key[0] in overridden:
                ad = agent.node.kind.ad
                for name, text in changes.items():
                    if name in ad and not is_reserved(name) and name.lower() not in overridden[key[0]]:
                        ad[name] = state.nodes.amended.setdefault(name, {})[agent.node.row] = text
