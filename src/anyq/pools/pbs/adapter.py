"""The commands that drive PBS."""

import asyncio
import re
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.nodes import Amounts
from anyq.pools.adapter import GPU_VARIABLES, DirectJob, JobRefused, NativeRequest, PoolFull, PoolUnreachable
from anyq.pools.clients import Spelling
from anyq.pools.commands import Verdicts, batches, output, output_despite, reading, run_despite
from anyq.pools.pbs.direct import parse_direct_jobs
from anyq.pools.pbs.jobs import parse_ended_jobs, parse_jobs
from anyq.pools.pbs.nodes import Node, parse_nodes
from anyq.pools.pbs.queues import Account, build_cluster, check_sees_all_jobs
from anyq.pools.pbs.records import Record, is_true, parse_records
from anyq.pools.pbs.script import write_script
from anyq.pools.queued.adapter import IDS_PER_COMMAND, QueuedAdapter
from anyq.pools.queued.hosts import Cluster
from anyq.pools.queued.plan import Plan
from anyq.pools.runner import Runner

_LAST_TORQUE = 7  # PBS Professional had passed this version by 2006.
_ID = r"^(\d+(?:\.[\w.-]+)?)\s*$"
_UNKNOWN = r"Unknown Job Id|nonexistent job id"
_GONE = f"{_UNKNOWN}|Job has finished|not configured to maintain job history"
# OpenPBS's pbsdsh counts the lines of the node file, where a host has one for each of its ranks.
_ON_EACH_HOST = """for n in `awk '!seen[$0]++ {print NR - 1}' "$PBS_NODEFILE"`; do pbsdsh -n $n -- "$@" & done; wait"""


async def is_set_up(runner: Runner, timeout_s: float) -> bool:
    """Grid Engine has no pbsnodes, and Slurm's imitation has no version. An unconfigured client tries localhost."""
    client = await runner.run(["pbsnodes", "--version"], timeout_s=timeout_s)
    if not re.search(r"(?im)^(pbs_version =|version:) \S*\d", client.stdout + client.stderr):
        return False
    done = await runner.run(["qstat", "-B", "-f"], timeout_s=timeout_s)
    is_down = re.search(r"cannot connect to server (?!localhost\b|\(null\))\S+ \(errno=(11[013]|15010)\)", done.stderr)
    return "pbs_version" in done.stdout or is_down is not None


