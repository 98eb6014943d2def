"""Tells the folders of anyq's own `sbatch`, `srun` and `condor_q` from those of the real commands."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

MARK = ".anyq-commands"
# Slurm gives ids this high only to the 29th and later clusters of a federation, and HTCondor after two billion
# submissions.
FIRST_ALIAS = 2_000_000_001
# What anyq's srun finds in its environment.
STEPS = "ANYQ_STEPS"  # The file by which a task's steps count themselves and share its cores.
SUPERVISOR = "ANYQ_SUPERVISOR"
NATIVE_ID = "ANYQ_SLURM_JOB_ID"
WHOLE_NODE = "ANYQ_WHOLE_NODE"
IN_STEP = "ANYQ_IN_STEP"
VARIABLES = (STEPS, SUPERVISOR, NATIVE_ID, WHOLE_NODE, IN_STEP)


def is_imitation(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, MARK))


def without_imitations(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which a batch system's commands are the real ones, or missing."""
    if "PATH" not in environment:
        return dict(environment)
    folders = [folder for folder in environment["PATH"].split(":") if not is_imitation(folder)]
    return {**environment, "PATH": ":".join(folders) or os.defpath}


def first_line(option: str) -> str:
    """Of a script for this Python. The kernel takes no path that is long or has spaces."""
    if len(sys.executable) < 120 and sys.executable.split() == [sys.executable]:
        return f"#!{sys.executable} {option}\n"
    return f"#!/usr/bin/env -S '{sys.executable}' {option}\n"
