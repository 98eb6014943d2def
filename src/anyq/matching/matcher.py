"""The server's side of the matching helper: it keeps the helper alive, and its nodes up to date."""

import asyncio
import contextlib
import hashlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import msgpack

from anyq.core.capacity import Node, NodeTable, Scores
from anyq.errors import InputError, UnavailableError
from anyq.limits import MAX_EXPRESSION_CHARS
from anyq.matching.clauses import MAX_NESTING
from anyq.matching.columns import NodeGroup
from anyq.matching.messages import (
    Compare,
    Evaluate,
    Evaluated,
    Inspect,
    Inspected,
    Match,
    Matched,
    Question,
    Ranks,
    SetNodes,
    Value,
)
from anyq.nodes import Ad

Result = TypeVar("Result")

MAX_REMEMBERED_BYTES = 16 * 2**20
MAX_WELL_FORMED = 50_000
NODES_AT_ONCE = 500
START_AGAIN_S = 0.5

_CONDOR_CONFIG = os.path.join(os.path.dirname(__file__), "condor_config")
_decode_matched = msgpack.Decoder(Matched).decode


class Answer(NamedTuple):
    matched: Matched
    rank: Scores | None
    node_rank: Scores | None
    site_rank: Scores | None
    version: int  # These two are the table's, as the helper had it.
    amendment: int


class ExpressionTooCostly(InputError):
    def __init__(self) -> None:
        super().__init__("an expression takes too much time or memory to evaluate; simplify it")


