"""A peer as a batch system."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, repeat
from typing import TypeVar

from msgspec.structs import replace

from anyq.adtext import quote
from anyq.agent import hostfile
from anyq.core.model import Demand
from anyq.core.native import NativeJob
from anyq.matching import ads
from anyq.nodes import Amounts, NodeClass
from anyq.pools.adapter import (
    GPU_VARIABLES,
    Description,
    DirectJob,
    JobRefused,
    NativeRequest,
    PoolFull,
    PoolUnreachable,
)
from anyq.pools.clients import ClientAdapter, Spelling
from anyq.pools.runner import Runner
from anyq.server.peers import messages
from anyq.server.peers.link import Link
from anyq.server.peers.messages import NO_QUEUE, NODE_VARIABLE, Offer, Report, Stock, Wish

Value = TypeVar("Value")

_OF_AGENTS = (*GPU_VARIABLES, *hostfile.VARIABLES)


class PeerRequest(NativeRequest, frozen=True, kw_only=True):
    demand: Demand


class PeerAdapter(ClientAdapter):
    spans_nodes = True
    id_variable: str | None = "ANYQ_JOB_ID"
    node_variable: str | None = NODE_VARIABLE
    control_commands: tuple[str, ...] = ()

    def __init__(self, link: Link, runner: Runner, everyone: bool) -> None:
        super().__init__(runner, "", everyone, Spelling())
        config = link.config
        self.link, self.view = link, link.view
        self.has_queues = config.depth != "totals" and not config.queue and not config.leased
        self.passed_variables: tuple[str, ...] = _OF_AGENTS
        self.offer, self.queues = Offer(), list[str]()
        self.report: Report | None = None

    @property
    def has_news(self) -> bool:
        """Whether the last survey showed that its nodes, or its terms, are no longer as described."""
        return self.report is not None and self.report.digest != self.offer.digest

    async def _query(self, wish: Wish, kind: type[Value]) -> Value:
        try:
            return await self.link.call(wish, kind)
        except (JobRefused, PoolFull) as error:
            raise PoolUnreachable(str(error)) from error

    async def describe(self) -> Description:
        offer = await self._query(messages.Describe(self.view), Offer)
        if sum(each.count * len(each.queues) for each in offer.stocks) > messages.MAX_NODES:
            raise PoolUnreachable(f"its queues have over {messages.MAX_NODES:,} nodes in all; set `queue`")
        self.offer, self.queues = offer, sorted({name for each in offer.stocks for name in each.queues} - {NO_QUEUE})
        self.passed_variables = (*_OF_AGENTS, *offer.passed_variables)
        classes = [self._in_queue(stock, queue) for stock in offer.stocks for queue in stock.queues]
        return Description(classes, offer.max_jobs)

    def _in_queue(self, stock: Stock, queue: str) -> NodeClass:
        """A job uses the queue that it names, and no other."""
        kind, ad = stock.kind, stock.kind.ad
        if self.queues:
            named = f"member(TARGET.AnyqQueue, {{{', '.join(map(quote, self.queues))}}})"
            rule = f"TARGET.AnyqQueue == {quote(queue)}" if queue else f"!{named}"
            ad = ad | {"Requirements": ads.both(rule, ad.get("Requirements"))}
        nodes = {
            name: own | {"Requirements": ads.both(rule, own["Requirements"])}
            if self.queues and "Requirements" in own
            else own
            for name, own in (kind.nodes or {name: {} for name in _stand_ins(stock)}).items()
        }
        name, longest_s = f"{kind.name} in {queue}" if queue else kind.name, stock.queues[queue]
        return replace(kind, name=name, ad=ad, nodes=nodes, queue=queue or self.view.queue, max_time_s=longest_s)

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        self.report = await self._query(messages.Survey(self.view), Report)
        return self.report.jobs

    async def free(self) -> Mapping[str, Amounts]:
        """As the last survey had it."""
        free = self.report.free if self.report else {}
        if self.view.depth == "classes":
            return {name: amounts for name, lots in free.items() for _, amounts in lots}
        found: dict[str, Amounts] = {}
        for stock in self.offer.stocks:
            nodes = chain.from_iterable(repeat(amounts, count) for count, amounts in free.get(stock.kind.name, ()))
            found |= zip(_stand_ins(stock), nodes, strict=False)
        return found

    def _submission(self, job: NativeRequest) -> messages.Submit:
        assert isinstance(job, PeerRequest)
        demand = job.demand
        named = [each for each in dict.fromkeys([demand.queue, *demand.queues]) if each and each in self.queues]
        return messages.Submit(
            view=self.view,
            user=self._actor.user,
            queues=[self.view.queue] if self.view.queue else named,
            native=demand.native,
            nice=demand.nice,
            preemptible=demand.preemptible,
            **{name: getattr(job, name) for name in ("tag", "name", "argv", "folder", "log", "request", "account")},
            **{name: getattr(job, name) for name in ("requirements", "rank", "attributes")},
        )

    def script(self, job: NativeRequest) -> str:
        wish = self._submission(job)
        shown = {name: getattr(wish, name) for name in ("queues", "account", "requirements", "rank")}
        lines = {**wish.request, **shown, **wish.attributes}
        return "".join(f"{name} = {value}\n" for name, value in lines.items() if value) or "cpus = 1\n"

    def on_every_node(self, argv: list[str], nodes: int) -> list[str]:
        if nodes > 1:
            raise JobRefused("a pilot on a peer has one node")
        return argv

    async def submit(self, job: NativeRequest) -> str:
        return str(await self.link.call(self._submission(job), int))

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        """A peer shows only the jobs that it has been sent."""
        return []

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        return await self._query(messages.History(_numbers(ids)), list[NativeJob])

    async def cancel(self, ids: Collection[str]) -> None:
        await self._query(messages.Cancel(self._actor.user, _numbers(ids)), int)

    async def update(self, native_id: str, job: NativeRequest) -> None:
        raise JobRefused("a peer's job is withdrawn and sent again")


def _stand_ins(stock: Stock) -> Iterator[str]:
    return (f"{stock.kind.name}-{number + 1}" for number in range(stock.count))


def _numbers(ids: Collection[str]) -> list[int]:
    return [int(each) for each in ids if each.isdecimal()]
