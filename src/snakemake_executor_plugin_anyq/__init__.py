"""`snakemake --executor anyq`. Snakemake finds this package by its name, and imports it at every start."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, fields
from typing import Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import anyq
from snakemake_executor_plugin_anyq import resources

CHECK_EVERY_S = 1.0
MAX_QUOTED_LINES = 20


def _setting(meaning: str) -> Any:
    return field(default=None, metadata={"help": meaning})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """A rule's resource `anyq_NAME` wins over each. Snakemake's parser does not know `str | None`."""

    pool: Optional[str] = _setting("Only these anyq pools, separated by commas.")  # noqa: UP045
    queue: Optional[str] = _setting("An anyq queue, or a Slurm partition.")  # noqa: UP045
    group: Optional[str] = _setting("The anyq group whose allocation the jobs count against.")  # noqa: UP045
    account: Optional[str] = _setting("What batch pools charge the jobs to.")  # noqa: UP045
    requires: Optional[str] = _setting("A ClassAd expression that a node must meet.")  # noqa: UP045
    lease: Optional[int] = _setting("Run the jobs only in this anyq lease.")  # noqa: UP045


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # They may be secrets, so they go in the job's environment.
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    logger: Any  # Snakemake's has `warning`, which its interface does not declare.

    def __post_init__(self) -> None:
        # Snakemake's own list of active jobs is empty during each check, and an interrupt may come just then.
        self._unfinished: set[int] = set()
        self._unfinished_lock = threading.Lock()
        self._said: set[str] = set()
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The anyq executor does not support --immediate-submit.")

    async def sleep(self) -> None:
        """anyq's own server paces what batch systems are asked, so a check is cheap."""
        await asyncio.sleep(min(self.next_seconds_between_status_checks, CHECK_EVERY_S))

    def run_job(self, job: JobExecutorInterface) -> None:
        settings = {each.name: getattr(self.executor_settings, each.name) for each in fields(ExecutorSettings)}
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        try:
            options, notes = resources.options(job, settings)
            for note in set(notes) - self._said:
                self.logger.warning(note)
            self._said.update(notes)
            options["env"] = {**os.environ, **self.envvars()}
            options["export"] = list(self.envvars())
            submitted = anyq.submit([script], **options)
        except anyq.InputError as error:
            self.report_job_error(SubmittedJobInfo(job), f"anyq refused it: {error}. ")
            return
        except anyq.AnyqError as error:
            raise WorkflowError(f"Cannot submit to anyq: {error}") from error
        info = SubmittedJobInfo(job, external_jobid=str(submitted.id))
        if not submitted.can_run:
            reasons = "\n".join(submitted.why())
            submitted.cancel()
            self.report_job_error(info, f"No anyq pool can run it:\n{reasons}\n")
            return
        with self._unfinished_lock:
            self._unfinished.add(submitted.id)
        self.logger.info(f"Job {job.jobid} has been submitted as anyq job {submitted.id}.")
        self.report_job_submission(info)

    async def check_active_jobs(  # type: ignore[override]
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        active = {int(str(each.external_jobid)): each for each in active_jobs}
        try:
            found = {each.id: each for each in anyq.jobs(ids=active)} if active else {}
        except anyq.UnavailableError as error:
            self.logger.warning(f"The jobs' states are unknown for now: {error}")
            for info in active_jobs:
                yield info
            return
        for number, info in active.items():
            summary = found.get(number)
            if summary and not summary.has_ended:
                if summary.state == "held" and f"held {number}" not in self._said:
                    self._said.add(f"held {number}")
                    self.logger.warning(f"anyq job {number} is held; see `anyq why {number}`.")
                yield info
                continue
            with self._unfinished_lock:
                self._unfinished.discard(number)
            if summary and summary.state == "done":
                self.report_job_success(info)
            else:
                self.report_job_error(info, _obituary(anyq.Job(number)))

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        with self._unfinished_lock:
            numbers = sorted(self._unfinished, reverse=True)  # Those that wait go first, or they would start.
        for number in numbers:
            try:
                anyq.Job(number).cancel()
            except anyq.AnyqError as error:
                self.logger.warning(f"Cannot cancel anyq job {number}: {error}")


def _obituary(job: "anyq.Job") -> str:
    try:
        errors = job.output("stderr").splitlines()[-MAX_QUOTED_LINES:]
        lines = [f"anyq job {job}: {' '.join(job.why())} `anyq logs {job}` prints all its output."]
    except anyq.AnyqError as error:
        return f"anyq job {job} did not succeed: {error}. "
    return "\n".join([*lines, *(f"    | {line}" for line in errors), ""])
