"""The commands that drive HTCondor."""

import asyncio
import re
from collections.abc import Collection, Mapping

from anyq.adtext import quote
from anyq.core.native import NativeJob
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
from anyq.pools.htcondor.ads import JsonAd, lowered, parse_ads
from anyq.pools.htcondor.direct import CHARGED_FOR_A_SLOT, DIRECT_ATTRIBUTES, parse_direct_jobs
from anyq.pools.htcondor.jobs import JOB_ATTRIBUTES, TAG_ATTRIBUTE, TAG_VARIABLE, Status, parse_job
from anyq.pools.htcondor.slots import free_amounts, slot_classes
from anyq.pools.htcondor.submit_file import ID_VARIABLE, write_submit_file
from anyq.pools.runner import Runner

_HISTORY_SCAN_LIMIT = 100_000
# The wrapper needs this host's files and platform, and condor_submit makes a job wait for the latter.
_AS_ON_THIS_HOST = {"FileSystemDomain": "FILESYSTEM_DOMAIN", "Arch": "ARCH", "OpSys": "OPSYS"}
_SLOTS = ("condor_status", "-json", "-constraint", "DynamicSlot =!= true")
_FREE_ATTRIBUTES = "Name,State,Start,Draining,Offline,Absent,PartitionableSlot,MachineResources,Cpus,Memory,Disk,GPUs"
_EDITABLE = re.compile(
    r"(?i)Requirements|Rank|Request\w+|RequireGPUs|AllowedExecuteDuration|PeriodicHold\w*|JobBatchName"
    r"|AcctGroup\w*|AccountingGroup"
)

_TROUBLE = r"(?i)failed to connect|can't find address|CEDAR:|SECMAN:|AUTHENTICATE:|timed out"
_SUBMIT_VERDICTS: Verdicts = (
    (r"^ERROR: (Parse error|Invalid |on Line|No such directory)|^Submit:.*(Error|ERROR)", JobRefused),
    (_TROUBLE, PoolUnreachable),
    (r"MAX_JOBS_(PER_OWNER|SUBMITTED)", PoolFull),
    (r"Failed to commit job submission.*\s+ERROR: \S", JobRefused),  # The schedd answered, with a site's own reason.
    (r"^ERROR: .*(is invalid|must eval|must be|not a valid)", JobRefused),
)
_UPDATE_VERDICTS: Verdicts = (
    (_TROUBLE, PoolUnreachable),
    (r"No attributes were set|is not allowed|No jobs match", JobRefused),
)


async def is_set_up(runner: Runner, timeout_s: float) -> bool:
    """Whether the configuration names a pool, and a schedd here or elsewhere."""

    async def setting(name: str) -> str:
        done = await runner.run(["condor_config_val", name], timeout_s=timeout_s)
        return done.stdout.strip() if done.status == 0 else ""

    if not await setting("COLLECTOR_HOST"):
        return False
    has_schedd = "SCHEDD" in (await setting("DAEMON_LIST")).upper()
    return has_schedd or bool(await setting("SCHEDD_HOST") or await setting("SCHEDD_NAME"))


