"""The jobs of a trace as it is read, and the count of what is left out."""

from collections import Counter
from operator import attrgetter

from anyq.simulation.traces.source import BadTrace
from anyq.simulation.traces.values import MAX_COUNT, MAX_MEMORY_MIB
from anyq.simulation.workload import PastJob, Workload

MAX_JOBS = 20_000_000

NEVER_RAN = "never ran"
NOT_ENDED = "not ended"
NO_RUN_TIME = "no run time"
NO_PROCESSORS = "no processors"
NO_SUBMIT_TIME = "no submit time"


class Tally:
    def __init__(self) -> None:
        self.machine_cpus: int | None = None
        self.epoch: float | None = None
        self._jobs: list[PastJob] = []
        self._left_out: Counter[str] = Counter()
        self._records = 0

    def add(self, job: PastJob) -> None:
        if job.memory_mib > MAX_MEMORY_MIB:
            raise BadTrace(f"the job's memory comes to more than {MAX_MEMORY_MIB:,} MiB")
        if job.cpus > MAX_COUNT or job.gpus > MAX_COUNT:
            raise BadTrace(f"the job's processors or GPUs come to more than {MAX_COUNT:,}")
        if job.run_s <= 0:
            self.leave_out(NO_RUN_TIME)
        elif job.cpus <= 0:
            self.leave_out(NO_PROCESSORS)
        else:
            self.count_record()
            self._jobs.append(job)

    def leave_out(self, reason: str) -> None:
        self.count_record()
        self._left_out[reason] += 1

    def count_record(self) -> None:
        self._records += 1
        if self._records > MAX_JOBS:
            raise BadTrace(f"there are more than {MAX_JOBS:,} jobs; export a shorter period")

    def workload(self, format_name: str, has_dates: bool) -> Workload:
        jobs = self._jobs
        if not jobs:
            reasons = ", ".join(f"{reason}: {n:,}" for reason, n in self._left_out.items())
            raise BadTrace(f"it has no job that can be simulated ({reasons})" if reasons else "it has no jobs")
        jobs.sort(key=attrgetter("submitted_at"))
        epoch = self.epoch
        if has_dates:
            epoch = jobs[0].submitted_at
            for job in jobs:
                job.submitted_at -= epoch
        left_out = dict(self._left_out)
        return Workload(format=format_name, jobs=jobs, left_out=left_out, cpus=self.machine_cpus, epoch=epoch)