class Matcher:
    def __init__(self, group_nodes: Callable[[list[Node]], list[NodeGroup]]) -> None:
        self._group_nodes = group_nodes
        self._lock = asyncio.Lock()
        self._helper: asyncio.subprocess.Process | None = None
        self._table: NodeTable | None = None
        self._known = (-1, -1)
        self._ranks: dict[int, Scores] = {}
        self._evaluated: dict[bytes, list[Value]] = {}
        self._remembered_bytes = 0
        self._well_formed: set[bytes] = set()

    async def start(self) -> asyncio.subprocess.Process:
        while self._helper is None:
            try:
                self._helper = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "anyq.matching.worker"),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    limit=2**20,
                    env={**os.environ, "CONDOR_CONFIG": _CONDOR_CONFIG, "OPENBLAS_NUM_THREADS": "1"},
                )
                self._known = (-1, -1)
            except BlockingIOError:  # The user has as many processes as `ulimit -u` allows.
                await asyncio.sleep(START_AGAIN_S)
        return self._helper

    async def close(self) -> int | None:
        helper, self._helper = self._helper, None
        if helper is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            helper.kill()
        return await helper.wait()

    async def inspect(self, ad: Ad, numbers: list[str] | None = None) -> dict[str, float | None]:
        """Raise InputError unless every value is an expression; return the values of those named in `numbers`."""
        for name, text in ad.items():
            if len(text) > MAX_EXPRESSION_CHARS:
                raise InputError(f"{name} has {len(text):,} characters; the limit is {MAX_EXPRESSION_CHARS:,}")
            if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
                raise InputError(f"{name} is not valid UTF-8: {text!a}")
        digests = {hashlib.blake2b(text.encode(), digest_size=16).digest() for text in ad.values()}
        if ad and not numbers and digests <= self._well_formed:
            return {}
        answer = await self._ask_one(Inspect(ad, numbers or []), Inspected)
        for name, depth in answer.too_deep.items():
            raise InputError(f"{name} has brackets nested {depth:,} deep; the limit is {MAX_NESTING}")
        for name in answer.malformed:
            raise InputError(f"{name} is not a ClassAd expression: {ad[name][:200]}")
        if len(self._well_formed) > MAX_WELL_FORMED:
            self._well_formed.clear()
        self._well_formed |= digests
        return answer.numbers

    async def evaluate(self, ad: Ad, expressions: list[str]) -> list[Value]:
        """Their values in the ad. The helper is asked only once, unless they may change by themselves."""
        if not expressions:
            return []
        question = Evaluate(ad, expressions)
        key = hashlib.blake2b(msgpack.encode(question), digest_size=16).digest()
        if (values := self._evaluated.get(key)) is not None:
            return values
        answer = await self._ask_one(question, Evaluated)
        if self._remembered_bytes > MAX_REMEMBERED_BYTES:
            self._evaluated, self._remembered_bytes = {}, 0
        if not answer.is_volatile:
            self._evaluated[key] = answer.values
            self._remembered_bytes += sum(200 + 2 * len(each.text) for each in answer.values)
        return answer.values

    async def match(self, table: NodeTable, questions: list[Match]) -> list[Answer]:
        """The answers to as many as could be evaluated, from the first on. If that is none, it raises."""
        return await asyncio.shield(self._ask(table, questions, self._read_match))

    def _read_match(self, body: bytes) -> Answer:
        found = _decode_matched(body)
        rank, node_rank, site_rank = map(self._scores, (found.rank, found.node_rank, found.site_rank))
        return Answer(found, rank, node_rank, site_rank, *self._known)

    def _scores(self, ranks: Ranks | None) -> Scores | None:
        if ranks is not None and ranks.values is not None:
            self._ranks[ranks.number] = np.frombuffer(ranks.values)
        return None if ranks is None else self._ranks[ranks.number]

    async def compare(self, question: Compare) -> list[bool]:
        return await self._ask_one(question, list[bool])

    async def _ask_one(self, question: Question, kind: type[Result]) -> Result:
        return (await asyncio.shield(self._ask(None, [question], lambda body: msgpack.decode(body, type=kind))))[0]

    async def _ask(
        self, table: NodeTable | None, questions: Sequence[Question], read: Callable[[bytes], Result]
    ) -> list[Result]:
        async with self._lock:
            answers: list[Result] = []
            for _ in range(2):  # The helper may have been killed from outside, through no fault of this question.
                asked = False
                try:
                    await self.start()
                    await self._send_nodes(table)
                    asked = True
                    self._send(questions)
                    while len(answers) < len(questions) and (body := await self._receive()):
                        answers.append(read(body))
                    if len(answers) < len(questions) - 1:  # It is at work on the rest.
                        await self.close()
                    break
                except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
                    if await self.close() == -signal.SIGPROF or answers:
                        break
            if not asked:
                raise UnavailableError("the ClassAd helper does not start; the server's log has its error")
            if not answers:
                raise ExpressionTooCostly
            return answers

    async def _send_nodes(self, table: NodeTable | None) -> None:
        if table is not None and table is not self._table:
            if self._table is not None:
                await self.close()
                await self.start()
            self._table = table
        if (table := self._table) is None:
            self._send([SetNodes(0, [], [])])
            await self._receive()
        elif self._known != (table.version, table.amendment):
            known, size, self._known = self._known[0], len(table), (table.version, table.amendment)
            rows = np.flatnonzero(table.changed_in > known).tolist()
            nodes, amended, table.amended = [node for row in rows if (node := table.nodes[row])], table.amended, {}
            changes = [NodeGroup({}, list(texts), {name: list(texts.values())}) for name, texts in amended.items()]
            # In parts, so that requests are answered in between, and the helper works meanwhile.
            self._send([SetNodes(size, rows, [])])
            for first in (parts := range(0, len(nodes), NODES_AT_ONCE)):
                self._send([SetNodes(size, [], self._group_nodes(nodes[first : first + NODES_AT_ONCE]))])
                await asyncio.sleep(0)
            self._send([SetNodes(size, [], changes)])
            for _ in range(len(parts) + 2):
                await self._receive()

    def _send(self, questions: Sequence[Question]) -> None:
        if self._helper is None or self._helper.stdin is None:
            raise ConnectionError
        self._helper.stdin.writelines([len(body).to_bytes(4) + body for body in map(msgpack.encode, questions)])

    async def _receive(self) -> bytes:
        if self._helper is None or (answers := self._helper.stdout) is None:
            raise ConnectionError
        return await answers.readexactly(int.from_bytes(await answers.readexactly(4)))
