import contextlib
import os

import pytest

from anyq.agent import cgroups
from anyq.server import bundle
from tests import testbed
from tests.agent.rig import Rig

ANA, BO = "tbuser1", "tbuser2"
TERMS = {"cpus": 2, "memory_mib": 1000, "memory_limit": "hard", "cgroups": True, "pin": False}
TERMS |= {"max_processes": None, "scavenge": None}


def require_cgroups(*controllers):
    own = cgroups.own_folders()
    is_usable = all(each in own and os.access(own[each][0], os.W_OK) for each in controllers)
    is_delegated = all(own[each][1] == 1 or each in ("freezer", "cpuacct") for each in controllers if each in own)
    if not (is_usable and is_delegated):  # In v2 an agent that shares pytest's cgroup gets no controllers.
        pytest.skip(f"needs cgroups that it may write to, with {', '.join(controllers)}")


@pytest.fixture(scope="session")
def zipapp(tmp_path_factory):
    return bundle.build(str(tmp_path_factory.mktemp("bundle")))


@pytest.fixture
def rig(tmp_path, zipapp):
    rig = Rig(tmp_path, zipapp)
    yield rig
    rig.close()


@pytest.fixture
def make_rig(zipapp):
    """With terms, and in a folder that every account can write to."""
    with contextlib.ExitStack() as stack:

        def make(**terms):
            folder = stack.enter_context(testbed.shared_folder(os.geteuid()))
            folder.chmod(0o1777)
            stack.callback((rig := Rig(folder, zipapp, TERMS | terms)).close)
            return rig

        yield make


@pytest.fixture(params=["own", "adopted", "orphaned"])
def change_hands(request, rig):
    """Gives a running task each kind of keeper that it can have."""
    return {"own": lambda _: None, "adopted": lambda _: rig.restart_agent(), "orphaned": rig.kill_spawner_of}[
        request.param
    ]
