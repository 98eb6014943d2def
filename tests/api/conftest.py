import contextlib
import os

import httpx
import pytest

from tests import testbed
from tests.system.user import LOCAL, User


@contextlib.contextmanager
def serving(config):
    """A person with a personal server, and `http`, a client of its socket."""
    with testbed.shared_folder(os.geteuid()) as folder:
        user = User(folder, config)
        user.socket = str(user.home / "state/server.sock")
        try:
            user("server", "start")
            transport = httpx.HTTPTransport(uds=user.socket)
            with httpx.Client(transport=transport, base_url="http://anyq", timeout=60) as user.http:
                yield user
            assert "Traceback" not in user.log(), user.log()
        finally:
            user.leave()


@pytest.fixture(scope="package")
def anyq():
    with serving(LOCAL + '[groups.lab]\nusers = ["*"]\n[groups.lab.optics]\n[groups.labour]\nusers = ["*"]\n') as user:
        yield user


def get(user, path, **query):
    return user.http.get(path, params=query).raise_for_status().json()


def post(user, path, content=None, **query):
    return user.http.post(path, params=query, json=content).raise_for_status().json()


def submit(user, code="true", count=1, **settings):
    command = {"argv": ["sh", "-c", code], "cwd": str(user.work), "stdout": "{logs}/{task}.out"}
    spec = {"format": "command", "name": "job", "parts": [{"count": count, "command": command}], **settings}
    return post(user, "/jobs", spec)["id"]


def finish(user, job):
    assert get(user, f"/jobs/{job}/status", wait_s=50)["ended_at"]
    return job
