"""All that the core knows."""

import math
from collections import Counter, deque
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec import Struct, field

from anyq.core.accounts import Account, Books, Claim, Payer, load_of
from anyq.core.capacity import Mask, Node, NodeTable, Numbers, Scores
from anyq.core.families import Families
from anyq.core.forward_states import Stage
from anyq.core.graph import Graph
from anyq.core.model import (
    CREW,
    QUOTA,
    Attempt,
    Counters,
    Demand,
    End,
    Job,
    Ledger,
    Loan,
    Order,
    PoolTerms,
    digest_of,
    public_name,
)
from anyq.core.native import NativeJob
from anyq.core.outbox import Outbox
from anyq.core.terms import SiteTerms
from anyq.core.vms import CloudTerms, Track
from anyq.nodes import Amounts, NodeClass

if TYPE_CHECKING:
    from anyq.core.havens import Tenancy

UNKNOWN_RUN_S = float("inf")
RUNS_KEPT = 8
MAX_HISTORIES = 100_000

# Nice, the site's order, priority, when it is due, the job, its task's position, and the shape with its key.
Turn = tuple[bool, float, int, float, int, int, str, "Shape"]
UserKey = tuple[bool, int, float, float, float, int]


class Verdict(Struct, frozen=True, kw_only=True):
    """What the ClassAds say of one shape, for each row of `table` at `version`."""

    table: NodeTable
    version: int
    matches: Mask
    amendment: int = 0
    rank: Scores | None = None  # The job's of the node.
    node_rank: Scores | None = None  # The node's of the job.
    site_rank: Scores | None = None
    drainable: Mask | None = None
    order: float = 0
    expires_at: float | None = None
    refusals: dict[str, str] = {}  # By pool, why its system cannot express the request.


class Reach:
    """The rows that could run a shape, were they empty. Many shapes share one."""

    def __init__(self, mask: Mask, bits: int, on_agent: Mask, batch_pools: list["Pool"]) -> None:
        self.mask, self.bits, self._on_agent, self.batch_pools = mask, bits, on_agent, batch_pools
        self.cpus = 0

    @cached_property
    def rows(self) -> Numbers:
        return np.flatnonzero(self.mask)

    @cached_property
    def agent_rows(self) -> Numbers:
        return np.flatnonzero(self.mask & self._on_agent)


NOWHERE = Reach(np.zeros(0, np.bool_), 0, np.zeros(0, np.bool_), [])


class History:
    """The latest run times of tasks that are alike in some way."""

    def __init__(self) -> None:
        self.runs: deque[float] = deque(maxlen=RUNS_KEPT)
        self.peaks: deque[float] = deque(maxlen=2 * RUNS_KEPT)  # Those that no later one has matched.
        self.count = 0


class Shape:
    """The tasks, of any number of jobs, that have one demand."""

    def __init__(self, key: str, demand: Demand) -> None:
        self.key = key
        self.demand = demand
        self.need = demand.total()
        self.may_span = max(demand.request.get("nodes", 1), demand.request.get("ranks", 1)) > 1
        self.least_need = {"cpus": 1} if self.may_span else self.need  # On any one node.
        self.whole_node = demand.request.get("whole_node", False)
        self.takes_all = self.whole_node or demand.request.get("whole_memory", False)  # Of something, on its nodes.
        self.line: list[Order] = []  # A heap. An entry counts only while `ready` has it too.
        self.ready: dict[int, Order] = {}
        self.turn: Turn | None = None
        self.arena: Arena | None = None
        self.verdict: Verdict | None = None
        self.has_new_verdict = False  # No pass has gone by it yet.
        self.refused: dict[str, tuple[str, float]] = {}  # By pool: its words when it turned a task down, and when.
        self.reach = NOWHERE
        self.reach_version = -1
        self.load = load_of([self.need], int(not demand.is_pilot))  # For whole nodes, on the first that fits.
        self.size = (self.whole_node, demand.request.get("whole_memory"), self.may_span and key, *self.need.items())
        self.histories: tuple[History, ...] = ()  # From the most alike.
        self.run_s = UNKNOWN_RUN_S
        self.longest_s: float | None = None  # That any of its tasks is known to have run.
        self.quick_forwards = 0  # How many forwarded tasks in a row have succeeded within a minute.
        self.lanes: dict[Lane, None] = {}  # Those that have slots.
        self.reservations: list[Reservation] = []
        self.promise: tuple[int, float] | None = None  # A job, and the start that it was first reserved for.
        self.rulings: dict[str, bool] = {}  # By shape: whether the site's expression lets this one evict it.

    @property
    def expected_s(self) -> float | None:
        """How much life a pilot must have left for a task."""
        return self.demand.request.get("time_s") or (None if self.longest_s is None else 2 * self.longest_s + 1)

    def need_on(self, kind: NodeClass, need: Amounts | None = None) -> Amounts:
        """What one task, or the piece `need` of it, holds on a node of this kind."""
        need = need or self.need
        if not self.takes_all:
            return need
        if self.whole_node:
            return {**need, **kind.capacity}
        return {**need, "memory_mib": kind.capacity["memory_mib"]} if "memory_mib" in kind.capacity else need


