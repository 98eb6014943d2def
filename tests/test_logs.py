import json
import logging
import re

import pytest

from anyq.config import Config
from anyq.config.upkeep import UpkeepConfig
from anyq.config.values import Mib
from anyq.paths import Paths
from anyq.server import logs

FORGERY = 'x\n2027-01-01T00:00:00.000+00:00 INFO forged\r\x1b[2K\u2028\x85\udcff"}\n{"message": "forged"}'
log = logging.getLogger("anyq")


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    Paths().create()

    def configure(**settings):
        logs.set_up(Config({}, upkeep=UpkeepConfig(**settings)))
        return tmp_path / "state/server.log"

    yield configure
    log.setLevel(logging.NOTSET)


def log_a_forgery():
    log.error("job %s failed", FORGERY, extra={"user": FORGERY, "job": 7}, exc_info=ValueError(FORGERY))


def test_users_text_starts_no_line_of_a_text_log(set_up):
    path = set_up()
    log_a_forgery()
    first, *others = lines = path.read_text().splitlines()
    assert re.match(r"\d{4}-\S+ ERROR job x\\n2027.* failed user=.* job=7$", first)
    assert others and all(line.startswith("  | ") for line in others)
    assert all(line.isprintable() for line in lines)


def test_a_json_record_is_one_line_and_keeps_the_text(set_up, capfd):
    path = set_up(log_format="json")
    log_a_forgery()
    (entry,) = map(json.loads, path.read_text().splitlines())
    assert (entry["level"], entry["message"]) == ("error", f"job {FORGERY} failed")
    assert entry["fields"].items() >= {"user": FORGERY, "job": 7}.items()
    assert entry["time"] and entry["exception"].startswith("ValueError")
    assert capfd.readouterr().err == path.read_text()


def test_the_log_stays_bounded_for_all_who_have_it_open(set_up, capfd):
    path = set_up(log_size=Mib(1))
    with open(path, "a") as agents_end:
        for number in range(700):
            log.info("%d %s", number, "x" * 5000)
        agents_end.write("the agent's word\n")
    assert all(each.stat().st_size <= 2**20 + 100 for each in path.parent.iterdir())
    lines = (path.with_suffix(".log.old").read_text() + path.read_text()).splitlines()
    numbers = [int(line.split()[2]) for line in lines[:-1]]
    assert (numbers, lines[-1]) == (list(range(numbers[0], 700)), "the agent's word")