class HTCondorAdapter(ClientAdapter):
    spans_nodes = False
    has_queues = False
    passed_variables: tuple[str, ...] = ("_CONDOR_", "BATCH_SYSTEM", *GPU_VARIABLES)
    id_variable: str | None = ID_VARIABLE
    node_variable: str | None = None
    control_commands: tuple[str, ...] = ("condor_hold", "condor_rm", "condor_vacate_job")

    _description: Description | None = None
    _slots: frozenset[str] = frozenset()

    async def describe(self) -> Description:
        if self._runner.user == "root":
            raise PoolUnreachable("root cannot own jobs in HTCondor; run anyq as an ordinary user")
        own = {
            attribute: (await output(self._runner, ["condor_config_val", setting])).strip()
            for attribute, setting in _AS_ON_THIS_HOST.items()
        }
        listing = await output(self._runner, _SLOTS)

        def is_usable(slot: JsonAd) -> bool:
            values = lowered(slot)
            return all(str(values.get(name.lower(), value)).lower() == value.lower() for name, value in own.items())

        with reading("condor_status"):
            classes = await asyncio.to_thread(slot_classes, filter(is_usable, parse_ads(listing)))
            if not classes and next(parse_ads(listing), None):
                wanted = ", ".join(f"{name} {value}" for name, value in own.items())
                raise PoolUnreachable(f"no slot shares this host's files and platform: none has {wanted}")
        limit = (await self._runner.run(["condor_config_val", "-schedd", "MAX_JOBS_PER_OWNER"])).stdout.strip()
        self._slots = frozenset(name for each in classes for name in each.nodes)
        self._description = Description(classes, int(limit) if limit.isdigit() and not self._serves_everyone else None)
        return self._description

    async def free(self) -> Mapping[str, Amounts]:
        attributes = ",".join([_FREE_ATTRIBUTES, *await self._named_resources()])
        listing = await output(self._runner, [*_SLOTS, "-attributes", attributes])
        with reading("condor_status"):
            free = await asyncio.to_thread(free_amounts, parse_ads(listing))
        return {name: amounts for name, amounts in free.items() if name in self._slots}

    def script(self, job: NativeRequest) -> str:
        return write_submit_file(job, self._slots)

    def on_every_node(self, argv: list[str], nodes: int) -> list[str]:
        if nodes > 1:
            raise JobRefused("an HTCondor job runs on one node")
        return argv

    async def submit(self, job: NativeRequest) -> str:
        answer = await self._condor_submit(job, "-terse")
        with reading("condor_submit"):
            return str(re.findall(r"(?m)^(\d+\.\d+) - ", answer)[-1])

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        query = ["condor_q", "-allusers", "-constraint", self._ours]
        return self._tagged_or_known(await self._jobs(query, is_in_queue=True), known)

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        if not accounts:
            return []
        argv = ["condor_q", "-allusers", "-constraint", f"{CHARGED_FOR_A_SLOT} && !({self._has_tag})"]
        listing = await output(self._runner, [*argv, "-json", "-attributes", DIRECT_ATTRIBUTES])
        with reading("condor_q"):
            return await asyncio.to_thread(list, parse_direct_jobs(parse_ads(listing), accounts, set(known)))

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        jobs = []
        for batch in batches(ids):
            bounds = ["-match", str(len(batch)), "-scanlimit", str(_HISTORY_SCAN_LIMIT)]
            query = ["condor_history", "-constraint", self._among(batch), *bounds]
            jobs += await self._jobs(query, is_in_queue=False)
        return jobs

    async def cancel(self, ids: Collection[str]) -> None:
        for batch in batches(ids):
            unended = f"JobStatus != {Status.REMOVED} && JobStatus != {Status.COMPLETED}"
            argv = ["condor_rm", "-totals", "-constraint", f"{self._among(batch)} && {unended}"]
            done = await self._actor.run(argv)
            # It also fails when nothing matched, in the same words.
            if done.status != 0 and not re.search(r"\b0 Failed,.* 0 Permission Denied", done.stdout):
                raise failure(argv, done)

    async def update(self, native_id: str, job: NativeRequest) -> None:
        # condor_submit adds clauses and defaults of its own, so let it say what the attributes should be.
        wanted = dict(re.findall(r"(?m)^(\w+) ?= ?(.*)$", await self._condor_submit(job, "-dry-run", "-")))
        own = {name.lower() for name in job.attributes}
        optional = ["AllowedExecuteDuration", "RequireGPUs", "RequestGPUs"]
        optional += [f"Request{name}" for name in await self._named_resources()]
        edits = {name.lower(): f"{name}=undefined" for name in optional} | {"periodichold": "PeriodicHold=false"}
        for name, value in wanted.items():
            if _EDITABLE.fullmatch(name) or name.lower() in own:
                edits[name.lower()] = f"{name}={value}"
        is_waiting = f"(JobStatus == {Status.IDLE} || JobStatus == {Status.HELD}) && NumJobStarts == 0"
        argv = ["condor_qedit", "-constraint", f"{self._among([native_id])} && {is_waiting}", *edits.values()]
        answer = await output(self._actor, argv, verdicts=_UPDATE_VERDICTS)
        if "for 0 matching" in answer:
            raise JobRefused(f"HTCondor's job {native_id} is no longer waiting")

    @property
    def _has_tag(self) -> str:
        return f"substr({TAG_ATTRIBUTE}, 0, {len(self._tag_prefix)}) =?= {quote(self._tag_prefix)}"

    @property
    def _ours(self) -> str:
        """An id alone will not do: each schedd counts from 1, and a site can move an account to another."""
        variable = quote(f"{TAG_VARIABLE}={self._tag_prefix}")
        is_marked = f"({self._has_tag} || regexp({variable}, Environment) =?= true)"
        return f"Owner =?= {quote(self._owner)} && {is_marked}" if self._owner else is_marked

    def _among(self, ids: Collection[str]) -> str:
        clusters = ",".join(str(int(native_id.partition(".")[0])) for native_id in ids)
        return f"member(ClusterId, {{{clusters}}}) && {self._ours}"

    async def _named_resources(self) -> list[str]:
        classes = (self._description or await self.describe()).classes
        return sorted({name for each in classes for name in each.capacity} - {"cpus", "memory_mib", "disk_mib", "gpus"})

    async def _condor_submit(self, job: NativeRequest, *options: str) -> str:
        if self._description is None:
            await self.describe()
        argv = ["condor_submit", *options, "-"]
        return await output(self._actor, argv, stdin=self.script(job), verdicts=_SUBMIT_VERDICTS)

    async def _jobs(self, query: list[str], is_in_queue: bool) -> list[NativeJob]:
        listing = await output(self._runner, [*query, "-json", "-attributes", JOB_ATTRIBUTES])
        with reading(query[0]):
            return [parse_job(ad, is_in_queue) for ad in parse_ads(listing)]
