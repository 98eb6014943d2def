"""What a simulation says of its progress, of suspensions, and of the jobs that do not finish."""

import pytest

from tests.simulation.sites import HOUR, Watched, jobs, nodes, played

GUARANTEED = '[policy]\nreclaim = "1h"\n[groups.a]\nallocation = { cpus = 4 }\n[groups.b]\n'


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("[groups.b]\nlimits = { cpus = 0 }\n", "the limit of group b, which is 0 cores"),
        ('[users."*"]\nlimits = { tasks = 0 }\n', "the limit of each user, which is 0 tasks"),
        ("[users.bo]\nlimits = { tasks = 0 }\n", "the limit of user bo, which is 0 tasks"),
        (GUARANTEED, "could not borrow capacity that other groups must have back within 1h"),
    ],
)
def test_what_kept_jobs_from_running_is_named(policy, words):
    result = Watched(nodes(1, 4) + policy, jobs(2, user="bo", group="b")).run()
    [(cause, count)] = result.never_ran.items()
    assert words in cause
    assert (count, result.never_finished) == (2, {})


def test_a_job_that_is_lost_again_and_again_did_run():
    result = Watched(nodes(1, 4, node_fails_every="1h"), jobs(run_s=100 * HOUR)).run()
    assert (result.never_ran, result.never_finished) == ({}, {"were lost to failures 20 times, and then held": 1})


def test_suspensions_are_counted_apart_from_evictions():
    text = nodes(1, 4) + GUARANTEED + '[preemption]\nby = ["allocation"]\naction = "suspend"\n'
    result = played(text, jobs(4, run_s=9 * HOUR, group="b"), jobs(3, at=60, group="a")).result
    assert (result.suspensions, result.preemptions) == (3, 0)


def test_progress_through_a_backlog_counts_the_jobs_that_have_ended():
    simulation, told = Watched(nodes(1, 1), jobs(200)), []
    simulation.run(lambda ended: told.append((ended, sum(each["end"] is not None for each in simulation.log))))
    assert len(told) > 3 and all(ended == really for ended, really in told)
