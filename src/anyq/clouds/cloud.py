"""What anyq asks of a cloud. Calls block; retries, pacing and reconciliation live above this interface."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

# The names of an EC2 instance's tags, and of an OpenStack server's metadata.
TAG_KEY = "anyq-tag"
TERMS_KEY = "anyq-lease"


class CloudError(Exception):
    """Its text names the cause, in the cloud's own words where it gave any."""


class CloudUnreachable(CloudError):
    """Nothing is known: the call may have taken effect, or may yet. It is safe to repeat."""


class CloudThrottled(CloudUnreachable):
    """Too many calls. Repeat it later."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class CloudFull(CloudError):
    """The quota or the cloud's capacity is used up. Nothing was started, and later there may be room."""


class CloudRefused(CloudError):
    """The cloud turned this down, and would do so again."""


class Flavour(Struct, frozen=True, kw_only=True):
    name: str
    cpus: int
    memory_mib: int
    disk_mib: int = 0  # 0: whatever the image has.
    gpus: int = 0
    price_per_hour: float = 0
    arch: str = "x86_64"


class VmRequest(Struct, frozen=True, kw_only=True):
    tag: str  # Letters, digits and dashes, 63 at most. It starts with the tag prefix, and names one lease or agent.
    image: str
    flavour: str
    ssh_key: str | None = None  # Public keys, as in authorized_keys.
    user_data: str = ""
    spot: bool = False
    savable: bool = False  # Whether it may be saved later, which some clouds must know from the start.
    launch: int = 0  # How many earlier VMs with this tag the cloud found no room for.
    disposable: bool = False  # Whether the cloud may delete it as soon as it powers off.


class VmState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"  # Also while it is being saved. It still holds its cores.
    SAVED = "saved"  # Stopped, with its memory and disk kept.
    STOPPED = "stopped"  # With only its disk kept: it boots when resumed.
    FAILED = "failed"  # It may hold cores and a disk until it is deleted.
    DELETING = "deleting"
    GONE = "gone"  # Some clouds list a deleted VM for a while.


AT_REST = (VmState.SAVED, VmState.STOPPED)


class Vm(Struct, frozen=True, kw_only=True):
    id: str
    tag: str  # Empty if it is not this server's.
    state: VmState
    name: str = ""
    flavour: str = ""
    cpus: int = 0
    memory_mib: int = 0
    gpus: int = 0
    address: str | None = None
    reason: str = ""  # Why it is in this state, in the cloud's own words.
    is_anyqs: bool = False  # Whether any anyq server or pool made it.
    lacked_room: bool = False  # The cloud took the order, then found no room for it. It never ran, and never will.


class Terms(Struct, frozen=True, kw_only=True):
    """What a guest can read of its lease."""

    kind: str  # "allocated" or "borrowed".
    ends_at: float | None = None

    def text(self) -> str:
        end = self.ends_at and datetime.fromtimestamp(self.ends_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return json.dumps({"kind": self.kind, "ends_at": end})


class Cloud(Protocol):
    """Every method may raise a CloudError, and may be repeated after one, or after a crash, with no second effect.

    A method that takes an id raises CloudRefused, having changed nothing, if that VM lacks our tag prefix. It returns
    once the cloud has taken the order: `survey` shows what came of it. Methods may be called from several threads, one
    at a time for each VM.
    """

    settle_s: float  # For so long after a call, a survey may not show its effect, not even a new VM.
    recreate_s: float  # So long must pass before a create that got no answer is repeated: 0 if a repeat is known.

    def flavours(self) -> list[Flavour]:
        """Those that the pool may use."""

    def create(self, request: VmRequest, terms: Terms | None = None) -> str:
        """Start the VM with this tag, or finish starting it, and return its id. Repeat it until it has an answer.

        After CloudFull the same request may be tried again. A VM that lacked room does not count as the one with this
        tag: raise `request.launch` to get another.
        """

    def survey(self) -> list[Vm]:
        """Every VM of the project, ours or not, from all pages of one listing."""

    def save(self, vm_id: str) -> None:
        """Stop it and free its cores, keeping its memory if the cloud can. Its disk is kept whatever goes wrong."""

    def stop(self, vm_id: str) -> None:
        """Stop it and free its cores, keeping only its disk."""

    def resume(self, vm_id: str) -> None:
        """Start one that is saved or stopped. After CloudFull it is as it was."""

    def delete(self, vm_id: str) -> None:
        """With its disk. Repeat it until a survey shows the VM gone, or not at all; that is not an error."""

    def tell(self, vm_id: str, terms: Terms) -> None:
        """Put `terms` where a guest that was created with terms can read them. It may have to be running."""
