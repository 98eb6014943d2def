"""What condor_submit and condor_submit_dag have in common."""

from __future__ import annotations

import os
import sys

from anyq.client.api import Client
from anyq.client.handing import current_folder, current_umask, hand_in
from anyq.compat.main import Verbatim
from anyq.errors import AnyqError
from anyq.formats.overrides import apply_overrides
from anyq.formats.submission import Submission

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from anyq.spec import JobSpec, Overrides


def submitted(read: Callable[[Submission], JobSpec], overrides: Overrides) -> tuple[JobSpec, int]:
    """The job, and its cluster."""
    try:
        submission = Submission(overrides, current_folder(), os.environ)
        job = read(submission)
        apply_overrides(job, submission)
        job["umask"] = current_umask()
        receipt = hand_in(Client(), job)
    except Verbatim:
        raise
    except AnyqError as error:
        raise Verbatim(f"\nERROR: {error}") from None
    for warning in (*submission.notes, *receipt["warnings"]):
        print(f"WARNING: {warning}", file=sys.stderr)
    return job, receipt["alias"]


def report(count: int, cluster: int) -> None:
    print(f"Submitting job(s){'.' * count}\n{count} job(s) submitted to cluster {cluster}.")
