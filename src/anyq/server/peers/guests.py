"""The jobs that peers have sent: taking them in, saying how they are, and ending them."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

from anyq.core import control, fit, health
from anyq.core.model import PEER, Attempt, Demand, Job, Outcome, TaskState
from anyq.core.native import NativeJob, NativeState
from anyq.core.state import Shape, State
from anyq.errors import InputError, NotFoundError, TooManyRequestsError
from anyq.formats.templates import literal
from anyq.server import explain, misfits
from anyq.server.desk import Desk
from anyq.server.peers import identity
from anyq.server.peers.loans import Loans
from anyq.server.peers.messages import NODE_VARIABLE, Submit
from anyq.server.peers.ways import Way
from anyq.server.signin.person import Person
from anyq.spec import Command, JobSpec, Part

MAX_EXPLAINED = 20  # Shapes, in one listing.
LEASE_OVER = "the lease of its node ended"
_ENDINGS = {
    Outcome.EXITED: NativeState.EXITED,
    Outcome.TIMED_OUT: NativeState.TIMED_OUT,
    Outcome.OUT_OF_MEMORY: NativeState.OUT_OF_MEMORY,
}


class Guest(NamedTuple):
    peer: str
    user: str  # As the peer calls them.
    tag: str


class Guests:
    def __init__(self, desk: Desk, loans: Loans) -> None:
        self.desk, self.engine, self.loans = desk, desk.engine, loans
        self._known: dict[int, Guest] = {}
        self._state: State | None = None

    def unfinished(self) -> dict[int, Guest]:
        state = self.engine.state
        if self._state is not state:
            found = ((job.id, self._guest(job)) for job in state.jobs.values() if job.id > 0)
            self._known, self._state = {number: guest for number, guest in found if guest}, state
        self._known = {number: guest for number, guest in self._known.items() if number in state.jobs}
        return self._known

    def _demand(self, job: Job) -> Demand:
        """An edit here can take a job's marks away, but not those of its attempt."""
        attempt = next(iter(self.engine.state.attempts_of.get(job.id, {}).values()), None)
        return self.engine.shape(attempt.shape if attempt else job.parts[0][1]).demand

    def _guest(self, job: Job) -> Guest | None:
        """The server itself has marked such a job, and given it its key."""
        if identity.peer_of(self._demand(job)) is None:
            return None
        return Guest(*self.engine.cookbook(job).spec["key"].split("/")[-3:])

    async def submit(self, peer: str, wish: Submit, person: Person, way: Way) -> int:
        most = self.desk.site.config.peers[peer].max_jobs
        if len(self._known) >= most and sum(each.peer == peer for each in self.unfinished().values()) >= most:
            raise TooManyRequestsError(f"it takes {most:,} jobs of this server at most")
        if not way.pools:  # None would mean any.
            raise InputError("it has no pool whose nodes can be leased")
        # So that a route which leads on to a peer is refused as what it is.
        peers = [] if way.onward else [pool for pool in self.engine.state.batch_pools if pool.terms.is_peer]
        guest = Guest(peer, wish.user, wish.tag)
        receipt = await self.desk.submit(_spec(wish, guest, [pool.name for pool in way.pools + peers]), person)
        number = int(receipt["id"])
        self._known[number] = guest
        if not receipt["can_run"]:
            await self.cancel(peer, wish.user, [number])
            causes = receipt["warnings"][-1].splitlines()
            raise InputError("; ".join(f"in its pool {each.strip()}" for each in causes[1:]) or causes[0])
        return number

    async def cancel(self, peer: str, user: str, numbers: Collection[int]) -> int:
        guests = self.unfinished()
        own = [each for each in numbers if each in guests and guests[each][:2] == (peer, user)]
        with self.engine.changing() as state:
            for number in own:
                _cancel(state, state.jobs[number], f"peer {peer} asked for that")
        await self.engine.durable()
        return len(own)

    def reclaim(self, shrunk: Collection[str]) -> None:
        """End the jobs for leased nodes that are no longer leased. `shrunk` are the peers that have just lost some."""
        state, loans = self.engine.state, self.loans.by_host
        steady = {each.peer for each in loans.values()}.difference(shrunk)
        for number, guest in self.unfinished().items():
            job, attempts = state.jobs[number], state.attempts_of.get(number, {}).values()
            if job.is_finished or job.note == LEASE_OVER or not self._demand(job).is_for_leased_nodes:
                continue
            held = [loans.get(host) for each in attempts for host in _hosts(each)]
            if not (all(each and each.peer == guest.peer for each in held) if held else guest.peer in steady):
                with self.engine.changing():
                    _cancel(state, job, LEASE_OVER)

    async def listing(self, peer: str, tag_prefix: str) -> list[NativeJob]:
        state, guests = self.engine.state, self.unfinished().items()
        own = [(state.jobs[n], each) for n, each in guests if each.peer == peer and each.tag.startswith(tag_prefix)]
        waiting = {job.parts[0][1]: job for job, _ in reversed(own) if job.state is TaskState.QUEUED}
        delays = {
            key: await self._delay(job, self.engine.shape(key)) for key, job in [*waiting.items()][:MAX_EXPLAINED]
        }
        return [_under_way(job, guest, delays.get(job.parts[0][1], "")) for job, guest in own if not job.is_finished]

    async def _delay(self, job: Job, shape: Shape) -> str:
        clauses = [] if fit.fitting(self.engine.state, shape).any() else await self.desk.explained(shape)
        state = self.engine.state
        pools = [each for each in state.public_pools() if each.name in shape.demand.pools]
        fitting = [each for each in pools if fit.fitting(state, shape)[each.rows].any()]
        return "; ".join(
            f"{pool.name}: {misfits.misfit(state, shape, pool, clauses) or explain.delay(state, job, shape, pool)}"
            for pool in fitting or pools
        )

    async def history(self, peer: str, numbers: Collection[int]) -> list[NativeJob]:
        await self.engine.durable()
        found = []
        for number in numbers:
            with contextlib.suppress(NotFoundError):
                job = self.engine.job(number)
                if (guest := self._guest(job)) and guest.peer == peer:
                    is_stored = number not in self.engine.state.jobs
                    last = self.engine.store.last_attempts(number, [0]).get(0) if is_stored else None
                    found.append(_ended(job, guest, last) if is_stored else _under_way(job, guest, ""))
        return found


