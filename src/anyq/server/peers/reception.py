"""Answers the peers that [peers] admits, and takes leased nodes back when their time is up."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable

import msgspec

from anyq.agent.relay import Stream
from anyq.config.peers import PeerConfig
from anyq.core.outbox import Outbox
from anyq.errors import AnyqError, ForbiddenError, InputError, TooManyRequestsError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import places
from anyq.server.audit import AuditLog
from anyq.server.channel import Channel
from anyq.server.desk import Desk
from anyq.server.door import Caller, join
from anyq.server.engine import log
from anyq.server.guard import Guard
from anyq.server.loops import forever, wait_for
from anyq.server.peers import identity, messages, ways
from anyq.server.peers.guests import Guests
from anyq.server.peers.judging import Judge
from anyq.server.peers.loans import Host, Loans
from anyq.server.peers.messages import Answer, Invitation, Letter, View
from anyq.server.peers.offers import Offers

LETTER_S = DEPOT_START_S = 60
TEND_EVERY_S = 5
MAX_DEPOTS_EACH = 1000
LOOP = "the pool leads back to a server that its jobs have come from, which would be a loop"


class Reception:
    def __init__(self, desk: Desk, guard: Guard, audit: AuditLog) -> None:
        self.engine, self.site, self.guard, self._audit = desk.engine, desk.site, guard, audit
        self.loans = Loans(self.engine)
        self.offers, self.guests = Offers(self.site), Guests(desk, self.loans)
        self.seen_at: dict[str, float] = {}
        self._depots: dict[asyncio.StreamWriter, tuple[str, PeerConfig]] = {}
        self._deputies: dict[tuple[str, str], places.Afar] = {}
        self._due, self._config = asyncio.Event(), self.site.config
        self.site.door.roles["peer"] = self._receive
        self.site.verdicts.judges.append(Judge(self.site, self.loans))
        self.site.loops.append(forever("peers", self._tend))
        self.engine.outlets.append(self)

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        is_news, self._config = self.site.config is not self._config or outbox.has_counters, self.site.config
        return self._due.set if is_news else lambda: None

    def restart(self) -> None:
        self._due.set()

    async def _tend(self) -> None:
        peers, now = self.site.config.peers, time.time()
        for writer in [each for each, (peer, terms) in self._depots.items() if peers.get(peer) != terms]:
            writer.close()
        if (loans := self.loans.by_host) or peers:
            self.take_back([host for host, each in loans.items() if each.ends_at <= now or each.peer not in peers])
        if peers:
            with contextlib.suppress(AnyqError):  # `anyq peer invite` and `anyq peer list` say why.
                await self.site.door.open()
        moments = [each.ends_at - time.time() for each in self.loans.by_host.values()]
        await wait_for(self._due, min([TEND_EVERY_S, *moments]) if peers else None)

    def take_back(self, hosts: list[Host]) -> None:
        loans = self.loans.by_host
        if hosts:
            with self.engine.changing() as state:
                self.loans.end(state, set(hosts))
        self.guests.reclaim({loans[host].peer for host in hosts})

    async def invitation(self, peer: str) -> Invitation:
        credentials = self.site.door.credentials(f"peer:{peer}:{self.terms_of(peer).generation}")
        return Invitation(**credentials, addresses=[await self.site.door.open()])

    def terms_of(self, peer: str) -> PeerConfig:
        if peer not in self.site.config.peers:
            raise InputError(f"there is no peer {peer!r}; add a table [peers.NAME] with its `users`, and reload")
        return self.site.config.peers[peer]

    async def _receive(self, caller: Caller, stream: Stream) -> None:
        (reader, writer), (_, peer, generation) = stream, caller.who.split(":")
        async with asyncio.timeout(LETTER_S):
            line = await reader.readuntil()
        letter, value = None, None
        try:
            if (terms := self.site.config.peers.get(peer)) is None or str(terms.generation) != generation:
                raise AnyqError("it has withdrawn this server's invitation")
            self.guard.charge(f"peer {peer}")
            letter, self.seen_at[peer] = _read(line), time.time()
            if self.engine.store.instance in letter.senders:
                raise AnyqError(LOOP)
            if len(letter.senders) > messages.MAX_LINKS:
                raise AnyqError(f"a job crosses {messages.MAX_LINKS} links at most")
            value = await self._serve(peer, letter)
            answer = Answer() if isinstance(value, Channel) else Answer(msgspec.Raw(msgspec.json.encode(value)))
        except (InputError, ForbiddenError) as error:  # These concern one job or user, and the rest the whole pool.
            answer = Answer(problem="refused", words=str(error))
        except (AnyqError, PoolUnreachable) as error:
            answer = Answer(problem="full" if isinstance(error, TooManyRequestsError) else "failed", words=str(error))
        except Exception as error:
            log.exception("a request of peer %s failed", peer)
            answer = Answer(problem="failed", words=f"it met an internal error ({error!r})")
        if letter:
            self._note(peer, letter.wish, answer, value)
        if not writer.is_closing():
            writer.write(msgspec.json.encode(answer) + b"\n")
        if isinstance(value, Channel) and terms:
            await self._connect(stream, value, (peer, terms))

    async def _serve(self, peer: str, letter: Letter) -> object:
        match wish := letter.wish:
            case messages.Trace():
                return await self._trace(ways.way_of(self.site, peer, wish.view), letter)
            case messages.Describe():
                await self.site.settled()
                way = self._way(peer, wish.view, letter)
                return (await self.offers.display(self.engine.state, peer, wish.view, way)).offer
            case messages.Survey():
                await self.site.refresh()
                jobs = await self.guests.listing(peer, letter.tag_prefix)
                way = self._way(peer, wish.view, letter)
                return await self.offers.report(self.engine.state, peer, wish.view, way, jobs)
            case messages.Submit():
                way = self._way(peer, wish.view, letter)
                person = await identity.person_for(self.site, peer, wish.user, way.onward.name if way.onward else None)
                return await self.guests.submit(peer, wish, person, way)
            case messages.History():
                return await self.guests.history(peer, wish.ids)
            case messages.Cancel():
                return await self.guests.cancel(peer, wish.user, wish.ids)
            case messages.OpenDepot():
                return await self._depot(peer, wish, letter)

    async def _trace(self, way: ways.Way, letter: Letter) -> list[str]:
        if way.onward is None:
            return [self.engine.store.instance]
        with ways.speaking_for(way.onward):
            return [self.engine.store.instance, *await way.onward.link.trace(letter.senders)]

    def _way(self, peer: str, view: View, letter: Letter) -> ways.Way:
        """Only if it is the one that the caller has traced, and is open."""
        way = ways.way_of(self.site, peer, view)
        if way.onward and (way.onward.pool.problem or not way.onward.pool.is_described):
            raise AnyqError(f"its peer {way.onward.name}: {way.onward.pool.problem or 'it has not answered yet'}")
        if letter.servers not in ([], [self.engine.store.instance, *(way.onward.link.servers if way.onward else ())]):
            raise AnyqError("it leads to another server than before")
        return way

    async def _depot(self, peer: str, wish: messages.OpenDepot, letter: Letter) -> Channel:
        account = (await identity.person_for(self.site, peer, wish.user)).user
        if sum(each == peer for each, _ in self._depots.values()) >= MAX_DEPOTS_EACH:
            raise TooManyRequestsError(f"it has {MAX_DEPOTS_EACH:,} depots open for this server, which is the limit")
        folder = f"peers-{self.engine.store.instance}/{peer}/{letter.tag_prefix}{wish.user}"
        if onward := self._way(peer, wish.view, letter).onward:
            with ways.speaking_for(onward):
                return await onward.link.depot(account, letter.senders, folder)
        if not self.engine.is_shared:
            where = (sys.executable, f"{self.engine.paths.state}/{folder}", self.site.bundle)
            return await asyncio.to_thread(Channel.through_shell, ["/bin/sh", "-s"], [], *where, DEPOT_START_S)
        if (account, folder) not in self._deputies:
            self._deputies[account, folder] = places.of_deputy(account, f"~/.anyq/{folder}", DEPOT_START_S)
        return await self._deputies[account, folder].connect()

    async def _connect(self, stream: Stream, depot: Channel, whose: tuple[str, PeerConfig]) -> None:
        self._depots[stream[1]] = whose
        self._due.set()  # Its terms may have changed while the depot started.
        try:
            line = stream[1].get_extra_info("socket")  # So that the depot of a peer that has vanished ends.
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, LETTER_S)
            await join(stream, await asyncio.open_connection(sock=depot.socket.dup()))
        finally:
            del self._depots[stream[1]]
            depot.close()

    def _note(self, peer: str, wish: messages.Wish, answer: Answer, value: object) -> None:
        if self.engine.is_shared and isinstance(wish, messages.Submit | messages.Cancel | messages.OpenDepot):
            terms = self.site.config.peers.get(peer)
            account = terms.rename.get(wish.user, wish.user) if terms else None
            record = {"user": account, "how": f"peer {peer}, for {wish.user}", "request": type(wish).__name__}
            if answer.problem:
                self._audit.write(record | {"error": answer.words})
            elif isinstance(wish, messages.Cancel):
                self._audit.write(record | {"jobs": wish.ids})
            else:
                self._audit.write(record | ({"job": value} if isinstance(wish, messages.Submit) else {}))


class _Heading(msgspec.Struct):
    protocol: int


def _read(line: bytes) -> Letter:
    try:
        if (theirs := msgspec.json.decode(line, type=_Heading).protocol) != messages.PROTOCOL:
            raise AnyqError(f"it speaks protocol {messages.PROTOCOL}, and this server {theirs}; upgrade the older")
        return msgspec.json.decode(line, type=Letter)
    except msgspec.DecodeError as error:
        raise InputError(f"it cannot read the request: {error}") from error
