import asyncio

import pytest

from anyq import config as configuration
from anyq.core.model import Demand
from anyq.matching.matcher import Matcher
from anyq.policy import charging, routing, terms


@pytest.fixture(scope="package")
def helper():
    with asyncio.Runner() as loop:
        matcher = Matcher(lambda _: [])
        yield loop, matcher
        loop.run(matcher.close())


@pytest.fixture
def site(helper, tmp_path):
    """Reads a configuration as the server does, and gives a function that takes a job through it."""
    loop, matcher = helper

    def read(text):
        (tmp_path / "anyq.toml").write_text(text)
        config = configuration.read(str(tmp_path / "anyq.toml"))
        loop.run(matcher.inspect(config.expressions()))
        terms.site_terms(config)

        def route(**fields):
            routed = loop.run(routing.routed(config, matcher, Demand(**{"owner": "ana"} | fields)))
            route.said = routed.edits
            return charging.charged(config, routed.demand, "")

        return route

    return read
