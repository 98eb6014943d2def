"""Makes an action on a job safe to repeat after its answer was lost.

A request has a key. The job records each keyed action that changed it, in the commit that has the change, so a repeat
is recognised after a restart too.
"""

import hashlib
from typing import Annotated

from litestar.params import HeaderParameter

from anyq.core.model import Job
from anyq.core.state import State

MAX_ACTIONS = 2000  # That a job records. One request may have 1,000.

RequestKey = Annotated[
    str | None,
    HeaderParameter(name="Idempotency-Key", description="A request that is repeated with this key takes effect once."),
]


def action_id(key: str | None, user: str, *details: object) -> str | None:
    """`details` tell the actions of one request apart."""
    if key is None:
        return None
    return hashlib.blake2b(ascii((key, user, details)).encode(), digest_size=8).hexdigest()


def tasks_touched(job: Job, action: str | None) -> int | None:
    """None unless the action has been carried out. That may not be committed yet."""
    return None if action is None else job.actions.get(action)


def record(state: State, job: Job, action: str | None, tasks: int) -> None:
    if action is None:
        return
    job.actions = job.actions or {}
    job.actions[action] = tasks
    if len(job.actions) > MAX_ACTIONS:
        del job.actions[next(iter(job.actions))]
    state.outbox.jobs[job.id] = job
