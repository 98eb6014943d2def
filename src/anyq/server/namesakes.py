"""The jobs that a dependency means by a name, as Grid Engine and LSF scripts give one."""

import asyncio
from fnmatch import fnmatchcase

from anyq.config import Config
from anyq.errors import InputError
from anyq.server import rights
from anyq.server.engine import Engine
from anyq.server.signin.person import Person
from anyq.spec import Condition
from anyq.store.finding import JobFilter


async def find(engine: Engine, config: Config, person: Person, pattern: str, until: Condition) -> list[int]:
    """The person's unfinished jobs that match. Without one, the outcome that counts is the last namesake's."""
    jobs = [job for job in engine.state.jobs.values() if job.id > 0 and rights.owns(config, person, job)]
    numbers = [job.id for job in jobs if job.name == pattern or fnmatchcase(job.name, pattern)]
    if numbers or until == "ended":
        return numbers
    wanted = JobFilter(name=pattern, owner=person.user if engine.is_shared else None)
    if last := await asyncio.to_thread(engine.store.jobs, wanted, newest_first=True, limit=1):
        return [last[0].id]
    raise InputError(f"it depends on a job named {pattern[:100]!r}, and you have none in anyq")