def _spec(wish: Submit, guest: Guest, pools: list[str]) -> JobSpec:
    log, key = literal(wish.log), "/".join(("peer", *guest))
    command = Command(argv=[*map(literal, wish.argv)], cwd=literal(wish.folder), stdout=log, stderr=log, append=True)
    command["env"] = {NODE_VARIABLE: "{node}"}
    part = Part(count=1, command=command, request=wish.request, attributes=wish.attributes)
    spec = JobSpec(format="command", name=wish.name, parts=[part], key=key, pools=pools, rerunnable=False)
    spec |= {"queues": wish.queues, "native": wish.native, "nice": wish.nice, "preemptible": wish.preemptible}
    if wish.requirements:
        part["requirements"] = wish.requirements
    if wish.rank:
        part["rank"] = wish.rank
    if wish.view.is_leased:
        spec["group"] = PEER + guest.peer
    elif wish.account:
        spec["account"] = wish.account
    if wish.view.system:
        spec["system"] = wish.view.system
    return spec


def _cancel(state: State, job: Job, note: str) -> None:
    if control.cancel(state, job, (0, job.size), time.time()):
        job.note = note


def _hosts(attempt: Attempt) -> list[tuple[str, str]]:
    return [
        health.key_of(attempt.pool, name) for name in (attempt.holding() if attempt.nodes else [attempt.node or ""])
    ]


def _under_way(job: Job, guest: Guest, delay: str) -> NativeJob:
    """One that has been assigned counts as running: its peer may have seen it start before we have."""
    state = NativeState.HELD if job.held else NativeState.PENDING if job.queued else NativeState.RUNNING
    if job.held and job.has_failed_attempt:  # It may not be rerun here, so its sender decides.
        state = NativeState.LOST if job.losses or job.displaced else NativeState.ERROR
    reason = f"it is held: {job.note or 'somebody there asked for that'}" if job.held else delay * (not job.running)
    return NativeJob(id=str(job.id), tag=guest.tag, user=guest.user, state=state, reason=reason)


def _ended(job: Job, guest: Guest, last: Attempt | None) -> NativeJob:
    state = _ENDINGS.get(last.outcome, NativeState.LOST) if last and last.outcome else NativeState.LOST
    reason = explain.ending(last) if last else ""
    if job.state is TaskState.CANCELLED:
        state, reason = NativeState.LOST if job.note == LEASE_OVER else NativeState.CANCELLED, job.note
    exit_code, signal = (last.exit_code, last.signal) if last else (None, None)
    return NativeJob(
        id=str(job.id), tag=guest.tag, user=guest.user, state=state, reason=reason, exit_code=exit_code, signal=signal
    )
