import signal

import pytest
from hypothesis import settings

from tests import testbed

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, children would inherit "ignore".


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
