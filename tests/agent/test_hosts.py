import stat
from pathlib import Path

from tests.agent.rig import WAITS

HOSTS = [["node", 2], ["other", 1]]
RECORDS = f"env > variables; {WAITS}"


def variables(rig):
    return dict(line.split("=", 1) for line in (rig.folder / "variables").read_text().splitlines())


def test_the_host_file_lasts_as_long_as_the_task(rig, change_hands):
    rig.run(1, RECORDS, hosts=HOSTS, umask=0o022)
    change_hands(1)
    seen = variables(rig)
    path = Path(seen["ANYQ_HOSTFILE"])
    assert path.read_text() == "node\nnode\nother\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert seen["ANYQ_NODELIST"] == "node,other"
    assert "SLURM_NODELIST" not in seen
    rig.release(1)
    rig.end_of(1)
    assert not path.exists()


def test_imitated_lists_name_all_hosts(rig):
    imitated = dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "{node}")
    rig.run(1, RECORDS, hosts=HOSTS, command={"imitated": imitated})
    assert [variables(rig)[name] for name in imitated] == ["node,other", "node,other", "node"]


def test_a_task_that_cannot_start_leaves_no_file(rig):
    rig.assign([1], "", hosts=HOSTS, command={"argv": ["no-such-program"]})
    assert rig.outcome_of(1) == "broken"
    assert not list(rig.folder.rglob("hosts-*"))


def test_the_submitters_own_hosts_do_not_leak(rig):
    rig.run(1, RECORDS, environment={"ANYQ_HOSTFILE": "/gone", "ANYQ_NODELIST": "a,b"})
    assert not {"ANYQ_HOSTFILE", "ANYQ_NODELIST"} & set(variables(rig))
