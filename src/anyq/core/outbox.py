"""What the core has decided since the last commit: changes to store, and orders for agents and pools."""

from msgspec import Struct

from anyq.core.accounts import Load, Payer
from anyq.core.model import Attempt, Job

Used = dict[tuple[int, Payer, str, Load], list[float]]  # By hour and pool: seconds, and their moment in the hour.


class AgentOrders(Struct):
    assign: list[Attempt] = []
    open: dict[str, tuple[int, int, bool]] = {}  # By shape: how many slots, the GPUs of each, and if it is exclusive.
    recall: list[int] = []
    kill: list[int] = []
    evict: list[tuple[int, int, float]] = []  # With the signal and the grace.
    suspend: list[int] = []
    resume: list[int] = []
    signal: list[tuple[int, int, str]] = []  # With the signal, and whom it is for: steps, batch or all.
    leave: bool = False


class Removal(Struct):
    """The order that an attempt's native job be cancelled."""

    attempt: Attempt
    native_id: str
    is_id_current: bool


class PoolOrders(Struct):
    submit: list[tuple[Attempt, list[int]]] = []  # With the rows that it may land on.
    update: list[tuple[Attempt, list[int]]] = []
    stop: list[Attempt] = []  # To be withdrawn.
    remove: list[Removal] = []
    sweep: bool = False  # Attempts have been given up, and their orders must go.


class Outbox(Struct):
    """Changes to commit, and the orders to carry out once they are durable."""

    demands: dict[str, str] = {}  # As text, by key.
    jobs: dict[int, Job] = {}
    attempts: dict[int, Attempt] = {}
    dropped: list[int] = []
    used: Used = {}
    has_counters: bool = False  # They must be stored, even if nothing else is.
    agents: dict[tuple[str, str], AgentOrders] = {}
    pools: dict[str, PoolOrders] = {}
    clouds: set[str] = set()  # Those that may have something to do.

    def for_agent(self, key: tuple[str, str]) -> AgentOrders:
        return self.agents.get(key) or self.agents.setdefault(key, AgentOrders())

    def for_pool(self, name: str) -> PoolOrders:
        return self.pools.get(name) or self.pools.setdefault(name, PoolOrders())
