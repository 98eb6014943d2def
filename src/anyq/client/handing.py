"""What every command that submits does around reading its job."""

from __future__ import annotations

import os
import sys

from anyq.errors import InputError
from anyq.printable import escaped_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.client.api import Client
    from anyq.spec import JobSpec


def say(*lines: str) -> None:
    """Standard output is kept for results."""
    for line in lines:
        print(f"anyq: {escaped_message(line)}", file=sys.stderr)


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder no longer exists") from None


def current_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def hand_in(client: Client, spec: JobSpec) -> dict[str, Any]:
    send_credentials(client, spec)
    return client.submit(spec)


def send_credentials(client: Client, spec: JobSpec) -> None:
    for kind in dict.fromkeys(spec.get("credentials", ())):
        from anyq.client import carried

        say(*carried.send(client, kind))
        if kind == "token":  # It would hide the copy that is refreshed, and be stored with the job.
            spec.get("environment", {}).pop("BEARER_TOKEN", None)
