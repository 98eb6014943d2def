"""Three servers in a fan-in, each in a network namespace. `north` is personal; `south` and the centre are shared."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest

from tests import testbed
from tests.system.networks import HUB, Hub
from tests.system.service import ANA, BO, FARM, SERVER, Service, owner_of
from tests.system.user import User, batch_pool, kill
from tests.testbed import wait_until

CENTRE = f"""{FARM}attributes = {{ Hall = "B" }}
[queues.large]
limits = {{ time = "1h" }}
[peers.north]
rename = {{ root = "{ANA}" }}
[peers.south]
rename = {{ {ANA} = "{BO}" }}
[peers.centre]
users = ["*"]
"""
LARGE = '[routes.large]\nqueues = ["large"]\npools = ["centre"]\n'


def peer_pool(name, invitation, **settings):
    return batch_pool("anyq", name, invitation=str(invitation), command_timeout=10, **settings)


def invite(inviter, peer, path, account):
    inviter("peer", "invite", peer, path)
    shutil.chown(path, account)
    return path


def pool_of(person, name):
    return next(each for each in person.json("pools") if each["name"] == name)


def gated(meeting, name):
    """Notes each start, and waits for leave to end. It is staged, so that it can go anywhere."""
    code = f"echo $ANYQ_TASK_ID >> {meeting}/{name}; echo begun; until [ -e {meeting}/{name}.go ]; do sleep .1; done"
    return ("--fetch", "who", "--", "sh", "-c", f"id -un > who; {code}")


def starts(meeting, name):
    return sorted(path.read_text().split()) if (path := meeting / name).exists() else []


@pytest.fixture
def reconfigured(star):
    """The test may change the shared servers' configurations."""
    sites = {site: (site.server.home / "anyq.toml").read_text() for site in (star.centre, star.south)}
    yield star
    for site, text in sites.items():
        site.server.configure(text)
        site.root("server", "reload")
    wait_until(lambda: all(each["state"] == "up" for each in star.north.json("pools")))


@pytest.fixture(scope="module")
def star(sudo):
    with contextlib.ExitStack() as stack:
        hub = Hub(stack)
        centre, south = Service(stack, ""), Service(stack, "")
        north = User(stack.enter_context(testbed.shared_folder("root")), None)
        stack.callback(north.leave)
        hub.house(centre.server, centre.root, centre.ana, centre.bo)
        hub.spoke("north").house(north)
        hub.spoke("south").house(south.server, south.root, south.ana, south.bo)
        centre.head = centre.head.replace("127.0.0.1", f"{HUB}:7440")
        centre.configure(CENTRE)
        centre.start()
        for name in ("n1", "n2"):
            centre.add_agent("--name", name)
        theirs = invite(centre.root, "north", north.home / "centre.json", "root")
        north.configure(
            peer_pool("centre", theirs)
            + peer_pool("totals", theirs, depth="totals")
            + peer_pool("borrowed", theirs, leased=True)
        )
        north("server", "start")
        theirs = invite(centre.root, "south", south.server.home / "centre.json", SERVER)
        south.configure(peer_pool("centre", theirs, depth="queues") + LARGE)
        south.start()
        meeting = stack.enter_context(testbed.shared_folder("root"))
        meeting.chmod(0o777)
        yield SimpleNamespace(hub=hub, centre=centre, north=north, south=south, meeting=meeting)
        logs = "\n".join(each.log() for each in (centre.server, south.server, north))
        print(logs)
    assert "Traceback" not in logs, logs


def test_each_depth_shows_what_it_should_and_drops_no_requirement(star):
    north = star.north
    totals = next(each for each in north.json("peer")["pools"] if each["name"] == "totals")
    assert [totals[key] for key in ("cpus", "free_cpus", "load", "queued_tasks", "queues")] == [8, 8, 0, 0, []]
    assert star.south.ana.json("peer")["pools"][0]["queues"] == ["large"]
    classes = {(each["pool"], each["class"]): each for each in north.json("nodes")}
    assert classes["centre", "farm/n1"]["attributes"]["Hall"] == '"B"'
    assert classes["totals", "4-cores"]["count"] == 2 and "Hall" not in classes["totals", "4-cores"]["attributes"]

    wanted = ("--fetch", "who", "--", "touch", "who")
    plan = {each["name"]: each for each in north.json("plan", "--requires", 'Hall == "C"', *wanted)["pools"]}
    assert '`Hall == "C"` is not true' in plan["centre"]["reason"] and plan["totals"]["fits"]
    unmet = north.submit("--pool", "totals", "--requires", 'Hall == "C"', *wanted)
    north.until_why(unmet, 'which says: farm: `Hall == "C"` is not true')
    north("cancel", unmet)
    passed_down = north.submit("--pool", "totals", "--requires", 'Machine == "n2"', *wanted)
    chosen_here = north.submit("--requires", 'AnyqClass == "farm/n1"', *wanted)
    assert [north.finish(job)["attempts"][0]["node"] for job in (passed_down, chosen_here)] == ["n2", "n1"]
    assert "the longest time allowed is 1" in star.south.ana("plan", "--queue", "large", "--time", "2h", *wanted).stdout


