"""The parts of a take-over, without whole servers."""

import argparse
import asyncio
import contextlib
import hashlib
import itertools
import os
import socket
import ssl
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import uvloop

from anyq.agent import dial, tier
from anyq.agent import main as agent_main
from anyq.agent.dial import Whereabouts
from anyq.agent.spool import Spool
from anyq.client import api, remote
from anyq.client.http import Connection
from anyq.config.server import ServerConfig
from anyq.errors import AnyqError, InputError, UnavailableError
from anyq.paths import OUTAGE_S, Paths
from anyq.server import dialling, duty, listeners, main, opening, ownership
from anyq.server.disk import Disk
from anyq.server.engine import Engine
from anyq.server.ownership import AlreadyRunning
from anyq.server.standby import standing_by
from anyq.store.backend import DatabaseAway, backend_at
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


@pytest.mark.parametrize("password", ["hush@hush", "hush/hush", "@hush"])
def test_a_password_that_would_be_taken_for_a_host_is_refused_without_showing_it(password):
    with pytest.raises(InputError, match="write @ as %40") as refusal:
        backend_at(f"postgresql://anyq:{password}@db.test/anyq")
    assert "hush" not in str(refusal.value)
    assert backend_at("postgresql://anyq:a%40b@db.test/anyq?user=a@b").name == "anyq at db.test"


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("CREATE TABLE jobs (x int)", "a database of its own"),
        ("REVOKE CREATE ON SCHEMA public FROM pg_database_owner, PUBLIC", "must own the database"),
    ],
)
def test_a_database_that_is_not_the_stores_own_is_refused_with_the_remedy(url, statement, remedy):
    databases.run(url, statement)
    with pytest.raises(AnyqError, match=f"^cannot open the database: .*{remedy}$"):
        opening.open_store(Paths(), url, Disk(Paths()), lambda: True)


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


class _Watched:
    """A duty row as a standby sees it, on a clock that moves only while the standby sleeps or the database hangs."""

    def __init__(self, monkeypatch, url, hangs_s):
        self.now, self.hangs_s, self.standby = (
            100.0,
            itertools.chain(hangs_s, itertools.repeat(0)),
            duty.Duty(Paths(), url),
        )
        monkeypatch.setattr(duty, "LOOK_EVERY_S", 0.2)
        monkeypatch.setattr(ownership, "now", lambda: self.now)
        monkeypatch.setattr(duty, "time", self)
        monkeypatch.setattr(self.standby.row, "read", partial(self._read, self.standby.row.read))

    def sleep(self, seconds):
        self.now += seconds

    def _read(self, read):
        self.sleep(next(self.hangs_s))
        return read()


@pytest.mark.parametrize("hangs_s", [0, 30])
def test_a_standby_waits_out_the_holders_trust_and_no_longer_but_blames_it_for_no_hang_of_the_database(
    url, monkeypatch, hangs_s
):
    watched = _Watched(monkeypatch, url, [0, 0, hangs_s])
    watched.standby.row.read()
    watched.standby.row.pass_on("", '["elsewhere", 1, 0]')
    watched.standby.take(stands_by=True)
    watched.standby.release()
    assert duty.TRUSTED_S < watched.now - 100 - hangs_s < 5  # Half of the ten seconds are for starting to serve.


def test_a_server_that_is_cut_off_from_its_database_answers_nothing_until_it_is_back(url, monkeypatch):
    """Otherwise its callers would not leave it for the standby."""
    monkeypatch.setattr(duty, "TRUSTED_S", 0)
    active, loop, refusals = duty.Duty(Paths(), url), asyncio.new_event_loop(), [DatabaseAway("cut off")] * 3
    active.take()
    active.attend(loop, lambda: None)

    def pass_on(*arguments, pass_on=active.row.pass_on):
        if refusals:
            loop.call_soon(loop.stop)
            raise refusals.pop()
        return pass_on(*arguments)

    monkeypatch.setattr(active.row, "pass_on", pass_on)
    with contextlib.closing(loop):
        loop.run_forever()
    assert not refusals
    active.release()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('listen = "192.0.2.1:7440"', "server.listen: cannot listen on 192.0.2.1:7440"),
        ('https = { listen = "127.0.0.1", certificate = "/none", key = "/none" }', "cannot use the certificate"),
        ('socket = "/none/server.sock"', "server.socket: cannot listen"),
    ],
)
def test_a_standby_that_could_not_serve_says_so_at_its_start(tmp_path, monkeypatch, setting, words):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 1)
    (tmp_path / "anyq.toml").write_text(f"[server]\nshared = true\n{setting}\n")
    with pytest.raises(InputError, match=words), standing_by(Paths()):
        pass


