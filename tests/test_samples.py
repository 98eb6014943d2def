"""Use over time."""

from anyq.server.samples import STEPS, Samples

NOON = 1_800_000_000.0  # A whole number of every step.


def points(samples, period, now, name="farm"):
    return samples.over(period, "pools", now)["series"].get(name)


def test_a_step_has_the_mean_of_its_samples_and_a_gap_has_nothing(tmp_path):
    samples = Samples(tmp_path / "samples")
    for after_s, busy in ((0, 2), (5, 4), (60, 9)):
        samples.add({"pools": {"farm": [10, busy]}}, NOON + after_s)
    assert points(samples, "1h", NOON + 60)[-4:] == [None, [10, 3], None, [10, 9]]
    assert points(samples, "24h", NOON + 60)[-2:] == [None, [10, 5]]
    assert [points(samples, "1h", NOON + after_s)[-1] for after_s in (91, 110)] == [[10, 9], None]
    view = samples.over("1h", "pools", NOON + 60)
    assert view["begins_at"] + 119 * view["step_s"] == NOON + 60


def test_old_steps_go_so_the_file_stops_growing(tmp_path):
    samples, sizes = Samples(path := tmp_path / "samples"), []
    for month in range(2):
        for hour in range(720):
            samples.add({"pools": {f"farm{month}": [1, 1]}}, now := NOON + (720 * month + hour) * 3600)
        samples.save()
        sizes.append(path.stat().st_size)
    assert sizes[0] == sizes[1]
    assert all(points(samples, period, now, "farm0") is None for period in STEPS)


def test_they_outlast_a_restart_and_a_torn_file_costs_only_them(tmp_path):
    samples = Samples(path := tmp_path / "samples")
    samples.add({"pools": {"farm": [10, 1]}}, NOON)
    samples.save()
    assert points(Samples(path), "7d", NOON)[-1] == [10, 1]
    path.write_bytes(path.read_bytes()[:-3])
    assert points(Samples(path), "7d", NOON) is None
