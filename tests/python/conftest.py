import os

import pytest

from tests import testbed
from tests.system.user import LOCAL, User

GROUPS = '[groups.low]\n[groups.high]\npriority = 1\n[preemption]\nby = ["group"]\nmin_run = 0\ngrace = 1\n'


@pytest.fixture(scope="package")
def _user():
    with testbed.shared_folder(os.geteuid()) as folder:
        user = User(folder, LOCAL + GROUPS)
        try:
            user("server", "start")
            yield user
        finally:
            user.leave()
        assert "Traceback" not in user.log(), user.log()


@pytest.fixture
def user(_user, monkeypatch, tmp_path):
    """One server for all these tests, which this process reaches too. Each has its own folder."""
    _user.work = tmp_path
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANYQ_SERVER", raising=False)
    monkeypatch.setenv("ANYQ_HOME", _user.env["ANYQ_HOME"])
    return _user
