"""Making and releasing holds, within the bounds that keep a user from hoarding."""

import time

from anyq.core import holds
from anyq.core.model import Berth, Hold
from anyq.errors import AnyqError, ForbiddenError, InputError, NotFoundError
from anyq.server import availability_answers as answers
from anyq.server import set_plans
from anyq.server.availability import can_hold
from anyq.server.desk import Desk
from anyq.server.signin.person import Person
from anyq.units import counted, show_seconds

USUAL_S = 60
MAX_HOLDS_EACH = 8
MAX_PIECES = 4096  # Of one user's holds. They are written with every commit.


def _cpus(berths: list[Berth]) -> int:
    return sum(need["cpus"] * berth.count for berth in berths for need in berth.nodes.values())


def _view(hold: Hold) -> answers.HoldView:
    return {
        "id": hold.id,
        "holder": hold.holder,
        "users": sorted({each.owner for each in hold.demands}),
        "made_at": hold.made_at,
        "expires_at": hold.expires_at,
        "tasks": hold.tasks,
        "redeemed": hold.redeemed,
        "cpus": _cpus(hold.berths),
        "nodes": len({(berth.pool, name) for berth in hold.berths if berth.count for name in berth.nodes}),
    }


class Holds:
    def __init__(self, desk: Desk) -> None:
        self.desk, self.engine, self.site = desk, desk.engine, desk.site

    def _current(self) -> list[Hold]:
        """This changes nothing, so a pass that is under way goes on."""
        now = time.time()
        return [hold for hold in self.engine.state.counters.holds if hold.ended_at is None and now < hold.expires_at]

    def _settle(self) -> None:
        """Before a change: end the holds that have expired, and give those from the store their room."""
        with self.engine.changing() as state:
            holds.current(state, time.time())

    def _is_bounded(self, person: Person) -> bool:
        return self.engine.is_shared and not person.is_administrator

    def _own(self, person: Person) -> list[Hold]:
        return [each for each in self._current() if each.holder == person.user]

    def terms(self, person: Person) -> answers.HoldTerms:
        state, policy = self.engine.state, self.site.config.policy
        in_all = sum(int(state.nodes.total["cpus"][each.rows].sum()) for each in state.pools.values() if can_hold(each))
        left = int(policy.hold_share * in_all) - sum(_cpus(each.berths) for each in self._own(person))
        return {"longest_s": policy.hold_time, "cpus_left": max(0, left) if self._is_bounded(person) else None}

    async def create(self, wishes: answers.HoldWishes, person: Person) -> answers.HoldView:
        longest_s, key = self.site.config.policy.hold_time, wishes.get("key")
        for_s = wishes.get("for_s", min(USUAL_S, longest_s))
        if for_s > longest_s:
            raise InputError(f"a hold lasts {show_seconds(longest_s)} at most")
        wanted = await set_plans.wishes_of(self.desk, wishes["jobs"], person)
        await self.engine.durable()  # Jobs that wait have their pass first.
        self._settle()
        hold = next((each for each in self._own(person) if key and each.key == key), None)
        if hold is None:
            hold = self._drafted(wanted, for_s, person)
            self._check_bounds(hold, person)
            hold.key = key
            with self.engine.changing() as state:
                holds.grant(state, hold, hold.made_at)
        view = _view(hold)
        await self.engine.durable()
        return view

    def _drafted(self, wanted: list[set_plans.Wish], for_s: float, person: Person) -> Hold:
        state = self.engine.state
        planned = set_plans.plan(state, wanted, for_s)
        tasks, start_now = planned.answer["tasks"], planned.answer["start_now"]
        if short := next((each for each in planned.answer["jobs"] if each["reason"]), None):
            raise AnyqError(
                f"nothing is held, since {start_now:,} of {counted(tasks, 'task')} could start now; "
                f"for {short['user']}'s job {short['name']}, {short['reason']}"
            )
        numbers = {shape: number for number, shape in enumerate(dict.fromkeys(each for each, _ in planned.places))}
        berths = [
            Berth(numbers[shape], pool.name, {state.nodes[row].name: need for row, need in holding}, count)
            for shape, (pool, holding, count) in planned.places
        ]
        now, demands = time.time(), [shape.demand for shape in numbers]
        return Hold(
            holder=person.user, made_at=now, expires_at=now + for_s, demands=demands, berths=berths, tasks=tasks
        )

    def _check_bounds(self, hold: Hold, person: Person) -> None:
        own, left, cpus = self._own(person), self.terms(person)["cpus_left"], _cpus(hold.berths)
        if sum(len(berth.nodes) for each in (hold, *own) for berth in each.berths) > MAX_PIECES:
            raise InputError(f"your holds may have {MAX_PIECES:,} shares of nodes in all")
        if left is None:
            return
        if len(own) >= MAX_HOLDS_EACH:
            raise AnyqError(f"you have {MAX_HOLDS_EACH} holds, which is the limit; use or release one")
        if cpus > left:
            share = f"{self.site.config.policy.hold_share:.0%}"
            raise AnyqError(f"that takes {counted(cpus, 'core')}, and you may hold {left:,} more: {share} of all")
        for each in self.engine.state.counters.holds:
            if each.holder == person.user and (wait_s := holds.rests_until(each) - hold.made_at) > 0:
                raise AnyqError(f"hold {each.id} kept room idle, so you may hold again in {show_seconds(wait_s + 1)}")

    def listing(self, person: Person) -> list[answers.HoldView]:
        views = map(_view, self._current())
        return [
            each for each in views if not self._is_bounded(person) or person.user in (each["holder"], *each["users"])
        ]

    async def release(self, number: int, person: Person) -> None:
        """One that is over already is no error, so that the request can be repeated."""
        if not 0 < number <= self.engine.state.counters.hold:
            raise NotFoundError(f"there is no hold {number}")
        self._settle()
        for hold in [each for each in self._current() if each.id == number]:
            if self._is_bounded(person) and hold.holder != person.user:
                raise ForbiddenError(f"hold {number} is not yours")
            with self.engine.changing() as state:
                holds.end(state, hold, time.time())
        await self.engine.durable()
