"""The folder that a user puts on PATH to have the commands."""

from __future__ import annotations

import os

from anyq.agent.imitations import MARK, first_line
from anyq.compat.main import COMMANDS
from anyq.errors import InputError


def fill(folder: str, systems: list[str]) -> None:
    """Pools take the whole folder off their PATH, so it must hold nothing else."""
    if ":" in folder:
        raise InputError(f"{folder} cannot be on PATH, since it has a colon; choose another with --folder")
    os.makedirs(folder, exist_ok=True)
    present = os.listdir(folder)
    if present and MARK not in present:
        raise InputError(f"{folder} has other files in it; the commands need a folder of their own")
    if not present:
        os.close(os.open(os.path.join(folder, MARK), os.O_CREAT, 0o644))
    for system, names in COMMANDS.items():
        for name in names:
            if system in systems:
                text = f"{first_line('-P')}from anyq.compat.main import main\n\nmain({system!r}, {name!r})\n"
                _write(os.path.join(folder, name), text)
            elif name in present:
                os.unlink(os.path.join(folder, name))


def _write(path: str, text: str) -> None:
    """Every login may do this, while jobs are running the commands."""
    content = os.fsencode(text)
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read() == content:
                return
    partial = f"{path}.{os.uname().nodename}.{os.getpid()}"
    with open(partial, "wb") as file:
        file.write(content)
        os.fchmod(file.fileno(), 0o755)
    os.replace(partial, path)
