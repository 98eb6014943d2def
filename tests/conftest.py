import signal

import pytest
from hypothesis import settings

from tests import databases, testbed

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, children would inherit "ignore".
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Likewise under nohup.


@pytest.fixture(scope="session")
def postgresql():
    with testbed.started("postgresql") as bed:
        yield bed


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request, tmp_path):
    """Where a store may be made."""
    if request.param == "sqlite":
        return str(tmp_path / "a?b%20 ž")
    return databases.create(request.getfixturevalue("postgresql"))


@pytest.fixture(scope="session", autouse=True)
def store_of_every_server(request):
    if databases.IS_SWITCHED:
        databases.for_every_server = request.getfixturevalue("postgresql")


@pytest.fixture(scope="session")
def slurm():
    with testbed.started("slurm") as bed:
        yield bed


@pytest.fixture(scope="session")
def sshd():
    with testbed.started("sshd") as bed:
        yield bed


@pytest.fixture(scope="session")
def htcondor():
    with testbed.started("htcondor") as bed:
        yield bed


@pytest.fixture(scope="session")
def gridengine():
    with testbed.started("gridengine") as bed:
        yield bed
