"""The availability view, plans for sets of jobs, and holds, on a shared server."""

import json

from tests.system.service import ANA, BO, FARM
from tests.system.user import GATED, LOCAL

POLICY = f"""
[policy]
hold_share = 0.5
[users."*"]
limits = {{ cpus = 4 }}
[groups.lab]
users = ["{ANA}", "{BO}"]
limits = {{ cpus = 6 }}
[groups.closed]
users = ["nobody"]
limits = {{ cpus = 1 }}
"""


def test_a_scheduler_looks_plans_holds_and_submits(make_service):
    site = make_service(FARM + POLICY).start()
    site.add_agent("--name", "a")
    site.add_agent("--name", "b", "--folder", site.root.home / "b")
    ana, bo, root, job = site.ana, site.bo, site.root, ("--cpus", 2, "--time", "10m", "--", "sh", "-c", GATED)

    def started(person, *options):
        return [
            each["start_now"] for each in json.loads(person("plan", "--json", *options, *job, status=1).stdout)["jobs"]
        ]

    assert started(ana, "--copies", 4) == [2]
    assert started(root, "--copies", 2, "--for", f"{ANA},{BO}") == [2, 1]
    assert "group lab is using 6 cores" in root("plan", "--copies", 2, "--for", f"{ANA},{BO}", *job, status=1).stdout
    assert "only a manager" in ana("plan", "--for", BO, *job, status=1).stderr
    assert "at most" in ana("plan", "--hold-for", "1h", *job, status=2).stderr
    assert "nothing is held" in ana("plan", "--hold-for", "5m", "--copies", 3, *job, status=1).stderr

    hold = int(ana("plan", "--hold-for", "5m", "--copies", 2, *job).stdout)
    site.server.kill_server()
    site.start()
    assert bo.call("GET", "/holds")[1] == [] and bo.call("DELETE", f"/holds/{hold}")[0] == 403
    assert "not for you" in bo("submit", "--redeem", hold, *job, status=1).stderr
    assert (
        "differs from this one in: memory" in ana("submit", "--redeem", hold, "--memory", "9M", *job, status=2).stderr
    )
    theirs = bo.submit("--array", "1-2", *job)
    bo.until_running(theirs)
    ana.until(ana.submit("--hold", "--", "true"), lambda _: sum(each["up"] for each in ana.json("nodes")) == 2)
    (farm,) = ana.json("plan", "--redeem", hold, *job)["pools"]
    assert (farm["start_in_s"], farm["reason"]) == (0, f"hold {hold} has room for it")
    assert ana.json("plan", *job)["pools"][0]["start_in_s"] != 0
    assert "holds keep 4 cores there" in bo("why", theirs).stdout
    ana.until_running(ana.submit("--redeem", hold, *job))

    view = bo.json("availability")
    kinds = view["pools"][0]["classes"]
    assert [sum(each[name] for each in kinds) for name in ("count", "held_cpus")] == [2, 2]
    assert sum(each["free"]["cpus"] for each in kinds) == 2 and kinds[0]["ad"]["Cpus"] == "4"
    assert sum((each["later"] or [{"certain": each["free"]}])[-1]["certain"]["cpus"] for each in kinds) == 6
    limits = {each["name"]: (each["is_shared"], each["left"]["cpus"]) for each in view["limits"]}
    assert limits == {BO: (False, 2), "lab": (True, 0)}
    assert "1/2" in ana("availability").stdout

    ana("availability", "--release", hold)
    bo.until_running(theirs, 2)
    assert "has expired" in ana("submit", "--redeem", hold, *job, status=1).stderr
    ana.write("go", ""), bo.write("go", "")
    bo.finish(theirs)


def test_a_user_cannot_hoard(make_service):
    site = make_service(FARM + "[policy]\nhold_share = 0.5\n").start()
    site.add_agent()
    spec = {"format": "command", "name": "x", "parts": [{"count": 1, "command": {"argv": ["true"], "cwd": "/"}}]}

    def hold(person, copies, **more):
        return person.call("POST", "/holds", {"jobs": [{"job": spec, "copies": copies}], **more})[1]

    assert "you may hold 2 more" in hold(site.ana, 3)["error"]
    first = hold(site.ana, 2, key="k")
    assert hold(site.ana, 2, key="k") == first and "you may hold 0 more" in hold(site.ana, 1)["error"]
    assert hold(site.bo, 1)["cpus"] == 1


def test_a_personal_server_plans_several_files(make_user):
    user = make_user(LOCAL)
    user.write("wide.sh", "#!/bin/sh\n#SBATCH -c 3\ntrue\n")
    assert "Yes: 2 of 2" in user("plan", "--with", "wide.sh", "--", "true").stdout
    assert "No: 2 of 4" in user("plan", "--copies", 2, "--with", "wide.sh", "--", "true", status=1).stdout
    assert "needs 9 cores" in user("plan", "--copies", 1, "--cpus", 9, "--", "true", status=1).stdout
