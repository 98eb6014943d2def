"""The parts of a take-over, without whole servers."""

import asyncio
import contextlib
import socket
import ssl
import threading

import pytest

from anyq.agent.dial import Whereabouts
from anyq.agent.spool import Spool
from anyq.errors import InputError, UnavailableError
from anyq.paths import Paths
from anyq.server import duty
from anyq.server.engine import Engine
from anyq.server.ownership import AlreadyRunning
from anyq.store.database import Store
from tests import databases
from tests.signin.certificates import certificate


@pytest.fixture
def url(postgresql, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    monkeypatch.setattr(duty, "COUNT_EVERY_S", 0.02)
    monkeypatch.setattr(duty, "LOOK_EVERY_S", 0.02)
    Paths().create()
    return databases.create(postgresql)


@contextlib.contextmanager
def on_duty(url, on_loss=lambda: None):
    active = duty.Duty(Paths(), url)
    active.take()
    active.keep_beating(on_loss)
    try:
        yield active
    finally:
        active.release()


def test_a_deposed_server_that_has_not_noticed_is_confirmed_nothing(url):
    """Orders, cancellations, sweeps of the spool and calls to clouds all wait for this."""

    async def run():
        engine = Engine(Paths(), Store(url), lambda: True)
        engine.load()
        cycles = asyncio.create_task(engine.run())
        await engine.confirm()
        Store(url).close()
        with pytest.raises(UnavailableError, match="another server has taken over"):
            await engine.confirm()
        await cycles

    asyncio.run(run())


def test_a_late_edit_does_not_bring_back_an_order_that_the_successor_has_discarded(tmp_path):
    spool = Spool(str(tmp_path))
    spool.create()
    for attempt in (1, 2):
        spool.write("orders", attempt, "first")
        spool.draft("orders", attempt, "edited")
    spool.discard(spool.withdraw([1]))
    for attempt in (1, 2):
        spool.publish("orders", attempt)
    assert (spool.read("orders", 1), spool.read("orders", 2)) == (None, "edited")


def test_a_live_server_is_left_alone_and_one_that_is_stuck_gives_way(url, monkeypatch):
    lost = threading.Event()
    with on_duty(url, lost.set) as active, contextlib.closing(asyncio.new_event_loop()) as never_run:
        with pytest.raises(AlreadyRunning):
            duty.Duty(Paths(), url).take()
        monkeypatch.setattr(duty, "STUCK_S", 0.1)
        monkeypatch.setattr(duty, "SILENT_S", 0.1)
        active.attend(never_run, lambda: None)
        assert lost.wait(60) and not active.is_held()
        with on_duty(url) as heir:
            assert heir.is_held()


def test_a_standby_with_a_copy_of_the_state_folder_is_refused(url, tmp_path, monkeypatch):
    with on_duty(url), contextlib.closing(Store(url)) as store:
        monkeypatch.setenv("ANYQ_HOME", str(tmp_path / "copy"))
        monkeypatch.setattr(duty, "DEAD_S", 0.1)
        Paths().create()
        Paths().mark_instance(store.instance)
        with pytest.raises(InputError, match="not a copy of it"):
            duty.Duty(Paths(), url).take(stands_by=True)


def test_a_caller_passes_a_frozen_server_and_leaves_only_such_a_one(tmp_path):
    authority, key = certificate(tmp_path, "server")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority, key)

    async def run(frozen):
        async with (
            await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=tls) as one,
            await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=tls) as other,
        ):
            addresses = [frozen, one.sockets[0].getsockname(), other.sockets[0].getsockname()]
            where = Whereabouts(addresses, ssl.create_default_context(cafile=authority))
            with await asyncio.to_thread(where.connect, 60) as connection:
                assert connection.version()
            return [await asyncio.to_thread(where.has_left, each) for each in addresses[:2]]

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert asyncio.run(run(frozen.getsockname())) == [True, False]
