"""The short cuts that only large sites take, against the plain ways."""

import random

import numpy as np

from anyq.config import AgentsConfig, Config
from anyq.core import control, fit, inventory, lanes, placement, schedule
from anyq.core.model import Demand, Job, PoolTerms
from anyq.core.state import State, Verdict
from anyq.matching import ads
from anyq.matching.columns import Columns
from anyq.nodes import NodeClass
from anyq.policy.assessor import Assessor


def site(count):
    chance, state = random.Random(count), State()
    inventory.configure(state, [PoolTerms(name="lab", kind="agents")])
    for number in range(count):
        name = f"n{chance.randrange(count)}"  # Some come back as another kind.
        capacity = {"cpus": chance.choice([2, 8, 300]), "memory_mib": chance.choice([1000, 4000])}
        ad = {
            "Arch": chance.choice(['"a"', '"b"']),
            "Memory": str(number % 2),
            "Load": str(number),
            "Zone": f"{number % 2}",
        }
        ad["Requirements"] = chance.choice(["true", "Load < 5"])
        kind = NodeClass(name=name, capacity=capacity, ad=ad, nodes={name: {}}, max_time_s=chance.choice([None, 60]))
        lanes.connected(state, "lab", kind, lanes.Holdings(booted_at=0), 0)
        if number % 7 == 0:
            lanes.remove(state, chance.choice(list(state.agents)), (), "", 0)
    return state


def test_families_fit_the_nodes_that_each_class_would():
    state = site(200)
    pool, everywhere = state.pools["lab"], np.ones(len(state.nodes), np.bool_)
    assert sorted(pool.rows.tolist()) == sorted(each.node.row for each in state.agents.values())
    for number, request in enumerate([{"cpus": 4}, {"memory_mib": 2000, "time_s": 90}, {"gpus": 1}, {"disk_mib": 9}]):
        shape = state.shape(str(number), Demand(request=request))
        inventory.matched(state, shape, Verdict(table=state.nodes, version=state.nodes.version, matches=everywhere))
        plainly = [bool(each) and not fit.class_obstacle(shape.demand, pool, each.kind) for each in state.nodes.nodes]
        assert fit.fitting(state, shape).tolist() == plainly


def test_many_rows_are_in_the_same_order_as_few_and_full_ones_are_passed_over():
    state, chance = site(1500), np.random.default_rng(1)
    table, rows, shape = state.nodes, np.sort(state.pools["lab"].rows), state.shape("s", Demand())
    rank, site_rank = chance.integers(-2, 3, (2, len(table))) / 2
    shape.verdict = Verdict(table=table, version=table.version, matches=table.up, rank=rank, site_rank=site_rank)
    free = table.free["cpus"]
    assert len(rows) > placement.MANY_ROWS
    ordered = placement.best_first(state, shape, rows, None)
    assert ordered.tolist() == sorted(rows.tolist(), key=lambda row: (-rank[row], -site_rank[row], free[row]))
    free[ordered[5:600]] = 0
    assert list(table.while_free(ordered, {"cpus": 8})) == [row for row in ordered.tolist() if free[row] >= 8]


def test_agents_that_share_a_template_keep_their_own_ads():
    state, pool = site(200), AgentsConfig(kind="agents", attributes={"Zone": "north"}, requirements="TARGET.Ok")
    nodes, columns = list(filter(None, state.nodes.nodes)), Columns()
    groups = Assessor(Config({"lab": pool}))._group_nodes(nodes)
    columns.update(len(state.nodes), [], groups)
    assert len(groups) < len(nodes)
    for node in nodes:
        whole = ads.node_ad(node.kind, node.name, "lab", "agents", pool.site_ad(), pool.requirements)
        assert columns.texts(tuple(name.lower() for name in whole), node.row) == tuple(whole.values())


def test_a_job_with_a_rank_starts_although_nodes_change_faster_than_they_are_matched():
    state = site(20)
    table, shape = state.nodes, state.shape("s", Demand(rank="Load"))
    verdict = Verdict(table=table, version=table.version, matches=table.up.copy(), rank=np.zeros(len(table)))
    started = []
    for has_verdict in (True, False, True):
        if has_verdict:
            inventory.matched(state, shape, verdict)
        table.version += 1
        control.submit(state, Job(id=0, serial=0, name="", parts=[(1, "s")], submitted_at=0), {}, 0)
        schedule.run(state, 0)
        started.append(len(state.attempts))
    assert started == [1, 1, 3]
