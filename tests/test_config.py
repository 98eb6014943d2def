import pytest

from anyq import config
from anyq.errors import InputError
from anyq.policy.terms import site_terms
from anyq.units import parse_mib, parse_seconds

POOL = '[pools.a]\nkind = "local"\n'


def read(tmp_path, text):
    (tmp_path / "anyq.toml").write_bytes(text.encode())
    return config.read(str(tmp_path / "anyq.toml"))


def test_a_file_saved_on_windows(tmp_path):
    text = POOL + 'memory = "1.5G"\nattributes = { S = "a\\"b", N = 2, B = true, L = ["x"], E = { expr = "N + 1" } }\n'
    pool = read(tmp_path, "\ufeff" + text.replace("\n", "\r\n")).pools["a"]
    assert (pool.memory, pool.site_ad()) == (1536, {"S": '"a\\"b"', "N": "2", "B": "true", "L": '{"x"}', "E": "N + 1"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (POOL + "cpus = 0", "pools.a.cpus: expected int >= 1"),
        (POOL + 'cpus = "8"', "pools.a.cpus: expected int"),
        (POOL + 'memory = "lots"', "pools.a.memory: 'lots' is not a size"),
        (POOL + 'account = "x"', "pools.a.account: unknown key"),
        (POOL + 'attributes = { "a b" = 1 }', "pools.a.attributes: a name has only"),
        ('[pools.a]\nkind = "slurm"\npoll_interval = -1', "pools.a.poll_interval: expected a positive number"),
        ("[pools.a]\ncpus = 2", "pools.a.kind: it is missing"),
        ('[pools]\nkind = "local"', "pools.kind: expected a table"),
        ('[pool.a]\nkind = "local"', "pool: unknown key"),
        ('[pools."../a"]\nkind = "local"', "a pool's name has only"),
        ("[pools.a]\nkind = local", "line 2"),
    ],
)
def test_an_error_names_the_key(tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        read(tmp_path, text)
    assert words in str(raised.value)


OWED = '[groups.a]\nallocation = { cpus = 4, gpus = 1 }\nreclaim = "10m"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[groups.a]\nalocation = { cpus = 4 }", "groups.a.alocation: unknown key"),
        ("[groups.a]\nlimit = { cpus = 4 }", "groups.a.limit: unknown key"),
        ("[groups.a]\nquota = { cpus = 4 }", "groups.a.quota.cpus: unknown key"),
        ("[groups.a]\nallocation = 4", "groups.a.allocation: expected a table"),
        ("[groups.a]\nallocation = { cores = 4 }", "groups.a.allocation.cores: unknown key; the keys here are cpus,"),
        ("[groups.a.b]\nweight = 0", "groups.a.b.weight: expected float >="),
        ("[groups.a]\nweight = nan", "groups.a.weight: expected float"),
        ('[groups.a]\nusers = "ana"', "groups.a.users: expected array"),
        ('[groups.a]\nwhole_node_evicts = "all"', "groups.a.whole_node_evicts: 'all' is not one of \"everything"),
        ('[groups.a]\naccounts = { hpc = "x" }', "groups.a.accounts.hpc: there is no batch pool"),
        ('[groups."a b"]', "groups.a b: a group's name has only"),
        ("[groups]\nweight = 1", "groups.weight: expected a table"),
        ('[groups.x.y]\n[groups."x.y"]', "groups.x.y: it is there twice"),
        (
            OWED + "[groups.a.b]\nallocation = { cpus = 5 }",
            "groups.a.allocation.cpus: it is 4 cores, and its",
        ),
        (OWED + "limits = { cpus = 3 }", "groups.a.limits: it is below the allocation"),
        (OWED + '[preemption]\naction = "suspend"', "groups.a.reclaim: a suspended task keeps"),
        (OWED + '[policy]\nrules = "easy"', "groups.a.reclaim: the rules 'easy' take no account"),
        ('[users.ana]\nlimits = { time = "long" }', "users.ana.limits.time: 'long' is not"),
        ("[users]\nweight = 2", "users.weight: expected a table"),
        ("[queues.short]\ntime = 60", "queues.short.time: unknown key; the keys here are limits"),
        ("[policy]\nhalf_life = 0", "policy.half_life: expected a positive number"),
        ('[policy]\nrules = "fair"', "policy.rules: 'fair' is not installed"),
        ('[preemption]\nby = ["nice", "age"]', "preemption.by[1]: 'age' is not one of"),
        ('[preemption]\nsignal = "STOP"', "preemption.signal: 'STOP' cannot give notice"),
        ("[preemption]\ngrace = -1", "preemption.grace: expected 0 or a positive number"),
        ("[drain]\nmax_nodes = -1", "drain.max_nodes: expected int >= 0"),
    ],
)
def test_an_error_in_the_policy_names_the_key(tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        site_terms(read(tmp_path, POOL + text))
    assert words in str(raised.value)


def test_what_a_subgroup_or_a_user_leaves_out_is_inherited(tmp_path):
    text = OWED + 'users = ["ana", 1001]\n[groups.a.user]\n[groups.a.limit]\npriority = 2\n'
    found = read(tmp_path, text + '[users."*"]\nlimits = { cpus = 8, tasks = 4 }\n[users.ana]\nlimits = { cpus = 9 }')
    assert {name: (each.users, each.reclaim) for name, each in found.groups.items()} == dict.fromkeys(
        ("a", "a.user", "a.limit"), (["ana", "1001"], 600)
    )
    assert found.users["ana"].limits.amounts() == {"cpus": 9, "tasks": 4}


def test_units():
    assert [parse_mib(text) for text in ("512", "512M", "1.5g", "2 GiB", "1TB", "1k")] == [
        512,
        512,
        1536,
        2048,
        2**20,
        1,
    ]
    times = ("90s", "1h30m", "2 days", "1.5h", "1:00:05", "2-12", "0-0:30")
    assert [parse_seconds(text) for text in times] == [90, 5400, 172800, 5400, 3605, 216000, 1800]
    for text in ("30", "30:00"):
        with pytest.raises(InputError, match="ambiguous"):
            parse_seconds(text)
