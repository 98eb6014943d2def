"""Waits for a job, with a progress bar if it is an array and standard error is a terminal."""

import sys
import time
from collections.abc import Callable

from anyq.cli import text
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, LONGEST_WAIT_S, Client

REDRAW_S = 0.2
LOOK_AT_HOLDS_S = 2


def wait_for(client: Client, job: int, task: int | None, deadline: float, until_held: bool = False) -> Json:
    """Return the last status: at the end, at the deadline or, if asked, when anyq itself holds all that is left."""

    def poll(every_s: float, show: Callable[[Json], None]) -> Json:
        while True:
            status = client.status(job, task, max(0, min(every_s, deadline - time.monotonic())))
            show(status)
            is_stuck = until_held and status["state"] == "held" and status["note"]
            if status["state"] in FINAL_STATES or is_stuck or time.monotonic() >= deadline:
                return status

    first = client.status(job, task) if sys.stderr.isatty() else None
    if first is None or task is not None or first["tasks"] == 1 or first["state"] in FINAL_STATES:
        return poll(LOOK_AT_HOLDS_S if until_held else LONGEST_WAIT_S, lambda _: None)

    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=30),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[counts]}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False) as bar:
        line = bar.add_task(f"job {job}", total=first["tasks"], counts="")

        def draw(status: Json) -> None:
            ended = sum(status["counts"].get(state, 0) for state in FINAL_STATES)
            bar.update(line, completed=ended, counts=text.tally(status["counts"]), refresh=True)

        return poll(REDRAW_S, draw)
