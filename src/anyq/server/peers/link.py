"""Calls to a peer, under TLS. Its certificate must be the one that its invitation names."""

import asyncio
import os
import socket
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from anyq.agent.relay import Stream
from anyq.config.peers import PeerPoolConfig
from anyq.core.model import digest_of
from anyq.errors import InputError
from anyq.pools.adapter import JobRefused, PoolFull, PoolUnreachable
from anyq.server.channel import Channel
from anyq.server.dialling import Dialler
from anyq.server.door import join
from anyq.server.engine import Engine
from anyq.server.handover import tag_prefix
from anyq.server.peers.messages import PROTOCOL, Answer, Invitation, Letter, OpenDepot, Trace, View, Wish

Value = TypeVar("Value")

_PROBLEMS = {"refused": JobRefused, "full": PoolFull, "failed": PoolUnreachable}


def read_invitation(path: str) -> Invitation:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o007:
                raise InputError(f"others may use the secret in {path}; run `chmod 600` on it")
            return msgspec.json.decode(file.read(2**16).decode("utf-8-sig"), type=Invitation)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not a file from `anyq peer invite`") from error


class Link:
    """Its calls raise PoolUnreachable, or JobRefused or PoolFull if the peer says no."""

    def __init__(self, engine: Engine, name: str, config: PeerPoolConfig) -> None:
        self.engine, self.name, self.config = engine, name, config
        self.view = View(config.depth, config.queue, config.system, config.leased)
        self._dialler = Dialler(config.invitation, config.command_timeout)

    @property
    def servers(self) -> list[str]:
        ledger = self.engine.state.counters.ledgers.get(self.name)
        return ledger.servers if ledger else []

    async def trace(self, senders: Sequence[str] = ()) -> list[str]:
        return await self.call(Trace(self.view), list[str], senders)

    async def call(self, wish: Wish, kind: type[Value], senders: Sequence[str] = ()) -> Value:
        """`senders` are the servers for which we ask."""
        (_, writer), value = await self._ask(wish, senders)
        writer.close()
        try:
            return msgspec.json.decode(value, type=kind)
        except msgspec.DecodeError as error:
            raise PoolUnreachable(f"its answer is malformed: {error}") from error

    async def depot(self, user: str, senders: Sequence[str] = (), guest: str = "") -> Channel:
        """On a plain socket, since a deputy may have to borrow it. Each `guest` gets a folder apart from ours."""
        stream, _ = await self._ask(OpenDepot(self.view, user), senders, guest and f"{digest_of(guest)}-")
        ours, theirs = socket.socketpair()
        self.engine.in_background(join(stream, await asyncio.open_connection(sock=ours)))
        channel = Channel(theirs)
        theirs.settimeout(self.config.command_timeout)
        return channel

    async def _ask(self, wish: Wish, senders: Sequence[str], suffix: str = "") -> tuple[Stream, msgspec.Raw]:
        try:  # Read each time, so that a new one needs no reload.
            invitation = read_invitation(self.config.invitation)
        except InputError as error:
            raise PoolUnreachable(str(error)) from error
        instance, (reader, writer) = self.engine.store.instance, await self._dial(invitation)
        letter = Letter(PROTOCOL, [*senders, instance], self.servers, tag_prefix(instance, self.name) + suffix, wish)
        try:
            greeting = {"who": invitation.who, "secret": invitation.secret}
            writer.write(msgspec.json.Encoder().encode_lines([greeting, letter]))
            return (reader, writer), (await self._answer(reader)).value
        except BaseException:
            writer.transport.abort()
            raise

    async def _answer(self, reader: asyncio.StreamReader) -> Answer:
        try:
            async with asyncio.timeout(self.config.command_timeout):
                answer = msgspec.json.decode(await reader.readuntil(), type=Answer)
        except TimeoutError as error:
            raise PoolUnreachable(f"it has been silent for {self.config.command_timeout:g} s") from error
        except (OSError, asyncio.IncompleteReadError) as error:
            raise PoolUnreachable("the connection was cut") from error
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            raise PoolUnreachable(f"its answer is malformed: {error}") from error
        if answer.refused:
            raise PoolUnreachable(f"it does not accept {self.config.invitation}; ask for a new invitation")
        if answer.problem:
            raise _PROBLEMS[answer.problem](answer.words)
        return answer

    async def _dial(self, invitation: Invitation) -> Stream:
        (host, port), stated = invitation.addresses[0], self.config.server_address
        if stated:
            name, _, number = stated.rpartition(":") if ":" in stated else (stated, "", "")
            host, port = name.strip("[]"), int(number or port)
        return await self._dialler.dial(host, port, invitation.pin)
