"""What a store in PostgreSQL costs, beside one in SQLite, and how soon a standby serves."""

import contextlib
import os
import signal
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import psycopg

from benchmarks import peers
from benchmarks.harness import LOCAL, anyq, compare, in_turns, seconds, server
from benchmarks.local import TASKS, sweep
from tests import testbed
from tests.system.pair import Pair
from tests.system.service import RULE

SCRIPT = Path(__file__).parents[1] / "testbed/postgresql"


@contextlib.contextmanager
def _database():
    """On the same disk as the server's state. Yields the configuration that uses it."""
    with tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp") as folder:
        subprocess.run([SCRIPT, "start", folder], check=True, capture_output=True)
        try:
            where = f"?user=anyq&host={folder}/socket&port={Path(folder, 'port').read_text().strip()}"
            with psycopg.connect(f"postgresql:///postgres{where}", autocommit=True) as connection:
                connection.execute("CREATE DATABASE anyq")
            yield f'{LOCAL}[server]\nstore = "postgresql:///anyq{where}"\n'
        finally:
            subprocess.run([SCRIPT, "stop", folder], check=True)


def stores(rounds):
    """/bin/true tasks a second on each store, the seconds that it takes to move their records, and to take over"""
    moves = []

    def on_sqlite():
        with _database() as config, server():
            rate = peers.rate(sweep, TASKS)
            anyq("server", "stop")
            Path(os.environ["ANYQ_HOME"], "anyq.toml").write_text(config)
            moves.append(seconds(anyq, "server", "move-store"))
            return rate

    def on_postgresql():
        with _database() as config, server(config):
            return peers.rate(sweep, TASKS)

    contenders = {"SQLite": on_sqlite, "PostgreSQL": on_postgresql, f"moving {TASKS:,} attempts": lambda: moves[-1]}
    rates = in_turns(contenders, rounds)
    compare("PostgreSQL / SQLite", rates["PostgreSQL"] / rates["SQLite"], "none")
    _take_overs(rounds)


def _take_overs(rounds):
    with contextlib.ExitStack() as stack:
        stack.enter_context(testbed.started("sudo", RULE))
        pair, hosts, outages = Pair(stack, stack.enter_context(testbed.started("postgresql"))), ["one", "two"], []

        def take_over(number):
            active = pair.servers[hosts[0]]
            outages.append(pair.under_load(partial(active.send_signal, number), *hosts))
            active.send_signal(signal.SIGCONT)
            active.wait()
            pair.start_on(hosts[0])
            hosts.reverse()
            return outages[-1].accepted_s

        contenders = {}
        for how, number in {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "stopped": signal.SIGTERM}.items():
            contenders[f"{how}: a job is accepted after, s"] = partial(take_over, number)
            contenders[f"{how}: agents are back after, s"] = lambda: outages[-1].rejoined_s
        in_turns(contenders, rounds)
        assert sorted(pair.ana.lines("ran")) == sorted(pair.expected)
    compare("the slowest take-over, s", max(each.rejoined_s for each in outages), "under 10")