class PbsAdapter(QueuedAdapter):
    passed_variables: tuple[str, ...] = ("PBS_", "NCPUS", "OMP_NUM_THREADS", "TMPDIR", *GPU_VARIABLES)
    id_variable: str | None = "PBS_JOBID"
    node_variable: str | None = None
    control_commands: tuple[str, ...] = ("qrerun", "qhold", "qdel")

    _submit_command = ("qsub",)
    _submit_verdicts: Verdicts = (
        (r"(?i)cannot connect|communication failure|end of file|protocol error|credential", PoolUnreachable),
        (r"Maximum number of jobs|would exceed .* limit|Queue is not enabled", PoolFull),
        (r"(?i)unknown (queue|resource)|illegal|invalid (account|option)|directive error|bad [ug]id", JobRefused),
        (
            r"Job (violates|exceeds|rejected)|Access to queue is denied|Unauthorized Request|[Cc]annot be used",
            JobRefused,
        ),
    )
    _id_in_answer = _ID
    _cancel_command = "qdel"
    _cancel_remarks = f"{_GONE}|invalid for state of job|Delete already in progress|Unauthorized Request"

    def __init__(self, runner: Runner, tag_prefix: str, everyone: bool, spelling: Spelling) -> None:
        super().__init__(runner, tag_prefix, everyone, spelling)
        self._is_torque: bool | None = None
        self._keeps_history = True
        self._nodes: dict[str, Node] = {}

    async def free(self) -> Mapping[str, Amounts]:
        cluster = await self._described()
        free = {node.host.name: node.free for node in await self._list_nodes()}
        self._nodes = {name: replace(node, free=free.get(name)) for name, node in self._nodes.items()}
        ours = {name for each in cluster.classes.values() for name in each.nodes}
        return {name: amounts for name, amounts in free.items() if amounts and name in ours}

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        if self._owner is None:
            return self._tagged_or_known(await self._listed(["qstat", "-f"]), known)
        # With -u, qstat changes to a format that has no room for the tag.
        listing = await output(self._runner, ["qselect", "-u", self._owner])
        ids = re.findall(_ID, listing, re.MULTILINE)
        if listing.strip() and not re.search(r"(?m)^\d", listing):
            raise PoolUnreachable(f"cannot understand what qselect printed: {listing!r:.200}")
        jobs = [job for batch in batches(ids, IDS_PER_COMMAND) for job in await self._listed(["qstat", "-f", *batch])]
        return self._tagged_or_known(jobs, known)

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        if not accounts:
            return []
        if self._is_torque is None:
            await self._server()
        listing = await output(self._runner, ["qstat", "-f", "-t"])
        jobs = parse_direct_jobs(listing, accounts, self._tag_prefix, set(known), bool(self._is_torque))
        with reading("qstat"):
            return await asyncio.to_thread(list, jobs)

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        if not ids:
            return []
        await self._server()  # History can be turned on or off at any time.
        # Torque lists ended jobs with the rest, and its -x means XML.
        qstat = ["qstat", "-f", "-x"] if self._keeps_history and not self._is_torque else ["qstat", "-f"]
        jobs: list[NativeJob] = []
        for batch in batches(ids, IDS_PER_COMMAND):
            done = await run_despite(self._runner, [*qstat, *batch], _GONE)
            with reading("qstat"):
                jobs += await asyncio.to_thread(parse_ended_jobs, done.stdout, bool(self._is_torque))
            if not self._keeps_history:
                unknown = set(re.findall(rf"(?:{_UNKNOWN})\D*(\d\S*)", done.stderr))
                jobs += [NativeJob(id=gone, tag="", state=NativeState.GONE) for gone in batch if gone in unknown]
        return jobs

    def _write(self, job: NativeRequest, plan: Plan) -> str:
        return write_script(job, plan, self._nodes, bool(self._is_torque))

    def _spread(self, argv: list[str]) -> list[str]:
        self._last_described()
        return ["pbsdsh", "-u", "--", *argv] if self._is_torque else ["/bin/sh", "-c", _ON_EACH_HOST, "sh", *argv]

    async def _discover(self) -> Cluster:
        server = await self._server()
        nodes = await self._list_nodes()
        listing = await output(self._runner, ["qstat", "-Q", "-f"])
        if self._serves_everyone:
            check_sees_all_jobs(server, self._runner.user, bool(self._is_torque))
            account = None
        else:
            account = Account(self._runner.user, (await self._runner.run(["id", "-Gn"])).stdout.split())
        with reading("qstat"):
            cluster = build_cluster(server, parse_records(listing, "Queue: "), nodes, account)
        self._nodes = {node.host.name: node for node in nodes}
        return cluster

    async def _server(self) -> Record:
        listing = await output(self._runner, ["qstat", "-B", "-f"])
        with reading("qstat"):
            (server,) = parse_records(listing, "Server: ").values()
            self._is_torque = int(re.findall(r"\d+", server["pbs_version"])[0]) <= _LAST_TORQUE
        self._keeps_history = is_true(server.get("job_history_enable", "")) or server.get("keep_completed", "0") != "0"
        return server

    async def _list_nodes(self) -> list[Node]:
        listing = await output_despite(self._runner, ["pbsnodes", "-a"], r"Server has no node list|No nodes found")
        with reading("pbsnodes"):
            return await asyncio.to_thread(parse_nodes, listing, bool(self._is_torque))

    async def _listed(self, qstat: list[str]) -> list[NativeJob]:
        if self._is_torque is None:
            await self._server()
        listing = await output_despite(self._runner, qstat, _GONE)
        with reading("qstat"):
            return await asyncio.to_thread(parse_jobs, listing, bool(self._is_torque))
