"""Requests that wait for the store hold up no others."""

import contextlib

import psycopg
import pytest

from tests import databases
from tests.system.user import LOCAL, running
from tests.testbed import wait_until

# The server's own search for jobs to prune does not count.
WAITING = """
    SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event_type = 'Lock' AND query NOT LIKE 'SELECT jobs.id %'
"""


@pytest.fixture
def on_postgresql(make_user, postgresql):
    user = make_user(None)
    user.store = databases.create(postgresql)
    user.configure(LOCAL)
    return user


def test_the_server_answers_while_reads_wait_for_a_locked_table(on_postgresql):
    anyq = on_postgresql
    anyq.finish(anyq.sh("false", "--name", "first"), status=1)
    commands = [
        ("jobs", "show 1"),
        ("specs", "show 1"),
        ("attempts", "wait 1"),
        ("usage", "usage"),
        ("jobs", "lease list"),
        ("specs", "submit --hold -- true"),
        ("jobs", "submit --after 1 -- true"),
        ("attempts", "retry 1"),
    ]
    for table, command in commands:
        anyq("server", "stop")
        pid = anyq.json("server", "start")["pid"]
        with contextlib.ExitStack() as stack:
            with psycopg.connect(anyq.store) as locker:
                locker.execute(f"LOCK TABLE {table}")
                waiter = stack.enter_context(running(anyq.start(*command.split())))
                wait_until(lambda: databases.run(anyq.store, WAITING))
                assert (anyq.server()["pid"], waiter.poll()) == (pid, None), command
            assert "internal error" not in waiter.communicate()[1]
