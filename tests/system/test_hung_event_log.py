"""A mount that hangs under one job's event log."""

from tests import disks
from tests.testbed import wait_until


def submit_with_log(anyq, log):
    anyq.write("job.sub", f"executable = /bin/true\nlog = {log}\nqueue\n")
    return anyq.submit("--hold", "job.sub")


def codes(path):
    return [line[:3] for line in path.read_text().splitlines() if line[:3].isdigit()]


def test_it_delays_no_other_log_and_no_stop_and_loses_no_event(anyq):
    with disks.hanging_mount() as mount:
        stuck = submit_with_log(anyq, mount.path / "log")
        mount.hang()
        anyq("release", stuck)
        wait_until(mount.waiting)

        other = submit_with_log(anyq, anyq.work / "log")
        anyq("release", other)
        wait_until(lambda: (anyq.work / "log").exists() and "005" in codes(anyq.work / "log"))
        anyq("server", "stop")

        anyq("server", "start")
        mount.release()
        wait_until(lambda: "005" in codes(mount.backing / "log"))
        assert codes(mount.backing / "log") == codes(anyq.work / "log") == ["000", "013", "001", "005"]
