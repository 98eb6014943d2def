"""Runs the site's hook for each piece of news about a lease. News is stored until it is told, so a crash loses none."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Callable, Iterable
from subprocess import DEVNULL, PIPE

from anyq.config import Config
from anyq.core.model import Job
from anyq.core.vms import News
from anyq.server import lease_views
from anyq.server.engine import Engine, log

HOOKS_AT_ONCE = 8
HOOK_TIMEOUT_S = 30
TRIES = 3


class Herald:
    def __init__(self, engine: Engine, config: Callable[[], Config]) -> None:
        self.engine, self.config = engine, config
        self._telling: dict[int, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(HOOKS_AT_ONCE)

    def stop(self) -> None:
        while self._telling:
            self._telling.popitem()[1].cancel()

    def hear(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.pilot and job.pilot.vm and job.vm.untold and job.id not in self._telling:
                self._telling[job.id] = asyncio.create_task(self._tell_all(job))

    async def _tell_all(self, job: Job) -> None:
        while job.vm.untold:
            news = job.vm.untold[0]
            await self.engine.durable()
            for tries in range(TRIES):
                await asyncio.sleep(2**tries - 1)
                if not (problem := await self._tell(job, news)):
                    break
                log.warning("leases.hook, on %s of lease %d: %s", news.event, -job.id, problem)
            job.vm.untold = [each for each in job.vm.untold if each is not news]
            if job.id in self.engine.state.jobs:
                with self.engine.changing() as state:
                    state.outbox.jobs[job.id] = job
        del self._telling[job.id]

    async def _tell(self, job: Job, news: News) -> str | None:
        """Return what went wrong."""
        if not (argv := self.config().leases.hook):
            return None
        lease = lease_views.view(self.engine.state, job, self.engine.shape(job.parts[0][1]))
        text = f"Lease {lease['id']} in pool {lease['pool']}: {news.text}."
        message = {"event": news.event, "at": news.at, "due_at": news.ends_at, "text": text, "lease": lease}
        variables = {"ANYQ_EVENT": news.event, "ANYQ_LEASE": str(-job.id), "ANYQ_OWNER": job.owner, "ANYQ_TEXT": text}
        async with self._turns:
            try:
                hook = await asyncio.create_subprocess_exec(
                    *argv, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, env=os.environ | variables, start_new_session=True
                )
            except (OSError, ValueError) as error:
                return str(error)
            try:
                _, words = await asyncio.wait_for(
                    hook.communicate(json.dumps(message).encode() + b"\n"), HOOK_TIMEOUT_S
                )
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(hook.pid, signal.SIGKILL)
                return f"it did not end within {HOOK_TIMEOUT_S} s"
        return f"status {hook.returncode}: {words[-500:].decode(errors='replace').strip()}" if hook.returncode else None
