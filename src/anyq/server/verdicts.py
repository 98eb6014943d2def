"""Keeps waiting shapes matched: the ClassAds' verdict on each, less the nodes that the server knows it cannot use."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anyq.config import LocalConfig
from anyq.core import fit, inventory
from anyq.core.capacity import Mask
from anyq.core.model import Demand
from anyq.core.state import Shape, State, Verdict
from anyq.matching.matcher import ExpressionTooCostly
from anyq.matching.messages import Clause
from anyq.policy.assessor import VOLATILE_VERDICT_S
from anyq.pools.adapter import JobRefused
from anyq.server import faults
from anyq.server.engine import log
from anyq.server.loops import wait_for
from anyq.server.misfits import listed

if TYPE_CHECKING:
    from anyq.server.site import Site

MATCH_TOGETHER_S, MATCH_TOGETHER_PER_NODE_S = 3.0, 1e-4
MATCHED_AT_ONCE = 20  # A submission may have to wait for so many.


class Verdicts:
    def __init__(self, site: "Site") -> None:
        self.site, self.engine = site, site.engine
        self.judges: list[Callable[[Shape, Verdict], Awaitable[Verdict]]] = []  # Each may amend a verdict.
        self.are_due = asyncio.Event()

    async def assess(self, shape: Shape, explain: bool = False) -> list[Clause]:
        """Give the shape its verdict, and return the clauses that rule nodes out if asked to."""
        state = self.engine.state
        verdict, clauses = await self.site.assessor.verdict(state, shape, time.time(), explain)
        verdict = await self._judged(state, shape, verdict)
        if state is not self.engine.state:
            return []
        self._give(shape, verdict)
        return clauses

    async def _judged(self, state: State, shape: Shape, verdict: Verdict) -> Verdict:
        """Of no use if the engine has another state by then."""
        if state is not self.engine.state:
            return verdict
        is_local = not shape.demand.is_staged and not shape.demand.is_pilot
        if is_local and (refusals := self._keep_to_shared_folders(shape.demand, verdict.matches)):
            verdict = replace(verdict, refusals=refusals, expires_at=time.time() + VOLATILE_VERDICT_S)
        if shape.whole_node:
            verdict.refusals.update(self._keep_to_unshared_machines(verdict.matches))
        for judge in self.judges:
            verdict = await judge(shape, verdict)
        return verdict

    def _give(self, shape: Shape, verdict: Verdict) -> None:
        inventory.matched(self.engine.state, shape, verdict)
        for name in self.site.drivers:
            try:
                self.native_script(shape, name, "job")
            except JobRefused as error:
                verdict.refusals[name] = str(error)
                fit.reconsider(self.engine.state, shape)

    def _give_or_hold(self, shape: Shape, verdict: Verdict) -> None:
        """One request that an adapter fails on must not keep the others from their verdicts."""
        try:
            self._give(shape, verdict)
        except Exception as error:
            log.exception("a request could not be matched")
            with self.engine.changing() as state:
                inventory.unmatchable(state, shape, faults.note_for(error), time.time())

    def _keep_to_shared_folders(self, demand: Demand, matches: Mask) -> dict[str, str]:
        """Rule out the nodes that are not seen to share the folder, and say which pools that leaves none."""
        state, verdicts = self.engine.state, dict[str, list[bool | None]]()
        folder = demand.folder
        for name in self.site.drivers:
            if courier := self.site.courier_of(name, demand.runs_as):
                verdicts[name] = [folder is not None and courier.shares(folder)]
        verdicts |= {name: [False] for name in self.site.clouds}
        if not self.site.agents.has_couriers():
            return self._folder_refusals(verdicts)
        for key, connection in self.site.agents.connections.items():
            if (
                key[0] in self.site.config.pools
                and key in state.agents
                and (row := state.agents[key].node.row) < len(matches)
            ):
                courier = connection.courier
                verdicts.setdefault(key[0], []).append(
                    courier is None or (folder is not None and courier.shares(folder))
                )
                matches[row] &= bool(verdicts[key[0]][-1])
        return self._folder_refusals(verdicts)

    @staticmethod
    def _folder_refusals(verdicts: dict[str, list[bool | None]]) -> dict[str, str]:
        words = "the job relies on its folder, which this pool {} share; name its files with --input and --fetch"
        return {
            name: words.format("has not been seen to" if None in found else "does not")
            for name, found in verdicts.items()
            if not any(found)
        }

    def _keep_to_unshared_machines(self, matches: Mask) -> dict[str, str]:
        """Each pool has its own agent, and one cannot keep another's tasks off a machine that they share."""
        agents = {key: each for key, each in self.engine.state.agents.items() if key[0] in self.site.config.pools}
        local = [
            (name, self.site.host) for name, pool in self.site.config.pools.items() if isinstance(pool, LocalConfig)
        ]
        pools_on: dict[str, list[str]] = {}
        for pool, host in sorted({*agents, *local}):
            pools_on.setdefault(host, []).append(pool)
        refusals, has_own = {}, {pools[0] for pools in pools_on.values() if len(pools) == 1}
        for (pool, host), agent in agents.items():
            if len(pools_on[host]) > 1 and agent.node.row < len(matches):
                matches[agent.node.row] = False
                refusals[pool] = f"the job needs a whole node, and {host} is shared by pools {listed(pools_on[host])}"
        return {pool: words for pool, words in refusals.items() if pool not in has_own}

    def rows_for(self, shape: Shape, pool: str) -> list[int]:
        rows = self.engine.state.pools[pool].rows
        return rows[fit.fitting(self.engine.state, shape)[rows]].tolist()  # type: ignore[no-any-return]

    def native_script(self, shape: Shape, pool: str, name: str) -> str | None:
        driver, rows = self.site.drivers.get(pool), self.rows_for(shape, pool)
        if driver is None or not rows:
            return None
        return driver.adapter.script(driver.handover.request(0, name, shape.demand, driver.handover.nodes_of(rows)))

    async def keep_matched(self) -> None:
        await wait_for(self.are_due, None)
        while unsettled_s := self.engine.passes.unsettled_s(self.engine.state):
            await asyncio.sleep(unsettled_s)
        state = self.engine.state
        shapes = deque(_owners_in_turn(inventory.unmatched(state, time.time())))
        while shapes and state is self.engine.state:
            await self._match_some(state, shapes)
        if self.engine.state.questions:
            await self.site.assessor.rule(self.engine.state)
            self.engine.wake()

    async def _match_some(self, state: State, shapes: deque[Shape]) -> None:
        """Verdicts are given together, or whoever is matched first would take all of an empty site."""
        found, deadline = [], time.monotonic() + MATCH_TOGETHER_S + MATCH_TOGETHER_PER_NODE_S * len(state.nodes)
        while shapes and time.monotonic() < deadline and state is self.engine.state:
            some = list(islice(shapes, MATCHED_AT_ONCE))
            try:
                for verdict, _ in await self.site.assessor.verdicts(state, some, time.time()):
                    found.append((shapes[0], await self._judged(state, shapes[0], verdict)))
                    shapes.popleft()
            except ExpressionTooCostly as error:
                with self.engine.changing() as present:
                    inventory.unmatchable(present, shapes.popleft(), str(error), time.time())
        for shape, verdict in found if state is self.engine.state else ():
            if not inventory.is_fresh(state, shape, time.time()):
                self._give_or_hold(shape, verdict)
        self.engine.wake()


def _owners_in_turn(shapes: list[Shape]) -> list[Shape]:
    """If there is no time to match all before a pass, everybody has something in it."""
    by_owner: dict[str, list[Shape]] = {}
    for shape in shapes:
        by_owner.setdefault(shape.demand.owner, []).append(shape)
    numbered = ((number, shape) for own in by_owner.values() for number, shape in enumerate(own))
    return [shape for _, shape in sorted(numbered, key=itemgetter(0))]
