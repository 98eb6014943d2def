"""Nodes that are leased to peers. The lender alone keeps the record, so they come back whatever the peer does."""

import time
from collections.abc import Collection

import numpy as np

from anyq.core import health
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import Loan
from anyq.core.state import State
from anyq.errors import AnyqError, InputError
from anyq.server.engine import Engine

Host = tuple[str, str]  # Its pool and its name.

MAX_TERM_S = 366 * 86400


class Loans:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._by_row: dict[int, Loan] = {}
        self._as_of: object = None

    @property
    def by_host(self) -> dict[Host, Loan]:
        return {(each.pool, each.node): each for each in self.engine.state.counters.loans}

    @property
    def by_row(self) -> dict[int, Loan]:
        table = self.engine.state.nodes
        if self._as_of != (table, table.version):
            loans = self.by_host
            rows = ((each.row, health.key_of(each.pool, each.name)) for each in table.nodes if each) if loans else ()
            self._by_row = {row: loans[host] for row, host in rows if host in loans}
            self._as_of = (table, table.version)
        return self._by_row

    def grant(self, peer: str, hosts: list[Host], for_s: float) -> None:
        """A node that the peer has already gets the new end."""
        state, earlier = self.engine.state, self.by_host
        if for_s > MAX_TERM_S:
            raise InputError("a lease lasts a year at most, and can be renewed")
        for pool, node in hosts:
            if state.pools[pool].terms.forwards or state.pools[pool].terms.cloud:
                raise InputError(
                    f"{node} is in pool {pool}, and only the nodes of agents and local pools are ours to lease"
                )
            if (loan := earlier.get((pool, node))) and loan.peer != peer:
                raise AnyqError(f"{node} is leased to {loan.peer}; `anyq peer recall {node}` ends that")
        ends_at = time.time() + for_s
        granted = {host: Loan(peer=peer, pool=host[0], node=host[1], ends_at=ends_at) for host in hosts}
        with self.engine.changing() as state:
            self._set(state, earlier | granted)

    def end(self, state: State, hosts: Collection[Host]) -> None:
        self._set(state, {host: loan for host, loan in self.by_host.items() if host not in hosts})

    def _set(self, state: State, loans: dict[Host, Loan]) -> None:
        """No verdict from before holds for a node that has changed hands."""
        table, before = state.nodes, {row: each.peer for row, each in self.by_row.items()}
        state.counters.loans, state.outbox.has_counters = list(loans.values()), True
        table.version += 1
        changed = before.items() ^ {row: each.peer for row, each in self.by_row.items()}.items()
        table.changed_in[np.array([row for row, _ in changed], np.int64)] = table.version
        table.stirred = EVERY_ROW
