"""Which rows are leased to peers. They take only their borrower's jobs, and keep no guarantee of ours."""

from anyq.core import health
from anyq.core.model import Loan
from anyq.core.state import State


def by_host(state: State) -> dict[tuple[str, str], Loan]:
    return {(each.pool, each.node): each for each in state.counters.loans}


def by_row(state: State) -> dict[int, Loan]:
    loans = by_host(state)
    hosts = ((each.row, health.key_of(each.pool, each.name)) for each in state.nodes.nodes if each) if loans else ()
    return {row: loans[host] for row, host in hosts if host in loans}