class Lane:
    """The slots that one shape holds on one agent. A slot runs the lane's attempts in turn, and closes at the last."""

    def __init__(self, agent: "Agent", shape: Shape, need: Amounts, claim: Claim, now: float) -> None:
        self.agent, self.shape, self.need, self.claim = agent, shape, need, claim
        self.slots = 0
        self.preempted: dict[int, Attempt] = {}  # Being evicted or suspended, or suspended. Each has a slot.
        self.attempts: dict[int, Attempt] = {}
        self.recalling = 0
        self.moved_at = now
        self.is_charged = True  # Not if its agent has been out of contact past all its tasks' time limits.

    @property
    def surplus(self) -> int:
        """How many attempts were fetched ahead, and have no slot yet."""
        return len(self.attempts) - self.recalling - self.slots


class Agent:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.key = (node.pool, node.name)
        self.lanes: dict[str, Lane] = {}
        self.guests: dict[int, tuple[Attempt, Amounts]] = {}  # Multi-node tasks that started on another agent.
        self.suspended: dict[int, Attempt] = {}
        self.kept_since: float | None = None  # That a drained slot has been passing from one wide task to the next.
        self.pilot: Attempt | None = None
        self.is_draining = False
        self.yields_to: Account | None = None  # For whose work its pilot is being emptied.
        self.yielding_since = 0.0
        self.idle_since: float | None = None
        self.lag_s = 0.0  # From its report to our answer.


