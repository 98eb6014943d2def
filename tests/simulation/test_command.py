"""`anyq simulate`, as a user types it."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.simulation.sites import nodes
from tests.system.user import ANYQ

ARCHIVE = Path(__file__).parents[3] / "shared" / "traces"


def swf(*records):
    """Of submission, run time, cores, time limit and group."""
    return "".join(
        f"{n} {at} -1 {run_s} {cpus} -1 -1 {cpus} {time_s} -1 1 {n} {group} -1 -1 -1 -1 -1\n"
        for n, (at, run_s, cpus, time_s, group) in enumerate(records, 1)
    )


@pytest.fixture
def simulate(tmp_path):
    (tmp_path / "trace").write_text(swf((0, 100, 3, 100, 1), (1, 100, 4, 100, 2), (2, 50, 1, 50, 1)))

    def run(*arguments, status=0):
        command = [ANYQ, "simulate", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env={"ANYQ_HOME": str(tmp_path)}, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return run


def archived(name):
    if not (ARCHIVE / name).exists():
        pytest.skip(f"needs {name}, from the Parallel Workloads Archive, in ../shared/traces")
    return ARCHIVE / name


def test_policies_are_compared_and_only_easy_backfills(simulate, tmp_path):
    easy, fifo = simulate("trace", "--cpus", 4, "--policy", "easy", "--policy", "fifo", "--json")
    assert (easy["jobs"], easy["mean_wait_s"], easy["max_wait_s"]) == (3, 33, 99)
    assert (fifo["max_wait_s"], fifo["utilisation"]) == (198, pytest.approx(750 / 4 / 250))
    assert easy["mean_bounded_slowdown"] == pytest.approx((1 + 1.99 + 1) / 3)
    assert not (tmp_path / "state").exists()


def test_configurations_are_compared_in_a_table_and_a_report(simulate, tmp_path):
    (tmp_path / "calm.toml").write_text(calm := nodes(1, 4) + "[groups.1]\n[groups.2]\npriority = 1\n")
    (tmp_path / "harsh.toml").write_text(calm + '[preemption]\nby = ["group"]\n')
    lines = simulate("trace", "--config", "calm.toml", "--config", "harsh.toml", "--report", "out.html").splitlines()
    assert lines[0].split() == ["calm.toml", "harsh.toml"]
    assert ["preemptions", "0", "1"] in [line.split() for line in lines]
    page = (tmp_path / "out.html").read_text()
    assert "harsh.toml" in page and "<svg" in page and "src=" not in page


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trace"], "give --cpus N or --config FILE"),
        (["nothing", "--cpus", 1], "nothing"),
        (["trace", "--config", "none.toml"], "none.toml: there is no such file"),
        (["trace", "--cpus", 4, "--policy", "sjf"], "there are default, easy, fifo"),
        (["trace", "--cpus", 4, "--report", "no/where.html"], "cannot be written"),
    ],
)
def test_bad_input_is_named(simulate, arguments, words):
    assert words in simulate(*arguments, status=2)


def test_easy_gives_the_published_result_on_kth_and_the_default_halves_its_slowdown(simulate):
    trace = archived("KTH-SP2-1996.swf.gz")
    easy, default = simulate(trace, "--cpus", 100, "--policy", "easy,default", "--json")
    assert easy["mean_wait_s"] == pytest.approx(114 * 60, rel=0.02)
    assert easy["mean_bounded_slowdown"] == pytest.approx(92.6, rel=0.03)
    assert default["mean_bounded_slowdown"] <= 46 and default["max_wait_s"] <= 1.5 * easy["max_wait_s"]
    assert (default["jobs"], default["preemptions"]) == (28481, 0)
