"""What the core needs to know of a site's policy."""

from typing import Literal

from msgspec import Struct, field

from anyq.core.rules import Rules
from anyq.nodes import Amounts

Ground = Literal["allocation", "nice", "group", "user", "priority"]
Evicts = Literal["nothing", "other groups", "everything"]

EVERYONE = "*"


class Standing(Struct, frozen=True, kw_only=True):
    """Of a group, a user or a queue."""

    weight: float = 1
    priority: int = 0
    limits: Amounts = {}  # Of "cpus", "memory_mib", "gpus" and "tasks".


class GroupTerms(Standing, frozen=True, kw_only=True):
    allocation: Amounts = {}
    reclaim_s: float | None = None
    whole_node_evicts: Evicts = "nothing"


class RouteTerms(Standing, frozen=True, kw_only=True):
    max_idle: int | None = None  # Native jobs, pilots included, that are pending in batch pools.


class PreemptionTerms(Struct, frozen=True, kw_only=True):
    grounds: frozenset[Ground] = frozenset()
    has_expression: bool = False
    min_run_s: float = 0
    signal: int = 15
    grace_s: float = 30
    suspends: bool = False


class LeaseTerms(Struct, frozen=True, kw_only=True):
    term_s: float = 30 * 3600
    notice_s: float = 600
    save_s: float = 120
    has_hook: bool = False

    @property
    def return_s(self) -> float:
        return self.notice_s + self.save_s


class SiteTerms(Struct, frozen=True, kw_only=True):
    groups: dict[
        str, GroupTerms
    ] = {}  # A parent comes before its children, whose names go on from its own after a ".".
    users: dict[str, Standing] = {}
    queues: dict[str, Standing] = {}
    routes: dict[str, RouteTerms] = {}
    half_life_s: float = 86400
    preemption: PreemptionTerms = PreemptionTerms()
    leases: LeaseTerms = LeaseTerms()
    max_draining: int | None = None  # Nodes. None: a share of those that fit.
    keep_s: float = 4 * 3600
    rules: Rules = field(default_factory=Rules)
    evicts: bool = False  # Whether anything is preempted that has not agreed to it.
    restrains: bool = False  # Whether there is any limit or guarantee.

    def user(self, name: str) -> Standing:
        return self.users.get(name) or self.users.get(EVERYONE) or Standing()
