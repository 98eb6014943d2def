"""At a large site, passes give way to requests: while those keep coming, passes are short and have rests between."""

import contextlib
import time
from collections.abc import Iterator

from anyq.core import schedule
from anyq.core.state import State

LARGE = 500  # Nodes, or waiting shapes.
LASTS_S = 1.0  # After the latest request, or agent that connects.
MOST_ASSIGNED = 200
REST_PER_PASS, LONGEST_REST_S = 3, 1.0


class Courtesy:
    def __init__(self) -> None:
        self._until = self._rest_until = 0.0

    def note_caller(self) -> None:
        self._until = time.monotonic() + LASTS_S

    def _is_owed(self, state: State) -> bool:
        return max(len(state.nodes), len(state.waiting)) > LARGE and time.monotonic() < self._until

    def most_assigned(self, state: State) -> int:
        return MOST_ASSIGNED if self._is_owed(state) else schedule.MAX_ASSIGNED

    def rest_s(self, state: State) -> float:
        """For how much longer changes are committed without a pass."""
        return max(0, self._rest_until - time.monotonic()) if self._is_owed(state) else 0

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        began_s = time.thread_time()
        yield
        self._rest_until = time.monotonic() + min(LONGEST_REST_S, REST_PER_PASS * (time.thread_time() - began_s))
