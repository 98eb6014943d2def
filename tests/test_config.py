import pytest

from anyq import config
from anyq.errors import InputError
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
