"""What a store in PostgreSQL costs, beside one in SQLite."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psycopg

from benchmarks import peers
from benchmarks.harness import LOCAL, anyq, compare, in_turns, seconds, server
from benchmarks.local import TASKS, sweep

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
    """/bin/true tasks a second on each store, and the seconds that it takes to move their records"""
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
