"""Who may call what on a shared server."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest

import anyq.server
from anyq.server.recipes import FIRST_ALIAS
from tests.system.service import ANA, BO, FARM, SERVER
from tests.system.user import GATED, LOCAL, batch_pool
from tests.testbed import wait_until

SOURCE = "".join(path.read_text() for path in Path(anyq.server.__file__).parent.rglob("*.py"))
ROUTES = {
    f"{method.upper()} {re.sub(r':[a-z]+', '', path)}" for method, path in re.findall(r'@(\w+)\(\s*"(/[^"]*)"', SOURCE)
}
FOR_EVERYONE = {
    "POST /jobs",
    "POST /job-batches",
    "POST /plans",
    "POST /leases",
    "POST /tokens",
    "DELETE /tokens/{token}",
    "PUT /credentials/{kind}",
    "PUT /switchboards/{name}",
}
FOR_EVERYONE |= {f"GET /{name}" for name in ("pools", "nodes", "shares", "usage", "guarantees", "drains", "server")}
FOR_EVERYONE |= {
    "GET /metrics",
    "GET /peers",
    "GET /openapi.json",
    "GET /",
    "GET /static/{name}",
    "GET /imitated/nodes",
    "GET /imitated/pools",
}
FOR_EVERYONE |= {f"GET /page/{name}" for name in ("files", "pools", "classes", "groups", "load", "drains", "clearings")}
FOR_EVERYONE |= {
    f"GET /{name}"
    for name in (
        "jobs",
        "job-lines",
        "leases",
        "history",
        "tokens",
        "credentials",
        "events",
        "events/next",
        "page/pilots",
    )
}  # Each sees their own.
FOR_EVERYONE |= {f"POST /imitated/{name}" for name in ("jobs", "clusters", "actions")}  # They check each job.
FOR_EVERYONE |= {"POST /job-actions"}  # So does this.
FOR_EVERYONE |= {"GET /availability", "POST /plan-sets", "POST /holds", "GET /holds", "DELETE /holds/{hold}"}
OF_A_LEASE = {route for route in ROUTES if "{lease}" in route}
GROUPS = f'[groups.a]\nusers = ["{ANA}"]\n[groups.a.x]\n[groups.b.y]\nusers = ["@{BO}"]\n'


def calls(routes):
    for route in sorted(routes):
        method, path = route.split()
        for verb in ("cancel", "hold", "release", "retry") if "{verb}" in path else [""]:
            target = path.format(job=1, verb=verb, pool="farm", backup=1, lease=1)
            yield method, target + "?task=0&attempt=1&stream=stdout" * ("/output" in path), {"priority": 1}


def events_after(place, person, of_others):
    items = person.call("GET", f"/events/next?after={place}&of_others={of_others}")[1]["items"]
    return sorted({each["id"] for each in items})


@pytest.fixture
def site(make_service):
    return make_service(FARM + GROUPS).start()


def test_no_route_lets_a_user_at_anothers_job_or_at_the_server(site):
    place = site.bo.call("GET", "/events/next")[1]["next"]
    job = site.ana.submit("--key", "k", "--", "true")
    assert len(ROUTES) > 30 and FOR_EVERYONE < ROUTES
    for call in calls(ROUTES - FOR_EVERYONE - OF_A_LEASE):
        assert site.bo.call(*call)[0] == 403, call
    assert site.bo.json("jobs", "--all-users") == []
    assert site.bo.call("GET", f"/jobs?of_others=true&ids={job}&owner={ANA}")[1]["items"] == []
    assert [len(each.call("POST", "/imitated/clusters", {})[1]["clusters"]) for each in (site.ana, site.bo)] == [1, 0]
    lines = [each.call("GET", "/job-lines?of_others=true")[1]["items"] for each in (site.ana, site.bo)]
    assert list(map(len, lines)) == [1, 0]
    assert site.bo("cancel", job, f"{job}.0", status=1).stderr == "anyq: job 1 is not yours\n" * 2
    assert any(each.get("refused") == ["job 1 is not yours"] * 2 for each in site.audit())
    by_id = {"ids": [[FIRST_ALIAS, None]], "with_counts": False}
    assert [len(each.call("POST", "/imitated/clusters", by_id)[1]["clusters"]) for each in (site.ana, site.bo)] == [
        1,
        0,
    ]
    targets = [{"id": FIRST_ALIAS}]
    assert site.bo.call("POST", "/imitated/jobs", {"targets": targets})[1]["jobs"] == []
    assert site.bo.call("POST", "/imitated/actions", {"verb": "cancel", "targets": targets})[1] == ["forbidden"]
    for person, seen in ((site.bo, []), (site.ana, [job]), (site.root, [job])):
        assert events_after(place, person, of_others=True) == seen
    assert events_after(place, site.root, of_others=False) == []
    for header in (b"Origin: https://elsewhere.test", b"Sec-Fetch-Site: cross-site"):
        assert ask(site.socket, b"GET /jobs HTTP/1.1\r\nHost: anyq\r\n%s\r\n\r\n" % header) == 403
    assert ask(site.socket, b"GET /jobs HTTP/1.1\r\nHost: anyq\r\nOrigin: https://anyq\r\n\r\n") == 200
    assert "job 1 is not yours" in site.bo("submit", "--after", job, "--", "true", status=1).stderr
    assert site.bo.submit("--key", "k", "--", "true") != job
    view = site.ana.json("show", job)
    assert (view["owner"], view["state"], view["priority"]) == (ANA, "queued", 0)
    refusals = [each for each in site.audit() if each["status"] == 403 and each["user"]]
    assert {each["user"] for each in refusals} == {BO} and len(refusals) > len(ROUTES - FOR_EVERYONE - OF_A_LEASE)


@pytest.mark.parametrize("role", ["manager", "administrator"])
def test_an_overseer_can_stop_a_job_but_neither_read_its_output_nor_change_what_it_runs(make_service, role):
    groups = GROUPS.replace(
        "[groups.a.x]", f'managers = ["{BO}"]\n[groups.a.x]' if role == "manager" else "[groups.a.x]"
    )
    site = make_service(
        FARM + groups + '[groups.c]\nusers = ["*"]\n', settings=f'administrators = ["{BO}"]' * (role != "manager")
    ).start()
    place = site.bo.call("GET", "/events/next")[1]["next"]
    inside, outside = (
        site.ana.submit("--group", group, "--", "true", env={"SECRET": "s3cret"}) for group in ("a.x", "c")
    )
    overseen = [inside] if role == "manager" else [inside, outside]
    assert [job["id"] for job in site.bo.json("jobs", "--all-users")] == overseen
    assert events_after(place, site.bo, of_others=True) == overseen
    site.bo("edit", inside, "--priority", 5, "--cpus", 2)
    assert "s3cret" not in json.dumps(view := site.bo.json("show", inside))
    assert (view["owner"], view["group"], view["priority"]) == (ANA, "a.x", 5)
    assert "only its owner may edit the container" in site.bo("edit", inside, "--container", "x", status=1).stderr
    assert "only its owner" in site.bo("logs", inside, status=1).stderr
    for route in ("output", "output/size"):
        assert site.bo.call("GET", f"/jobs/{inside}/{route}?task=0&attempt=1&stream=stdout")[0] == 403
    site.bo("hold", inside)
    assert f"{BO} has held" in site.ana("release", inside, status=1).stderr
    site.bo("release", inside)
    site.bo("cancel", inside)
    assert f"cancelled: {BO} asked" in site.ana("why", inside).stdout
    site.bo("cancel", outside, status=int(role == "manager"))
    site.bo("server", "reload", status=int(role == "manager"))
    done = [
        (each["user"], each["request"].partition("?")[0], each.get("job"))
        for each in site.audit()
        if each["status"] < 400
    ]
    assert (ANA, "POST /jobs", inside) in done and (BO, f"POST /jobs/{inside}/actions/cancel", None) in done


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--group", "b"], f"{ANA} is not in group b"),
        (["--account", "GROUP_B"], "is that of group b"),
        *(
            (["--set", f'{name}="{BO}"'], "cannot be set")
            for name in ("Owner", "AcctGroup", "anyqorganisation", "x509UserProxyVOName", "MY", "target")
        ),
    ],
)
def test_nobody_can_charge_or_pose_as_another(site, options, words):
    job = site.ana.submit("--", "true")
    for command in (["submit", *options, "--", "true"], ["plan", *options, "--", "true"], ["edit", job, *options]):
        assert words in site.ana(*command, status=None).stderr
    assert [each["id"] for each in site.ana.json("jobs")] == [job]
    assert site.bo.json("plan", "--", "true")["group"] == "b.y"  # By his Unix group.


def test_no_native_option_or_retry_charges_a_group_that_the_user_is_not_in(site):
    spec = {"format": "command", "name": "x", "parts": [{"count": 1, "command": {"argv": ["true"], "cwd": "/"}}]}
    for kind, line in (
        ("slurm", "--qos=x --acco b"),
        ("slurm", "-HAb"),
        ("htcondor", "Accounting_Group = b"),
        ("pbs", "-A b"),
    ):
        assert site.ana.call("POST", "/jobs", spec | {"native": {kind: [line]}})[0] == 403
    assert site.ana.call("POST", "/jobs", spec | {"native": {"slurm": ["--acctg-freq=1"]}})[0] == 200
    site.ana("cancel", 1)
    site.configure(FARM + GROUPS.replace(ANA, "nobody"))
    site.root("server", "reload")
    assert "is not in group a" in site.ana("retry", 1, status=2).stderr


def test_only_the_listed_users_own_jobs_and_a_token_for_edits_cannot_change_what_runs(make_service):
    site = make_service(settings=f'users = ["{ANA}"]').start()
    assert "cannot own jobs here" in site.bo("submit", "--", "true", status=1).stderr
    job, token = site.ana.submit("--", "true"), site.ana("token", "create", "--scope", "modify").stdout.strip()
    site.ana("edit", job, "--priority", 1, env={"ANYQ_TOKEN": token})
    assert "'create'" in site.ana("edit", job, "--container", "x", env={"ANYQ_TOKEN": token}, status=1).stderr


def test_no_secret_is_given_out_unrecorded(site):
    log = site.server.home / "state/audit.log"
    log.touch()
    shutil.chown(log, SERVER)
    log.chmod(0o400)
    assert "audit log cannot be written" in site.root("token", "agent.pyz", status=1).stderr
    log.chmod(0o600)
    site.root("token", "agent.pyz")
    assert site.audit()[-1]["lines_lost_before"] == 1


def test_a_user_cannot_hold_much_of_the_servers_memory(site):
    large = b"POST /plans HTTP/1.1\r\nContent-Length: 130000000\r\n\r\n"
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(str(site.socket))
        stalled.sendall(large)
        site.root("jobs")
        assert ask(site.socket, large) == 429


def test_leases_and_history_are_their_owners(make_service, slurm):
    site = make_service(batch_pool("slurm"), slurm).start()
    place = site.bo.call("GET", "/events/next")[1]["next"]
    lease = int(site.ana("lease", "create", "--cpus", 2, "--time", "5m").stdout)
    assert [events_after(place, each, of_others=True) for each in (site.ana, site.bo)] == [[lease], []]
    assert {site.bo.call(*call)[0] for call in calls(OF_A_LEASE)} == {403}
    assert site.ana("run", "--lease", lease, "--", "id", "-un").stdout == f"{ANA}\n"
    assert (site.bo.json("lease", "list"), site.bo.call("GET", "/history")[1]["tasks"]) == ([], [])
    assert len(site.ana.call("GET", "/history")[1]["tasks"]) == 1
    for command in (["lease", "release", lease], ["submit", "--lease", lease, "--", "true"]):
        assert f"lease {lease} is not yours" in site.bo(*command, status=1).stderr
    site.root("lease", "release", lease)


def test_nothing_runs_as_root_or_as_the_server(site, make_user):
    for person in (site.root, site.server):
        assert "cannot own jobs here" in person("submit", "--", "true", status=1).stderr
    assert "does not run as root" in make_user("[server]\nshared = true\n" + LOCAL)("jobs", status=2).stderr
    site.server("server", "stop")
    site.server.configure(LOCAL)
    assert "has many users' jobs" in site.server("server", "start", status=2).stderr


def test_a_personal_server_refuses_everyone_else_even_if_they_reach_its_socket(site):
    site.ana.configure(LOCAL)
    del site.ana.env["ANYQ_SERVER"]
    site.ana("run", "--", "true")
    (state := site.ana.home / "state").chmod(0o755), (state / "server.sock").chmod(0o777)
    for person in (site.bo, site.root):
        person.env["ANYQ_SERVER"] = str(state / "server.sock")
        assert "personal server" in person("jobs", status=1).stderr
    assert {site.root.call(*call)[0] for call in calls(ROUTES - FOR_EVERYONE)} == {403}


def test_a_reload_stops_no_work_and_check_runs_as_the_administrator(make_service):
    site = make_service(settings=f'administrators = ["{ANA}"]').start()
    site.add_agent()
    site.bo.until_running(job := site.bo.sh(GATED))
    site.configure(FARM + GROUPS)
    os.kill(site.server.server()["pid"], signal.SIGHUP)
    wait_until(lambda: site.ana.json("plan", "--", "true")["group"] == "a")
    assert "ran on" in site.ana("check").stdout and "it answers" in site.root("check").stdout
    site.bo.write("go", "")
    assert len(site.bo.finish(job)["attempts"]) == 1


def ask(path, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        with contextlib.suppress(BrokenPipeError):
            connection.sendall(request)
        return int(connection.makefile("rb").readline().split()[1])


def test_past_a_limit_a_request_is_refused_and_others_are_still_served(make_service):
    site = make_service(settings="requests_per_second = 5").start()
    assert ask(site.socket, b"POST /jobs HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n") == 413
    assert ask(site.socket, b"GET /jobs HTTP/1.1\r\nX: " + b"x" * 2**20) == 400
    assert "10,000,000" in site.ana("submit", "--array", "1-99999999", "--", "true", status=2).stderr
    statuses = [ask(site.socket, b"GET /drains HTTP/1.1\r\n\r\n") for _ in range(400)]
    assert statuses[:40] == [200] * 40 and 429 in statuses
    assert site.ana.call("GET", "/drains") == (200, [])
    site.root("jobs")  # The command waits its turn.
