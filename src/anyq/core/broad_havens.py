"""Havens among thousands of nodes, where laying out what is owed after every start would take too long.

No particular nodes are chosen. Slow work may start on a node if, without it, the nodes that are at least as roomy still
hold all that other groups are owed.
"""

from collections.abc import Iterator

import numpy as np

from anyq.core import fit, havens
from anyq.core.accounts import CPUS, GPUS, PLENTY, Account, Payer
from anyq.core.capacity import Mask, Numbers, Scores
from anyq.core.havens import ROUNDING, Tenancy
from anyq.core.state import Shape, State

LARGE = 500  # Rows.


def catch_up(state: State) -> Iterator[None]:
    """Count the rows whose work has changed, one at a time. The tenancies are kept until the nodes change."""
    view, touched = fit.overview(state), state.nodes.touched
    if not view.tenancies:
        view.tenancies = {each: Tenancy(state, each) for each in state.books.horizons}
        touched.update(agent.node.row for agent in state.agents.values())
    while touched:
        row = touched.pop()
        for tenancy in view.tenancies.values():
            tenancy.count(row)
        yield


class _Room:
    """What the nodes have beside slow work, in whole slices, and in GPUs that have a slice beside them."""

    def __init__(self, tenancy: Tenancy, total: Scores, is_counted: Mask) -> None:
        self.tenancy, self._total, self._is_counted = tenancy, total, is_counted
        self.each = self._of(slice(None))
        most = total[[CPUS, GPUS]].max(axis=1).astype(int)
        self._rows_with = [np.bincount(each, minlength=n + 1) for each, n in zip(self.each, most, strict=True)]
        self._at_least: list[Numbers] | None = None

    def _of(self, rows: slice | list[int]) -> Numbers:
        total = self._total[:, rows]
        room = (total - self.tenancy.held[:, rows]) * self._is_counted[rows]
        slices = havens.slices_in(room, total)
        return np.array([slices + ROUNDING, room[GPUS] * (slices > ROUNDING)], np.int64).clip(0)

    def recount(self, rows: list[int]) -> None:
        after = self._of(rows)
        for rows_with, old, new in zip(self._rows_with, self.each[:, rows].tolist(), after.tolist(), strict=True):
            for was, now in zip(old, new, strict=True):
                rows_with[was] -= 1
                rows_with[now] += 1
        self.each[:, rows], self._at_least = after, None

    def can_spare(self, rows: Numbers, owed: tuple[float, float]) -> Mask:
        if self._at_least is None:
            self._at_least = [(each * np.arange(len(each)))[::-1].cumsum()[::-1] for each in self._rows_with]
        slices, gpus = self.each[:, rows]
        spares: Mask = self._at_least[0][slices] - slices >= owed[0] - ROUNDING
        return spares & ((self._at_least[1][gpus] - gpus >= owed[1]) | (gpus == 0)) if owed[1] else spares


class BroadHavens:
    def __init__(self, state: State, usable: Mask) -> None:
        self.state, self.usable = state, usable
        self._is_kept, self._total = havens.kept_rows(state)
        self._rooms: dict[float, _Room] = {}
        self._debts: dict[tuple[Account, float], tuple[int, tuple[float, float]]] = {}  # With the group's churn.
        self._cornered: set[Shape] = set()  # Those that have a guarantee too, and no other place.
        for tenancy in fit.overview(state).tenancies.values():
            tenancy.forget_shapes()

    def room(self, shape: Shape, row: int) -> int:
        """How many more of its tasks may be on the row."""
        horizons = havens.outlasted(self.state, shape)
        if not horizons or row in havens.pledged_to(shape) or self._is_open(shape, horizons, np.array([row]))[0]:
            return PLENTY
        return havens.guaranteed(self.state.books.payer(shape.demand), shape) if shape in self._cornered else 0

    def permitted(self, shape: Shape, rows: Numbers) -> Numbers:
        """Those on which a task may start, now or when other slow work has left."""
        if not len(rows) or not (horizons := havens.outlasted(self.state, shape)):
            return rows
        is_open = self._is_open(shape, horizons, rows)
        if havens.guaranteed(self.state.books.payer(shape.demand), shape) and not self._has_a_place(shape, horizons):
            self._cornered.add(shape)
            return rows
        return rows[is_open | np.isin(rows, pledged) if (pledged := havens.pledged_to(shape)) else is_open]

    def packed(self, shape: Shape, ordered: Numbers) -> Numbers:
        """Slow work joins its group's, unless ranks say otherwise."""
        verdict, horizons = shape.verdict, havens.outlasted(self.state, shape)
        if not horizons or (verdict and (verdict.rank is not None or verdict.site_rank is not None)):
            return ordered
        tenancy = self._room(horizons[0]).tenancy
        is_foreign = tenancy.tenant[ordered] != tenancy.number(self.state.books.payer(shape.demand).group)
        order: Numbers = is_foreign.argsort(kind="stable")
        return ordered[order]

    def _has_a_place(self, shape: Shape, horizons: list[float]) -> bool:
        rows = shape.reach.agent_rows[self.usable[shape.reach.agent_rows]]
        rows = rows[self._is_open(shape, horizons, rows)]
        left = self._total[:, rows] - self._room(horizons[0]).tenancy.held[:, rows]
        return bool((left >= havens.needs_of(self.state, shape, rows)).all(axis=0).any())

    def _is_open(self, shape: Shape, horizons: list[float], rows: Numbers) -> Mask:
        payer, is_open = self.state.books.payer(shape.demand), np.ones(len(rows), np.bool_)
        for horizon_s in horizons:
            room = self._room(horizon_s)
            is_open &= room.can_spare(rows, self._owed(payer, room.tenancy))
        return is_open | ~self._is_kept[rows]

    def _room(self, horizon_s: float) -> _Room:
        touched = list(self.state.nodes.touched)
        for _ in catch_up(self.state):
            pass
        for room in self._rooms.values() if touched else ():
            room.recount(touched)
        if horizon_s not in self._rooms:
            tenancy = fit.overview(self.state).tenancies[horizon_s]
            self._rooms[horizon_s] = _Room(tenancy, self._total, self._is_kept & self.usable)
        return self._rooms[horizon_s]

    def _owed(self, payer: Payer, tenancy: Tenancy) -> tuple[float, float]:
        """The cores and GPUs that agents must keep for the groups that the payer is not in."""
        books, cores, gpus = self.state.books, 0.0, 0.0
        for account in books.guarantors:
            if account not in payer.path:
                known = self._debts.get((account, tenancy.horizon_s))
                if known is None or known[0] != account.churn:
                    known = self._debts[account, tenancy.horizon_s] = (
                        account.churn,
                        books.debt(account, tenancy.horizon_s),
                    )
                cores, gpus = cores + known[1][0], gpus + known[1][1]
        if self.state.batch_pools or self.state.clouds:
            cores -= havens.elsewhere(self.state, tenancy, self._is_kept)
        return cores, gpus