def test_a_user_follows_a_job_at_home_and_it_runs_as_the_mapped_account(star):
    ana, meeting = star.south.ana, star.meeting
    job = ana.submit("--queue", "large", *gated(meeting, "followed"))
    native = ana.until_running(job)["attempts"][0]["native_id"]
    there = star.centre.root.json("show", native)
    assert (there["owner"], there["queue"]) == (BO, "large")
    assert "running in pool centre" in ana("why", job).stdout
    wait_until(lambda: ana("logs", job).stdout == "begun\n")
    ana("cancel", job)
    ana.until_state(job, "cancelled")
    star.centre.root.until_state(native, "cancelled")

    ana.write("input", "carried\n", 0o644)
    done = ana(
        "run", "--input", "input", "--fetch", "who", "--", "sh", "-c", "id -un > who; cat input; exit 3", status=3
    )
    spread = ana("run", "--nodes", 2, "--fetch", "who", "--", "sh", "-c", "id -un > who; cat $ANYQ_HOSTFILE").stdout
    assert "n1" in spread and "n2" in spread
    assert (done.stdout, ana.lines("who"), owner_of(ana.work / "who")) == ("carried\n", [BO], ANA)
    assert {"user": BO, "how": f"peer south, for {ANA}", "request": "Submit", "job": int(native)}.items() <= next(
        each for each in star.centre.audit() if each.get("job") == int(native)
    ).items()


def test_a_user_whom_the_mapping_leaves_out_is_told_so(star):
    bo = star.south.bo
    job = bo.submit("--fetch", "who", "--", "touch", "who")
    bo.until_why(job, f"it has no account for {BO}")
    bo("cancel", job)
    assert any(each["user"] == BO and "no account" in each.get("error", "") for each in star.centre.audit())


def test_with_the_links_cut_and_restored_each_job_runs_once(star):
    hub, meeting, homes = star.hub, star.meeting, {"north": star.north, "south": star.south.ana}
    jobs = {
        name: home.submit("--pool", "centre", "--array", "1-6", *gated(meeting, name)) for name, home in homes.items()
    }
    wait_until(lambda: len(starts(meeting, "north") + starts(meeting, "south")) == 8)
    for name in homes:
        hub.cut(name)
    star.north.kill_server()
    for name, home in homes.items():
        (meeting / f"{name}.go").touch()
        home.until_why(jobs[name], "out of contact in pool centre")
    wait_until(lambda: not any(each["jobs"] for each in star.centre.root.json("peer")["peers"]))
    assert [home.json("show", jobs[name])["counts"].get("done") for name, home in homes.items()] == [None, None]
    kill(star.centre.server.server()["pid"])
    star.centre.server("server", "start")
    for name in homes:
        hub.restore(name)
    for name, home in homes.items():
        assert len(home.finish(jobs[name])["attempts"]) == 6
        assert starts(meeting, name) == list("123456")
    assert (star.north.lines("who"), star.south.ana.lines("who")) == ([ANA], [BO])


def test_leased_nodes_are_the_peers_and_return_although_it_has_vanished(star):
    centre, north, meeting = star.centre, star.north, star.meeting
    centre.root("peer", "lease", "north", "n2", "--for", "1h")
    assert "n2 is leased to north" in centre.root("peer", "lease", "south", "n2", "--for", "1h", status=1).stderr
    wait_until(lambda: [pool_of(north, name)["cpus"] for name in ("borrowed", "centre")] == [4, 4])
    own = centre.ana.submit("--requires", 'Machine == "n2"', "--", "true")
    assert "are leased to north until" in centre.ana("why", own).stdout

    borrowing = ("--pool", "borrowed", "--cpus", 4)
    first = north.submit(*borrowing, *gated(meeting, "first"))
    assert north.until_running(first)["attempts"][0]["node"] == "n2"
    wait_until(lambda: north.json("peer")["pools"][2]["load"] == 1)
    lesser = north.submit(*borrowing, *gated(meeting, "lesser"))
    urgent = north.submit(*borrowing, "--priority", 9, *gated(meeting, "urgent"))
    (meeting / "first.go").touch()
    north.until_running(urgent)
    assert not starts(meeting, "lesser")
    north("cancel", lesser)

    star.hub.cut("north")
    centre.root("peer", "lease", "north", "n2", "--for", "1s")
    assert centre.ana.finish(own)["attempts"][0]["node"] == "n2"
    assert centre.root.json("peer")["leases"] == []
    star.hub.restore("north")
    lost = north.until_state(urgent, "queued")["attempts"][0]
    assert lost["state"] == "lost" and "the lease of its node ended" in lost["reason"]
    wait_until(lambda: [pool_of(north, name)["cpus"] for name in ("borrowed", "centre")] == [0, 8])
    centre.root("peer", "lease", "north", "n[1-2]", "--for", "1h")
    north.until_running(urgent)
    assert centre.root("peer", "recall", "n1", "n2").stdout == "took back 2 nodes\n"
    north.until_state(urgent, "queued")
    north("cancel", urgent)


