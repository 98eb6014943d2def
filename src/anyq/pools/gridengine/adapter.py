"""The commands that drive Grid Engine."""

import asyncio
import re
import time
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.nodes import Amounts
from anyq.pools.adapter import GPU_VARIABLES, DirectJob, JobRefused, NativeRequest, PoolFull, PoolUnreachable
from anyq.pools.clients import Spelling
from anyq.pools.commands import Verdicts, batches, failure, output, output_despite, reading
from anyq.pools.gridengine.complexes import Settings, complex_values, parse_complexes, parse_settings, with_stated_needs
from anyq.pools.gridengine.direct import charged_jobs, detailed_tasks, listed_tasks
from anyq.pools.gridengine.endings import Endings, flush_time_s
from anyq.pools.gridengine.instances import Complexes, Instance, parse_instances
from anyq.pools.gridengine.jobs import Details, parse_accounts, parse_details, parse_listing
from anyq.pools.gridengine.script import Site, write_script
from anyq.pools.queued.adapter import IDS_PER_COMMAND, QueuedAdapter
from anyq.pools.queued.hosts import Cluster, Queue
from anyq.pools.queued.plan import Plan
from anyq.pools.runner import Runner

_HISTORY_DAYS = 30
_HOSTS_REREAD = 20  # At each description: qconf shows one host at a time.
_NO_MASTER = r"unable to (send message to|contact) qmaster|failed receiving gdi"


async def is_set_up(runner: Runner, timeout_s: float) -> bool:
    """No other system has a qconf."""
    done = await runner.run(["qconf", "-sconf"], timeout_s=timeout_s)
    return done.status == 0 or re.search(_NO_MASTER, done.stderr) is not None


