"""Taking over from a server that is frozen on another host, with its store still locked."""

import os
import signal

import pytest

from anyq.paths import DEAD_S
from tests.databases import sqlite_only
from tests.system.test_login_nodes import LISTEN, elsewhere  # noqa: F401
from tests.system.user import LOCAL, is_alive
from tests.testbed import wait_until


@sqlite_only
@pytest.mark.parametrize("is_forced", [False, True])
def test_the_next_server_has_every_job_and_the_thawed_one_leaves(make_user, elsewhere, is_forced):  # noqa: F811
    anyq = make_user(LISTEN + LOCAL)
    before = anyq.sh("true", "--hold")
    frozen = anyq.server()["pid"]
    os.kill(frozen, signal.SIGSTOP)
    (anyq.home / "state/server.sock").unlink()  # A real other host could not connect to it.
    if is_forced:
        anyq("server", "start", "--take-over", **elsewhere)
    else:
        heartbeat = anyq.home / "state/heartbeat"
        os.utime(heartbeat, (0, heartbeat.stat().st_mtime - DEAD_S))
    after = anyq.submit("--hold", "--", "true", **elsewhere)

    os.kill(frozen, signal.SIGCONT)
    wait_until(lambda: not is_alive(frozen))
    assert anyq.server()["host"] == "other"
    anyq("server", "stop")
    assert [job["id"] for job in anyq.json("jobs")] == [before, after]
