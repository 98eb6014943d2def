import random

import pytest

from tests.simulation.sites import HOUR, Watched, jobs, nodes, played

DAY = 24 * HOUR


def saturating(chance, core_s, widths=(1,), at=0, mean_s=2 * HOUR, **fields):
    found = []
    while core_s > 0:
        found += jobs(at=at, run_s=chance.uniform(0.2, 1.8) * mean_s, cpus=chance.choice(widths), **fields)
        core_s -= found[-1].run_s * found[-1].cpus
    return found


@pytest.mark.parametrize("kind", ["allocations", "weights", "both", "mixed widths"])
def test_ten_saturating_groups_each_get_their_share(kind):
    chance, sizes = random.Random(1), [8, 8, 12, 12, 16, 20, 24, 28, 32, 40]
    stated = {
        "weights": [f"weight = {size}" for size in sizes],
        "both": [f"allocation = {{ cpus = {size - 6} }}" for size in sizes],
    }.get(kind, [f"allocation = {{ cpus = {size} }}" for size in sizes])
    text = nodes(25, 8) + "".join(f"[groups.g{n}]\n{line}\n" for n, line in enumerate(stated))
    widths = (1, 1, 2, 4) if kind == "mixed widths" else (1,)
    work = [
        saturating(chance, size * 9 * DAY, widths, mean_s=(1 + n % 3) * 2 * HOUR, group=f"g{n}", user=f"u{n}")
        for n, size in enumerate(sizes)
    ]
    site = played(text, *work)
    got = [site.core_s(DAY, 8 * DAY, group=f"g{n}") for n in range(10)]
    slack = 0.1 if kind == "mixed widths" else 0.02  # Odd cores go to whoever still has narrow tasks.
    assert [each / sum(got) for each in got] == pytest.approx([size / 200 for size in sizes], rel=slack)


def test_users_share_alike_however_early_or_much_they_submit():
    chance = random.Random(2)
    early = saturating(chance, 400 * DAY, user="early", mean_s=10 * HOUR)
    late = [
        saturating(chance, 80 * DAY, at=3 * DAY, user=name, mean_s=hours * HOUR) for name, hours in (("a", 2), ("b", 8))
    ]
    site = played(nodes(1, 30), early, *late)
    assert min(site.starts(late[0])) < 3 * DAY + 2 * HOUR
    got = [site.core_s(6 * DAY, 9 * DAY, user=name) / (3 * DAY) for name in ("early", "a", "b")]
    assert got == pytest.approx([10] * 3, rel=0.1)


@pytest.mark.parametrize(("pause_s", "first"), [(0, "light"), (30 * DAY, "heavy")])
def test_past_usage_counts_until_it_has_decayed(pause_s, first):
    at = 10 * HOUR + pause_s
    waiting = jobs(at=at + 10, user="heavy") + jobs(at=at + 20, user="light")
    before = jobs(user="light") + jobs(9, user="heavy") + jobs(at=at, user="other")
    assert played(nodes(1, 1), before, waiting).runs(waiting)[0]["job"].user == first


@pytest.mark.parametrize("hog", [{"memory_mib": 4096}, {"gpus": 1}])
def test_the_dominant_resource_is_what_counts(hog):
    """A task of the first group takes an eighth of something, and one of the second a 32nd of the cores."""
    text = nodes(1, 32, memory="32G", gpus=8) + "[groups.a]\n[groups.b]\n"
    site = played(text, jobs(600, group="a", **hog), jobs(3000, group="b"))
    a, b = (site.core_s(DAY, 3 * DAY, group=name) for name in "ab")
    assert b / a == pytest.approx(4, rel=0.05)


def test_a_priority_orders_only_its_owners_jobs():
    blocker, low, high = jobs(user="x"), jobs(at=1, user="a"), jobs(at=3, user="a", priority=5)
    others = jobs(at=2, user="b"), jobs(3, at=4, user="x", priority=1000)
    site = played(nodes(1, 1), blocker, low, high, *others)
    assert site.starts(high) < site.starts(low)
    assert max(site.starts(others[0]) + site.starts(high)) < min(site.starts(others[1]))


def test_what_is_unused_goes_to_the_nearest_relatives_first():
    groups = {"p.idle": 30, "p.busy": 10, "q": 20, "unused": 40}
    text = nodes(1, 100) + "".join(f"[groups.{name}]\nallocation = {{ cpus = {n} }}\n" for name, n in groups.items())
    site = played(text, jobs(500, group="p.busy"), jobs(500, group="q"))
    assert [site.core_s(0, 4 * HOUR, group=name) / 4 / HOUR for name in ("p.busy", "q")] == pytest.approx(
        [60, 40], abs=1
    )