class Silence:
    """How long an agent that has tasks has been out of contact."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.watched_s = 0.0
        self.due_s = 0.0  # When `watched_s` next brings a change.


class Forward:
    """An attempt on a batch pool."""

    def __init__(self, attempt: Attempt, claim: Claim, stage: Stage) -> None:
        self.attempt, self.claim, self.stage = attempt, claim, stage
        self.native: NativeJob | None = None  # As the last survey had it.
        self.is_id_current = False  # Its native id cannot have been reused: the pool has just given or listed it.
        self.was_requeued = False  # It has the native job of its task's last attempt, and so stays in this pool.
        self.absent_since: float | None = None  # That neither the pool nor its wrapper has shown it to be there.
        self.is_silent = False  # For too long.
        self.end: End | None = None  # Its wrapper's result, and then the conclusion.
        self.is_doubtful = False  # Its wrapper says that it may have been requeued.
        self.unsure_since: float | None = None  # That only one of the wrapper and the pool has said that it is over.
        self.holding: list[tuple[int, Amounts]] = []  # Rows that it uses, or is expected to. Empty in the backlog.
        self.expected_since: float | None = None
        self.moving_to: list[tuple[int, Amounts]] = []  # Rows kept for it elsewhere while it is withdrawn.
        self.moving_since = 0.0


class Pool:
    def __init__(self, terms: PoolTerms) -> None:
        self.terms = terms
        self.name, self.public_name = terms.name, public_name(terms.name)
        self.classes: list[NodeClass] = []
        self.class_rows: list[Numbers] = []
        self.class_places: dict[str, int] = {}  # In those two, by name.
        self.row_set: dict[int, None] = {}
        self.families = Families()
        self.rows_by_name: dict[str, list[int]] = {}
        self.is_crew, self.is_quota = self.name.endswith(CREW), self.name.endswith(QUOTA)
        self.is_described = False
        self.problem: str | None = None
        # The rest concerns batch pools.
        self.needs_a_person = False
        self.native_max_jobs: int | None = None
        self.paused_until = 0.0
        self.pause_reason = ""
        self.setbacks = 0
        self.paused_users: dict[str, tuple[float, str]] = {}  # Until when, and why.
        self.user_setbacks: dict[str, int] = {}
        self.false_starts: dict[str, int] = {}  # By user: jobs in a row that ended before the gate.
        self.silent_users: set[str] = set()  # Those whose spools cannot be read.
        self.forwards: dict[int, Forward] = {}
        self.pending: dict[str, dict[int, Forward]] = {}  # By shape.
        self.suitors: dict[object, tuple[Job, Shape]] = {}  # They wait for its backlog, so lesser jobs stay out.
        self.unsent: set[int] = set()
        self.stalled: set[str] = set()  # Shapes that did not start here although there seemed to be room.
        self.prompt_wait_s = 0.0  # The usual wait when there is room...
        self.backlog_wait_s: float | None = None  # ...and when there is none.
        self.recent_starts = 0.0
        self.last_start_at = self.last_taken_at = 0.0
        self.pilots: dict[int, Job] = {}  # Leases too.
        self.piloted: set[str] = set()  # Shapes that wait for its pilots, rather than being forwarded.
        self.surplus_since: dict[int, float] = {}
        self.promised_rows = 0  # Those on which pilots are yielding, as bits...
        self.promised_to: set[Account] = set()  # ...and to whom.
        self.room_made_at: dict[Account, float] = {}  # For whom a pilot has left, until a job of theirs starts.
        self.direct: dict[tuple[str, str], Claim] = {}  # By group and user: what runs there without anyq.
        self.direct_at = 0.0
        # These concern clouds, as do `pilots` and the pause.
        self.tracks: dict[int, Track] = {}  # By job.
        self.outside: Amounts = {}  # What VMs that have no attempt hold.
        self.foreign_instances = 0

    @cached_property
    def rows(self) -> Numbers:
        return np.fromiter(self.row_set, np.int64)

    @property
    def machine_rows(self) -> Numbers:
        """One for each node, in however many queues it is."""
        if len(self.rows_by_name) == len(self.rows):
            return self.rows
        return np.array([twins[0] for twins in self.rows_by_name.values()], np.int64)

    def classes_changed(self) -> None:
        self.is_described = True
        vars(self).pop("rows", None)

    @property
    def cloud(self) -> CloudTerms:
        if self.terms.cloud is None:
            raise LookupError(f"pool {self.name} is no cloud")
        return self.terms.cloud

    @property
    def has_flavours(self) -> bool:
        """Its nodes are only matched against. Nothing runs on them."""
        return self.terms.cloud is not None and self.name == self.public_name

    @property
    def keeps_guarantees(self) -> bool:
        if self.terms.cloud:
            return self.is_quota and self.terms.is_dedicated
        return not self.is_crew and (self.terms.is_dedicated or not self.terms.forwards)


class Purpose(Enum):
    PASSING = "for the rest of one pass, against less deserving jobs"
    DRAIN = "until the task starts, against narrower jobs"
    KEPT = "for one pass, for whichever wide task comes first"
    PLEDGE = "made by preemption, against everything"


class Reservation:
    """Room on agents that is held for one task."""

    def __init__(self, purpose: Purpose, job: Job | None, shape: Shape, needs: dict[int, Amounts]) -> None:
        self.purpose, self.job, self.shape, self.needs = purpose, job, shape, needs  # By row.
        self.at = math.inf  # When it is expected to be ready.
        self.sure_at: float | None = None  # When it must be ready, by stated limits. Good for one pass.
        self.promised_at = math.inf  # After that, only what is all but sure to end in time may use them.
        self.review_at = math.inf
        self.spare: dict[int, Amounts] = {}  # By row, what will be free then and is not needed. Good for one pass.
        self.has_had_turn = False
        self.due_back_at = math.inf  # If it is inside a guaranteed allocation.
        self.claim: Claim | None = None


class Peers(NamedTuple):
    """The users of one group who wait in one arena."""

    usage: float  # The group's.
    mean_appetite: float
    lines: int
    at: float
    churn: int  # The group's, then.


class Line:
    """The shapes with which one user, in one group, waits in an arena."""

    def __init__(self, payer: Payer, history: History) -> None:
        self.payer, self.history, self.learnt = payer, history, history.count
        self.served_at = 0.0  # When the first in it last started a task.
        self.turns: list[Turn] = []  # A heap. An entry counts only if it is the shape's `turn`.
        self.keyed: tuple[Turn, Peers | None, int, UserKey] | None = None  # Its latest key, after what that came from.


class Arena:
    """Waiting shapes whose rows overlap, directly or through others. What happens in another cannot concern them."""

    def __init__(self) -> None:
        self.bits = 0
        self.mask: Mask = np.zeros(0, np.bool_)
        self.rows: Numbers = np.zeros(0, np.int64)
        self.batch_pools: list[Pool] = []
        self.lines: dict[Account, Line] = {}
        self.peers: dict[Account, Peers] = {}  # By group.
        self.widths: Counter[int] = Counter()  # How many shapes need how many cores on one node.
        self.is_restless = False  # Something other than room on its rows may let a task start.


class Overview:
    """What follows from the nodes, until they change."""

    def __init__(self, version: int = -1) -> None:
        self.version = version
        self.on_agent: Mask = np.zeros(0, np.bool_)
        self.pools: list[Pool] = []
        self.pool_of: Numbers = np.zeros(0, np.int64)  # Each row's place in `pools`.
        self.has_deadlines = False
        self.time_limits: list[int] = []
        self.loans: dict[int, Loan] = {}  # By row.
        self.tenancies: dict[float, Tenancy] = {}  # By reclaim time, at a large site.
        self.reaches: dict[object, Reach] = {}
        self.standings: dict[int, tuple[Scores, Numbers]] = {}  # By the identity of ranks: they, and each row's place.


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
    attempts_on: dict[tuple[str, str], dict[int, Attempt]] = {}  # Those that hold any of an agent's node, by its key.
    dependents: dict[int, set[int]] = {}
    graphs: dict[int, Graph] = {}  # Of the jobs that are DAGs.
    aborted: dict[int, Job] = {}  # DAGs whose other tasks are yet to be stopped.
    sleepers: list[tuple[float, int]] = []  # A heap of the jobs that may not begin yet.
    shapes: dict[str, Shape] = {}
    waiting: dict[str, Shape] = {}  # The shapes that may have a task ready.
    arrivals: dict[str, Shape] = {}  # Those of them whose place in line is yet to be found.
    arenas: list[Arena] = []
    arenas_version: int = -1
    brisk: dict[str, Shape] = {}  # Those that may be fetched ahead.
    moved: list[tuple[int, str]] = []  # Jobs and shapes of tasks that have just left a pool for room elsewhere.
    holders: dict[str, Shape] = {}  # The shapes that have slots on agents.
    books: Books = field(default_factory=lambda: Books(SiteTerms()))
    adrift: dict[int, Claim] = {}  # By attempt: what runs on agents that have not called since the server started.
    silences: dict[tuple[str, str], Silence] = {}  # By agent's key.
    silences_reviewed_at: float = 0
    uncharged: dict[int, float] = {}  # By attempt that is out of contact: when it ceased to be charged.
    run_sums: tuple[float, float] = (0, 0)  # Of all tasks' run times and of their squares, the latest counting most.
    time_scale: float = 1  # From 0 to 1: how long the site's tasks are, against a site of long ones.
    histories: dict[object, History] = {}
    reserved: dict[int, list[Reservation]] = {}  # By row: one of any purpose, or any number of pledges.
    held: dict[tuple[str, str], list[tuple[Shape, Amounts]]] = {}  # By agent's key: the tasks that holds have there.
    berths: dict[int, list[tuple[Shape, Claim]]] = {}  # By hold: what each of its berths counts as.
    vacated: dict[Agent, Lane] = {}  # Where a wide slot has just closed.
    dozing: dict[Agent, None] = {}  # The agents that have suspended tasks.
    questions: dict[tuple[str, str], None] = {}  # Pairs of shapes that lack a ruling.
    idling: dict[str, int] = {}  # By pool: the cores that draining has kept idle since `idling_since`.
    idling_since: float = 0
    closed: set[tuple[str, str]] = set()  # The hosts that are drained by hand, by public pool name.
    drains_due_at: float = 0
    drains_version: int = -1
    wake_at: float = math.inf  # When time alone next brings a decision on agents.
    overview: Overview = field(default_factory=Overview)
    batch_pools: list[Pool] = []
    clouds: list[Pool] = []
    clouds_at: float = 0  # When their VMs may next be reviewed.
    rematch_at: float = 0  # Until then, while the nodes are at `matched_version`, all their verdicts are good.
    matched_version: int = -1
    noting_at: float = 0  # When the books may next hear who is waiting.
    has_node_ranks: bool = False
    nodes: NodeTable = field(default_factory=NodeTable)
    pools: dict[str, Pool] = {}
    agents: dict[tuple[str, str], Agent] = {}  # By pool and node name.
    fed: dict[Lane, None] = {}  # The lanes that may have a surplus.
    settling_until: float = 0.0  # Until then, Rank waits for pools that have not described themselves.
    provision_at: float = 0.0
    yielding_at: float = 0.0
    hosts: dict[tuple[str, str], Record] = {}  # By public pool name and host.
    records_of: dict[int, dict[int, Record]] = {}  # By job, those that know of it.
    suspects: dict[tuple[str, str], Record] = {}  # Those of them that are barred.
    outbox: Outbox = field(default_factory=Outbox)

    def shape(self, key: str, demand: Demand) -> Shape:
        return self.shapes.get(key) or self.shapes.setdefault(key, Shape(key, demand))

    def agent_at(self, row: int) -> Agent:
        node = self.nodes[row]
        return self.agents[node.pool, node.name]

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
        used.update(self.waiting, self.holders)
        self.shapes = {key: shape for key, shape in self.shapes.items() if key in used}
        for shape in self.shapes.values():
            shape.rulings = {key: ruling for key, ruling in shape.rulings.items() if key in used}
        if len(self.histories) > MAX_HISTORIES:
            self.histories = {
                key: each for key, each in self.histories.items() if isinstance(key, tuple) or key in used
            }
        for pool in self.pools.values():
            pool.stalled &= used
            pool.piloted &= used
