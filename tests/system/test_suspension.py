"""Time for which a pool suspends a task does not count against its limit."""

from tests.system.user import GATED, batch_pool
from tests.testbed import wait_until


def test_a_task_outlasts_a_suspension_in_grid_engine_that_is_longer_than_its_time(make_user, gridengine):
    anyq = make_user(batch_pool("gridengine"), gridengine)
    job = anyq.sh(GATED, "--time", "15s")
    wait_until(lambda: anyq.lines("starts"))
    gridengine.run("qmod", "-sj", "*")
    # A later job with the same limit shows when that time has passed.
    timer = ("qsub", "-sync", "y", "-l", "h_rt=16", "-j", "y", "-o", "/dev/null", "-wd", "/", "-b", "y", "sleep", "100")
    gridengine.run(*timer, check=False)
    gridengine.run("qmod", "-usj", "*", check=False)
    (anyq.work / "go").touch()
    assert anyq.finish(job)["state"] == "done"
    assert len(anyq.lines("starts")) == 1
