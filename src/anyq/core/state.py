"""All that the core knows, and what it has decided since the last commit."""

import numpy as np
from msgspec import Struct, field

from anyq.core.capacity import Mask, Node, NodeTable, Numbers, Scores
from anyq.core.model import Attempt, Counters, Demand, Job, Ledger, Order, PoolTerms, digest_of, public_name
from anyq.nodes import Amounts, NodeClass

UNKNOWN_RUN_S = float("inf")


class Verdict(Struct, frozen=True, kw_only=True):
    """What the ClassAds say of one shape, for each row of `table` at `version`."""

    table: NodeTable
    version: int
    matches: Mask
    rank: Scores | None = None  # The job's of the node.
    node_rank: Scores | None = None  # The node's of the job.
    expires_at: float | None = None
    refusals: dict[str, str] = {}  # By pool, why its system cannot express the request.


class Shape:
    """The tasks, of any number of jobs, that have one demand."""

    def __init__(self, key: str, demand: Demand) -> None:
        self.key = key
        self.demand = demand
        self.need = demand.total()
        is_divisible = "ranks" in demand.request or "nodes" in demand.request
        self.least_need = {"cpus": 1} if is_divisible else self.need  # On any one node.
        self.whole_node = demand.request.get("whole_node", False)
        self.line: list[Order] = []  # A heap. An entry counts only while `ready` has it too.
        self.ready: dict[int, Order] = {}
        self.turn: Order | None = None
        self.verdict: Verdict | None = None
        self.refused: dict[str, tuple[str, float]] = {}  # By pool: its words when it turned a task down, and when.
        self.fits: Mask = np.zeros(0, np.bool_)  # The rows that could run it, were they empty.
        self.fits_version = -1
        self.run_s = UNKNOWN_RUN_S
        self.longest_s: float | None = None  # That any of its tasks is known to have run.
        self.quick_forwards = 0  # How many forwarded tasks in a row have succeeded within a minute.
        self.reserved_row: int | None = None

    @property
    def expected_s(self) -> float | None:
        """How much life a pilot must have left for a task."""
        return self.demand.request.get("time_s") or (None if self.longest_s is None else 2 * self.longest_s + 1)

    def need_on(self, kind: NodeClass, need: Amounts | None = None) -> Amounts:
        """What one task, or the piece `need` of it, holds on a node of this kind."""
        need = need or self.need
        if self.whole_node:
            return {**need, **kind.capacity}
        if self.demand.request.get("whole_memory") and "memory_mib" in kind.capacity:
            return {**need, "memory_mib": kind.capacity["memory_mib"]}
        return need


class Lane:
    """The slots that one shape holds on one agent. A slot runs the lane's attempts in turn, and closes at the last."""

    def __init__(self, agent: "Agent", shape: Shape, now: float) -> None:
        self.agent = agent
        self.shape = shape
        self.need = shape.need_on(agent.node.kind)
        self.slots = 0
        self.attempts: dict[int, Attempt] = {}
        self.recalling = 0
        self.moved_at = now

    @property
    def surplus(self) -> int:
        """How many attempts were fetched ahead, and have no slot yet."""
        return len(self.attempts) - self.recalling - self.slots


class Agent:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.key = (node.pool, node.name)
        self.lanes: dict[str, Lane] = {}
        self.pilot: Attempt | None = None
        self.is_draining = False
        self.idle_since: float | None = None
        self.lag_s = 0.0  # From its report to our answer.


