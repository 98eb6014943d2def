"""The commands that drive LSF."""

import asyncio
import re
from collections.abc import Collection, Mapping

from anyq.core.native import NativeJob
from anyq.nodes import Amounts
from anyq.pools.adapter import GPU_VARIABLES, DirectJob, JobRefused, NativeRequest, PoolFull, PoolUnreachable
from anyq.pools.clients import Spelling
from anyq.pools.commands import Verdicts, batches, failure, output, output_despite, reading
from anyq.pools.direct import direct_job
from anyq.pools.lsf.hosts import BHOSTS_FIELDS, LSHOSTS_FIELDS, build_hosts, free_amounts
from anyq.pools.lsf.jobs import BJOBS_FIELDS, DIRECT_FIELDS, listed_job, parse_history
from anyq.pools.lsf.queues import parse_queues
from anyq.pools.lsf.script import write_script
from anyq.pools.lsf.tables import Row, count, parse_rows
from anyq.pools.queued.adapter import IDS_PER_COMMAND, QueuedAdapter
from anyq.pools.queued.hosts import Cluster, Host
from anyq.pools.queued.plan import Plan
from anyq.pools.runner import Runner
from anyq.pools.text import is_tag

_EVENT_LOGS = 2  # How many bhist reads, newest first.
_NO_JOBS = r"No (matching |unfinished |running )?job found|is not found"
_TROUBLE = r"(?i)(LIM|LSF) is down|cannot locate \w+ (host )?LIM|not responding|cannot connect|failed in an LSF library"
# LSB_MCPU_HOSTS has each host's name, then its number of slots.
_ON_EACH_HOST = """exec blaunch -z "`echo $LSB_MCPU_HOSTS | sed 's/ [^ ]*\\( \\|$\\)/\\1/g'`" -no-shell "$@\""""


async def is_set_up(runner: Runner, timeout_s: float) -> bool:
    """Slurm has an lsid too, which gives Slurm's name."""
    done = await runner.run(["lsid"], timeout_s=timeout_s)
    if done.status == 0:
        return re.search(r"(?m)^(IBM|Platform) .*LSF", done.stdout) is not None
    return re.search(_TROUBLE, done.stderr) is not None and "lsf.conf" not in done.stderr


class LsfAdapter(QueuedAdapter):
    passed_variables: tuple[str, ...] = ("LSB_", "LSF_", "LS_", *GPU_VARIABLES)
    id_variable: str | None = "LSB_JOBID"
    node_variable: str | None = None
    control_commands: tuple[str, ...] = ("brequeue", "bkill", "bmig")

    _submit_command = ("env", "LSB_NTRIES=1", "bsub")  # Otherwise it waits at a limit for as long as it takes.
    _submit_verdicts: Verdicts = (
        (r"(?i)pending job threshold|queue has been closed", PoolFull),
        (f"{_TROUBLE}|internal|xdr|authenticat|timeout", PoolUnreachable),
        (r"(?i)job not submitted|illegal option|invalid option", JobRefused),
    )
    _id_in_answer = r"^Job <(\d+)> is submitted"
    _cancel_command = "bkill"
    _cancel_remarks = f"{_NO_JOBS}|already finished|is being terminated|Operation is in progress|permission denied"

    def __init__(self, runner: Runner, tag_prefix: str, everyone: bool, spelling: Spelling) -> None:
        super().__init__(runner, tag_prefix, everyone, spelling)
        self._hosts: dict[str, Host] = {}
        self._exclusive_queues: set[str] = set()

    async def free(self) -> Mapping[str, Amounts]:
        await self._described()
        rows = await self._rows("bhosts", BHOSTS_FIELDS, "-X")
        with reading("bhosts"):
            known = ((row, self._hosts[row["host_name"]]) for row in rows if row["host_name"] in self._hosts)
            return {host.name: free for row, host in known if (free := free_amounts(row, host))}

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        rows = await self._job_rows(BJOBS_FIELDS, "-a", "-u", self._owner or "all")
        with reading("bjobs"):
            return self._tagged_or_known(map(listed_job, rows), known)

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        if not accounts:
            return []
        rows = await self._job_rows(DIRECT_FIELDS, "-r", "-u", "all")
        ours = set(known)
        with reading("bjobs"):
            return [
                direct_job(row["proj_name"], row["user"], count(row["nalloc_slot"]), gpus=count(row["gpu_num"]))
                for row in rows
                if row["proj_name"] in accounts
                and row["jobid"] not in ours
                and not is_tag(row["job_description"], self._tag_prefix)
            ]

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        jobs: dict[str, NativeJob] = {}
        for batch in batches(ids, IDS_PER_COMMAND):
            argv = ["bhist", "-l", "-n", str(_EVENT_LOGS), "-u", self._owner or "all", *batch]
            listing = await output_despite(self._runner, argv, _NO_JOBS)
            jobs |= {job.id: job for job in parse_history(listing)}
        return list(jobs.values())

    def _write(self, job: NativeRequest, plan: Plan) -> str:
        return write_script(job, plan, plan.queue.name in self._exclusive_queues, self._spelling.memory_unit)

    def _spread(self, argv: list[str]) -> list[str]:
        return ["/bin/sh", "-c", _ON_EACH_HOST, "sh", *argv]

    async def _discover(self) -> Cluster:
        batch, static = await self._rows("bhosts", BHOSTS_FIELDS, "-X"), await self._rows("lshosts", LSHOSTS_FIELDS)
        with_access = [] if self._serves_everyone else ["-u", self._runner.user]
        listing = await output(self._runner, ["bqueues", "-l", *with_access])
        gpus, shared = await self._optional("lshosts", "-gpu", "-w"), await self._optional("bhosts", "-s")
        groups = await self._optional("bmgroup", "-r", "-w")
        limits = (await self._optional("busers", "-w", self._runner.user)).splitlines()
        with reading("LSF"):
            hosts = build_hosts(batch, static, gpus, shared)
            queues = list(parse_queues(listing, groups, hosts))
        self._hosts = {host.name: host for queue, _ in queues for host in queue.hosts if host.is_linux}
        self._exclusive_queues = {queue.name for queue, may_be_exclusive in queues if may_be_exclusive}
        columns = dict(zip(*map(str.split, limits[-2:]), strict=False)) if len(limits) > 1 else {}
        return Cluster([queue for queue, _ in queues], count(columns.get("MPJOBS", "")) or None)

    async def _rows(self, command: str, fields: str, *options: str) -> list[Row]:
        listing = await output(self._runner, [command, *options, "-o", fields, "-json"])
        with reading(command):
            return await asyncio.to_thread(parse_rows, listing)

    async def _job_rows(self, fields: str, *options: str) -> list[Row]:
        argv = ["bjobs", *options, "-o", fields, "-json"]
        done = await self._runner.run(argv)
        # Its status on finding nothing depends on the site's settings.
        if done.status >= 0 and "RECORDS" not in done.stdout and re.search(_NO_JOBS, done.stderr + done.stdout):
            return []
        if done.status != 0 and (done.status < 0 or "RECORDS" not in done.stdout or re.search(_TROUBLE, done.stderr)):
            raise failure(argv, done)
        with reading("bjobs"):
            return await asyncio.to_thread(parse_rows, done.stdout)

    async def _optional(self, *argv: str) -> str:
        """These fail where a site has nothing of the kind."""
        done = await self._runner.run(argv)
        if done.status < 0 or (done.status != 0 and re.search(_TROUBLE, done.stderr)):
            raise failure(argv, done)
        return done.stdout
