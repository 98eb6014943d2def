"""One queue in front of all your computing.

The Python API is loaded on first use, since every `anyq` command imports this package.
"""

__version__ = "0.2.0.dev0"

__all__ = [
    "AnyqError",
    "Attempt",
    "BrokenExecutorError",
    "Event",
    "Executor",
    "ForbiddenError",
    "Gap",
    "InputError",
    "Job",
    "JobEvent",
    "JobFailedError",
    "Lease",
    "LeaseStatus",
    "NotFoundError",
    "Options",
    "Plan",
    "RemoteError",
    "RemoteTraceback",
    "SignInError",
    "Status",
    "TaskEvent",
    "UnavailableError",
    "WorkerLostError",
    "as_completed",
    "events",
    "jobs",
    "lease",
    "leases",
    "plan",
    "plan_file",
    "submit",
    "submit_each",
    "submit_file",
    "wait",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.errors import AnyqError, ForbiddenError, InputError, NotFoundError, SignInError, UnavailableError
    from anyq.executor.calls import BrokenExecutorError, RemoteError, RemoteTraceback, WorkerLostError
    from anyq.executor.front import Executor
    from anyq.sdk.handles import Job, JobFailedError, jobs, plan, plan_file, submit, submit_each, submit_file, wait
    from anyq.sdk.keywords import Options
    from anyq.sdk.lending import Lease, lease, leases
    from anyq.sdk.records import Attempt, Event, Gap, JobEvent, LeaseStatus, Plan, Status, TaskEvent
    from anyq.sdk.watching import as_completed, events
else:
    _HOMES = ("errors", "sdk.records", "sdk.handles", "sdk.lending", "sdk.watching", "executor.calls", "executor.front")

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if found := getattr(__import__(f"anyq.{home}", fromlist=[name]), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'anyq' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
