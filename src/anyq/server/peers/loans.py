"""Nodes that are leased to peers. The lender alone keeps the record, so they come back whatever the peer does."""

import time
from collections.abc import Collection

import numpy as np

from anyq.core import fit, health, holds, loans
from anyq.core.accounts import RESOURCES
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import Loan
from anyq.core.state import State
from anyq.errors import AnyqError, InputError
from anyq.server.engine import Engine
from anyq.units import show_amount, show_seconds

Host = tuple[str, str]  # Its pool and its name.

MAX_TERM_S = 366 * 86400


class Loans:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def by_host(self) -> dict[Host, Loan]:
        return loans.by_host(self.engine.state)

    @property
    def by_row(self) -> dict[int, Loan]:
        return fit.overview(self.engine.state).loans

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
        _check_promises(state, set(hosts) - earlier.keys())
        ends_at = time.time() + for_s
        granted = {host: Loan(peer=peer, pool=host[0], node=host[1], ends_at=ends_at) for host in hosts}
        with self.engine.changing() as state:
            self._set(state, earlier | granted)

    def end(self, state: State, hosts: Collection[Host]) -> None:
        self._set(state, {host: loan for host, loan in self.by_host.items() if host not in hosts})

    def _set(self, state: State, by_host: dict[Host, Loan]) -> None:
        """No verdict from before holds for a node that has changed hands."""
        table, before = state.nodes, {row: each.peer for row, each in self.by_row.items()}
        state.counters.loans, state.outbox.has_counters = list(by_host.values()), True
        table.version += 1
        changed = before.items() ^ {row: each.peer for row, each in self.by_row.items()}.items()
        table.changed_in[np.array([row for row, _ in changed], np.int64)] = table.version
        table.stirred = EVERY_ROW


def _check_promises(state: State, hosts: set[Host]) -> None:
    """A lease breaks no hold and no guarantee."""
    now, books = time.time(), state.books
    for hold in holds.current(state, now):
        held = {health.key_of(each.pool, name) for each in hold.berths if each.count for name in each.nodes}
        for _, node in sorted(held & hosts):
            raise AnyqError(f"hold {hold.id} has room on {node} for another {show_seconds(hold.expires_at - now + 1)}")
    fit.overview(state)
    rows = [each.row for each in state.nodes.nodes if each and health.key_of(each.pool, each.name) in hosts]
    for each in [each for each in books.guaranteed if RESOURCES[each] in state.nodes.total]:
        spare = max(0, books.capacity[each] - max(owed[each] for owed in books.root.owed.values()))
        if (wanted := int(state.nodes.total[RESOURCES[each]][rows].sum())) > spare:
            has, left = (show_amount(RESOURCES[each], amount) for amount in (wanted, spare))
            raise AnyqError(f"those nodes have {has}, and the groups' guarantees leave {left} to lease")
