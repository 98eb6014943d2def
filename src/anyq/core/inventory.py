"""Which pools and nodes there are, and what the ClassAds say of them."""

import math

import numpy as np
from msgspec.structs import replace

from anyq.core import fit, placement, tasks
from anyq.core.capacity import NodeTable, Numbers
from anyq.core.model import CREW, QUOTA, PoolTerms
from anyq.core.state import Pool, Shape, State, Verdict
from anyq.core.terms import SiteTerms
from anyq.nodes import NodeClass

REFUSAL_LASTS_S = 600


def configure(state: State, terms: list[PoolTerms]) -> None:
    """Set the pools. One that has attempts must stay."""
    placement.release_moves(state)
    piloted = [each for each in terms if each.forwards or each.cloud]
    crews = [replace(each, name=each.name + CREW, forwards=False, spans_nodes=False) for each in piloted]
    crews += [replace(each, name=each.name + QUOTA) for each in terms if each.cloud]
    terms = [*terms, *crews]
    for name in state.pools.keys() - {each.name for each in terms}:
        set_classes(state, state.pools[name], [])
        state.agents = {key: agent for key, agent in state.agents.items() if key[0] != name}
    state.pools = {each.name: state.pools.get(each.name) or Pool(each) for each in terms}
    for each in terms:
        state.pools[each.name].terms = each
        state.pools[each.name].is_described |= each.kind == "agents" or each in crews
    state.batch_pools = [pool for pool in state.pools.values() if pool.terms.forwards]
    state.clouds, state.clouds_at = [pool for pool in state.pools.values() if pool.has_flavours], 0
    state.nodes.version += 1


def set_policy(state: State, terms: SiteTerms, now: float) -> None:
    """Verdicts have the answers to the site's expressions, so they all go out of date."""
    state.reserved, state.books = {}, state.books.under(terms, now)
    state.nodes.reserved[:] = state.nodes.draining[:] = False
    for shape in state.shapes.values():
        for reservation in shape.reservations:
            if reservation.claim:
                state.books.set(reservation.claim, 0, 0, now)
        shape.reservations, shape.rulings = [], {}
    state.nodes.version += 1


def set_classes(state: State, pool: Pool, classes: list[NodeClass]) -> None:
    """Replace a pool's nodes. Those of a class that has not changed keep their rows."""
    table = state.nodes
    kept = {kind.name: (kind, rows) for kind, rows in zip(pool.classes, pool.class_rows, strict=True)}
    wanted = {kind.name: kind for kind in classes}
    for name, (kind, rows) in list(kept.items()):
        if wanted.get(name) != kind:
            del kept[name]
            _remove_rows(table, pool, rows)
    for kind in classes:
        if kind.name not in kept:
            kept[kind.name] = (kind, _add_rows(table, pool, kind))
    pool.rows_by_name = {name: rows for name, rows in pool.rows_by_name.items() if rows}
    pool.classes = [kept[kind.name][0] for kind in classes]
    pool.class_rows = [kept[kind.name][1] for kind in classes]
    pool.class_places = {kind.name: place for place, kind in enumerate(classes)}
    pool.row_set = dict.fromkeys(row for rows in pool.class_rows for row in rows.tolist())
    pool.classes_changed()


def set_agents_class(state: State, pool: Pool, name: str, kind: NodeClass | None) -> None:
    """Add, replace or remove the class that is one agent's node, without a look at the others."""
    if name in pool.rows_by_name:
        place = pool.class_places.pop(state.nodes[pool.rows_by_name[name][0]].kind.name)
        _remove_rows(state.nodes, pool, pool.class_rows[place])
        last, last_rows = pool.classes.pop(), pool.class_rows.pop()
        if place < len(pool.classes):
            pool.classes[place], pool.class_rows[place], pool.class_places[last.name] = last, last_rows, place
        if kind is None:
            del pool.rows_by_name[name]
    if kind is not None:
        pool.class_places[kind.name] = len(pool.classes)
        pool.classes.append(kind)
        pool.class_rows.append(_add_rows(state.nodes, pool, kind))
    pool.classes_changed()


