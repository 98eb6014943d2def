"""Holds jobs whose credentials have expired, and lets them go on when those are refreshed."""

import asyncio
import contextlib
import os
import time

from anyq.agent.recipe import Json
from anyq.core import control
from anyq.core.model import Job
from anyq.errors import AnyqError, InputError
from anyq.pools.adapter import PoolUnreachable
from anyq.server.loops import wait_for
from anyq.server.site import Site
from anyq.server.wallet import NAMES, Credential

EXPIRED = "has expired; `anyq credentials --refresh` lets it go on"
UNUSED_FOR_S = 600  # After which a user's credentials are removed.


class Keeper:
    def __init__(self, site: Site) -> None:
        self.site, self.engine, self.homes = site, site.engine, site.homes
        self._changed = asyncio.Event()
        with contextlib.suppress(FileNotFoundError):
            for name in [each for each in os.listdir(self.engine.paths.credentials) if not each.startswith(".")]:
                self.homes.of(name)
        self._review(time.time())  # Before anything starts.

    def _carriers(self, user: str | None = None) -> list[Job]:
        found = [job for job in self.engine.state.jobs.values() if job.credentials and not job.is_finished]
        return found if user is None else [job for job in found if self.homes.of(job.owner) is self.homes.of(user)]

    def _expired(self, job: Job, now: float) -> str | None:
        return next(
            (NAMES[each] for each in job.credentials if self.homes.of(job.owner).wallet.good_until(each) <= now), None
        )

    def require(self, job: Job) -> None:
        """Of a job that is about to be queued."""
        if name := self._expired(job, time.time()):
            raise InputError(
                f"the job carries a {name}, and the server has no valid one; run `anyq credentials --refresh`"
            )

    def listing(self, user: str) -> list[Json]:
        jobs, credentials = self._carriers(user), self.homes.of(user).wallet.credentials
        return [
            {
                "kind": kind,
                "expires_at": credentials[kind].expires_at if kind in credentials else 0,
                "jobs": [job.id for job in jobs if kind in job.credentials],
            }
            for kind in sorted({*credentials, *(kind for job in jobs for kind in job.credentials)})
        ]

    async def put(self, user: str, kind: str, credential: Credential) -> list[str]:
        """Return warnings."""
        home = self.homes.of(user)
        if (credential.expires_at or float("inf")) <= time.time():
            raise InputError(f"your {NAMES[kind]} has expired")
        try:
            if home.wallet.credentials.get(kind) != credential:
                await home.wallet.replace(home.wallet.credentials | {kind: credential})
            home.wallet.wanted_at = time.time()
            await home.wallet.deliver(home.place)
        except (PoolUnreachable, OSError) as error:
            raise AnyqError(f"cannot keep your {NAMES[kind]}: {error}") from error
        running = [
            each for job in self._carriers(user) for each in self.engine.state.attempts_of.get(job.id, {}).values()
        ]
        problems = await home.wallet.deliver_everywhere({c.place for c in map(self.site.courier_for, running) if c})
        now = time.time()
        if held := [
            job
            for job in self._carriers(user)
            if job.note.endswith(EXPIRED) and not job.held_by and not self._expired(job, now)
        ]:
            with self.engine.changing() as state:
                for job in held:
                    control.release(state, job, (0, job.size), now)
            self.site.eligibility.review()
            await self.engine.durable()
        self._changed.set()
        return [f"it has not reached every pool: {each}" for each in problems]

    def _review(self, now: float) -> None:
        for job in self._carriers():
            self.homes.of(job.owner).wallet.wanted_at = now
            if not job.on_hold and (name := self._expired(job, now)):
                with self.engine.changing() as state:
                    control.hold(state, job, (0, job.size), now, f"its {name} {EXPIRED}")

    async def keep(self) -> None:
        now, moments = time.time(), []
        self._review(now)
        for home in [each for each in self.homes.known.values() if each.wallet.credentials]:
            moments += [at for at in map(home.wallet.good_until, home.wallet.credentials) if at > now] + [now + 60]
            if now > home.wallet.wanted_at + UNUSED_FOR_S:
                await home.wallet.replace({})
                self.engine.in_background(home.wallet.deliver_everywhere([home.place]))
        await wait_for(self._changed, max(0, min(moments) - time.time()) if moments else None)
