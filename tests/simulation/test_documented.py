"""The recipes and the plug-in, as the manual has them."""

import re
import tomllib
from pathlib import Path

import pytest

from anyq.errors import InputError
from tests.simulation.sites import HOUR, Watched, jobs, nodes, played, site

ROOT = Path(__file__).parents[2]


def toml_of(page):
    return re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


GRID, FILLED, BENCHMARKING = toml_of("recipes.md")


def test_the_grid_site_lends_takes_back_in_time_and_drains_no_cloud_node():
    borrowers = [job for n in range(3000) for job in jobs(run_s=HOUR + 5 * n, time_s=6 * HOUR, user="lhcbprd")]
    back = jobs(15, at=HOUR / 2, run_s=24 * HOUR, cpus=8, user="cmsprd")
    run = played(GRID, borrowers, back)
    assert run.core_s(0, HOUR / 2) == 480 * HOUR / 2
    assert max(run.starts(back)) <= 6.5 * HOUR
    assert {each["node"].partition("-")[0] for each in run.runs(back)} == {"farm"}


def test_the_dedicated_pool_is_full_of_nice_jobs_until_its_group_needs_it():
    nice, burst = jobs(320, run_s=9 * HOUR, nice=True, user="a"), jobs(300, at=600, user="shift")
    run = Watched(FILLED, nice, burst, jobs(user="a"))
    assert run.run().never_ran == {"fit no pool": 1}
    assert (set(run.starts(burst)), len(run.evicted(nice))) == ({660}, 300)


def test_a_benchmark_gets_a_node_to_itself_after_the_guaranteed_time():
    benchmark = jobs(at=60, whole_node=True, user="perf")
    run = played(BENCHMARKING, jobs(200, run_s=9 * HOUR, user="a"), benchmark)
    assert (run.starts(benchmark), len(run.evicted())) == ([930], 32)


@pytest.fixture
def express(tmp_path, monkeypatch):
    """Installed as pip would install it."""
    folder = ROOT / "examples" / "plugin"
    ((group, points),) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (info := tmp_path / "anyq_express-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: anyq-express\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(folder)
    return nodes(1, 1) + toml_of("policy.md")[-1]


@pytest.mark.parametrize(("preemptible", "start"), [(False, HOUR), (True, 630)])
def test_the_plug_in_puts_short_jobs_first_and_evicts_volunteers(express, preemptible, start):
    short = jobs(at=600, run_s=60, time_s=900, user="ana")
    others = jobs(3, at=1, run_s=10, user="bo") + jobs(at=2, time_s=HOUR, user="ana")
    assert played(express, jobs(user="x", preemptible=preemptible), others, short).starts(short) == [start]


def test_a_plug_in_that_is_missing_or_does_not_load_is_named(express):
    with pytest.raises(InputError, match="'fast' is not installed; there are default, easy, fifo, express"):
        site(express.replace("express", "fast"))
    with pytest.raises(InputError, match=r"policy\.options: the plug-in express needs the key 'users'"):
        site(express.replace("users", "people"))
    with pytest.raises(InputError, match=r"policy\.options: .* does not start with these options: TypeError"):
        site(express.replace("users", "users = 5, people"))


def test_a_plug_in_that_raises_is_logged_once_and_stops_nothing(express, monkeypatch, caplog):
    monkeypatch.setattr("anyq_express.Express.is_express", lambda *_: 1 / 0)
    assert played(express, jobs(3, time_s=HOUR)).result.jobs == 3
    assert caplog.text.count("Express.delay_s failed") == 1


@pytest.mark.parametrize("text", toml_of("policy.md")[:-1] + toml_of("simulate.md"))
def test_the_manuals_other_examples_run(text):
    assert played(text if "pools" in text else nodes(1, 8) + text, jobs(2, user="ana")).result.jobs == 2