def _add_rows(table: NodeTable, pool: Pool, kind: NodeClass) -> Numbers:
    rows = [table.add(pool.name, name, kind, pool.rows_by_name.setdefault(name, [])).row for name in kind.nodes]
    pool.row_set.update(dict.fromkeys(rows))
    pool.families.add(table, kind, rows)
    return np.array(rows, np.int64)


def _remove_rows(table: NodeTable, pool: Pool, rows: Numbers) -> None:
    for row in rows.tolist():
        del pool.row_set[row]
        pool.families.remove(table[row].kind, row)
        table[row].twins.remove(row)
        table.remove(row)


def matched(state: State, shape: Shape, verdict: Verdict) -> None:
    old, shape.verdict, shape.has_new_verdict = shape.verdict, verdict, True
    state.has_node_ranks |= verdict.node_rank is not None
    state.rematch_at = min(state.rematch_at, verdict.expires_at or math.inf)
    if verdict.amendment != state.nodes.amendment:
        state.rematch_at = 0
    if old is None or not _say_the_same(old, verdict):
        fit.reconsider(state, shape)


def _say_the_same(old: Verdict, new: Verdict) -> bool:
    """Most changes to attributes move no verdict. Ranks are read afresh by each pass."""
    is_alike = (old.table, old.version, old.order, old.refusals) == (new.table, new.version, new.order, new.refusals)
    return is_alike and old.amendment != new.amendment and np.array_equal(old.matches, new.matches)


def amended(state: State) -> None:
    """Put the changed attributes in force."""
    state.nodes.amendment += 1
    state.rematch_at = 0


def unmatchable(state: State, shape: Shape, reason: str, now: float) -> None:
    """Its expressions cannot be evaluated, so its jobs need a person."""
    table, nowhere = state.nodes, np.zeros(0, np.bool_)
    matched(state, shape, Verdict(table=table, version=table.version, amendment=table.amendment, matches=nowhere))
    tasks.hold_shape(state, shape, list(shape.ready), reason, now)


def is_current(state: State, shape: Shape, now: float) -> bool:
    verdict = shape.verdict
    if verdict is None or verdict.version != state.nodes.version:
        return False
    return verdict.expires_at is None or now < verdict.expires_at


def is_fresh(state: State, shape: Shape, now: float) -> bool:
    """Current, and by the nodes' latest attributes too."""
    return (
        shape.verdict is not None and shape.verdict.amendment == state.nodes.amendment and is_current(state, shape, now)
    )


def unmatched(state: State, now: float) -> list[Shape]:
    """The shapes with tasks to place or move whose verdict is missing or out of date."""
    pending = {key: state.shapes[key] for pool in state.pools.values() for key in pool.pending}
    shapes = (state.waiting | pending).values()
    found = [shape for shape in shapes if not is_fresh(state, shape, now)]
    expiries = (shape.verdict.expires_at or math.inf for shape in shapes if shape.verdict)
    state.matched_version, state.rematch_at = state.nodes.version, 0 if found else min(expiries, default=math.inf)
    return found


def may_be_unmatched(state: State, now: float) -> bool:
    return state.matched_version != state.nodes.version or now >= state.rematch_at


def forget_refusals(state: State, shape: Shape, before: float = float("inf")) -> None:
    for pool, (_, refused_at) in list(shape.refused.items()):
        if refused_at < before:
            del shape.refused[pool]
            fit.reconsider(state, shape)


def is_settling(state: State, now: float) -> bool:
    """Just after a start, a pool that has not answered yet may still turn out to be the best."""
    return now < state.settling_until and any(
        not pool.is_described and pool.problem is None for pool in state.pools.values()
    )
