"""What a shared server refuses without being told to."""

import json

from tests.system.conftest import native_queue
from tests.system.service import ANA, BO, FARM
from tests.system.test_leases import QUICK, ec2, lease, moto  # noqa: F401
from tests.system.user import GATED, batch_pool
from tests.testbed import wait_until


def admit(site, *users, rest=FARM):
    site.configure(f"users = {json.dumps(users)}\n{rest}")
    site.root("server", "reload")


def test_a_removed_user_starts_nothing_and_has_no_tokens_until_admitted_again(make_service):
    site = make_service().start()
    ana, token = site.ana, {"ANYQ_TOKEN": site.ana("token", "create").stdout.strip()}
    job, partly_held = ana.sh("true"), ana.sh("true", "--array", "1-2")
    ana("hold", f"{partly_held}.1")
    admit(site, BO)
    site.add_agent()
    site.bo.finish(site.bo.sh("true"))
    assert (ana.json("show", job)["state"], ana.json("show", partly_held)["counts"]) == ("held", {"held": 2})
    assert f"{ANA} cannot own jobs here" in ana("why", job).stdout
    for person in (ana, site.root):
        assert f"{ANA} cannot own jobs here" in person("release", job, status=1).stderr
    assert "is not among this server's users" in ana("jobs", env=token, status=1).stderr

    admit(site, ANA, BO)
    ana.finish(job)
    assert ana.json("show", partly_held, env=token)["counts"] == {"held": 2}


def test_admitting_a_user_again_does_not_undo_the_hold_of_a_restore(make_service):
    site = make_service().start()
    job = site.ana.sh("true")
    admit(site, BO)
    site.server("server", "backup", "backup")
    admit(site, ANA, BO)
    site.server("server", "stop")
    site.server("server", "restore", "backup")
    site.start()
    view = site.ana.json("show", job)
    assert view["state"] == "held"
    assert "restored from a backup" in view["note"]


def test_a_user_who_has_left_a_group_while_the_server_was_stopped_is_not_charged_to_it(make_service):
    site = make_service(f'{FARM}[groups.a]\nusers = ["{ANA}"]\n').start()
    site.add_agent()
    job = site.ana.sh(GATED, "--array", "1-2%1")
    site.ana.until_running(job)
    site.server("server", "stop")
    site.configure(f'{FARM}[groups.a]\nusers = ["{BO}"]\n[groups.b]\nusers = ["*"]\n')
    site.ana.write("go", "")
    site.start()
    site.ana.until(job, lambda view: view["counts"] == {"done": 1, "held": 1})
    assert f"{ANA} is not in group a" in site.ana("why", job).stdout
    site.ana("edit", job, "--group", "b")
    site.ana("release", job)
    site.ana.finish(job)


def test_a_removed_user_renews_no_vm_and_gets_none_that_was_waiting(make_service, ec2):  # noqa: F811
    pools = ec2.toml(**QUICK) + '[users."*"]\nlimits = { tasks = 1 }\n'
    site = make_service(pools)
    site.server.env |= ec2.env
    ana = site.start().ana
    for _ in range(2):
        ana.call("POST", "/leases", {})
    lease(ana, 1, state="running")
    admit(site, BO, rest=pools)
    assert f"{ANA} cannot own jobs here" in ana("lease", "renew", 1, status=1).stderr
    site.root("lease", "release", 1)
    lease(ana, 1, state="released")
    assert f"{ANA} cannot own jobs here" in lease(ana, 2, native_ids=[])["note"]
    admit(site, ANA, rest=pools)
    lease(ana, 2, state="running")


def test_a_removed_users_waiting_lease_leaves_the_batch_pool(make_service, slurm):
    pools = batch_pool("slurm", options=["--begin=now+1hour"])
    site = make_service(pools, slurm).start()
    site.ana.call("POST", "/leases", {"request": {"cpus": 1, "time_s": 600}})
    wait_until(lambda: native_queue(slurm))
    admit(site, BO, rest=pools)
    wait_until(lambda: not native_queue(slurm))
    assert f"{ANA} cannot own jobs here" in lease(site.ana, 1, state="released")["note"]


