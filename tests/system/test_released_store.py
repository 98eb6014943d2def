"""A store that the last release wrote, with jobs at every stage."""

import contextlib
import getpass
import sqlite3
from pathlib import Path

from tests.databases import sqlite_only
from tests.system.user import LOCAL, batch_pool

JOBS = [
    (1, "done", "done", {"done": 1}),
    (2, "running", "running", {"queued": 2, "running": 1}),
    (3, "held", "held", {"held": 1}),
    (4, "forwarded", "running", {"running": 1}),
    (5, "chain.dag", "running", {"queued": 1, "running": 1, "done": 1}),
    (6, "dependent", "queued", {"queued": 1}),
]


@sqlite_only
def test_it_opens_whole_and_its_jobs_go_on(make_user):
    anyq = make_user(LOCAL + batch_pool("slurm"))  # Slurm does not answer, and the tasks' host is another.
    dump = Path(__file__).with_name("store_0007.sql").read_text()
    with contextlib.closing(sqlite3.connect(anyq.mkdir(anyq.home / "state") / "anyq.db")) as store:
        store.executescript(dump.replace("@ROOT@", str(anyq.root)).replace("@USER@", getpass.getuser()))
    anyq.write("gated.sub", "executable = /bin/sh\narguments = gated.sh\nqueue\n")
    anyq.write("quick.sub", "executable = /bin/true\nqueue\n")
    anyq.write("gated.sh", "")
    anyq.write("go", "")

    assert [(job["id"], job["name"], job["state"], job["counts"]) for job in anyq.json("jobs")] == JOBS
    assert [(attempt["pool"], attempt["native_id"]) for attempt in anyq.json("show", 4)["attempts"]] == [("slurm", "1")]
    assert (anyq.sh("true", "--key", "first"), anyq.sh("true", "--pool", "here")) == (1, 7)

    anyq("release", 3)
    anyq("retry", "--force", 2, 5)
    anyq.finish(2, 3, 5, 6)
    assert (anyq.lines("held-ran"), sorted(anyq.lines("ends"))) == (["hello"], ["1", "2", "3"])
    assert anyq.json("show", 4)["state"] == "running"
