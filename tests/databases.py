"""Databases in the test bed's PostgreSQL. With ANYQ_TEST_STORE=postgresql, every configured server gets one."""

import os
from urllib.parse import quote

import psycopg
import pytest

IS_SWITCHED = os.environ.get("ANYQ_TEST_STORE") == "postgresql"
for_every_server = None  # The bed, then.
sqlite_only = pytest.mark.skipif(IS_SWITCHED, reason="it is about a store in SQLite")


def _url(bed, database):
    return f"postgresql://anyq@{quote(bed.env['PGHOST'], safe='')}:{bed.env['PGPORT']}/{database}"


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def create(bed, options=""):
    name = f"anyq_{os.urandom(4).hex()}"
    run(_url(bed, "postgres"), f"CREATE DATABASE {name} {options}")
    return _url(bed, name)


def in_config(config, url):
    table = f'[server]\nstore = "{url}"\n'
    return config.replace("[server]\n", table) if "[server]\n" in config else f"{config}\n{table}"