OWNERS = (
    '[policy]\nreclaim = "2h"\n[groups.owner]\nallocation = { cpus = 48 }\n[groups.other]\nallocation = { cpus = 16 }\n'
)


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("layout", [(8, 8), (1, 64)])
@pytest.mark.parametrize("borrower", ["short", "volunteer", "preempted", "unlimited"])
def test_a_group_that_returns_has_its_allocation_back_in_time(borrower, layout, width):
    """Borrowers have taught the scheduler that they take minutes, and then run to their limit."""
    chance = random.Random(3)
    fields = {"short": {"time_s": 2 * HOUR}, "volunteer": {"preemptible": True}}.get(borrower, {})
    text = nodes(*layout) + OWNERS + '[preemption]\nmin_run = "90m"\ngrace = "10m"\n'
    text += 'by = ["allocation"]\n' * (borrower == "preempted")
    lent = [
        job
        for n in range(900)
        for job in jobs(at=n * 20, run_s=chance.choice([60, 60, 9 * HOUR]), group="other", **fields)
    ]
    back = jobs(48 // width, at=3 * HOUR, run_s=DAY, cpus=width, group="owner")
    site = played(text, lent, back)
    assert max(site.starts(back)) <= 5 * HOUR
    most = 16 if borrower == "unlimited" else 64
    assert site.core_s(3 * HOUR - 600, 3 * HOUR, group="other") / 600 == pytest.approx(most, rel=0.02)
    assert bool(site.evicted()) == (borrower in ("volunteer", "preempted"))


@pytest.mark.parametrize(
    ("table", "fields"),
    [
        ("[groups.g]\nlimits = { cpus = 6 }", {"cpus": 2}),
        ("[groups.g]\nlimits = { tasks = 3 }", {}),
        ('[users."*"]\nlimits = { memory = "3G" }', {"memory_mib": 1024}),
        ('[users."*"]\nlimits = { tasks = 1 }\n[users.u]\nlimits = { tasks = 3 }', {}),
        ("[queues.q]\nlimits = { gpus = 3 }", {"gpus": 1}),
    ],
)
@pytest.mark.parametrize("mode", [None, "forward", "pilot"])
def test_a_limit_holds_in_every_kind_of_pool_and_delays_nobody_else(table, fields, mode):
    text = nodes(4, 8, memory="64G", gpus=4)
    text = text.replace('"agents"', f'"slurm"\nmode = "{mode}"\npilot_time = "9h"') if mode else text
    limited, free = jobs(9, user="u", group="g", queue="q", time_s=HOUR, **fields), jobs(at=100, user="v", time_s=HOUR)
    site = played(f"{text}{table}\n", limited, free)
    assert [start // HOUR for start in site.starts(limited)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert site.starts(free)[0] < 200


def test_narrow_tasks_do_not_use_up_a_limit_that_a_wide_one_waits_under():
    narrow = [job for n in range(200) for job in jobs(at=n * 60, run_s=1000 + n, user="a", group="g")]
    wide = jobs(at=2000, cpus=8, run_s=30, user="b", group="g")
    assert played(nodes(4, 8) + "[groups.g]\nlimits = { cpus = 8 }\n", narrow, wide).starts(wide)[0] < 3200


def test_a_job_that_no_limit_could_let_run_is_counted_and_left_out():
    site = Watched(
        nodes(1, 8) + '[users."*"]\nlimits = { cpus = 2, time = "1h" }\n', jobs(cpus=4), jobs(cpus=1, run_s=DAY)
    )
    assert site.run().never_ran == {"asked for more than a limit allows": 1}
    assert [each["end"] for each in site.log] == [HOUR]


def test_the_sites_order_comes_before_age():
    early, late = jobs(at=1, user="a"), jobs(at=2, user="b", gpus=1)
    site = played(nodes(1, 1, gpus=1) + '[policy]\norder = "RequestGpus"\n', jobs(), early, late)
    assert site.starts(late) < site.starts(early)


def test_the_sites_rank_chooses_the_node():
    text = nodes(3, 4) + "[policy]\nrank = 'TARGET.Machine == \"farm-1\"'\n"
    assert {each["node"] for each in played(text, jobs(4)).log} == {"farm-1"}


@pytest.mark.parametrize("is_predictable", [True, False])
def test_at_a_site_of_short_jobs_full_width_ones_do_not_starve_and_idle_no_cores(is_predictable):
    chance, work, at = random.Random(9), [], 0
    for _ in range(600):
        user, cpus = chance.randint(1, 20), chance.choice([1, 1, 1, 2, 4, 8, 32, 64])
        run_s = 30 * user * chance.uniform(0.9, 1.1) if is_predictable else chance.uniform(10, 600)
        work += jobs(at=(at := at + chance.expovariate(1 / 85)), run_s=run_s, cpus=cpus, time_s=900, user=str(user))
    easy, default = (played(f'{nodes(1, 64)}[policy]\nrules = "{each}"\n', work).result for each in ("easy", "default"))
    slowdown, use = (0.75, 0.98) if is_predictable else (1.25, 0.96)  # With nothing to learn, reordering costs.
    assert default.mean_bounded_slowdown < slowdown * easy.mean_bounded_slowdown
    assert default.max_wait_s < 2 * easy.max_wait_s and default.utilisation > use * easy.utilisation
