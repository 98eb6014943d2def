"""The availability view of a site with many agents, none quite like another."""

import asyncio
from types import SimpleNamespace

from msgspec.structs import replace

from anyq import config
from anyq.policy.assessor import Assessor
from anyq.server import node_groups
from anyq.server.availability import Publisher
from tests.core.world import World, node_class

NODES = 2 * node_groups.NODES_AT_ONCE + 10


def site_of(tmp_path):
    (path := tmp_path / "anyq.toml").write_text('[pools.agents]\nkind = "agents"\n')
    kinds = [
        replace(
            node_class(f"n{number}#1f", cpus=4, memory_mib=64_000 + number % 7, disk_mib=800_000 + number),
            ad={"Arch": '"X86_64"', "Rack": str(number // 100)},
        )
        for number in range(NODES)
    ]
    world = World([*kinds, replace(kinds[0], name="fat", nodes={"fat": {}}, capacity=kinds[0].capacity | {"cpus": 8})])
    world.exchange()
    settings = config.read(str(path))
    return SimpleNamespace(engine=world, config=settings, assessor=Assessor(settings))


def test_nodes_that_differ_a_little_are_one_class_with_the_least_that_they_have(tmp_path):
    _, (pool,) = asyncio.run(Publisher(site_of(tmp_path)).pools())
    usual, fat = pool["classes"]
    assert [(each["name"], each["count"]) for each in (usual, fat)] == [("n0", NODES), ("fat", 1)]
    assert (usual["capacity"]["memory_mib"], usual["capacity"]["disk_mib"]) == (64_000, 800_000)
    assert (usual["free"]["cpus"], usual["free"]["nodes"]) == (4 * NODES, NODES)
    assert usual["varying"] == ["AnyqClass", "Machine", "Name", "Rack"]
    assert usual["ad"]["Arch"] == '"X86_64"' and "Rack" not in usual["ad"]


def test_a_group_keeps_what_sets_each_node_apart(tmp_path):
    site = site_of(tmp_path)
    state, pool = site.engine.state, site.engine.state.pools["agents"]

    async def first_group():
        return (await anext(node_groups.grouped(site, pool, node_groups.nodes_of(state, pool)))).kind

    kind = asyncio.run(first_group())
    ads = {name: kind.ad | own for name, own in kind.nodes.items()}
    assert {name: (ad["Name"], ad["Rack"]) for name, ad in ads.items()} == {
        f"n{number}": (f'"n{number}"', str(number // 100)) for number in range(NODES)
    }
