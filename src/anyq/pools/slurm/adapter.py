"""The commands that drive Slurm."""

import asyncio
import re
import shlex
from collections.abc import Collection, Mapping

from anyq.core.native import UNENDED, NativeJob
from anyq.nodes import Amounts
from anyq.pools.adapter import (
    GPU_VARIABLES,
    Description,
    DirectJob,
    JobRefused,
    NativeRequest,
    PoolFull,
    PoolUnreachable,
)
from anyq.pools.clients import ClientAdapter
from anyq.pools.commands import Verdicts, batches, failure, output, reading
from anyq.pools.runner import Runner
from anyq.pools.slurm.accounting import Rights, check_sees_all_jobs, query_rights
from anyq.pools.slurm.cluster import Cluster, build_cluster
from anyq.pools.slurm.direct import DIRECT_FIELDS, parse_direct_jobs
from anyq.pools.slurm.jobs import SACCT_FIELDS, SQUEUE_FIELDS, new_terminator, parse_jobs
from anyq.pools.slurm.nodes import Node, parse_nodes
from anyq.pools.slurm.script import update_fields, write_script

_TROUBLE = (
    r"(?i)unable to contact|socket timed out|zero bytes|connect(ion)? (failure|refused)|authentication|credential"
)
_BAD_REQUEST = (
    r"(?i)invalid (partition|feature|generic|account|qos|license|wckey|node name|directive|numeric|trackable|--)"
    r"|unrecognized option|is ambiguous|requires an argument|mutually exclusive|can ?not be satisfied"
    r"|configuration is not available|time limit is invalid|more processors requested|count specification invalid"
    r"|permission denied|not permitted to use|reservation is invalid|(QOS|Assoc)\w*(Max|Min)\w+"
)
_SUBMIT_VERDICTS: Verdicts = (
    (_TROUBLE, PoolUnreachable),
    (r"(Max|Grp)SubmitJob|failed: Resource temporarily unavailable|Unable to create job record", PoolFull),
    (_BAD_REQUEST, JobRefused),
    (r"violates accounting/QOS policy", PoolFull),  # Slurm names the limit when it is one on the job's size.
)
_UPDATE_VERDICTS: Verdicts = (
    (_TROUBLE, PoolUnreachable),
    (_BAD_REQUEST, JobRefused),
    (r"(?i) for job \d+$|not supported|invalid job id|invalid \w+ value", JobRefused),
)
_GONE = r"already (complet|finished)|Invalid job id spec|Access/permission denied"  # The last: its id is another's now.


async def is_set_up(runner: Runner, timeout_s: float) -> bool:
    """This command loads the configuration, and needs the controller only where that is what serves it."""
    done = await runner.run(["scontrol", "show", "hostnames", "anyq"], timeout_s=timeout_s)
    return done.status == 0 or ("failed to fetch config" in done.stderr and "DNS SRV lookup failed" not in done.stderr)


