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

    def tell(found):
        if found.kills.total() % 20 == 0:
            print(f"  {found.tasks:,} tasks after {time.monotonic() - start:,.0f} s", flush=True)

    with tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp", ignore_cleanup_errors=True) as folder:
        anyq, start = User(Path(folder), soaking.config(TASKS)), time.monotonic()
        try:
            found = soaking.soak(anyq, TASKS, on_progress=tell)
        except BaseException:
            print(*anyq.log().splitlines()[-30:], *anyq.lines("said")[-30:], sep="\n")
            raise
        finally:
            anyq.leave()
    print(f"  {found.tasks:,} tasks ran once each in {time.monotonic() - start:,.0f} s; kills: {dict(found.kills)}")
    print(f"  the server gave {found.confirmed:,} as done; any others it had pruned before it was asked")
    print(f"  {'peak in the':42}{'3rd quarter':>12}{'4th quarter':>12}")
    for name, (before, after) in found.peaks().items():
        print(f"  {name:42}{before:12,.1f}{after:12,.1f}")
    assert not found.still_growing(), found.still_growing()
