"""The docker and container universes."""

from __future__ import annotations

import os

from anyq import images
from anyq.errors import InputError
from anyq.formats.htcondor import values
from anyq.formats.image import located
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.htcondor.macros import Macros

UNIVERSES = {"docker": "docker_image", "container": "container_image or docker_image"}


def read_image(macros: Macros) -> str | None:
    """The image that the file names, as it is stored."""
    universe = (macros.get(str, "universe", "jobuniverse") or "").lower()
    if universe in UNIVERSES and not macros.get(str, "docker_image", "container_image"):
        raise InputError(f"{macros.where}: the {universe} universe needs {UNIVERSES[universe]}")

    def of_docker(text: str) -> str:
        name = _name(macros, text)
        if images.is_path(name):
            raise ValueError(f"{shown(name)} is a path; give it as container_image")
        return _located(macros, name)

    def of_any_kind(text: str) -> str:
        if reference or universe == "docker":
            raise ValueError("it cannot be combined with docker_image or the docker universe")
        name = _name(macros, text)
        if "://" in name or images.is_path(name):
            return _located(macros, name)
        if not os.path.exists(os.path.join(macros.submission.cwd, name)):
            raise ValueError(f"there is no folder {shown(name)}; for an image in a registry, write docker://{name}")
        return _located(macros, f"./{name}")

    reference = macros.get(of_docker, "docker_image")
    return macros.get(of_any_kind, "container_image") or reference


def _name(macros: Macros, text: str) -> str:
    return values.unquoted(macros.concrete(text))


def _located(macros: Macros, name: str) -> str:
    try:
        return located(name, macros.submission.cwd)
    except InputError as error:
        raise ValueError(str(error)) from None
