"""What simulated nodes and pools have in common."""

import random
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from anyq.core.model import Attempt, End, Outcome
from anyq.core.state import State
from anyq.simulation.clock import Clock


class Run(Struct, gc=False):
    """A task's processes."""

    attempt: Attempt
    started_at: float
    ends_at: float
    outcome: Outcome  # That it will have then.
    stopped_at: float | None = None
    stopped_s: float = 0

    def end(self, now: float) -> End:
        exit_code = 0 if self.outcome is Outcome.EXITED else None
        return End(self.attempt.id, self.outcome, self.started_at, now, exit_code)


class World(Protocol):
    state: State
    clock: Clock
    chance: random.Random

    def begin(self, attempt: Attempt) -> Run:
        """Only here is the true run time known."""

    def suspend(self, run: Run) -> None: ...

    def end(self, run: Run) -> End: ...

    def carry(self, action: Callable[..., object], *arguments: object) -> None:
        """A message, between the core and a node or pool."""

    def confirm(self, kept: dict[int, End], ends: list[End]) -> None:
        """The core has these results, so their node need not keep them."""

    def wake(self) -> None:
        """The core has news that may bring a decision."""
