"""Figures for the web page."""

import statistics
import subprocess

from benchmarks.harness import compare
from benchmarks.listings import GOAL_MS, STORES
from benchmarks.stored import TASKS, filled_server
from tests.browser import Web, chromium, tab

# From a change of address until every part of the view has its data, and has been laid out.
_TIMER = """(view) => new Promise((resolve) => {
  const start = performance.now();
  const observer = new MutationObserver(() => {
    if (document.querySelector("[aria-busy]")) return;
    observer.disconnect();
    document.body.getBoundingClientRect();
    resolve(performance.now() - start);
  });
  const watch = () => observer.observe(document.body, { subtree: true, attributeFilter: ["aria-busy"] });
  addEventListener("hashchange", watch, { once: true });
  location.hash = view;
})"""


def views(jobs):
    of_jobs = ["", "?search=nowhere", "?state=running", f"/{jobs}", f"/{jobs}?state=failed"]
    of_jobs += [f"/{jobs}.{TASKS // jobs - 5}"]
    return [
        "/groups",
        "/pools/lab",
        "/pilots",
        "/leases",
        "/draining",
        *(f"/jobs{each}" for each in of_jobs),
        "/pools",
    ]


def measure(browser, jobs, rounds):
    times = {view: [] for view in views(jobs)}
    with subprocess.Popen(
        ["anyq", "web", "--no-browser"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as web:
        try:
            with tab(browser) as opened:
                opened.goto(Web(web).first_link)
                opened.get_by_role("article").wait_for()
                for view in views(jobs) * rounds:
                    times[view].append(opened.evaluate(_TIMER, view))
                    if trouble := opened.locator("#trouble").text_content():
                        raise RuntimeError(f"{view}: {trouble}")
        finally:
            web.terminate()
    return {view: statistics.median(each) for view, each in times.items()}


def page(rounds):
    """milliseconds until Chromium has laid out a view, through `anyq web`, with 1,000,000 tasks stored"""
    for name, (jobs, have_ended) in STORES.items():
        with filled_server(jobs, have_ended), chromium() as browser:
            times = measure(browser, jobs, rounds)
        print(f"  {name}")
        for view, ms in times.items():
            print(f"    {view:40}{ms:10,.1f}")
        compare("slowest view, in ms", max(times.values()), f"under {GOAL_MS}")
