"""The server's side of the matching helper: it keeps the helper alive, and its nodes up to date."""

import asyncio
import contextlib
import hashlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from msgspec import msgpack

from anyq.core.capacity import Node, NodeTable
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
    SetNodes,
    Value,
)
from anyq.nodes import Ad

Answer = TypeVar("Answer")

MAX_REMEMBERED_BYTES = 16 * 2**20
MAX_WELL_FORMED = 50_000


class ExpressionTooCostly(InputError):
    def __init__(self) -> None:
        super().__init__("an expression takes too much time or memory to evaluate; simplify it")


class Matcher:
    def __init__(self, group_nodes: Callable[[list[Node]], list[NodeGroup]]) -> None:
        self._group_nodes = group_nodes
        self._lock = asyncio.Lock()
        self._helper: asyncio.subprocess.Process | None = None
        self._table: NodeTable | None = None
        self._version = -1
        self._evaluated: dict[bytes, list[Value]] = {}
        self._remembered_bytes = 0
        self._well_formed: set[bytes] = set()

    async def start(self) -> asyncio.subprocess.Process:
        if self._helper is None:
            self._helper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "anyq.matching.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={**os.environ, "CONDOR_CONFIG": "ONLY_ENV", "OPENBLAS_NUM_THREADS": "1"},
            )
            self._version = -1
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
        answer, _ = await asyncio.shield(self._ask(None, Inspect(ad, numbers or []), Inspected))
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
        answer, _ = await asyncio.shield(self._ask(None, question, Evaluated))
        if self._remembered_bytes > MAX_REMEMBERED_BYTES:
            self._evaluated, self._remembered_bytes = {}, 0
        if not answer.is_volatile:
            self._evaluated[key] = answer.values
            self._remembered_bytes += sum(200 + 2 * len(each.text) for each in answer.values)
        return answer.values

    async def match(self, table: NodeTable, question: Match) -> tuple[Matched, int]:
        """The answer, and the version of the table that it holds for."""
        return await asyncio.shield(self._ask(table, question, Matched))

    async def compare(self, question: Compare) -> list[bool]:
        return (await asyncio.shield(self._ask(None, question, list[bool])))[0]

    async def _ask(self, table: NodeTable | None, question: Question, kind: type[Answer]) -> tuple[Answer, int]:
        async with self._lock:
            for _ in range(2):  # The helper may have been killed from outside, through no fault of this question.
                asked = False
                try:
                    await self.start()
                    version = await self._send_nodes(table)
                    asked = True
                    if not (answer := await self._exchange(question)):
                        break
                    return msgpack.decode(answer, type=kind), version
                except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
                    if await self.close() == -signal.SIGPROF:
                        break
            if not asked:
                raise UnavailableError("the ClassAd helper does not start; the server's log has its error")
            raise ExpressionTooCostly

    async def _send_nodes(self, table: NodeTable | None) -> int:
        if table is not None and table is not self._table:
            if self._table is not None:
                await self.close()
                await self.start()
            self._table = table
        if self._table is None:
            await self._exchange(SetNodes(0, [], []))
        elif self._version != self._table.version:
            table, known, self._version = self._table, self._version, self._table.version
            version, rows = table.version, np.flatnonzero(table.changed_in > known).tolist()
            nodes = [node for row in rows if (node := table.nodes[row])]
            amended, table.amended = table.amended, {}
            groups = self._group_nodes(nodes) + ([NodeGroup({}, amended)] if amended else [])
            await self._exchange(SetNodes(len(table), rows, groups))
            return version
        return self._version

    async def _exchange(self, question: Question) -> bytes:
        helper = self._helper
        if helper is None or helper.stdin is None or helper.stdout is None:
            raise ConnectionError
        body = msgpack.encode(question)
        helper.stdin.write(len(body).to_bytes(4) + body)
        return await helper.stdout.readexactly(int.from_bytes(await helper.stdout.readexactly(4)))
