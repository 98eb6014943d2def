"""Runs a pool of kind `anyq`: a batch pool whose depots, with their gates and files, are at the peer."""

import time
from functools import cached_property

from msgspec.structs import asdict, replace

from anyq.adtext import quote
from anyq.agent.recipe import Json
from anyq.config.peers import PeerPoolConfig
from anyq.core.model import Demand, public_name
from anyq.limits import MAX_EXPRESSION_CHARS
from anyq.matching import ads
from anyq.pools.adapter import JobRefused, NativeRequest, PoolFull, PoolUnreachable
from anyq.pools.runner import LocalRunner
from anyq.server import places
from anyq.server.channel import Channel
from anyq.server.courier import Courier
from anyq.server.driver import Driver
from anyq.server.handover import Handover, Nodes
from anyq.server.peers.adapter import PeerAdapter, PeerRequest
from anyq.server.peers.link import Link
from anyq.units import counted

UNWELCOME_S = 60  # Before a user whom the peer has turned away is tried again.


class PeerHandover(Handover):
    config: PeerPoolConfig

    def request(self, attempt: int, name: str, demand: Demand, nodes: Nodes) -> NativeRequest:
        """The peer gets the job's own requirement if it would read it as we do, and else the nodes that meet it."""
        config, state = self.config, self.engine.state
        is_native = ads.is_native(demand, config.site_ad())
        requirements = demand.requirements if is_native else None
        has_chosen = config.requirements or not is_native or state.nodes.barred[state.pools[self.name].rows].any()
        if has_chosen and config.depth == "classes":
            requirements = _one_of(nodes)
        request = replace(super().request(attempt, name, demand, nodes), requirements=requirements)
        return PeerRequest(**asdict(request), demand=demand)

    @property
    def python(self) -> str:
        return self.config.python or "python3"


def _one_of(nodes: Nodes) -> str:
    """As many as an expression can name."""
    names = ", ".join(quote(name) for name in dict.fromkeys(name for each in nodes.values() for name in each))
    room = MAX_EXPRESSION_CHARS // 2
    return f"member(TARGET.Name, {{{names if len(names) < room else names[:room].rpartition(', ')[0]}}})"


class PeerCourier(Courier):
    def adapt(self, recipe: Json) -> None:
        """The peer has chosen the account, whose name may not be the owner's."""
        super().adapt(recipe)
        recipe |= {"user": None, "is_shared": False}


class PeerDriver(Driver):
    config: PeerPoolConfig
    adapter: PeerAdapter
    handover_kind, courier_kind = PeerHandover, PeerCourier

    @cached_property
    def link(self) -> Link:
        return Link(self.engine, self.name, self.config)

    @cached_property
    def unwelcome(self) -> dict[str, tuple[float, str]]:
        """By user: until when, and the peer's words."""
        return {}

    def _own_place(self, bundle: str) -> places.Afar:
        return self._place_of(LocalRunner().user)

    def _place_of(self, user: str) -> places.Afar:
        async def connect() -> Channel:
            until, words = self.unwelcome.get(user, (0, ""))
            if time.time() < until:
                raise PoolUnreachable(words)
            try:
                return await self.link.depot(user)
            except JobRefused as error:
                self._turned_away(user, str(error))
                raise PoolUnreachable(str(error)) from error
            except PoolFull as error:
                raise PoolUnreachable(str(error)) from error

        return places.Deputy(connect, self.config.command_timeout, user)

    def _turned_away(self, user: str, words: str) -> None:
        state, self.unwelcome[user] = self.engine.state, (time.time() + UNWELCOME_S, words)
        for shape in state.shapes.values():
            if shape.verdict and shape.demand.runs_as == user:
                shape.verdict, state.rematch_at = replace(shape.verdict, expires_at=time.time()), 0
        self.engine.wake()

    def _adapter(self) -> PeerAdapter:
        return PeerAdapter(self.link, self.place.runner, self.engine.is_shared)

    def is_wanted(self) -> bool:
        """Its nodes come and go, and a survey costs it little."""
        return True

    async def _trace(self) -> None:
        """Another server's gates would let us withdraw tasks that have started, and they would run twice."""
        try:
            servers = await self.link.trace()
        except (JobRefused, PoolFull) as error:
            raise PoolUnreachable(str(error)) from error
        if servers == (earlier := self.link.servers):
            return
        attempts = self.engine.state.attempts.values()
        if earlier and (away := sum(each.job > 0 and public_name(each.pool) == self.name for each in attempts)):
            raise PoolUnreachable(
                f"it now leads to another server than the one that has {counted(away, 'task')} of ours; "
                "undo that change, or give the tasks up with `anyq retry --force`"
            )
        with self.engine.changing() as state:
            state.ledger(self.pool).servers, state.outbox.has_counters = servers, True
        if earlier:
            while self.tenancies:
                self.tenancies.popitem()[1].stop()
            self.described_at = float("-inf")
            self._forget_answers()

    def _forget_answers(self) -> None:
        self.unwelcome.clear()
        self.on_news("folders")  # This has every job judged anew.

    async def _look(self) -> None:
        if self.pool.problem is not None or not self.pool.is_described or not self.link.servers:
            await self._trace()
        await super()._look()
        if self.adapter.has_news:
            if self.unwelcome:  # It may have mapped them since.
                self._forget_answers()
            self.described_at = float("-inf")
            await super()._look()
