"""`anyq simulate`, as a user types it."""

import json
import re
import subprocess
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from anyq.cli import simulating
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
    by_group = [line.split() for line in lines[lines.index("") + 1 :]]
    assert by_group[0][:4] == ["group", "under", "jobs", "core-hours"]
    assert ["2", "calm.toml", "1", "0.1", "1m", "39s", "1m", "39s"] in by_group
    assert ["2", "harsh.toml", "1", "0.1", "30s", "30s"] in by_group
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
        (["trace", "--cpus", 4, "--report", "trace/where.html"], "cannot be written"),
        (["trace", "--cpus", 4, "--report", "."], ". is a folder"),
    ],
)
def test_bad_input_is_named(simulate, arguments, words):
    assert words in simulate(*arguments, status=2)


def test_a_report_overwrites_no_input_under_any_name(simulate, tmp_path):
    (tmp_path / "site.toml").write_text(nodes(1, 4))
    (tmp_path / "anyq.toml").write_text(nodes(1, 4))
    (tmp_path / "link").symlink_to("trace")
    before = {each: each.read_text() for each in tmp_path.iterdir()}
    for path in ("trace", "link", "./site.toml", "anyq.toml"):
        assert "would be overwritten" in simulate("trace", "--config", "site.toml", "--report", path, status=2)
    assert {each: each.read_text() for each in tmp_path.iterdir()} == before


def test_one_of_anything_is_singular_and_no_groups_have_no_table(simulate, tmp_path):
    said = simulate("trace", "--cpus", 1)
    assert "1 core: 2 jobs never ran: they fit no pool" in said and "group" not in said
    assert simulate("trace", "--cpus", 4, "--by-site", "--json")["name"] == "1 site"
    (tmp_path / "shut.toml").write_text(nodes(1, 4) + "[groups.2]\nlimits = { cpus = 0 }\n")
    said = simulate("trace", "--config", "shut.toml")
    assert "1 job never ran: it was kept back by the limit of group 2, which is 0 cores" in said


def test_off_a_terminal_progress_is_told_after_some_seconds_and_ever_less_often(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(simulating, "time", SimpleNamespace(monotonic=count().__next__))
        with simulating._progress("site", 20) as tell:
            for ended in range(1, 21):
                tell(ended)
    assert re.findall(r"site: (\d+) of 20 jobs ended", capsys.readouterr().err) == ["3", "9"]


def test_easy_gives_the_published_result_on_kth_and_the_default_halves_its_slowdown(simulate):
    trace = archived("KTH-SP2-1996.swf.gz")
    easy, default = simulate(trace, "--cpus", 100, "--policy", "easy,default", "--json")
    assert easy["mean_wait_s"] == pytest.approx(114 * 60, rel=0.02)
    assert easy["mean_bounded_slowdown"] == pytest.approx(92.6, rel=0.03)
    assert default["mean_bounded_slowdown"] <= 46 and default["max_wait_s"] <= 1.5 * easy["max_wait_s"]
    assert (default["jobs"], default["preemptions"]) == (28481, 0)
