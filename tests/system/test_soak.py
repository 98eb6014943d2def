"""`python -m benchmarks soak` is the same with a million tasks."""

from tests.system import soak

TASKS = 2400


def test_every_task_runs_once_among_random_kills_and_nothing_keeps_growing(make_user):
    found = soak.soak(make_user(soak.config(TASKS)), TASKS)
    assert (found.tasks, found.kills.keys()) == (TASKS, {"server", "agent", "relay"})
    assert not found.still_growing()
