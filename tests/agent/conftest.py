import pytest

from anyq.server import bundle
from tests.agent.rig import Rig


@pytest.fixture(scope="session")
def zipapp(tmp_path_factory):
    return bundle.build(str(tmp_path_factory.mktemp("bundle")))


@pytest.fixture
def rig(tmp_path, zipapp):
    rig = Rig(tmp_path, zipapp)
    yield rig
    rig.close()


@pytest.fixture(params=["own", "adopted", "orphaned"])
def change_hands(request, rig):
    """Gives a running task each kind of keeper that it can have."""
    return {"own": lambda _: None, "adopted": lambda _: rig.restart_agent(), "orphaned": rig.kill_spawner_of}[
        request.param
    ]
