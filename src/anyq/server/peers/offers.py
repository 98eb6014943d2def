"""This server's nodes as a peer sees them, in each depth."""

import time
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from anyq.config import BatchConfig
from anyq.config.clouds import CloudConfig
from anyq.core import tasks
from anyq.core.capacity import Node
from anyq.core.model import Loan, digest_of, host_name
from anyq.errors import InputError
from anyq.matching import ads
from anyq.matching.clauses import reads
from anyq.nodes import Ad, Amounts, NodeClass
from anyq.server.misfits import listed
from anyq.server.peers.loans import Loans
from anyq.server.peers.messages import NO_QUEUE, Offer, Stock, Totals, View
from anyq.server.site import Site

MAX_COUNTED = 10_000  # Queued tasks.
REPUBLISH_S = 300  # Agents amend their ads all the time, and each change makes a peer fetch them all.

Queues = dict[str, int | None]


class Display(NamedTuple):
    offer: Offer
    rows: dict[str, set[int]]  # Behind each name in a report's `free`; one for each machine.


class Offers:
    def __init__(self, site: Site, loans: Loans) -> None:
        self.site, self.loans = site, loans
        self._displays: dict[object, Display] = {}
        self._as_of: object = None
        self._published: dict[int, tuple[Node, Ad, Ad]] = {}  # By row: its class's ad and its own, for peers.
        self._published_as_of: object = None

    def pools(self, view: View) -> list[str]:
        """Those in which a peer's jobs can find their depot: no cloud, no other peer, and none behind SSH."""
        return [
            name
            for name, pool in self.site.config.pools.items()
            if not isinstance(pool, CloudConfig)
            and not (isinstance(pool, BatchConfig) and pool.is_away)
            and view.system in (None, pool.kind)
        ]

    def display(self, peer: str, view: View) -> Display:
        table = self.site.engine.state.nodes
        if self._as_of != (table, table.version) or len(self._displays) > 100:
            self._displays, self._as_of = {}, (table, table.version)
        if self._published_as_of != (edition := (self.site.config, time.monotonic() // REPUBLISH_S)):
            self._displays, self._published, self._published_as_of = {}, {}, edition
        terms = frozenset(_left_s(each) for each in self.loans.by_row.values() if view.is_leased and each.peer == peer)
        if (peer, view, terms) not in self._displays:
            nodes = self._nodes(peer, view)
            stocks, rows = self._classes(nodes) if view.depth == "classes" else _sizes(nodes)
            drivers = [driver for name, driver in self.site.drivers.items() if name in self.pools(view)]
            passed = sorted({name for each in drivers for name in each.adapter.passed_variables})
            offer = Offer(stocks, passed, self.site.config.peers[peer].max_jobs)
            offer.digest = digest_of(msgspec.json.encode(offer).decode())
            self._displays[peer, view, terms] = Display(offer, rows)
        return self._displays[peer, view, terms]

    def _nodes(self, peer: str, view: View) -> list[tuple[Node, Queues]]:
        state, loans, found = self.site.engine.state, self.loans.by_row, []
        known = {*self.site.config.queues}
        for pool in [state.pools[name] for name in self.pools(view)]:
            queues_of = cache(partial(self._queues, pool.name))
            for kind, rows in zip(pool.classes, pool.class_rows, strict=True):
                known.update(queues := queues_of(kind.queue, kind.max_time_s))
                if view.queue and view.queue not in queues:
                    continue
                if view.queue or view.depth == "totals" or view.is_leased:
                    queues = {NO_QUEUE: queues[view.queue or NO_QUEUE]}
                for row in rows.tolist() if self._shares_our_disks(pool.name, kind) else ():
                    loan = loans.get(row)
                    if not view.is_leased and not loan:
                        found.append((state.nodes[row], queues))
                    elif view.is_leased and loan and loan.peer == peer:
                        found.append((state.nodes[row], {NO_QUEUE: _shorter(queues[NO_QUEUE], _left_s(loan))}))
        if view.queue and view.queue not in known:
            raise InputError(f"it has no queue {view.queue!r}; it has {listed(sorted(known - {NO_QUEUE})) or 'none'}")
        return found

    def _shares_our_disks(self, pool: str, kind: NodeClass) -> bool:
        """A personal server's agents need not."""
        connection = self.site.agents.connections.get((pool, kind.name))
        return not (connection and connection.courier and not connection.courier.shares(self.site.engine.paths.state))

    def _queues(self, pool: str, partition: str | None, longest_s: int | None) -> Queues:
        """Its partition, and each queue of ours whose routes may lead to its pool."""
        config = self.site.config
        found: Queues = dict.fromkeys([NO_QUEUE, partition or NO_QUEUE], longest_s)
        for name, queue in config.queues.items():
            routes = [each for each in config.routes.values() if name in each.named_queues()]
            if not routes or any(each.refuse is None and pool in (each.pools or [pool]) for each in routes):
                found[name] = _shorter(longest_s, queue.limits.time)
        return found

    def _classes(self, nodes: list[tuple[Node, Queues]]) -> tuple[list[Stock], dict[str, set[int]]]:
        stocks, rows = dict[str, Stock](), dict[str, set[int]]()
        for node, queues in nodes:
            name, host = f"{node.pool}/{host_name(node.kind.name)}", host_name(node.name)
            if node.row not in self._published or self._published[node.row][0] is not node:
                self._published[node.row] = node, *self._publish(node, stocks[name].kind.ad if name in stocks else None)
            _, shared, own = self._published[node.row]
            if name not in stocks:
                stocks[name] = Stock(replace(node.kind, name=name, ad=shared, nodes={}), 1, queues)
            stocks[name].kind.nodes[host] = own
            stocks[name].count = len(stocks[name].kind.nodes)
            rows.setdefault(host, set()).add(node.twins[0])
        return list(stocks.values()), rows

    def _publish(self, node: Node, shared: Ad | None) -> tuple[Ad, Ad]:
        config = self.site.config.pools[node.pool]
        own = ads.node_differences(node.kind, node.name, config.site_ad(), config.requirements)
        return shared or _for_a_peer(self.site.assessor.class_ad(node.pool, node.kind)), _for_a_peer(own)

    def free(self, display: Display) -> tuple[dict[str, tuple[int, Amounts]], Totals]:
        state = self.site.engine.state
        table, found, cpus, busy = state.nodes, {}, 0, 0
        is_open = (table.up & ~table.barred).tolist()
        free = {name: np.clip(column, 0, table.total[name]).tolist() for name, column in table.free.items()}
        sizes = table.total["cpus"].tolist()
        for name, rows in display.rows.items():
            cpus += sum(sizes[row] for row in rows)
            if up := [row for row in rows if is_open[row]]:
                found[name] = (len(up), {each: sum(column[row] for row in up) for each, column in free.items()})
                busy += sum(sizes[row] for row in up) - found[name][1]["cpus"]
        queued = 0
        for shape in state.waiting.values():
            queued += tasks.waiting_count(state, shape, MAX_COUNTED - queued)
        return found, Totals(cpus, sum(amounts["cpus"] for _, amounts in found.values()), busy, queued)


def _sizes(nodes: list[tuple[Node, Queues]]) -> tuple[list[Stock], dict[str, set[int]]]:
    """Machines with as many cores and GPUs, and the same queues, are a stock. It has the most of all else."""
    machines: dict[int, tuple[Node, Queues]] = {}
    for node, queues in nodes:
        _lengthen(machines.setdefault(node.twins[0], (node, {}))[1], queues)
    stocks, rows = dict[object, Stock](), dict[str, set[int]]()
    for row, (node, queues) in machines.items():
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
    left_s = max(1, int(loan.ends_at - time.time()))
    dropped = max(0, left_s.bit_length() - 4)
    return left_s >> dropped << dropped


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
