"""The names of container images, and which runtimes can run each. The client imports this, so it stays cheap."""

from __future__ import annotations

import re

from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

MAX_CHARS = 1000
# Access to Docker's daemon is as good as root's, so only a configuration that names it gets it.
_BY_DEFAULT = ("podman", "apptainer")
RUNTIMES = (*_BY_DEFAULT, "docker")
_ONLY_APPTAINER = ("/", "oras://", "library://")
_REFERENCE = r"[A-Za-z0-9][\w.:/@+-]*"
# Podman would take these for a way to read an image from a file or a daemon.
_TRANSPORTS = r"(?:containers-storage|dir|docker-archive|docker-daemon|oci|oci-archive|ostree|sif|tarball):"


def is_path(text: str) -> bool:
    """Of an image as a user writes it. A stored one is a path if it starts with a slash."""
    return "://" not in text and (text.startswith(("/", ".")) or text.endswith((".sif", ".simg", "/")))


def check(image: str) -> None:
    if len(image) > MAX_CHARS or not image.isprintable():
        raise InputError(f"an image's name must be printable, and at most {MAX_CHARS:,} characters long")
    if image.startswith("/"):
        return
    reference = re.sub("^(docker|oras|library)://", "", image)
    if "://" in reference or re.match(_TRANSPORTS, reference) or not re.fullmatch(_REFERENCE, reference, re.ASCII):
        raise InputError(
            f"{image!r} is not an image; write it like debian:12, docker://ghcr.io/lab/tool:2, oras://host/tool:2, "
            "./tool.sif or ./folder"
        )


def offered(installed: Collection[str], configured: Sequence[str] | None) -> list[str]:
    """The runtimes that an agent's node advertises."""
    return [name for name in (_BY_DEFAULT if configured is None else configured) if name in installed]


def runtimes_for(image: str, configured: Sequence[str] | None) -> list[str]:
    """Those that a pool's nodes may run the image with, best first."""
    return offered(("apptainer",) if image.startswith(_ONLY_APPTAINER) else RUNTIMES, configured)
