"""Who holds how much, and has held lately. Tasks, pilots and what groups run directly are all claims here."""

import math
from collections.abc import Iterable

from anyq.core.model import PEER, Demand
from anyq.core.terms import GroupTerms, SiteTerms, Standing
from anyq.nodes import Amounts

Load = tuple[int, int, int, int]
RESOURCES = ("cpus", "memory_mib", "gpus", "tasks")
CPUS, MEMORY, GPUS, TASKS = range(4)
PLENTY = 2**62
PAST_WEIGHT = 0.9
IN_A_PILOT: Load = (0, 0, 0, 1)  # The pilot is charged for the cores.


def load_of(needs: Iterable[Amounts], tasks: int = 1) -> Load:
    cpus = memory_mib = gpus = 0
    for need in needs:
        cpus += need.get("cpus", 0)
        memory_mib += need.get("memory_mib", 0)
        gpus += need.get("gpus", 0)
    return (cpus, memory_mib, gpus, tasks)


class Account:
    """Of a group, a user in a group, a user as a whole, a queue or a route. Its lists follow RESOURCES."""

    def __init__(self, kind: str, name: str, terms: Standing, parent: "Account | None" = None) -> None:
        self.kind, self.name, self.terms, self.parent = kind, name, terms, parent
        self.limits = [(RESOURCES.index(each), amount) for each, amount in terms.limits.items()]
        stated = terms.allocation if isinstance(terms, GroupTerms) else {}
        self.allocation = {RESOURCES.index(each): amount for each, amount in stated.items() if amount > 0}
        self.allocated = [self.allocation.get(each, 0) for each in (CPUS, MEMORY, GPUS)]
        self.bounds = dict(self.allocation)  # With the memory that goes with its cores, at a site with guarantees.
        self.implies_memory = CPUS in self.allocation and "memory_mib" not in stated
        self.reclaim_s = terms.reclaim_s if isinstance(terms, GroupTerms) and self.allocation else None
        self.claimed = [0, 0, 0, 0]  # With what is about to start, and without what is being evicted.
        self.held = [0, 0, 0, 0]
        self.counted = [0, 0, 0, 0]  # Against limits: all that is claimed, held or suspended.
        self.churn = 0  # How many claims have come or gone.
        self.idle = 0  # Of a route: its jobs that are pending in batch pools.
        self.mean = [0.0, 0.0, 0.0]  # Of `held`, decaying...
        self.at = 0.0  # ...up to this time.
        self.is_waiting = False
        self.forgone = 1.0  # The part of its allocation that it has not asked for, decaying likewise.
        self.reserved_cpus = self.reclaimed_cpus = 0  # What is being drained for it, and the part that it is owed.
        self.full_at = 0.0  # When it last had its whole allocation.
        self.owed: dict[float, list[int]] = {}  # By reclaim time: what it and those beneath keep for longer, or may.

    def age(self, now: float, half_life_s: float) -> None:
        if now > self.at:
            kept, held, mean = 0.5 ** ((now - self.at) / half_life_s), self.held, self.mean
            self.at = now
            if self.allocation:
                unasked = 0 if self.is_waiting else self.unused(held)
                self.forgone = unasked + (self.forgone - unasked) * kept
            mean[0] = held[0] + (mean[0] - held[0]) * kept
            mean[1] = held[1] + (mean[1] - held[1]) * kept
            mean[2] = held[2] + (mean[2] - held[2]) * kept

    def unused(self, amounts: list[int] | list[float]) -> float:
        return max(0, 1 - max(amounts[each] / amount for each, amount in self.allocation.items()))

    def entitled(self, load: Load) -> int:
        """How many more of `load` its allocation covers. GPUs are in nobody's allocation unless it names them."""
        fewest = PLENTY
        for each, amount in self.bounds.items():
            if load[each] and (count := (amount - self.claimed[each]) // load[each]) < fewest:
                fewest = count
        return fewest if 0 < fewest < PLENTY and (not load[GPUS] or GPUS in self.allocation) else 0

    def is_borrowing(self, load: Load, less: Load = (0, 0, 0, 0)) -> bool:
        """Whether a task of this load is above the allocation, with `less` given back already."""
        counted = [each for each in self.bounds if load[each]]
        if not counted or (load[GPUS] and GPUS not in self.allocation):
            return True
        return any(self.claimed[each] - less[each] > self.bounds[each] for each in counted)

    def covers(self, amounts: list[int], load: Load) -> bool:
        """Whether work of this load is inside the allocation, if the account has `amounts` with it."""
        a, b, c = (held - amount for held, amount in zip(self.claimed, amounts, strict=False))
        return not self.is_borrowing(load, (a, b, c, 0))

    def guaranteed(self, resource: int, horizon_s: float) -> int:
        return self.bounds.get(resource, 0) if self.reclaim_s is not None and self.reclaim_s <= horizon_s else 0

    def unclaimed(self, resource: int, horizon_s: float) -> int:
        """What it is guaranteed, less what it keeps for longer and what its subgroups are guaranteed."""
        return max(0, self.guaranteed(resource, horizon_s) - self.owed[horizon_s][resource])


class Payer:
    """The accounts that one user's work in one group, queue and route is charged to."""

    def __init__(self, member: Account, path: list[Account], meters: list[Account], queue: str | None) -> None:
        self.member, self.path, self.group = member, path, path[0]  # The path goes up, and ends below the root.
        self.key = (self.group.name, member.name, queue)
        self.accounts = [member, *path, *meters]
        self.capped = [each for each in (*path, *meters) if each.limits]
        self.route = next((each for each in meters if each.kind == "route"), None)
        self.allocated = [each for each in path if each.allocation]
        self.priority = (self.group.terms.priority, member.terms.priority)
        # The nearest group that says what its whole-node jobs evict. Its subgroups count as its own.
        stated = [(each.terms.whole_node_evicts, each.name) for each in path if isinstance(each.terms, GroupTerms)]
        self.whole_node_evicts, self.family = next((each for each in stated if each[0] != "nothing"), ("nothing", ""))


class Claim:
    """Any number of like pieces of capacity. `may_be_evicted` and `is_kept` depend on the pool that has them."""

    def __init__(self, demand: Demand, load: Load, is_kept: bool, may_be_evicted: bool) -> None:
        self.demand, self.load, self.is_kept, self.may_be_evicted = demand, load, is_kept, may_be_evicted
        self.claimed = self.held = self.counted = 0


class Books:
    def __init__(self, terms: SiteTerms) -> None:
        self.terms = terms
        self.root = Account("group", "", GroupTerms())
        self.groups: dict[str, Account] = {}
        self.leaves: dict[str, Account] = {}  # Where a group's own jobs go, beside those of its subgroups.
        self.members: dict[tuple[str, str], Account] = {}
        self.meters: dict[tuple[str, str], Account] = {}
        self.claims: dict[Claim, None] = {}
        self.has_volunteers = False  # Whether work that has agreed to be preempted has been seen.
        self.capacity = [0, 0, 0]  # Of the pools in which a guarantee can be kept.
        self.cores_per = [1.0, 0.0, 0.0]  # What each resource counts for, by how much of it there is.
        self._waiting: set[Account] = set()
        self._payers: dict[tuple[str, str, str | None, str | None], Payer] = {}
        for name, group in terms.groups.items():
            self.groups[name] = Account("group", name, group, self.groups.get(name.rpartition(".")[0], self.root))
        for account in self.groups.values():
            self.leaves[account.name] = self._own_part(account)
        self.guarantors = [each for each in self.groups.values() if each.reclaim_s is not None]
        self.horizons = sorted({each.reclaim_s or 0 for each in self.guarantors})
        self._memory_per_core = 0.0
        self.depth = max((len(self._path(leaf, True)) for leaf in self.leaves.values()), default=0)
        self._count_owed()

    def _count_owed(self) -> None:
        self.guaranteed = sorted({resource for each in self.guarantors for resource in each.bounds})
        accounts = dict.fromkeys([self.root, *self.groups.values(), *self.leaves.values()])
        for account in accounts:
            account.owed = {horizon_s: [0, 0, 0] for horizon_s in self.horizons}
        for account in reversed(accounts):
            for horizon_s, above in account.parent.owed.items() if account.parent else ():
                for each in self.guaranteed:
                    above[each] += max(account.owed[horizon_s][each], account.guaranteed(each, horizon_s))
        for claim in self.claims:
            self._owe_for(claim, claim.claimed)

    def resize(self, capacity: list[int]) -> None:
        """Cores are of no use without memory, so an allocation that names none has its part of what no other names."""
        self.capacity = capacity
        if not self.horizons:
            return
        stated = [each.allocation for each in self.leaves.values() if each.reclaim_s and MEMORY in each.allocation]
        cpus, memory_mib = (capacity[n] - sum(each.get(n, 0) for each in stated) for n in (CPUS, MEMORY))
        per_core = max(0, min(capacity[MEMORY] / max(1, capacity[CPUS]), memory_mib / max(1, cpus)))
        if per_core != self._memory_per_core:
            self._memory_per_core = per_core
            for account in (*self.groups.values(), *self.leaves.values()):
                implied_mib = int(account.allocation[CPUS] * per_core) if account.implies_memory else 0
                account.bounds = account.allocation | ({MEMORY: implied_mib} if implied_mib else {})
            self._count_owed()

    def guaranteed_in_all(self, resource: int) -> int:
        owed = Books(self.terms).root.owed
        return owed[self.horizons[-1]][resource] if self.horizons else 0

    def _own_part(self, account: Account) -> Account:
        children = [each for each in self.groups.values() if each.parent is account]
        if not children:
            return account
        terms = self.terms.groups[account.name]
        left = {
            name: amount - sum(each.allocation.get(RESOURCES.index(name), 0) for each in children)
            for name, amount in terms.allocation.items()
        }
        return Account("group", account.name, GroupTerms(allocation=left, priority=terms.priority), account)

    def _path(self, account: Account | None, only_allocated: bool = False) -> list[Account]:
        path = []
        while account is not None and account is not self.root:
            path += [account] if account.allocation or not only_allocated else []
            account = account.parent
        return path

    def payer(self, demand: Demand) -> Payer:
        key = (demand.group, demand.owner, demand.queue, demand.route)
        return self._payers.get(key) or self._payers.setdefault(key, self._new_payer(*key))

    def _new_payer(self, group: str, user: str, queue: str | None, route: str | None) -> Payer:
        """A group that is no longer configured goes on, with no allocation."""
        leaf = self.leaves.get(group) or self.leaves.setdefault(group, Account("group", group, GroupTerms(), self.root))
        if leaf.parent is self.root:
            leaf.owed = leaf.owed or {horizon_s: [0, 0, 0] for horizon_s in self.horizons}
        person = Standing() if group.startswith(PEER) else self.terms.user(user)
        member = self.members.setdefault((group, user), Account("member", user, person, leaf))
        limited = [("user", user, person), ("queue", queue or "", self.terms.queues.get(queue or "", Standing()))]
        meters = [self.meters.setdefault(each[:2], Account(*each)) for each in limited if each[2].limits]
        if route in self.terms.routes:
            meters.append(self.meters.setdefault(("route", route), Account("route", route, self.terms.routes[route])))
        return Payer(member, self._path(leaf), meters, queue)

    def return_s(self, demand: Demand, may_be_evicted: bool) -> float:
        """How soon capacity that is lent to this work can be had back."""
        preemption, limit_s = self.terms.preemption, demand.request.get("time_s", math.inf)
        if demand.is_for_leased_nodes:  # They are not in `capacity`.
            return 0
        if demand.flavour and not demand.is_pilot:
            return round(preemption.min_run_s + self.terms.leases.return_s, 3) if demand.preemptible else math.inf
        if may_be_evicted and (demand.preemptible or "allocation" in preemption.grounds):
            return min(limit_s, preemption.min_run_s + preemption.grace_s)
        return limit_s

    def memory_return_s(self, demand: Demand) -> float:
        """At the least. A task that is suspended keeps its memory."""
        may_keep = self.terms.preemption.suspends and not demand.flavour and not demand.is_for_leased_nodes
        return demand.request.get("time_s", math.inf) if may_keep else 0

    def set(self, claim: Claim, claimed: int, held: int, now: float, suspended: int = 0) -> None:
        counted, load = max(claimed, held) + suspended, claim.load
        more_claimed, more_held, more_counted = claimed - claim.claimed, held - claim.held, counted - claim.counted
        if not more_claimed and not more_held and not more_counted:
            return
        payer, half_life_s = self.payer(claim.demand), self.terms.half_life_s
        claim.claimed, claim.held, claim.counted = claimed, held, counted
        self.has_volunteers |= claim.demand.preemptible
        if counted:
            self.claims[claim] = None
        else:
            del self.claims[claim]
        if payer.route and not claim.may_be_evicted:  # Only what is on an agent may be.
            payer.route.idle += more_claimed - more_held
        for account in payer.capped:
            account.counted = [old + amount * more_counted for old, amount in zip(account.counted, load, strict=True)]
        for account in payer.allocated if more_claimed < 0 else ():
            if not account.entitled(load):
                account.full_at = now
        cpus, memory_mib, gpus, tasks = load
        for account in payer.accounts:
            if now > account.at:
                account.age(now, half_life_s)
            account.churn += abs(more_claimed)
            for amounts, times in ((account.claimed, more_claimed), (account.held, more_held)):
                amounts[0] += cpus * times
                amounts[1] += memory_mib * times
                amounts[2] += gpus * times
                amounts[3] += tasks * times
        if self.horizons:
            self._owe_for(claim, more_claimed)

    def _owe_for(self, claim: Claim, more: int) -> None:
        if claim.is_kept:
            return_s = self.return_s(claim.demand, claim.may_be_evicted)
            for horizon_s, each in self._at_stake(claim.load, return_s, self.memory_return_s(claim.demand)):
                self._owe(self.payer(claim.demand), horizon_s, each, claim.load[each] * more)

    def _at_stake(self, load: Load, return_s: float, memory_return_s: float) -> list[tuple[float, int]]:
        """The reclaim times that this load outlasts, each with a guaranteed resource that it holds."""
        return [
            (horizon_s, each)
            for horizon_s in self.horizons
            for each in self.guaranteed
            if load[each] and (horizon_s < return_s or (each == MEMORY and horizon_s < memory_return_s))
        ]

    def _owe(self, payer: Payer, horizon_s: float, resource: int, more: int) -> None:
        for account in (*payer.path, self.root):
            owed, floor = account.owed[horizon_s], account.guaranteed(resource, horizon_s)
            before = max(owed[resource], floor)
            owed[resource] += more
            more = max(owed[resource], floor) - before

    def within_limits(self, payer: Payer, load: Load) -> tuple[int, tuple[Account, int] | None]:
        """How many more of `load` the limits allow, and the account and resource that allow the fewest."""
        fewest, tightest = PLENTY, None
        for account in payer.capped:
            for each, amount in account.limits:
                if load[each]:
                    count = (amount - account.counted[each]) // load[each]
                    if count < fewest:
                        fewest, tightest = count, (account, each)
        return max(0, fewest), tightest

    def idle_room(self, payer: Payer) -> int:
        """How many more native jobs its route lets wait in batch pools."""
        if payer.route is None or (most := self.terms.routes[payer.route.name].max_idle) is None:
            return PLENTY
        return max(0, most - payer.route.idle)

    def lendable(self, payer: Payer, load: Load, return_s: float, memory_return_s: float = 0) -> int:
        """How many more of `load` can be kept for `return_s` with every guarantee still good."""
        fewest = PLENTY
        for horizon_s, each in self._at_stake(load, return_s, memory_return_s):
            slack = sum(account.unclaimed(each, horizon_s) for account in payer.path)
            slack += max(0, self.capacity[each] - self.root.owed[horizon_s][each])
            fewest = min(fewest, slack // load[each])
        return fewest

    def lendable_to(self, demand: Demand, load: Load, may_be_evicted: bool) -> int:
        return self.lendable(
            self.payer(demand), load, self.return_s(demand, may_be_evicted), self.memory_return_s(demand)
        )

    def debt(self, account: Account, horizon_s: float) -> tuple[float, int]:
        """The cores and GPUs that a guarantor could yet ask for. Memory counts as the cores that it goes with."""
        bounds, cores = account.bounds, float(account.unclaimed(CPUS, horizon_s))
        if MEMORY in bounds:
            whole = bounds.get(CPUS) or bounds[MEMORY] * self.cores_per[MEMORY]
            by_memory = whole * account.unclaimed(MEMORY, horizon_s) / bounds[MEMORY]
            cores = min(cores, by_memory) if CPUS in bounds else by_memory
        return cores, account.unclaimed(GPUS, horizon_s)

    def slow_cpus(self, horizon_s: float) -> int:
        """Those that are kept for longer than this, in all pools that keep guarantees."""
        return self.root.owed[horizon_s][CPUS] - sum(each.unclaimed(CPUS, horizon_s) for each in self.guarantors)

    def cores(self, amounts: list[int] | list[float] | Load) -> float:
        """The dominant resource, as the cores that are the same share of the site."""
        per = self.cores_per
        cpus, by_memory, by_gpus = amounts[0], amounts[1] * per[1], amounts[2] * per[2]
        most = cpus if cpus >= by_memory else by_memory  # A pass asks thousands of times, and `max` is slower.
        return most if most >= by_gpus else by_gpus

    def allocated_cores(self, account: Account) -> float:
        return self.cores(account.allocated)

    def usage(self, account: Account, now: float) -> float:
        """What fair share goes by, in cores. The present counts too, or one pass would give everything to one user."""
        if now > account.at:
            account.age(now, self.terms.half_life_s)
        present = self.cores(account.claimed) + account.reserved_cpus
        return PAST_WEIGHT * self.cores(account.mean) + (1 - PAST_WEIGHT) * present

    def excess(self, account: Account, now: float) -> float:
        """Below the allocation, the part of it that is missing, as a negative number; above, the cores per weight."""
        usage, allocated = self.usage(account, now), self.allocated_cores(account)
        usage += PAST_WEIGHT * allocated * account.forgone  # Leaving it unused earns no claim on the rest.
        return usage / allocated - 1 if usage < allocated else (usage - allocated) / account.terms.weight

    def note_waiting(self, payers: Iterable[Payer], now: float) -> None:
        """All who have work that waits."""
        waiting = {account for payer in payers for account in payer.allocated}
        for account in waiting ^ self._waiting:
            account.age(now, self.terms.half_life_s)
            account.is_waiting = account in waiting
        self._waiting = waiting

    def remember(self, group: str, user: str, mean: list[float], now: float) -> None:
        """Add usage from before these books were opened."""
        payer = self.payer(Demand(group=group, owner=user))
        for account in (payer.member, *payer.path):
            account.age(now, self.terms.half_life_s)
            account.mean = [old + new for old, new in zip(account.mean, mean, strict=True)]
            account.forgone = account.unused(account.mean) if account.allocation else 0

    def under(self, terms: SiteTerms, now: float) -> "Books":
        """The same claims and history, on other terms."""
        books = Books(terms)
        for (group, user), account in self.members.items():
            account.age(now, self.terms.half_life_s)
            books.remember(group, user, account.mean, now)
        for claim in self.claims:
            claimed, held, suspended = claim.claimed, claim.held, claim.counted - max(claim.claimed, claim.held)
            claim.claimed = claim.held = claim.counted = 0
            books.set(claim, claimed, held, now, suspended)
        return books
