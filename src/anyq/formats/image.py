"""A container image as a user writes it."""

from __future__ import annotations

import os

from anyq import images
from anyq.errors import InputError
from anyq.formats.submission import shown


def located(text: str, cwd: str) -> str:
    """As it is stored. An absolute path need not exist here, since only the nodes may have it."""
    if images.is_path(text):
        path = os.path.join(cwd, text)
        if not os.path.isabs(text) and not os.path.exists(path):
            raise InputError(f"there is no file or folder {shown(text)}")
        text = os.path.realpath(path) if ".." in text.split("/") else os.path.normpath(path)
    images.check(text)
    return text