def test_a_group_without_users_is_nobodys(make_service):
    groups = f'[groups.paid]\n[groups.a]\nusers = ["{ANA}"]\n[groups.a.b]\n'
    ana = make_service(FARM + groups).start().ana
    assert f"{ANA} is not in group paid" in ana("submit", "--group", "paid", "--", "true", status=2).stderr
    assert "that of group paid" in ana("submit", "--account", "paid", "--", "true", status=2).stderr
    assert ana.json("show", ana.sh("true", "--group", "a.b"))["group"] == "a.b"


def test_what_a_user_stores_is_bounded(make_service):
    site = make_service(settings='storage_per_user = "2M"').start()
    ana = site.ana
    ana.write("large", "#!/bin/sh\n" + "# padding\n" * 80_000)
    ana.submit("--key", "first", "large")
    ana("cancel", ana.submit("large"))
    for _ in range(2):
        assert "the limit is 2 MiB (server.storage_per_user)" in ana("submit", "large", status=1).stderr
        assert "this needs 24 MiB more" in ana("submit", "--array", "1-100000", "--", "true", status=1).stderr
        assert ana.submit("--key", "first", "large") == 1
        site.server("server", "stop")
        site.start()
    site.bo.write("large", (ana.work / "large").read_text())
    site.bo.submit("large")


def test_secret_variables_and_edits_count_as_stored(make_service):
    site = make_service(settings='storage_per_user = "1M"').start()

    def submit(number):
        variables = {f"{name}_TOKEN": f"{number}" * 100_000 for name in "ABCD"}
        return site.ana("submit", "--hold", "--", "true", env=variables, status=None)

    assert ["storage_per_user" in submit(number).stderr for number in range(3)] == [False, False, True]

    job = site.bo.sh("true", "--hold")

    def edit(number):
        attributes = {f"Padding{index}": json.dumps(f"{number}" * 19_000) for index in range(20)}
        return site.bo("edit", job, *(f"--set={name}={value}" for name, value in attributes.items()), status=None)

    refusals = ["storage_per_user" in edit(number).stderr for number in range(4)]
    assert not refusals[0]
    assert refusals[-1]


def test_a_job_that_keeps_retrying_is_held_over_the_limit(make_service):
    site = make_service().start()
    site.add_agent()
    ana = site.ana
    ana.write("large", "#!/bin/sh\necho >> starts; sleep 0.1; exit 1\n" + "# padding\n" * 120_000)
    job = ana.submit("--retries", 100_000, "large")
    wait_until(lambda: len(ana.lines("starts")) > 1)
    site.server("server", "stop")
    site.configure(f'storage_per_user = "1M"\n{FARM}')
    site.start()
    assert "server.storage_per_user" in ana.until_state(job, "held")["note"]
    assert "server.storage_per_user" in ana("release", job, status=1).stderr


def test_only_its_owner_gives_a_job_its_secrets_again(make_service):
    site = make_service().start()
    job = site.ana.submit("--hold", "--", "true", env={"A_TOKEN": "s3cret"})
    site.root("release", job)
    site.ana("cancel", job)
    assert "only its owner can give them again" in site.root("retry", job, env={"A_TOKEN": "other"}, status=1).stderr
    site.ana("retry", job, env={"A_TOKEN": "s3cret"})
    assert "s3cret" not in json.dumps(site.audit()) + site.server.log()


def test_a_quarantine_shows_no_path_to_other_users(make_service):
    site = make_service().start()
    ana = site.ana
    for name in ("good", "bad"):
        site.add_agent("--name", name, "--folder", site.root.home / name)
    ana.write("private-bad", "not a folder")
    job = ana.submit("--array", "1-100", "--output", "private-%N/%a", "--", "true")
    ana.finish(job)
    pools = site.bo.json("pools")
    assert f"of job {job}, could not be run" in pools[0]["quarantined"]["bad"]
    assert "private" not in json.dumps(pools)
    assert "private-bad" in json.dumps(ana.json("show", job))
