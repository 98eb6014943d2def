"""The tests' soak, at full size."""

import os
import tempfile
import time
from pathlib import Path

from tests.system import soak as soaking
from tests.system.user import User

TASKS = int(os.environ.get("ANYQ_SOAK_TASKS", 1_000_000))


def soak(_rounds):
    """real tasks through relays, among random kills; each must run once, and nothing may keep growing"""
    with tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp") as folder:
        anyq, start = User(Path(folder), soaking.CONFIG), time.monotonic()
        try:
            kills, peaks = soaking.soak(anyq, TASKS)
            assert "Traceback" not in anyq.log(), anyq.log()
        finally:
            anyq.leave()
    print(f"  {TASKS:,} tasks ran once each in {time.monotonic() - start:,.0f} s; kills: {dict(kills)}")
    print(f"  {'peak in the':42}{'3rd quarter':>12}{'4th quarter':>12}")
    for name, (before, after) in peaks.items():
        print(f"  {name:42}{before:12,.1f}{after:12,.1f}")
    assert not soaking.still_growing(peaks)
