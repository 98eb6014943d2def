"""What federation adds to the ClassAds' verdict on a shape."""

import time

import numpy as np
from msgspec.structs import replace

from anyq.core.state import Shape, Verdict
from anyq.matching import ads
from anyq.server import misfits
from anyq.server.peers import identity
from anyq.server.peers.driver import PeerDriver
from anyq.server.peers.loans import Loans
from anyq.server.site import Site

NOT_ONWARD = "a peer's job is passed on only if its pool there has a `queue` that leads to peers alone"


class Judge:
    def __init__(self, site: Site, loans: Loans) -> None:
        self.site, self.loans = site, loans

    async def __call__(self, shape: Shape, verdict: Verdict) -> Verdict:
        for driver in [each for each in self.site.drivers.values() if isinstance(each, PeerDriver)]:
            verdict = await self._as_a_pool(driver, shape, verdict)
        if self.loans.by_row or shape.demand.is_for_leased_nodes:
            self._keep_to_leases(shape, verdict)
        return verdict

    async def _as_a_pool(self, driver: PeerDriver, shape: Shape, verdict: Verdict) -> Verdict:
        demand, name, now = shape.demand, driver.name, time.time()
        until, words = driver.unwelcome.get(demand.runs_as, (0, ""))
        if is_passing := identity.goes_on_to(demand, name):  # Its folder is there, and not here.
            verdict.refusals.pop(name, None)
        if identity.peer_of(demand) and not is_passing:
            verdict.refusals[name] = NOT_ONWARD
        elif queue := next(
            (e for e in (demand.queue, *demand.queues) if e in driver.adapter.offer.onward_queues), None
        ):
            verdict.refusals[name] = (
                f'its queue {queue} leads on to another server, and needs a pool with queue = "{queue}"'
            )
        elif until > now:
            verdict.refusals[name] = words
            return replace(verdict, expires_at=min(until, verdict.expires_at or until))
        elif demand.checker and name in self.site.engine.state.pools:  # Also a pool that is kept for one queue.
            rows = driver.pool.rows
            verdict.matches[rows[rows < len(verdict.matches)]] = True
        elif driver.config.depth != "classes" and (demand.requirements or "gpu_type" in demand.request):
            if demand.requirements and not ads.is_native(demand, driver.config.site_ad()):
                verdict.refusals[name] = 'the job reads attributes of this server, which needs depth = "classes"'
            elif name not in verdict.refusals:
                await self._leave_to_the_peer(name, shape, verdict)
        return verdict

    async def _leave_to_the_peer(self, pool: str, shape: Shape, verdict: Verdict) -> None:
        """We have no ads of its nodes, and it will get the job's requirement."""
        state, request = self.site.engine.state, shape.demand.request.copy()
        request.pop("gpu_type", None)
        plain = Shape(shape.key, replace(shape.demand, requirements=None, request=request))
        lenient, _ = await self.site.assessor.verdict(state, plain, time.time())
        if pool in state.pools:
            rows = state.pools[pool].rows
            rows = rows[rows < min(len(verdict.matches), len(lenient.matches))]
            verdict.matches[rows] = lenient.matches[rows]

    def _keep_to_leases(self, shape: Shape, verdict: Verdict) -> None:
        """A leased node takes only the jobs that its borrower sends for it, and those go nowhere else."""
        matches, loans = verdict.matches, self.loans.by_row
        peer = identity.peer_of(shape.demand) if shape.demand.is_for_leased_nodes else None
        is_open, before = np.full(len(matches), peer is None), matches.copy()
        for row, loan in loans.items():
            if row < len(matches):
                is_open[row] = loan.peer == peer
        matches &= is_open
        for pool in self.site.engine.state.public_pools():
            rows = pool.rows[pool.rows < len(matches)]
            if before[rows].any() and not matches[rows].any():
                lent = [loans[row] for row in rows[before[rows]].tolist() if row in loans]
                until = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min((e.ends_at for e in lent), default=0)))
                words = f"the nodes that fit {misfits.LEASED} {lent[0].peer} until {until}" if lent else ""
                verdict.refusals[pool.name] = "the job is for leased nodes" if peer else words
