"""The part of an adapter that does not depend on the system's commands."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection

from anyq.core.native import NativeJob
from anyq.pools.adapter import Description, JobRefused, NativeRequest
from anyq.pools.clients import ClientAdapter
from anyq.pools.commands import Verdicts, batches, output, output_despite, reading
from anyq.pools.queued.hosts import Cluster
from anyq.pools.queued.plan import Plan, make_plan
from anyq.pools.runner import command_name

IDS_PER_COMMAND = 1000  # Ids can hold a host's name, and over SSH a whole command is one argument.


class QueuedAdapter(ClientAdapter, ABC):
    spans_nodes = True
    has_queues = True

    _submit_command: tuple[str, ...]
    _submit_verdicts: Verdicts
    _id_in_answer: str  # A pattern.
    _cancel_command: str
    _cancel_remarks: str  # A pattern for what it says of a job that is gone or going, or whose id is another's now.

    _cluster: Cluster | None = None

    @abstractmethod
    async def _discover(self) -> Cluster: ...

    @abstractmethod
    def _write(self, job: NativeRequest, plan: Plan) -> str: ...

    @abstractmethod
    def _spread(self, argv: list[str]) -> list[str]:
        """`on_every_node`, for several."""

    @abstractmethod
    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]: ...

    async def describe(self) -> Description:
        self._cluster = await self._discover()
        max_jobs = None if self._serves_everyone else self._cluster.max_jobs
        return Description(list(self._cluster.classes.values()), max_jobs)

    def script(self, job: NativeRequest) -> str:
        return self._write(job, make_plan(job, self._last_described()))

    def on_every_node(self, argv: list[str], nodes: int) -> list[str]:
        return argv if nodes == 1 else self._spread(argv)

    async def submit(self, job: NativeRequest) -> str:
        await self._described()
        argv = self._submit_command
        answer = await output(self._actor, argv, stdin=self.script(job), verdicts=self._submit_verdicts)
        with reading(command_name(argv)):
            return str(re.findall(self._id_in_answer, answer, re.MULTILINE)[-1])

    async def cancel(self, ids: Collection[str]) -> None:
        for batch in batches(ids, IDS_PER_COMMAND):
            await output_despite(self._actor, [self._cancel_command, *batch], self._cancel_remarks)

    async def update(self, native_id: str, job: NativeRequest) -> None:
        raise JobRefused("anyq does not edit jobs that are queued in this kind of pool")

    def _last_described(self) -> Cluster:
        if self._cluster is None:
            raise JobRefused("the cluster has not been described yet")
        return self._cluster

    async def _described(self) -> Cluster:
        if self._cluster is None:
            await self.describe()
        return self._last_described()
