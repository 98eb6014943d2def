import io
import os

import pytest

from anyq.agent import parcel
from anyq.agent.placing import Ending
from anyq.agent.recipe import Task
from anyq.server.arrivals import Arrival
from anyq.server.shipments import Shipment


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "payload").write_bytes(b"x" * 3_000_000)
    return tmp_path / "home"


def sent(home, *names):
    stream, payload = io.BytesIO(), home.parent / "payload"
    parcel.send(stream, [parcel.Entry(name, str(payload), payload.stat()) for name in names])
    return stream.getvalue()


def links(home, **texts):
    stream = io.BytesIO()
    (home.parent / "link").symlink_to("anywhere")
    status = (home.parent / "link").lstat()
    (home.parent / "link").unlink()
    parcel.send(stream, [parcel.Entry(f"outputs/{name}", "", status, {"link": text}) for name, text in texts.items()])
    return stream.getvalue()


def arrive(home, source, command, attempt=1):
    command = {"argv": ["a"], "cwd": str(home), **command}
    recipe = {"job": 1, "alias": 1, "logs": str(home.parent / "logs"), "submitted_at": 0, "command": command}
    arrival = Arrival(Shipment(recipe, Task(attempt, 0, 1, 0, None), "pool", "node"), Ending.SUCCEEDED)
    try:
        arrival.receive(source, lambda: None)
        return arrival.put_in_place()
    finally:
        arrival.placement.discard()


def receive(home, data, **staging):
    source = io.BytesIO(data + b"next")
    result = arrive(home, source, {"staging": staging})
    assert source.read() == b"next"
    return result.problem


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
        ("outputs/.profile", {"outputs": ["*"]}),
        ("outputs/../escaped", {"outputs": ["good", ".*/escaped"]}),
        ("outputs//escaped", {"outputs": ["good", "*/escaped"]}),
        ("outputs/../escaped", {"outputs": ["."], "keep_paths": True}),
        ("outputs/../../escaped", {"outputs": ["good", ".."], "keep_paths": True}),
    ],
)
def test_a_returned_name_cannot_escape(home, name, staging):
    (home / "out").mkdir()
    (home / "out/link").symlink_to(home.parent)
    assert "outside its outputs" in receive(home, sent(home, "outputs/good", name), **staging)
    assert (sorted(os.listdir(home.parent)), os.listdir(home)) == (["home", "payload"], ["out"])


def test_a_link_at_the_target_is_neither_replaced_nor_followed(home):
    (home / "result").symlink_to(home.parent / "victim")
    assert receive(home, sent(home, "outputs/result")) is None
    assert (home / "result").is_symlink()
    assert (home / "result.anyq-1.0").read_bytes() == (home.parent / "payload").read_bytes()
    assert not (home.parent / "victim").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out", "private"),
        ("out", "data"),
        ("out/link", "../private"),
        ("out/link", "/etc"),
        ("out/link", "../.."),
        ("out/link", "self/../private"),
        ("out/self/link", "../private"),
    ],
)
def test_a_returned_link_leads_only_to_the_jobs_own_files(home, name, text):
    if "/" in name:
        (home / "out").mkdir()
        (home / "out/self").symlink_to(".")
    staging = {"inputs": ["data"], "outputs": ["out"], "keep_paths": True}
    result = arrive(home, io.BytesIO(links(home, **{name: text})), {"staging": staging})
    assert "was left out" in result.notes
    assert not os.path.lexists(home / name)


def test_a_cached_parcel_unpacks_whole(home):
    (home / "big").write_bytes(os.urandom(3 * parcel.CHUNK + 5))
    (home / "small").write_bytes(b"after")
    with open(home.parent / "cached", "w+b") as cached:
        parcel.pack(parcel.entries("", str(home)), cached.write)
        cached.seek(0)
        (home.parent / "copy").mkdir()
        for header in parcel.headers(cached):
            if header.size != parcel.FOLDER:
                parcel.extract(cached, header, f"{home.parent}/copy{header.name}")
    assert all((home.parent / "copy" / name).read_bytes() == (home / name).read_bytes() for name in ("big", "small"))


def test_output_that_is_fetched_twice_is_appended_once(home):
    for attempt in (1, 2, 1, 2):
        arrive(home, io.BytesIO(sent(home, "stdout")), {"staging": {}, "stdout": "all", "append": True}, attempt)
    assert (home / "all").stat().st_size == 6_000_000


@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_nothing_takes_its_name_until_all_is_there_and_sound(home, harm):
    (home / "first").write_text("old")
    data = sent(home, "outputs/first", "outputs/second")
    data = data[:4_000_000] + (b"y" + data[4_000_001:] if harm == "flipped" else b"")
    with pytest.raises(parcel.Damaged if harm == "flipped" else ConnectionError):
        receive(home, data)
    assert (os.listdir(home), (home / "first").read_text()) == (["first"], "old")


@pytest.mark.parametrize("append", [False, True])
def test_a_stream_goes_neither_into_a_pipe_nor_into_the_servers_own_files(home, append):
    os.mkfifo(home / "pipe")
    with open(home / "server.log", "w") as log:
        for path in ("pipe", f"/dev/fd/{log.fileno()}", "/dev/zero"):
            command = {"staging": {}, "stdout": path, "append": append}
            assert arrive(home, io.BytesIO(sent(home, "stdout")), command).problem is None
    sizes = {path.name: path.stat().st_size for path in home.iterdir()}
    assert sizes == {"pipe": 0, "pipe.anyq-1.0": 3_000_000, "server.log": 0}
