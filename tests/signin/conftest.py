import asyncio
import tomllib

import pytest

from anyq.config.signin import SignInConfig
from anyq.config.values import convert
from anyq.errors import SignInError
from anyq.paths import Paths
from anyq.server.signin.checks import SignIn
from tests.signin import issuer as issuers
from tests.signin import realm as realms


class Gate:
    """The server's checks, with no server around them."""

    def __init__(self, runner):
        self.run, self.signin = runner.run, SignIn(Paths())

    def configure(self, table):
        table = tomllib.loads(table) if isinstance(table, str) else table
        self.signin.configure(convert(table, SignInConfig, "signin"))

    def admit(self, proof, scheme="Bearer"):
        return self.run(self.signin.identify(f"{scheme} {proof}"))

    def refusal(self, proof, scheme="Bearer"):
        with pytest.raises(SignInError) as refused:
            self.admit(proof, scheme)
        return str(refused.value)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    with asyncio.Runner() as runner:
        yield Gate(runner)


@pytest.fixture
def issuer(tmp_path):
    with issuers.started(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def realm():
    with realms.started() as started:
        yield started