class SlurmAdapter(ClientAdapter):
    spans_nodes = True
    has_queues = True
    passed_variables: tuple[str, ...] = ("SLURM_", "SLURMD_", *GPU_VARIABLES)
    id_variable: str | None = "SLURM_JOB_ID"
    node_variable: str | None = "SLURMD_NODENAME"
    control_commands: tuple[str, ...] = ("scontrol", "scancel")

    _cluster: Cluster | None = None

    async def describe(self) -> Description:
        nodes = await self._nodes()
        partitions = await output(self._runner, ["scontrol", "--all", "--oneliner", "show", "partitions"])
        configuration = await output(self._runner, ["scontrol", "show", "config"])
        if self._serves_everyone:
            await check_sees_all_jobs(self._runner, configuration)
            user, groups, rights = "", list[str](), Rights()
        else:
            groups = (await self._runner.run(["id", "-Gn"])).stdout.split()  # It fails if any one group has no name.
            user, rights = self._runner.user, await query_rights(self._runner, configuration)
        with reading("scontrol"):
            self._cluster = build_cluster(partitions, nodes, user, groups, rights)
        return Description(list(self._cluster.classes.values()), rights.max_jobs)

    async def free(self) -> Mapping[str, Amounts]:
        partitions = (await self._described()).partitions
        running = {name for name, partition in partitions.items() if partition["State"] == "UP"}
        return {n.name: n.free for n in await self._nodes() if n.free and not running.isdisjoint(n.partitions)}

    def script(self, job: NativeRequest) -> str:
        if self._cluster is None:
            raise JobRefused("the cluster has not been described yet")
        return write_script(job, self._cluster)

    def on_every_node(self, argv: list[str], nodes: int) -> list[str]:
        if nodes == 1:
            return argv
        # Some versions take a step's cores from these, and would give it one rank's.
        srun = ["env", "-u", "SLURM_CPUS_PER_TASK", "-u", "SLURM_TRES_PER_TASK", "srun", "--export=ALL", "--mpi=none"]
        shares = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole"]
        patience = ["--kill-on-bad-exit=0", "--wait=0", "--no-kill"]
        return [*srun, *shares, *patience, "/bin/sh", "-c", f"exec {shlex.join(argv)}"]  # srun splits at a lone colon.

    async def submit(self, job: NativeRequest) -> str:
        script = write_script(job, await self._described())
        answer = await output(self._actor, ["sbatch", "--parsable"], stdin=script, verdicts=_SUBMIT_VERDICTS)
        with reading("sbatch"):
            return str(re.findall(r"(?m)^(\d+)(?:;\S+)?$", answer)[-1])

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        end = new_terminator()
        columns = ",".join(f"{field}:{end}" for field in SQUEUE_FIELDS)
        squeue = ["squeue", "--noheader", "--all", "--states=all", f"--Format={columns}"]
        squeue += [f"--user={self._owner}"] if self._owner else []
        listing = await output(self._runner, ["env", "SLURM_TIME_FORMAT=%s", *squeue])
        with reading("squeue"):
            return self._tagged_or_known(parse_jobs(listing, end, len(SQUEUE_FIELDS)), known)

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        if not accounts:
            return []
        end = new_terminator()
        columns = ",".join(f"{field}:{end}" for field in DIRECT_FIELDS)
        argv = ["squeue", "--noheader", "--all", "--array", "--noconvert", "--states=RUNNING,CONFIGURING"]
        argv += [f"--account={','.join(sorted(accounts))}", f"--Format={columns}"]
        listing = await output(self._runner, argv)
        with reading("squeue"):
            return await asyncio.to_thread(
                list, parse_direct_jobs(listing, end, accounts, self._tag_prefix, set(known))
            )

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        jobs: list[NativeJob] = []
        for batch in batches(ids):
            end = new_terminator()
            argv = ["sacct", "--noheader", "--allocations", "--parsable", f"--delimiter={end}"]
            argv.append(f"--user={self._owner}" if self._owner else "--allusers")
            argv += [f"--jobs={','.join(batch)}", f"--format={','.join(SACCT_FIELDS)}"]
            done = await self._runner.run(argv)
            if "accounting storage is disabled" in done.stderr:
                return []
            if done.status != 0 or "error:" in done.stderr:  # It can exit with 0 when the database is away.
                raise failure(argv, done)
            with reading("sacct"):
                jobs += parse_jobs(done.stdout, end, len(SACCT_FIELDS))
        return [job for job in jobs if job.state not in UNENDED]

    async def cancel(self, ids: Collection[str]) -> None:
        # Given --user, scancel fetches every job. Only root needs it, to be kept from other users' jobs.
        own_jobs = ["--user=root"] if self._actor.user == "root" else []
        for batch in batches(ids):
            argv = ["scancel", *own_jobs, *batch]
            done = await self._actor.run(argv)
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            gone = [line for line in errors if re.search(_GONE, line)]
            if errors != gone or (done.status != 0 and not gone):
                raise failure(argv, done)

    async def update(self, native_id: str, job: NativeRequest) -> None:
        # The script has the tag that it was submitted with, and Slurm refuses these changes once a job has started.
        argv = ["scontrol", "write", "batch_script", native_id, "-"]
        submitted = await output(self._actor, argv, verdicts=_UPDATE_VERDICTS)
        fields = update_fields(submitted, job, await self._described())
        await output(self._actor, ["scontrol", "update", f"JobId={native_id}", *fields], verdicts=_UPDATE_VERDICTS)

    async def _described(self) -> Cluster:
        while self._cluster is None:
            await self.describe()
        return self._cluster

    async def _nodes(self) -> list[Node]:
        listing = await output(self._runner, ["scontrol", "--all", "--details", "--oneliner", "show", "nodes"])
        with reading("scontrol"):
            return await asyncio.to_thread(parse_nodes, listing)
