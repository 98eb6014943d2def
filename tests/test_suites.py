"""What `scripts/test`, --fast and --all select."""

import re
import subprocess
import sys

import pytest

from tests import suites, testbed

CORE = "tests/core/test_sample.py::test_short"
SYSTEM = "tests/system/test_sample.py::test_short"
LONG = "tests/core/test_sample.py::test_short_in_name_only"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {CORE, SYSTEM}),
        (["--fast"], {CORE}),
        (["--all"], {CORE, SYSTEM, LONG}),
        (["tests/core"], {CORE, LONG}),
        (["-k", "name_only"], {LONG}),
    ],
)
def test_each_option_selects_its_tests(tmp_path, arguments, expected):
    for node_id in (CORE, SYSTEM, LONG):
        path, name = node_id.split("::")
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        with open(tmp_path / path, "a") as file:
            file.write(f"def {name}(): pass\n")
    for name in ("__init__.py", "suites.py", "testbed.py"):
        (tmp_path / "tests" / name).symlink_to(testbed.ROOT / "tests" / name)
    (tmp_path / "tests/long.txt").write_text(LONG)
    command = [sys.executable, "-m", "pytest", "-p", "tests.suites", "--import-mode=importlib", "--collect-only", "-q"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([*command, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert {line for line in done.stdout.splitlines() if "::" in line} == expected


def test_the_lists_name_only_tests_that_exist():
    for entry in (*suites.LONG, *suites.NOT_FAST, *suites.FAST_NEVERTHELESS):
        path, _, function = entry.partition("[")[0].partition("::")
        assert (testbed.ROOT / path).exists(), entry
        if function:
            assert re.search(rf"^def {function}\(", (testbed.ROOT / path).read_text(), re.MULTILINE), entry
