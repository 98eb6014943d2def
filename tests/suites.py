"""Which tests run: by default all but the long ones, and with --fast or --all fewer or more."""

from collections import Counter
from pathlib import Path

import pytest

from tests import testbed

# --fast leaves these out, but for the commands on a local pool, which are the server's own tests.
NOT_FAST = ("tests/agent/", "tests/clouds/", "tests/containers/", "tests/pools/", "tests/python/", "tests/system/")
FAST_NEVERTHELESS = ("tests/system/test_commands.py",)
LONG = {line for line in Path(__file__).with_name("long.txt").read_text().splitlines() if line.startswith("tests/")}


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="only the core, the readers and the server, with no test bed")
    parser.addoption("--all", action="store_true", help="also the long tests, which tests/long.txt lists")


def pytest_configure(config):
    if config.option.fast and config.option.all:
        raise pytest.UsageError("--fast and --all exclude each other")
    testbed.beds_are_wanted = not config.option.fast


def _is_long(node_id):
    file = node_id.partition("::")[0]
    function = node_id.partition("[")[0]
    return not LONG.isdisjoint((file, function, node_id))


def _is_fast(node_id):
    return not node_id.startswith(NOT_FAST) or node_id.startswith(FAST_NEVERTHELESS)


def _runs_long_tests(option):
    """Whoever names tests gets all that they name."""
    return not option.fast and bool(option.all or option.file_or_dir or option.keyword)


def _is_selected(node_id, option):
    if _is_long(node_id):
        return _runs_long_tests(option)
    return _is_fast(node_id) or not option.fast


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item.nodeid, config.option)])
    items[:] = [item for item in items if _is_selected(item.nodeid, config.option)]


def pytest_terminal_summary(terminalreporter, config):
    """pytest's own summary has a line for each skipped test, and without a test bed there are hundreds."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} skipped: {reason.removeprefix('Skipped: ')}")
    if not _runs_long_tests(config.option):
        terminalreporter.write_line("The long tests were left out. --all runs every test.")
