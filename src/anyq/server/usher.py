"""Carries the connections to a standby's socket to the active server, which takes its word for who is calling."""

import asyncio
import contextlib
import json
import os
import socket
import threading
import time
from collections import Counter
from pathlib import Path
from weakref import WeakSet

import uvloop

from anyq.agent.relay import Stream
from anyq.errors import SignInError, UnavailableError
from anyq.paths import OUTAGE_S, Paths
from anyq.pools.adapter import PoolUnreachable
from anyq.server import listeners, unix_accounts
from anyq.server.dialling import Dialler
from anyq.server.door import Caller, Door, join

ROLE = "usher"
RETRY_S = 0.2


class Usher:
    """It works in a thread of its own, until it is closed. Commands then repeat their requests on the same socket."""

    def __init__(self, paths: Paths, public: socket.socket) -> None:
        self._paths, self._dialler = paths, Dialler(paths.contact)
        self._door = Door(paths, lambda *_: asyncio.sleep(0))  # For its secrets; it is never opened.
        self._open = Counter[int]()
        self._loop, self._closing = uvloop.new_event_loop(), asyncio.Event()
        public.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._run, args=[public.dup()], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, public: socket.socket) -> None:
        with public:
            self._loop.run_until_complete(self._accept_until_closed(public))
        self._loop.close()

    async def _accept_until_closed(self, public: socket.socket) -> None:
        def accept() -> None:
            with contextlib.suppress(OSError):
                connection = public.accept()[0]
                connections.add(connection)
                tasks.add(task := asyncio.create_task(self._serve(connection)))
                task.add_done_callback(tasks.discard)

        connections, tasks = WeakSet[socket.socket](), set[asyncio.Task[None]]()
        public.setblocking(False)
        self._loop.add_reader(public, accept)
        await self._closing.wait()
        self._loop.remove_reader(public)
        for each in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            each.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for connection in list(connections):
            connection.close()

    async def _serve(self, connection: socket.socket) -> None:
        uid, streams = listeners.uid_at_the_other_end(connection), list[Stream]()
        self._open[uid] += 1
        try:
            streams.append(await asyncio.open_unix_connection(sock=connection))
            if self._open[uid] <= listeners.MAX_CONNECTIONS_EACH:
                streams.append(await self._reach(uid))
                await join(*streams)
        except (SignInError, UnavailableError) as error:
            await _refuse(streams[0], error)
        finally:
            self._open[uid] -= 1
            for _, writer in streams:
                writer.transport.abort()

    async def _reach(self, uid: int) -> Stream:
        """It goes by the user's name, since the hosts may number their accounts differently."""
        if (account := await unix_accounts.fresh(uid)) is None:
            raise SignInError(f"uid {uid} has no account on this host")
        deadline = time.monotonic() + OUTAGE_S
        while True:
            try:
                host, port, pin = await asyncio.to_thread(self._contact)
                stream = await self._dialler.dial(host, port, pin)
                greeting = self._door.credentials(f"{ROLE}:{account.name}")
                stream[1].write(json.dumps(greeting).encode() + b"\n")
                return stream
            except (OSError, PoolUnreachable) as error:
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"the server on this host is a standby, and cannot reach the active one: {error}"
                    ) from error
            await asyncio.sleep(RETRY_S)

    def _contact(self) -> tuple[str, int, str]:
        os.listdir(self._paths.state)  # NFS may remember that a file was absent until its folder is read.
        try:
            contact = json.loads(Path(self._paths.contact).read_text())
        except FileNotFoundError:
            Path(self._paths.knock).touch()
            raise ConnectionError("none is listening") from None
        host, port = contact["addresses"][0]
        return host, port, contact["pin"]


async def receive(door: Door, caller: Caller, stream: Stream) -> None:
    """On the active server."""
    name = caller.who.partition(":")[2]
    if (account := await unix_accounts.fresh(name)) is None:
        await _refuse(stream, SignInError(f"{name} has no account on the active server's host"))
        return
    api = await door.to_api()
    api[1].write(listeners.on_behalf_of(account.uid))
    await join(stream, api)


async def _refuse(stream: Stream, error: SignInError | UnavailableError) -> None:
    """The caller closes first, or it might lose the answer."""
    reader, writer = stream
    body = json.dumps({"error": str(error)}).encode()
    writer.write(b"HTTP/1.1 %d Refused\r\nContent-Length: %d\r\n\r\n%b" % (error.http_status, len(body), body))
    with contextlib.suppress(OSError):
        async with asyncio.timeout(listeners.FIRST_REQUEST_S):
            while await reader.read(2**16):
                pass