def test_a_pool_that_leads_back_an_impostor_and_a_void_invitation_are_refused(reconfigured):
    centre, north = reconfigured.centre, reconfigured.north
    own = invite(centre.root, "centre", centre.server.home / "own.json", SERVER)
    (wrong := centre.server.home / "wrong.json").write_text(json.dumps(json.loads(own.read_text()) | {"pin": "0"}))
    shutil.chown(wrong, SERVER)
    wrong.chmod(0o600)
    voided = CENTRE.replace("[peers.north]", "[peers.north]\ngeneration = 2")
    centre.configure(voided + peer_pool("mirror", own) + peer_pool("impostor", wrong))
    centre.root("server", "reload")
    assert "would be a loop" in pool_of(centre.root, "mirror")["reason"]
    assert "is not the server that wrote" in pool_of(centre.root, "impostor")["reason"]
    wait_until(lambda: "withdrawn this server's invitation" in (pool_of(north, "centre")["reason"] or ""))


def test_a_site_splits_its_pools_between_two_servers_and_no_job_goes_round(reconfigured):
    """As docs/federation.md has it: each keeps a pool, and uses the other's."""
    centre, south = reconfigured.centre, reconfigured.south
    south.head = south.head.replace("127.0.0.1", "192.0.2.3:7440")
    annex = '[pools.annex]\nkind = "agents"\nattributes = { Hall = "A" }\n[peers.centre]\nusers = ["@anyq-users"]\n'
    south.configure(annex + peer_pool("centre", south.server.home / "centre.json"))
    south.root("server", "reload")
    south.add_agent("--name", "n3")
    theirs = invite(south.root, "centre", centre.server.home / "south.json", SERVER)
    centre.configure(CENTRE + peer_pool("south", theirs))
    centre.root("server", "reload")
    assert [pool_of(centre.ana, "south")["cpus"], pool_of(south.ana, "centre")["cpus"]] == [4, 8]

    there = centre.ana.sh("echo $ANYQ_POOL > where", "--requires", 'Hall == "A"')
    back = south.ana.submit("--requires", 'Hall == "B"', "--fetch", "who", "--", "touch", "who")
    assert centre.ana.finish(there)["attempts"][0]["node"] == "n3" and centre.ana.lines("where") == ["south"]
    assert south.ana.finish(back)["attempts"][0]["pool"] == "centre"

    centre.configure(CENTRE + peer_pool("south", theirs) + '[routes.all]\npools = ["south"]\n')
    centre.root("server", "reload")
    going_round = south.ana.submit("--pool", "centre", "--fetch", "who", "--", "touch", "who")
    south.ana.until_why(going_round, "so that no loop can form")
    assert south.root.json("peer")["peers"][0]["jobs"] == 0
    south.ana("cancel", going_round)
    south.ana.until_state(going_round, "cancelled")


def test_a_personal_server_before_slurm_takes_srun_scripts_and_pilots_but_nothing_as_root(make_user, slurm):
    door = '[server]\nlisten = "127.0.0.1"\n'
    peer = make_user(f'{door}[peers.lab]\nusers = ["*"]\n{batch_pool("slurm")}', slurm)
    home, as_root = make_user(None, slurm), make_user(None)
    path = invite(peer, "lab", home.home / "peer.json", ANA)
    home.configure(
        peer_pool("hpc", path, system="slurm", depth="queues")
        + peer_pool("pilots", path, mode="pilot", pilot_cpus=2, relay_listen="127.0.0.1")
    )
    home.write("ranks.sh", "#!/bin/sh\n#SBATCH -N 2 -p short -o ranks\nsrun printenv SLURMD_NODENAME\n")
    ranks, sweep = home.submit("ranks.sh"), home.submit("--pool", "pilots", "--array", "1-3", "--", "true")
    assert {each["in_pilot"] for each in home.finish(ranks, sweep)["attempts"]} == {True}
    assert sorted(home.lines("ranks")) == ["small1", "small2"]
    assert "ours to lease" in peer("peer", "lease", "lab", "small1", "--for", "1h", status=2).stderr

    as_root.configure(peer_pool("hpc", path))
    as_root.until_why(as_root.submit("--fetch", "who", "--", "touch", "who"), "it maps root to root, which cannot own")
