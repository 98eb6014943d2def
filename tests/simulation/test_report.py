"""The HTML report, read as a browser's parser would read it."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import Element, TreeBuilder

import pytest
from msgspec.structs import asdict, replace

from anyq.simulation.report import render
from anyq.simulation.report.axes import cores_axis, time_axis, wait_axis
from anyq.simulation.results import GroupResult, Result, Timeline, Waits
from anyq.simulation.workload import PastJob, Workload

HOUR, DAY = 3600, 86400
MARCH_2024 = 1709251200
WORKLOAD = Workload(format="swf", jobs=[PastJob(submitted_at=0, run_s=1), PastJob(submitted_at=9 * DAY, run_s=1)])
WAITS = Waits(jobs=2, mean_wait_s=90, median_wait_s=60, p95_wait_s=HOUR, max_wait_s=DAY)


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "br"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def report(*results: Result, trace="trace.swf", workload=WORKLOAD) -> Element:
    page = Page()
    page.feed(render(trace, workload, list(results)))
    return page.tree.close()


def made_up(name="default", cores=None, steps=10, **changes) -> Result:
    """Each group uses a steady number of cores, for a day a step."""
    cores = {"atlas": 60, "cms": 20} if cores is None else cores
    result = Result(
        name=name,
        jobs=2,
        mean_wait_s=90,
        max_wait_s=DAY,
        mean_bounded_slowdown=2,
        utilisation=0.8,
        cpus=100,
        never_ran={},
        never_finished={},
        preemptions=0,
        suspensions=0,
        preempted_core_hours=0,
        drained_core_hours=0,
        failed_core_hours=0,
        idle_pilot_core_hours=0,
        by_size={"1": WAITS},
        by_group={
            group: GroupResult(**asdict(WAITS), allocation_cpus=50, core_hours=used * 24 * steps)
            for group, used in cores.items()
        },
        timeline=Timeline(
            start_s=0,
            step_s=DAY,
            used={group: [used] * steps for group, used in cores.items()},
            drained=[5] * steps,
            preempted=[0] * steps,
        ),
    )
    return replace(result, **changes)


def text(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())


def rows(page: Element, table: str) -> dict[str, list[str]]:
    """Cells by the first of their row, with a star after those that are marked."""
    cells = [
        [text(cell) + "*" * len(cell.findall("mark")) for cell in row]
        for row in page.findall(f".//table[@id='{table}']/tbody/tr")
    ]
    return {first: rest for first, *rest in cells}


def plots(page: Element, subject: str) -> list[Element]:
    return [svg for svg in page.iter("svg") if svg.get("aria-label", "").startswith(subject)]


def areas(plot: Element, attribute: str) -> dict[str, str]:
    return {text(path): path.get(attribute) for path in plot.iter("path")}


def test_the_heading_describes_the_trace():
    workload = replace(WORKLOAD, epoch=MARCH_2024, left_out={"never ran": 1200})
    heading = text(report(made_up(), workload=workload).find(".//header"))
    for fact in ("trace.swf", "2 jobs in swf", "over 9d, 1 Mar 2024 to 10 Mar 2024", "1,200 records: never ran"):
        assert fact in heading


def test_the_page_runs_and_loads_nothing():
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", render("t", WORKLOAD, [made_up(), made_up()]))


@pytest.mark.parametrize("markup", ["</title><b>bold</b>", '" class="x', "' &amp; {{ 7 * 7 }} <!--"])
def test_names_stay_text(markup):
    def named(name):
        result = made_up(f"config {name}", {f"group {name}": 10}, never_ran={f"reason {name}": 1})
        return report(result, result, trace=f"trace {name}", workload=replace(WORKLOAD, left_out={f"record {name}": 1}))

    def structure(page):
        return [(element.tag, element.keys()) for element in page.iter()]

    page = named(markup)
    assert structure(page) == structure(named("plain"))
    for kind in ("config", "group", "reason", "trace", "record"):
        assert f"{kind} {markup}" in text(page)


def test_a_file_name_that_is_not_utf8_can_be_written():
    assert b"caf?.swf" in render("caf\udce9.swf", WORKLOAD, [made_up()]).encode()


def test_the_best_of_each_row_is_marked_where_results_differ():
    busier = made_up(mean_wait_s=600, max_wait_s=DAY + 0.1, utilisation=0.9, never_ran={"too wide": 3})
    table = rows(report(made_up(), made_up(), busier), "comparison")
    assert table["Mean wait"] == ["1m 30s*", "1m 30s*", "10m"]
    assert table["Longest wait"] == ["1d", "1d", "1d"]
    assert table["Utilisation"] == ["80.0%", "80.0%", "90.0%*"]
    assert table["Jobs that never ran"] == ["0*", "0*", "3"]
    assert table["too wide"] == ["0", "0", "3"]


def test_one_result_has_no_best():
    assert report(made_up()).find(".//mark") is None


def test_running_nothing_does_not_win():
    idle = made_up(cores={}, steps=0, jobs=0, mean_wait_s=0, by_size={})
    page = report(idle, made_up(), made_up(mean_wait_s=600))
    assert rows(page, "comparison")["Mean wait"] == ["–", "1m 30s*", "10m"]
    assert "did not finish the same jobs" in text(page)


@pytest.mark.parametrize("steps", [0, 200])
@pytest.mark.parametrize("cores", [{}, {"": 0}])
def test_a_simulation_in_which_nothing_ran(steps, cores):
    zeros = [0.0] * steps
    timeline = Timeline(start_s=0, step_s=0, used=dict.fromkeys(cores, zeros), drained=zeros, preempted=zeros)
    page = report(made_up(cores=cores, jobs=0, cpus=0, by_size={}, timeline=timeline))
    assert "No job ran" in text(page)
    assert "Nothing was lost" in text(page)
    assert page.find(".//path") is None


def test_areas_are_stacked_up_to_the_capacity_line():
    [plot] = plots(report(made_up(cores={"cms": 47, "atlas": 53})), "Cores in use")
    assert list(areas(plot, "d").items()) == [("cms", "M0 100V5.66H100V100Z"), ("atlas", "M0 100V50H100V100Z")]
    assert plot.find("line[@class='capacity']").get("y1") == "5.66%"


def test_results_share_colours_and_axes():
    shorter = made_up(cores={"lhcb": 9, "cms": 30, "atlas": 5}, steps=5, cpus=50)
    first, second = plots(report(made_up(), shorter), "Cores in use")
    assert areas(first, "class").items() < areas(second, "class").items()
    assert [(text(tick), tick.attrib) for tick in first.iter("text")] == [
        (text(tick), tick.attrib) for tick in second.iter("text")
    ]
    assert areas(second, "d")["cms"].endswith("H50V100Z")


def test_small_groups_are_merged_in_plots_but_not_in_the_table():
    page = report(made_up(cores={f"g{n}": n for n in range(1, 51)}))
    [plot] = plots(page, "Cores in use")
    assert list(areas(plot, "class")) == ["38 others", *(f"g{n}" for n in range(39, 51))]
    assert len(rows(page, "groups")) == 50


@pytest.mark.parametrize("count", [2, 10, 13])
def test_a_dozen_groups_and_one_more_have_their_own_names_and_colours_however_small(count):
    cores = {"atlas": 90} | {f"tiny{n}": 0.1 for n in range(1, count)}
    page = report(made_up(cores=cores))
    colours = areas(plots(page, "Cores in use")[0], "class")
    assert set(colours) == set(cores) and len(set(colours.values())) == count
    assert all(f".{each} {{ --colour" in page.find(".//style").text for each in colours.values())


def test_suspensions_and_jobs_that_never_finished_have_rows():
    table = rows(report(made_up(suspensions=4, never_finished={"were lost": 2})), "comparison")
    labels = ("Suspensions", "Jobs that never ran", "Jobs that started but never finished", "were lost")
    assert [table[each] for each in labels] == [["4"], ["0"], ["2"], ["2"]]


def test_without_groups_there_is_no_table_of_them():
    page = report(made_up(cores={"": 80}))
    assert not rows(page, "groups")
    assert "all jobs" in text(page)


def test_a_groups_figures():
    table = rows(report(made_up(cores={"atlas": 60, "": 1})), "groups")
    assert list(table) == ["atlas", "no group"]
    assert table["atlas"] == ["50", "60.0", "14,400", "2", "1m", "1m 30s", "1h", "1d"]


def test_sizes_are_lined_up_across_results():
    page = report(made_up(by_size={"1": WAITS, "17-32": WAITS}), made_up(by_size={"3-4": WAITS}))
    assert list(rows(page, "sizes").items()) == [
        ("1", ["1m / 1h", "–"]),
        ("3–4", ["–", "1m / 1h"]),
        ("17–32", ["1m / 1h", "–"]),
    ]
    [plot] = plots(page, "Waits")
    minute = next(tick for tick in plot.iter("text") if tick.text == "1m")
    assert [dot.get("cx") for dot in plot.iter("circle")] == [minute.get("x")] * 3


@pytest.mark.parametrize(
    ("span_s", "epoch", "title", "labels"),
    [
        (30 * DAY, None, "days since", "0,5,10,15,20,25,30"),
        (5 * HOUR, None, "hours since", "0,1,2,3,4,5"),
        (30 * DAY, 1e18, "days since", "0,5,10,15,20,25,30"),
        (DAY, MARCH_2024 + HOUR, "1 Mar 2024 to 2 Mar 2024, UTC", "03:00,06:00,09:00,12:00,15:00,18:00,21:00,2 Mar"),
        (5 * DAY, MARCH_2024 + HOUR, "1 Mar 2024", "2 Mar,3 Mar,4 Mar,5 Mar,6 Mar"),
        (600 * DAY, MARCH_2024, "1 Mar 2024", "Apr 2024,Jul 2024,Oct 2024,Jan 2025,Apr 2025,Jul 2025,Oct 2025"),
    ],
)
def test_time_ticks_are_round(span_s, epoch, title, labels):
    axis = time_axis(0, span_s, epoch)
    assert axis.title.startswith(title)
    assert ",".join(axis.ticks.values()) == labels


def test_core_ticks_are_round():
    assert list(cores_axis(4096).ticks.values()) == ["0", "1,000", "2,000", "3,000", "4,000"]
    assert list(cores_axis(163840).ticks.values()) == ["0", "50k", "100k", "150k"]


def test_the_wait_axis_holds_no_wait_and_days():
    axis = wait_axis(3 * DAY)
    assert list(axis.ticks.values()) == ["≤1s", "10s", "1m", "10m", "1h", "6h", "1d"]
    assert 0 == axis.percent(0) < axis.percent(10) < axis.percent(3 * DAY) < 100