class GridEngineAdapter(QueuedAdapter):
    passed_variables: tuple[str, ...] = (
        "SGE_", "JOB_ID", "JOB_NAME", "NSLOTS", "NHOSTS", "NQUEUES", "QUEUE", "PE_HOSTFILE", "TMPDIR", *GPU_VARIABLES,
    )  # fmt: skip
    id_variable: str | None = "JOB_ID"
    node_variable: str | None = "HOSTNAME"
    control_commands: tuple[str, ...] = ("qmod", "qdel")

    _submit_command = ("qsub", "-terse")
    _submit_verdicts: Verdicts = (
        (f"{_NO_MASTER}|commlib error", PoolUnreachable),
        (r"jobs are allowed per (user|cluster)", PoolFull),
        (r"(?i)rejected|denied|unknown resource|no suitable queues|invalid option|unknown option", JobRefused),
        (r"is not a \w+ value|must have|non ?requestable|no access to|does not exist", JobRefused),
    )
    _id_in_answer = r"^(\d+)$"
    _cancel_command = "qdel"
    _cancel_remarks = r"has deleted job|for deletion|does not exist|already in deletion|necessary privileges"

    def __init__(self, runner: Runner, tag_prefix: str, everyone: bool, spelling: Spelling) -> None:
        super().__init__(runner, tag_prefix, everyone, spelling)
        self._site = Site()
        self._host_values: dict[str, Settings] = {}  # The longest unread come first.
        self._details: dict[tuple[str, NativeState], Details] = {}
        self._endings = Endings()
        self._flush_s = flush_time_s("")

    async def free(self) -> Mapping[str, Amounts]:
        await self._described()
        free: dict[str, Amounts] = {}
        for instance in await self._instances():
            if instance.is_open:  # A host in several queues has the most that any of them offers.
                most = free.setdefault(instance.host, {})
                most |= {name: max(n, most.get(name, 0)) for name, n in instance.free(self._site.complexes).items()}
        return free

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        listing = await output(self._runner, ["qstat", "-xml", "-r", "-s", "prs", "-u", self._owner or "*"])
        with reading("qstat"):
            jobs = await asyncio.to_thread(self._tagged_or_known, parse_listing(listing, self._tag_prefix), known)
        self._endings.note(jobs, known)
        return await self._with_details(jobs)

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        if not accounts:
            return []
        await self._described()
        if self._site.projects.issuperset(accounts):
            tasks = listed_tasks(await output(self._runner, ["qstat", "-xml", "-ext", "-r", "-s", "rs", "-u", "*"]))
        else:
            tasks = detailed_tasks(await output(self._runner, ["qstat", "-xml", "-j", "*"]))
        with reading("qstat"):
            return await asyncio.to_thread(charged_jobs, tasks, accounts, self._site, self._tag_prefix, set(known))

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        if not ids:
            return []
        asked_at = time.monotonic()
        # qacct takes one id, or none.
        selection = ["-j", *ids] if len(ids) == 1 else ["-d", str(_HISTORY_DAYS), "-j"]
        argv = ["qacct", *(["-o", self._owner] if self._owner else []), *selection]
        listing = await output_despite(self._runner, argv, r"not found|No such file|no jobs running since startup")
        with reading("qacct"):
            ended = await asyncio.to_thread(parse_accounts, listing)
        jobs = [self._endings.recorded(ended[native_id]) for native_id in ids if native_id in ended]
        for batch in batches(set(ids) - ended.keys(), IDS_PER_COMMAND):
            gone = set(batch) - (await self._read_details(batch)).keys()
            jobs += [self._endings.unrecorded(native_id, self._flush_s, asked_at) for native_id in sorted(gone)]
        return jobs

    def _write(self, job: NativeRequest, plan: Plan) -> str:
        return write_script(job, plan, self._site)

    def _spread(self, argv: list[str]) -> list[str]:
        raise JobRefused("anyq cannot start a command on the other nodes of a Grid Engine job")

    async def _with_details(self, jobs: list[NativeJob]) -> list[NativeJob]:
        """The listing has neither an error's reason nor the folder of a job without our tag. Each is read once."""
        wanted = [(job.id, job.state) for job in jobs if job.state is NativeState.ERROR or not job.tag]
        self._details = {key: self._details[key] for key in wanted if key in self._details}
        if unread := [key for key in wanted if key not in self._details][:IDS_PER_COMMAND]:
            found = await self._read_details([native_id for native_id, _ in unread])
            self._details |= {(native_id, state): found[native_id] for native_id, state in unread if native_id in found}
        detailed = []
        for job in jobs:
            details = self._details.get((job.id, job.state), Details("", ""))
            reason = (details.error or "in an error state") if job.state is NativeState.ERROR else ""
            detailed.append(replace(job, folder=details.folder, reason=reason))
        return detailed

    async def _read_details(self, ids: list[str]) -> dict[str, Details]:
        """Of those jobs that the master has. Raises PoolUnreachable unless it shows one, or says that it has none."""
        argv = ["qstat", "-j", ",".join(ids)]
        done = await self._runner.run(argv)
        details = parse_details(done.stdout)
        if not details and "do not exist" not in done.stderr:
            raise failure(argv, done)
        return details

    async def _discover(self) -> Cluster:
        with reading("qconf"):
            complexes = parse_complexes(await output(self._runner, ["qconf", "-sc"]))
        complexes = with_stated_needs(complexes, self._spelling.resource_names)
        instances = await self._instances()
        await self._read_hosts(instances, complexes)
        everywhere = complex_values(await self._settings("-se", "global"))
        rules = {
            name: (await self._settings("-sp", name)).get("allocation_rule", "") for name in await self._list("-spl")
        }
        queues, environments = [], {}
        subordinates: set[str] = set()
        for name in dict.fromkeys(instance.queue for instance in instances):
            settings = await self._settings("-sq", name)
            subordinates.update(re.findall(r"[\w.+-]+", settings.get("subordinate_list", "")))
            environments[name] = {
                pe: rules[pe] for pe in re.findall(r"[\w.+-]+", settings.get("pe_list", "")) if pe in rules
            }
            members, levels = [each for each in instances if each.queue == name], [everywhere, complex_values(settings)]
            hosts = [each.as_host(complexes, [*levels, self._host_values.get(each.host, {})]) for each in members]
            max_time_s = min(filter(None, (each.max_time_s(complexes) for each in members)), default=None)
            spans = any(rule.isdigit() for rule in environments[name].values())
            queues.append(Queue(name=name, hosts=hosts, max_time_s=max_time_s, max_nodes=None if spans else 1))
        configuration = await self._settings("-sconf")
        limit = configuration.get("max_u_jobs", "")
        self._flush_s = flush_time_s(configuration.get("reporting_params", ""))
        self._site = Site(complexes, environments, frozenset(await self._list("-sprjl")), frozenset(subordinates))
        return Cluster(queues, int(limit) or None if limit.isdigit() else None)

    async def _read_hosts(self, instances: list[Instance], complexes: Complexes) -> None:
        """qstat tells only what is left of a consumable."""
        wanted = {instance.host for instance in instances if instance.has_consumables(complexes)}
        known = self._host_values
        for host in [*[each for each in known if each in wanted][:_HOSTS_REREAD], *sorted(wanted - known.keys())]:
            values = complex_values(await self._settings("-se", host))
            known.pop(host, None)
            known[host] = values

    async def _instances(self) -> list[Instance]:
        user = self._runner.user
        with_access = [] if self._serves_everyone else ["-U", user]
        listing = await output(self._runner, ["qstat", "-F", "-xml", "-s", "r", "-u", user, *with_access])
        with reading("qstat"):
            return await asyncio.to_thread(parse_instances, listing)

    async def _settings(self, *options: str) -> Settings:
        return parse_settings(await output(self._runner, ["qconf", *options]))

    async def _list(self, option: str) -> list[str]:
        listing = await output_despite(self._runner, ["qconf", option], r"^no .* defined")
        return re.findall(r"(?m)^\S+$", listing)
