"""Keeps a job's secret variables for as long as the job can run, and no longer."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping

from anyq import secret_variables
from anyq.core import control, fit
from anyq.core.model import Job
from anyq.errors import AnyqError, ForbiddenError, InputError
from anyq.server import misfits, validation
from anyq.server.engine import Engine
from anyq.server.loops import wait_for
from anyq.spec import JobSpec

# A set outlives its last use by this much, so that a loop of short jobs writes it once.
UNUSED_FOR_S = 2.0
# The imitated commands have no --env.
_WAYS_TO_NAME = {"slurm": "--export=ALL,NAME", "htcondor": "getenv = *, NAME", "dagman": "ENV GET NAME"}


class SecretKeeper:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._sets = engine.secret_sets
        self._wanted_at: dict[str, float] = {}
        self._last_job: dict[str, int] = {}  # By set. While that job lasts, the others need not be searched.
        self._reserved: list[str] = []
        self._writing = asyncio.Lock()
        self._added = asyncio.Event()

    async def take_from(self, spec: JobSpec, owner: str) -> str:
        """Move a new job's secrets into a set, and return its id, which is empty if there are none."""
        if validation.is_large(spec):
            values = await asyncio.to_thread(secret_variables.take_out, spec)
        else:
            values = secret_variables.take_out(spec)
        return await self._keep(owner, values) if values else ""

    async def for_rerun(self, job: Job, environment: Mapping[str, str], may_set_variables: bool) -> str:
        """The set for a job that is retried or released: the one that it has, or else one from `environment`."""
        if not job.secrets:
            return ""
        if job.secrets in self._sets and not job.is_finished:
            return job.secrets
        names = self.engine.cookbook(job).spec["secret_variables"]
        gone = f"job {job.id} has secret variables, which the server no longer keeps"
        if not may_set_variables:
            raise ForbiddenError(
                f"{gone}: {', '.join(names)}; only its owner can give them again, with the scope 'create'"
            )
        if missing := [name for name in names if name not in environment]:
            raise InputError(
                f"{gone}, and these are not set here: {', '.join(missing)}; "
                "set each, or set it empty to run without it, and try again"
            )
        values = {name: environment[name] for name in names if environment[name]}
        validation.check_environment(values)
        return await self._keep(job.owner, values)

    @contextlib.contextmanager
    def reserving(self, set_id: str) -> Iterator[None]:
        """The set stays meanwhile, however long it takes until a job refers to it."""
        self._reserved.append(set_id)
        try:
            yield
        finally:
            self._reserved.remove(set_id)

    async def _keep(self, owner: str, values: dict[str, str]) -> str:
        set_id = None if self._writing.locked() else self._sets.find(owner, values)
        if set_id is None:
            try:
                set_id = await asyncio.shield(self._write(owner, values))
            except OSError as error:
                folder = self.engine.paths.secrets
                raise AnyqError(f"cannot keep the job's secret variables in {folder}: {error.strerror}") from error
        self._wanted_at[set_id] = time.monotonic()
        return set_id

    async def _write(self, owner: str, values: dict[str, str]) -> str:
        async with self._writing:
            set_id = await asyncio.to_thread(self._sets.add, owner, values)
            self._wanted_at[set_id] = time.monotonic()
        self._added.set()
        return set_id

    def warnings(self, job: Job, shapes: list[str]) -> list[str]:
        """Which secrets the job lacks in the remote pools that it may go to."""
        state = self.engine.state
        remote = [pool for pool in state.public_pools() if pool.terms.is_remote]
        if not (job.secrets and remote):
            return []
        spec = self.engine.cookbook(job).spec
        names = secret_variables.kept_back(spec)
        possible: dict[str, None] = {}
        for shape in map(self.engine.shape, shapes if names else []):
            fits = fit.fitting(state, shape)
            for pool in remote:
                if fits[pool.rows].any() or misfits.may_yet_fit(shape, pool):
                    possible[pool.name] = None
        if not possible:
            return []
        where = f"pool{'s' if len(possible) > 1 else ''} {', '.join(possible)}"
        way = _WAYS_TO_NAME.get(spec["format"], "--env NAME")
        return [f"secret variables are kept back from {where}: {', '.join(names)}; `{way}` sends one"]

    def hold_jobs_without_secrets(self) -> None:
        """As after a restore, since no backup has them."""
        for job in [job for job in self.engine.state.jobs.values() if job.secrets and job.secrets not in self._sets]:
            if not job.on_hold:
                with self.engine.changing() as state:
                    control.hold(state, job, (0, job.size), time.time(), "the server has lost its secret variables")

    async def remove_unused(self) -> None:
        if not self._sets.ids():
            await wait_for(self._added, None)
        await asyncio.sleep(UNUSED_FOR_S / 2)
        if self._unused(UNUSED_FOR_S):
            await self.engine.durable()  # This fails if we are deposed, or if our jobs are not the store's.
            async with self._writing:
                await asyncio.to_thread(self._sets.remove, self._unused(UNUSED_FOR_S))
            self._wanted_at = {set_id: at for set_id, at in self._wanted_at.items() if set_id in self._sets}

    def stop(self) -> None:
        """The next server may be long in coming. The store decides, since our jobs may never have been loaded."""
        if self.engine.is_owner() and not self._writing.locked() and (unused := self._unused(0)):
            self._sets.remove(set(unused).difference(_last_jobs(self.engine.store.unfinished_jobs())))

    def _unused(self, for_s: float) -> list[str]:
        jobs = self.engine.state.jobs
        idle = [
            set_id
            for set_id in self._sets.ids()
            if time.monotonic() >= self._wanted_at.get(set_id, 0) + for_s and not self._is_seen_in_use(set_id)
        ]
        if idle:
            self._last_job = _last_jobs(jobs.values())
        return [set_id for set_id in idle if set_id not in self._last_job]

    def _is_seen_in_use(self, set_id: str) -> bool:
        job = self.engine.state.jobs.get(self._last_job.get(set_id, 0))
        return set_id in self._reserved or (job is not None and job.secrets == set_id)


def _last_jobs(jobs: Iterable[Job]) -> dict[str, int]:
    return {job.secrets: job.id for job in jobs if job.secrets}
