"""Which container runtimes a node has."""

from __future__ import annotations

import os
import shutil

_PROGRAMS = {"podman": ("podman",), "apptainer": ("apptainer", "singularity"), "docker": ("docker",)}


def installed() -> dict[str, str]:
    """The program of each. None is run, since that could be slow or wake a daemon."""
    path = os.pathsep.join(filter(os.path.isabs, [*os.get_exec_path(), "/usr/local/bin", "/usr/bin"]))
    found = (
        (name, shutil.which(program, path=path)) for name, programs in _PROGRAMS.items() for program in programs[::-1]
    )
    return {name: program for name, program in found if program}
