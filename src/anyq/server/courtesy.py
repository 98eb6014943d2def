"""At a large site, passes give way to requests: while those keep coming, passes are short and have rests between."""

import contextlib
import time
from collections.abc import Iterator

from anyq.core import fit, schedule
from anyq.core.state import State

LARGE = 500  # Nodes, or waiting shapes.
LASTS_S = 1.0  # After the latest request, or agent that connects.
MOST_ASSIGNED = 500
REST_PER_PASS, LONGEST_REST_S = 3, 3.0
LONGEST_DELAY_S = 2.0  # After the rest.
TURN_S = 0.002
SETTLE_S = 0.2  # Nodes come and go in crowds, and each makes the next pass begin afresh.


class Courtesy:
    def __init__(self) -> None:
        self._until = self._rest_until = self._settled_at = 0.0
        self._version = -1

    def note_caller(self) -> None:
        self._until = time.monotonic() + LASTS_S

    def _is_owed(self, state: State) -> bool:
        return max(len(state.nodes), len(state.waiting)) > LARGE and time.monotonic() < self._until

    def most_assigned(self, state: State) -> int:
        return MOST_ASSIGNED if self._is_owed(state) else schedule.MAX_ASSIGNED

    def delay_s(self, state: State) -> float | None:
        """For how much longer changes are committed without a pass, if at all."""
        rested_s = time.monotonic() - self._rest_until
        if not self._is_owed(state) or rested_s > LONGEST_DELAY_S:
            return None
        if rested_s < 0:
            return -rested_s
        if self._version != state.nodes.version:
            self._version, self._settled_at = state.nodes.version, time.monotonic() + SETTLE_S
        if (unsettled_s := self._settled_at - time.monotonic()) > 0:
            return unsettled_s
        return None if _prepare(state) else 0

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        began_at = time.monotonic()
        yield
        now = time.monotonic()
        self._rest_until = now + min(LONGEST_REST_S, REST_PER_PASS * (now - began_at))


def _prepare(state: State) -> bool:
    """When nodes have changed, most of a pass is finding where each shape fits. Do a little; say if that was all."""
    deadline, version = time.monotonic() + TURN_S, state.nodes.version
    for shape in (state.arrivals if state.arenas_version == version else state.waiting).values():
        if shape.reach_version != version:
            if time.monotonic() > deadline:
                return False
            fit.reach(state, shape)
    return True