@pytest.mark.parametrize("is_own_account", [True, False])
def test_only_the_servers_own_account_may_call_on_behalf_of_a_user(tmp_path, monkeypatch, is_own_account):
    async def app(scope, _receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"for uid %d" % scope["client"][1]})

    async def run():
        own = socket.socket(socket.AF_UNIX)
        own.bind(path := str(tmp_path / "socket"))
        (server,) = listeners.servers(app, print, own, ServerConfig())
        server.sockets[0].listen()
        serving = asyncio.create_task(server.serve(server.sockets))
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(listeners.on_behalf_of(4321) + b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        answer, server.should_exit = await reader.read(), True
        writer.close()
        await serving
        return answer

    monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + (not is_own_account))  # noqa: B008
    assert (b"for uid 4321" if is_own_account else b"400 Bad Request") in asyncio.run(run())


def test_a_server_stops_although_a_task_misses_its_cancellation(monkeypatch):
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def run():
        task = asyncio.create_task(stubborn())
        await asyncio.sleep(0)
        await main.end_other_tasks()
        assert task.cancelled()

    monkeypatch.setattr(main, "CANCEL_AGAIN_S", 0.01)
    asyncio.run(run())


class _Hosts:
    """The name anyq.test, with a server that freezes after its first handshake, and a standby."""

    def __init__(self, stack, folder):
        self.authority, key = certificate(folder, "server")
        self.pin = hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.authority.read_text())).hexdigest()
        self._stack, self._tls = stack, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(self.authority, key)
        self._active = stack.enter_context(socket.create_server(("127.0.0.2", 0)))
        self.port = self._active.getsockname()[1]
        self.addresses = [("127.0.0.2", self.port), ("127.0.0.3", self.port)]

    def answer_once(self):
        threading.Thread(target=self._answer, args=[self._active], daemon=True).start()

    def take_over(self):
        standby = self._stack.enter_context(socket.create_server(self.addresses[1]))

        def serve():
            while standby.fileno() >= 0:
                self._answer(standby)

        threading.Thread(target=serve, daemon=True).start()

    def _answer(self, listener):
        with contextlib.suppress(OSError):
            self._stack.enter_context(self._tls.wrap_socket(listener.accept()[0], server_side=True))


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    for module in (dial, dialling):
        monkeypatch.setattr(module, "DOUBT_S", 0.2)
    with contextlib.ExitStack() as stack:
        yield _Hosts(stack, tmp_path)


def test_a_link_to_a_peer_follows_its_standby(hosts, monkeypatch):
    async def addresses(*_):
        return hosts.addresses

    async def run():
        hosts.answer_once()
        reader, _ = await dialler.dial("anyq.test", hosts.port, hosts.pin)
        next_call = asyncio.create_task(dialler.dial("anyq.test", hosts.port, hosts.pin))
        await asyncio.sleep(2 * dial.HEAD_START_S)  # So that the standby has most likely refused it once.
        hosts.take_over()
        with contextlib.suppress(ConnectionError):
            assert await reader.read() == b""
        _, writer = await next_call
        assert writer.get_extra_info("peername") == hosts.addresses[1]
        writer.transport.abort()

    monkeypatch.setattr(dialling, "CONNECT_S", 60)
    monkeypatch.setattr(dialler := dialling.Dialler("the invitation", 60), "_addresses", addresses)
    uvloop.run(run())


def test_a_relay_leaves_a_frozen_server_that_takes_no_more_of_its_bytes(hosts):
    invitation = {"addresses": hosts.addresses, "pin": hosts.pin}
    hosts.answer_once()
    with Whereabouts.of(invitation).connect(60) as connection:
        hosts.take_over()
        with pytest.raises(ConnectionError, match="another server has taken over"):
            tier._Dialled(invitation, connection).send(bytes(2**25))


def test_a_new_command_outwaits_the_database_of_a_server_that_is_silent(hosts, monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_TIMEOUT_S", 2)
    server = remote.RemoteServer(f"https://127.0.0.2:{hosts.port}", Paths())
    with pytest.raises(OSError, match="waits for its database"):
        server.connect()
    assert server.patience_s == OUTAGE_S


def test_a_command_outlasts_a_stopping_server_that_closes_each_connection(monkeypatch):
    pauses, client = [], api.Client()

    def connect():
        ours, theirs = socket.socketpair()
        stack.enter_context(theirs)
        if sum(pauses) > 3:
            theirs.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        theirs.shutdown(socket.SHUT_WR)
        return Connection(ours)

    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(client, "_connect", connect)
    with contextlib.ExitStack() as stack, contextlib.closing(client):
        assert client.call("GET", "/server") == {}


def test_a_bare_port_is_not_taken_for_an_address():
    with pytest.raises(argparse.ArgumentTypeError, match="is not HOST or HOST:PORT"):
        agent_main._address("7441")


def test_a_client_notices_a_successor_on_the_same_host(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    (paths := Paths()).create()
    ownership.proclaim(paths)
    has_gone = paths.watch_owner()
    assert not has_gone()
    ownership.proclaim(paths)
    assert has_gone()
