"""This server's nodes as a peer sees them, in each depth."""

import time
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from anyq.core import fit, prospects, tasks
from anyq.core.capacity import Node, bits_of
from anyq.core.model import Loan, digest_of, host_name
from anyq.core.native import NativeJob
from anyq.core.state import Pool, State
from anyq.errors import InputError
from anyq.matching.clauses import reads
from anyq.nodes import Ad, NodeClass
from anyq.server import node_groups
from anyq.server.misfits import listed
from anyq.server.peers import ways
from anyq.server.peers.messages import NO_QUEUE, Free, Offer, Report, Stock, Totals, View
from anyq.server.site import Site
from anyq.server.slicing import sliced

MAX_COUNTED = 10_000  # Queued tasks.
MAX_DISPLAYS = 100
REPUBLISH_S = 300  # Agents amend their ads all the time, and each change makes a peer fetch them all.

Queues = dict[str, int | None]
Shown = list[tuple[Node, Queues]]


class Display(NamedTuple):
    offer: Offer
    nodes: Shown
    rows: dict[str, set[int]]  # Behind each name in a report's `free`; one for each machine.
    bits: int  # All the rows.


class Offers:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._displays: dict[tuple[str, View], Display] = {}
        self._edition: object = None

    async def display(self, state: State, peer: str, view: View, way: ways.Way) -> Display:
        """It stays the same, until it is republished, for as long as the nodes do."""
        edition = (self.site.config, state.nodes, time.monotonic() // REPUBLISH_S)
        if self._edition != edition or len(self._displays) > MAX_DISPLAYS:
            self._displays, self._edition = {}, edition
        displays, nodes = self._displays, await self._nodes(state, peer, view, way)
        if (peer, view) not in displays or not _are_the_same(displays[peer, view].nodes, nodes):
            is_shown = np.zeros(len(state.nodes), np.bool_)
            is_shown[[node.row for node, _ in nodes]] = True
            drivers = filter(None, (self.site.drivers.get(each.name) for each in way.pools))
            passed = sorted({name for each in drivers for name in each.adapter.passed_variables})
            offer = Offer([], passed, self.site.config.peers[peer].max_jobs)
            if not (view.queue or view.is_leased or view.depth == "totals" or way.onward):
                offer.onward_queues = ways.onward_queues(self.site, view)
            offer.stocks, rows = await (self._classes(way, nodes) if view.depth == "classes" else _sizes(nodes))
            offer.digest = digest_of(msgspec.json.encode([offer, self.site.config.peers[peer]]).decode())
            displays[peer, view] = Display(offer, nodes, rows, bits_of(is_shown))
        return displays[peer, view]

    async def _nodes(self, state: State, peer: str, view: View, way: ways.Way) -> Shown:
        loans, known, found = fit.overview(state).loans, {*self.site.config.queues}, []
        for pool in way.pools:
            queues_of = cache(partial(self._queues, pool, {kind.queue for kind in pool.classes}))
            async for node in sliced(node_groups.nodes_of(state, pool)):
                known.update(queues := queues_of(node.kind.queue, node.kind.max_time_s))
                if (view.queue and view.queue not in queues) or not self._shares_our_disks(pool.name, node.kind):
                    continue
                if view.queue or view.depth == "totals" or view.is_leased:
                    queues = {NO_QUEUE: queues[view.queue or NO_QUEUE]}
                loan = loans.get(node.row)
                if not view.is_leased and not loan:
                    found.append((node, queues))
                elif view.is_leased and loan and loan.peer == peer:
                    found.append((node, {NO_QUEUE: _shorter(queues[NO_QUEUE], _left_s(loan))}))
        if view.queue and view.queue not in known:
            raise InputError(f"it has no queue {view.queue!r}; it has {listed(sorted(known - {NO_QUEUE})) or 'none'}")
        return found

    def _shares_our_disks(self, pool: str, kind: NodeClass) -> bool:
        """A personal server's agents need not."""
        connection = self.site.agents.connections.get((pool, kind.name))
        return not (connection and connection.courier and not connection.courier.shares(self.site.engine.paths.state))

    def _queues(self, pool: Pool, partitions: set[str | None], partition: str | None, longest_s: int | None) -> Queues:
        """Its partition, and each queue of ours that may lead to it. One that is named like a partition means that."""
        config = self.site.config
        found: Queues = dict.fromkeys([NO_QUEUE, partition or NO_QUEUE], longest_s)
        unbound = {name for route in config.routes.values() for name in route.queues if not pool.terms.is_peer}
        for name, queue in config.queues.items():
            if name not in partitions - {partition, *unbound} and ways.leads_to(self.site, name, pool):
                found[name] = _shorter(longest_s, queue.limits.time)
        return found

    async def _classes(self, way: ways.Way, nodes: Shown) -> tuple[list[Stock], dict[str, set[int]]]:
        """Leased nodes that are alike may differ in how long they are had for."""
        stocks, rows = dict[str, Stock](), dict[str, set[int]]()
        pools, lots = {each.name: each for each in way.pools}, dict[object, tuple[Pool, Queues, list[Node]]]()
        async for node, queues in sliced(nodes):
            lots.setdefault((node.pool, *queues.items()), (pools[node.pool], queues, []))[2].append(node)
            rows.setdefault(host_name(node.name), set()).update(node.twins[:1])
        for pool, queues, lot in lots.values():
            async for group in node_groups.grouped(self.site, pool, lot):
                name = f"{pool.name}/{group.kind.name}"
                name += f"-{len(stocks) + 1}" * (name in stocks)  # A host may have several agents.
                hosts = {host: _for_a_peer(own) async for host, own in sliced(group.kind.nodes.items())}
                kind = replace(group.kind, name=name, ad=_for_a_peer(group.kind.ad), nodes=hosts)
                stocks[name] = Stock(kind, len(hosts), queues)
        return list(stocks.values()), rows

    async def report(self, state: State, peer: str, view: View, way: ways.Way, jobs: list[NativeJob]) -> Report:
        display = await self.display(state, peer, view, way)
        table, found, cpus, up_cpus, queued = state.nodes, Free(), 0, 0, self._queued(state, display, way)
        open_rows = np.zeros(len(table), np.bool_)
        for pool in way.pools:
            open_rows[pool.rows] = prospects.are_open(state, pool, pool.rows, np.array([time.time()]))[0]
        is_open, sizes = open_rows.tolist(), table.total["cpus"].tolist()
        free = {name: np.clip(column, 0, table.total[name]).tolist() for name, column in table.free.items()}
        async for name, rows in sliced(display.rows.items()):
            lots: dict[tuple[int, int], list[int]] = {}  # Nodes with as many free cores and GPUs share out the rest.
            for row in rows:
                cpus += sizes[row]
                if is_open[row]:
                    up_cpus += sizes[row]
                    lots.setdefault((free["cpus"][row], free["gpus"][row] if "gpus" in free else 0), []).append(row)
            for _, lot in sorted(lots.items(), reverse=True):
                amounts = {each: sum(map(column.__getitem__, lot)) // len(lot) for each, column in free.items()}
                found.setdefault(name, []).append((len(lot), amounts))
        free_cpus = sum(count * amounts["cpus"] for each in found.values() for count, amounts in each)
        return Report(display.offer.digest, Totals(cpus, free_cpus, up_cpus - free_cpus, queued), found, jobs)

    def _queued(self, state: State, display: Display, way: ways.Way) -> int:
        """The tasks that wait for these nodes, here or in a pool's own queue."""

        def is_rival(key: str) -> bool:
            return bool(fit.reach(state, state.shapes[key]).bits & display.bits)

        if way.onward and way.onward.adapter.report:
            queued = way.onward.adapter.report.totals.queued_tasks
        else:
            queued = sum(len(each) for pool in way.pools for key, each in pool.pending.items() if is_rival(key))
        for key in filter(is_rival, state.waiting):
            queued += tasks.waiting_count(state, state.waiting[key], MAX_COUNTED - queued)
        return min(queued, MAX_COUNTED)


def _are_the_same(these: Shown, those: Shown) -> bool:
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(one[0] is other[0] and one[1] == other[1] for one, other in pairs)


async def _sizes(nodes: Shown) -> tuple[list[Stock], dict[str, set[int]]]:
    """Machines with as many cores and GPUs, and the same queues, are a stock. It has the most of all else."""
    machines: dict[int, tuple[Node, Queues]] = {}
    async for node, queues in sliced(nodes):
        for row in node.twins[:1]:  # None, if it has left meanwhile.
            _lengthen(machines.setdefault(row, (node, {}))[1], queues)
    stocks, rows = dict[object, Stock](), dict[str, set[int]]()
    async for row, (node, queues) in sliced(machines.items()):
        capacity = node.kind.capacity
        if (key := (capacity["cpus"], capacity.get("gpus", 0), *sorted(queues))) not in stocks:
            name = f"{capacity['cpus']}-cores"
            name += f"-{len(stocks) + 1}x" * (name in rows)
            stocks[key], rows[name] = Stock(NodeClass(name=name, capacity={}, ad={}, nodes={}), 1, {}), set()
        stock = stocks[key]
        stock.kind.capacity.update({each: max(n, stock.kind.capacity.get(each, 0)) for each, n in capacity.items()})
        _lengthen(stock.queues, queues)
        rows[stock.kind.name].add(row)
        stock.count = len(rows[stock.kind.name])
    return list(stocks.values()), rows


def _lengthen(queues: Queues, others: Queues) -> None:
    for name, longest_s in others.items():
        known = queues.get(name, longest_s)
        queues[name] = None if known is None or longest_s is None else max(known, longest_s)


def _shorter(*limits: float | None) -> int | None:
    return min((int(each) for each in limits if each is not None), default=None)


def _left_s(loan: Loan) -> int:
    """Rounded down by an eighth at most, so that the offer seldom changes."""
    return node_groups.leading_bits(max(1, int(loan.ends_at - time.time())), 4)


def _for_a_peer(ad: Ad) -> Ad:
    """A requirement on whose a job is can be judged only here, once its user has been mapped."""
    found = {}
    for name, text in ad.items():
        if name.lower() == "requirements":
            is_ours = any(each in ("owner", "acctgroup") or each.startswith("anyq") for each in reads(text).names)
            found["Requirements"] = "true" if is_ours else text
        elif not name.lower().startswith(("anyqpool", "anyqclass", "glue")):
            found[name] = text
    return found
