import io
import os

import pytest

from anyq.agent import parcel
from anyq.agent.recipe import Task
from anyq.server.shipments import Shipment


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "payload").write_bytes(b"x" * 3_000_000)
    return tmp_path / "home"


def sent(home, *names):
    stream, payload = io.BytesIO(), home.parent / "payload"
    parcel.send(stream, [(name, str(payload), payload.stat()) for name in names])
    return stream.getvalue()


def receive(home, data, **staging):
    recipe = {"job": 1, "alias": 1, "logs": "/logs", "command": {"argv": ["a"], "cwd": str(home), "staging": staging}}
    source = io.BytesIO(data + b"next")
    problem = Shipment(recipe, Task(1, 0, 1, 0, None), "pool", "node").receive(source, [])
    assert source.read() == b"next"
    return problem


@pytest.mark.parametrize(
    ("name", "staging"),
    [
        ("outputs/../escaped", {}),
        ("outputs//tmp/escaped", {}),
        ("outputs/sub/file", {}),
        ("outputs/..", {}),
        ("outputs/out/link/escaped", {"keep_paths": True}),
        ("outputs/out/../../escaped", {"keep_paths": True}),
        ("stdout", {}),
        ("outputs/other", {"outputs": ["good", "out"]}),
        ("outputs/out/../../escaped", {"outputs": ["good", "out"]}),
        ("outputs/out/link/escaped", {"outputs": ["good", "out"]}),
    ],
)
def test_a_returned_name_cannot_escape(home, name, staging):
    (home / "out").mkdir()
    (home / "out/link").symlink_to(home.parent)
    assert "outside its outputs" in receive(home, sent(home, "outputs/good", name), **staging)
    assert (sorted(os.listdir(home.parent)), os.listdir(home)) == (["home", "payload"], ["out"])


def test_a_link_at_the_target_is_replaced_and_not_followed(home):
    (home / "result").symlink_to(home.parent / "victim")
    assert receive(home, sent(home, "outputs/result")) is None
    assert (home / "result").read_bytes() == (home.parent / "payload").read_bytes()
    assert not (home.parent / "victim").exists()


def test_a_cached_parcel_unpacks_whole(home):
    (home / "big").write_bytes(os.urandom(3 * parcel.CHUNK + 5))
    (home / "small").write_bytes(b"after")
    with open(home.parent / "cached", "w+b") as cached:
        parcel.pack(parcel.entries("", str(home)), cached.write)
        cached.seek(0)
        parcel.unpack(cached, lambda name, _: f"{home.parent}/copy{name}")
    assert all((home.parent / "copy" / name).read_bytes() == (home / name).read_bytes() for name in ("big", "small"))


def test_output_that_is_fetched_twice_is_appended_once(home):
    command = {"argv": ["a"], "cwd": str(home), "staging": {}, "stdout": "all", "append": True}
    recipe = {"job": 1, "alias": 1, "logs": str(home.parent / "logs"), "command": command}
    for attempt in (1, 2, 1, 2):
        Shipment(recipe, Task(attempt, 0, 1, 0, None), "pool", "node").receive(io.BytesIO(sent(home, "stdout")), [])
    assert (home / "all").stat().st_size == 6_000_000


@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_nothing_takes_its_name_until_all_is_there_and_sound(home, harm):
    (home / "first").write_text("old")
    data = sent(home, "outputs/first", "outputs/second")
    data = data[:4_000_000] + (b"y" + data[4_000_001:] if harm == "flipped" else b"")
    with pytest.raises(parcel.Damaged if harm == "flipped" else ConnectionError):
        receive(home, data)
    assert (os.listdir(home), (home / "first").read_text()) == (["first"], "old")
