"""What condor_submit and condor_submit_dag have in common."""

from __future__ import annotations

import os
import sys

from anyq.client import interrupts
from anyq.client.api import Client
from anyq.client.handing import current_folder, current_umask
from anyq.compat.main import Verbatim
from anyq.errors import AnyqError
from anyq.formats.overrides import apply_overrides
from anyq.formats.submission import Submission
from anyq.printable import escaped_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from anyq.spec import JobSpec, Overrides


def submit(read: Callable[[Submission], JobSpec], overrides: Overrides, tell: Callable[[JobSpec, int], None]) -> int:
    """`tell` is given the job and its cluster, and prints that."""

    def announce(receipt: dict[str, Any]) -> None:
        for warning in (*submission.notes, *receipt["warnings"]):
            print(f"WARNING: {escaped_message(warning)}", file=sys.stderr)
        tell(job, receipt["alias"])

    try:
        submission = Submission(overrides, current_folder(), os.environ)
        job = read(submission)
        apply_overrides(job, submission)
        job["umask"] = current_umask()
        return interrupts.submit(Client(), job, announce)
    except Verbatim:
        raise
    except AnyqError as error:
        raise Verbatim(f"\nERROR: {error}") from None


def report(count: int, cluster: int) -> None:
    print(f"Submitting job(s){'.' * count}\n{count} job(s) submitted to cluster {cluster}.")
