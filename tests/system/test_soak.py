"""`python -m benchmarks soak` is the same with a million tasks."""

from tests.system import soak


def test_every_task_runs_once_among_random_kills_and_nothing_keeps_growing(make_user):
    anyq = make_user(soak.CONFIG)
    kills, peaks = soak.soak(anyq, 2400)
    assert kills.keys() == {"server", "agent", "relay"}
    assert not soak.still_growing(peaks)
    assert "Traceback" not in anyq.log()