class Forward:
    """An attempt on a batch pool."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.holding: list[tuple[int, Amounts]] = []  # Rows that it uses, or is expected to. Empty in the backlog.
        self.expected_since: float | None = None
        self.moving_to: list[tuple[int, Amounts]] = []  # Rows kept for it elsewhere while it is withdrawn.
        self.moving_since = 0.0
        self.reason = ""
        self.start_at: float | None = None


class Pool:
    def __init__(self, terms: PoolTerms) -> None:
        self.terms = terms
        self.name, self.public_name = terms.name, public_name(terms.name)
        self.classes: list[NodeClass] = []
        self.class_rows: list[Numbers] = []
        self.rows: Numbers = np.zeros(0, np.int64)
        self.rows_by_name: dict[str, list[int]] = {}
        self.is_described = False
        self.problem: str | None = None
        # The rest concerns batch pools.
        self.needs_a_person = False
        self.native_max_jobs: int | None = None
        self.paused_until = 0.0
        self.pause_reason = ""
        self.setbacks = 0
        self.forwards: dict[int, Forward] = {}
        self.pending: dict[str, dict[int, Forward]] = {}  # By shape.
        self.unsent: set[int] = set()
        self.stalled: set[str] = set()  # Shapes that did not start here although there seemed to be room.
        self.prompt_wait_s = 0.0  # The usual wait when there is room...
        self.backlog_wait_s: float | None = None  # ...and when there is none.
        self.recent_starts = 0.0
        self.last_start_at = self.last_taken_at = 0.0
        self.pilots: dict[int, Job] = {}  # Leases too.
        self.piloted: set[str] = set()  # Shapes that wait for its pilots, rather than being forwarded.
        self.surplus_since: dict[int, float] = {}


class AgentOrders(Struct):
    assign: list[Attempt] = []
    open: dict[str, tuple[int, int]] = {}  # By shape: how many slots, and the GPUs of each.
    recall: list[int] = []
    kill: list[int] = []
    leave: bool = False


class PoolOrders(Struct):
    submit: list[tuple[Attempt, list[int]]] = []  # With the rows that it may land on.
    update: list[tuple[Attempt, list[int]]] = []
    stop: list[Attempt] = []
    sweep: bool = False  # Attempts have been given up, and their orders must go.


class Outbox(Struct):
    """Changes to commit, and the orders to carry out once they are durable."""

    demands: dict[str, str] = {}  # As text, by key.
    jobs: dict[int, Job] = {}
    attempts: dict[int, Attempt] = {}
    dropped: list[int] = []
    agents: dict[tuple[str, str], AgentOrders] = {}
    pools: dict[str, PoolOrders] = {}

    def for_agent(self, key: tuple[str, str]) -> AgentOrders:
        return self.agents.get(key) or self.agents.setdefault(key, AgentOrders())

    def for_pool(self, name: str) -> PoolOrders:
        return self.pools.get(name) or self.pools.setdefault(name, PoolOrders())


class Record(Struct):
    """How a host has been doing, by job."""

    streak: list[Attempt] = []  # Its quick failures since it last did anything else.
    done: dict[int, int] = {}
    failed: dict[int, int] = {}
    judged: int = 0  # How many of those nobody could bear witness on.
    baseline: dict[int, tuple[int, int]] = {}  # While it is a suspect: what was done and failed elsewhere before.
    barred_until: float = 0
    reason: str = ""


class State(Struct):
    counters: Counters = field(default_factory=Counters)
    jobs: dict[int, Job] = {}  # A finished job leaves once that is committed.
    attempts: dict[int, Attempt] = {}  # Those that are not over.
    attempts_of: dict[int, dict[int, Attempt]] = {}  # The same, by job.
    dependents: dict[int, set[int]] = {}
    sleepers: list[tuple[float, int]] = []  # A heap of the jobs that may not begin yet.
    shapes: dict[str, Shape] = {}
    waiting: dict[str, Shape] = {}  # The shapes that may have a task ready.
    turns: list[
        tuple[Order, int, str]
    ] = []  # A heap of those shapes. An entry counts only if it is the shape's `turn`.
    least_need: Amounts = field(default_factory=lambda: {"cpus": 1})  # No waiting task needs less of anything.
    rematch_at: float = 0  # Until then, while the nodes are at `matched_version`, all their verdicts are good.
    matched_version: int = -1
    has_node_ranks: bool = False
    nodes: NodeTable = field(default_factory=NodeTable)
    pools: dict[str, Pool] = {}
    agents: dict[tuple[str, str], Agent] = {}  # By pool and node name.
    fed: dict[Lane, None] = {}  # The lanes that may have a surplus.
    settling_until: float = 0.0  # Until then, Rank waits for pools that have not described themselves.
    provision_at: float = 0.0
    hosts: dict[tuple[str, str], Record] = {}  # By public pool name and host.
    suspects: dict[tuple[str, str], Record] = {}  # Those of them that are barred.
    outbox: Outbox = field(default_factory=Outbox)

    def shape(self, key: str, demand: Demand) -> Shape:
        return self.shapes.get(key) or self.shapes.setdefault(key, Shape(key, demand))

    def public_pools(self) -> list[Pool]:
        return [pool for pool in self.pools.values() if pool.name == pool.public_name]

    def derived_shape(self, demand: Demand) -> Shape:
        """For a demand that the core has made, and that the store has not seen."""
        text = self.outbox.demands[digest_of(demand.text())] = demand.text()
        return self.shape(digest_of(text), demand)

    def ledger(self, pool: Pool) -> Ledger:
        ledgers = self.counters.ledgers
        return ledgers.get(pool.public_name) or ledgers.setdefault(pool.public_name, Ledger())

    def take_outbox(self) -> Outbox:
        taken, self.outbox = self.outbox, Outbox()
        return taken

    def forget_unused_shapes(self) -> None:
        used = {key for job in self.jobs.values() for key in job.shapes()}
        used.update(attempt.shape for attempt in self.attempts.values())
        self.shapes = {key: shape for key, shape in self.shapes.items() if key in used}
        for pool in self.pools.values():
            pool.stalled &= used
            pool.piloted &= used
