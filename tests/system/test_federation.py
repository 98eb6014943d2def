"""Three servers in a fan-in, each in a network namespace. `north` is personal; `south` and the centre are shared."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest

from tests import testbed
from tests.system.networks import HUB, Hub
from tests.system.service import ANA, BO, FARM, SERVER, Service, owner_of
from tests.system.user import GATED, User, batch_pool, kill
from tests.testbed import wait_until

CENTRE = f"""{FARM}attributes = {{ Hall = "B" }}
[queues.large]
limits = {{ time = "1h" }}
[users.{ANA}]
limits = {{ cpus = 8, time = "30m" }}
[peers.north]
rename = {{ root = "{ANA}" }}
[peers.south]
rename = {{ {ANA} = "{BO}" }}
[peers.centre]
users = ["*"]
"""
ANNEX = '[pools.annex]\nkind = "agents"\nattributes = { Hall = "A" }\n[peers.centre]\nusers = ["@anyq-users"]\n'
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
    assert [classes["centre", "farm/n1"][key] for key in ("count", "nodes")] == [2, ["n1", "n2"]]
    assert classes["centre", "farm/n1"]["attributes"]["Hall"] == '"B"'
    assert classes["totals", "4-cores"]["count"] == 2 and "Hall" not in classes["totals", "4-cores"]["attributes"]

    wanted = ("--fetch", "who", "--", "touch", "who")
    plan = {each["name"]: each for each in north.json("plan", "--requires", 'Hall == "C"', *wanted)["pools"]}
    assert '`Hall == "C"` is not true' in plan["centre"]["reason"] and plan["totals"]["fits"]
    unmet = north.submit("--pool", "totals", "--requires", 'Hall == "C"', *wanted)
    north.until_why(unmet, 'which says: farm: `Hall == "C"` is not true')
    north("cancel", unmet)
    passed_down = north.submit("--pool", "totals", "--requires", 'Machine == "n2"', *wanted)
    chosen_here = north.submit("--requires", 'AnyqPool == "centre" && Machine == "n1"', *wanted)
    assert [north.finish(job)["attempts"][0]["node"] for job in (passed_down, chosen_here)] == ["n2", "n1"]
    assert "the longest time allowed is 1" in star.south.ana("plan", "--queue", "large", "--time", "2h", *wanted).stdout


def test_totals_tell_half_empty_nodes_from_empty_ones_and_count_who_waits(star):
    north, ana = star.north, star.centre.ana
    halves = [ana.sh(GATED, "--cpus", 2, "--requires", f'Machine == "{name}"') for name in ("n1", "n2")]
    wide, unfit = ana.sh("true", "--cpus", 4), ana.sh("true", "--cpus", 5)
    figures = ("free_cpus", "load", "queued_tasks")
    wait_until(lambda: [north.json("peer")["pools"][1][key] for key in figures] == [4, 0.5, 1])
    job = ("--copies", 2, "--pool", "totals", "--fetch", "who", "--", "true")
    assert "Yes: 2 of 2" in north("plan", "--cpus", 2, *job).stdout
    assert "No: 0 of 2" in north("plan", "--cpus", 3, *job, status=1).stdout
    ana("cancel", *halves, wide, unfit)


def test_check_tries_a_pool_that_is_kept_for_one_queue_and_knows_what_was_put_right(reconfigured):
    south, invitation = reconfigured.south, reconfigured.south.server.home / "centre.json"
    for settings, words in [({"queue": "lage"}, "no queue 'lage'; it has large"), ({"system": "lsf"}, "no lsf pool")]:
        south.configure(peer_pool("centre", invitation, **settings))
        assert words in south.root("check", status=1).stdout
    kept = peer_pool("centre", invitation, queue="large", requirements='TARGET.AnyqQueue == "large"')
    south.configure(f'administrators = ["{ANA}"]\n' + kept + peer_pool("borrowed", invitation, leased=True))
    south.root("server", "reload")
    centre, borrowed = (each["detail"] for each in south.ana.json("check")["pools"])
    assert centre.startswith("ran on n") and borrowed.startswith("not tried")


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


def test_a_user_whom_the_mapping_leaves_out_is_told_so_and_goes_on_once_mapped(reconfigured):
    bo, centre = reconfigured.south.bo, reconfigured.centre
    job = bo.submit("--fetch", "who", "--", "touch", "who")
    bo.until_why(job, f"it has no account for {BO}")
    assert any(each["user"] == BO and "no account" in each.get("error", "") for each in centre.audit())
    centre.configure(CENTRE.replace("[peers.south]", f'[peers.south]\nusers = ["{BO}"]'))
    centre.root("server", "reload")
    bo.finish(job)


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
    hold = int(
        centre.root("plan", "--for", BO, "--hold-for", "1m", "--requires", 'Machine == "n2"', "--", "true").stdout
    )
    assert f"hold {hold} has room on n2" in centre.root("peer", "lease", "north", "n2", "--for", "1h", status=1).stderr
    centre.root("availability", "--release", hold)
    centre.root("peer", "lease", "north", "n2", "--for", "1h")
    assert "n2 is leased to north" in centre.root("peer", "lease", "south", "n2", "--for", "1h", status=1).stderr
    wait_until(lambda: [pool_of(north, name)["cpus"] for name in ("borrowed", "centre")] == [4, 4])
    (farm,) = centre.ana.json("availability")["pools"][0]["classes"]
    assert (farm["leased"], farm["free"]["cpus"], farm["later"][0]["in_s"]) == (1, 4, 3600)
    assert pool_of(centre.ana, "farm")["reason"] == "leased to north: n2"
    own = centre.ana.submit("--requires", 'Machine == "n2"', "--", "true")
    assert "are leased to north until" in centre.ana("why", own).stdout

    borrowing = ("--pool", "borrowed", "--cpus", 4)
    first = north.submit(*borrowing, "--time", "45m", *gated(meeting, "first"))
    assert north.until_running(first)["attempts"][0]["node"] == "n2"
    wait_until(lambda: north.json("peer")["pools"][2]["load"] == 1)
    assert next(each for each in centre.ana.json("availability")["limits"] if each["name"] == ANA)["left"]["cpus"] == 8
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


def test_a_lease_takes_only_what_guarantees_spare_and_then_owes_them_nothing(reconfigured):
    centre, north = reconfigured.centre, reconfigured.north
    centre.configure(CENTRE + f'[groups.lab]\nusers = ["{BO}"]\nallocation = {{ cpus = 4 }}\nreclaim = "10m"\n')
    centre.root("server", "reload")
    lease = ("peer", "lease", "north", "--for", "1h")
    assert "guarantees leave 4 cores to lease" in centre.root(*lease, "n1", "n2", status=1).stderr
    centre.root(*lease, "n2")
    assert "guarantees leave 0 cores to lease" in centre.root(*lease, "n1", status=1).stderr
    assert "other groups must be able" in centre.ana("plan", "--", "true").stdout
    north.finish(north.submit("--pool", "borrowed", "--cpus", 4, "--fetch", "who", "--", "touch", "who"))
    centre.root("peer", "recall", "n2")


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


@pytest.fixture(scope="module")
def annex(star):
    """From now on south has a node too. This is the centre's invitation to use it."""
    south = star.south
    south.head = south.head.replace("127.0.0.1", "192.0.2.3:7440")
    south.configure(f"{ANNEX}{peer_pool('centre', south.server.home / 'centre.json', depth='queues')}")
    south.root("server", "reload")
    south.add_agent("--name", "n3")
    return invite(south.root, "centre", star.centre.server.home / "south.json", SERVER)


def test_a_site_splits_its_pools_between_two_servers_and_no_job_goes_round(annex, reconfigured):
    """As docs/federation.md has it: each keeps a pool, and uses the other's."""
    centre, south, theirs = reconfigured.centre, reconfigured.south, annex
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
    south.ana.until_why(going_round, "is passed on only if")
    assert south.root.json("peer")["peers"][0]["jobs"] == 0
    south.ana("cancel", going_round)
    south.ana.until_state(going_round, "cancelled")


def test_a_queue_is_passed_along_a_chain_but_not_round_a_loop(annex, reconfigured):
    """North has no route to south."""
    centre, north, south, meeting = (getattr(reconfigured, each) for each in ("centre", "north", "south", "meeting"))
    route = '[routes.far]\nqueues = ["far"]\npools = ["{}"]\n'.format
    allowing = CENTRE.replace("[peers.north]", '[peers.north]\nonward = ["south"]')

    def in_force(site, text):
        site.configure(text)
        site.root("server", "reload")

    def until_told(words):
        wait_until(lambda: words in (pool_of(north, "far")["reason"] or "up"))

    in_force(centre, CENTRE + peer_pool("south", annex) + route("south"))
    norths = (north.home / "anyq.toml").read_text()
    north.configure(norths + peer_pool("far", north.home / "centre.json", queue="far"))
    north("server", "reload")
    until_told('can allow that with onward = ["south"] under [peers.north]')
    wait_until(lambda: 'needs a pool with queue = "far"' in north("plan", "--queue", "far", "--", "true").stdout)
    in_force(centre, chain := allowing + peer_pool("south", annex) + route("south"))
    wait_until(lambda: pool_of(north, "far")["cpus"] == 4)

    job = north.submit("--pool", "far", *gated(meeting, "far"))
    (attempt,) = north.until_running(job)["attempts"]
    between = centre.root.until_running(attempt["native_id"])
    assert (attempt["node"], between["attempts"][0]["pool"], between["route"]) == ("n3", "south", "far")
    wait_until(lambda: north("logs", job).stdout == "begun\n")
    in_force(centre, allowing + peer_pool("south", annex) + route("farm"))
    until_told("another server than the one that has 1 task")
    (meeting / "far.go").touch()
    in_force(centre, chain)
    assert len(north.finish(job)["attempts"]) == 1
    assert (starts(meeting, "far"), north.lines("who")) == (["0"], [ANA])

    back = peer_pool("centre", south.server.home / "centre.json", queue="far")
    in_force(south, ANNEX + 'onward = ["centre"]\n' + back + route("centre"))
    in_force(centre, allowing + peer_pool("south", annex, queue="far") + route("south"))
    until_told("its peer south: its peer centre: the pool leads back")
    north.configure(norths)
    north("server", "reload")


def test_a_personal_server_before_slurm_takes_srun_scripts_and_pilots_but_nothing_as_root(make_user, slurm):
    door = '[server]\nlisten = "127.0.0.1"\n'
    peer = make_user(f'{door}[peers.lab]\nusers = ["*"]\n{batch_pool("slurm")}', slurm)
    home, as_root = make_user(None, slurm), make_user(None)
    path = invite(peer, "lab", home.home / "peer.json", ANA)
    home.configure(
        peer_pool("hpc", path, system="slurm", depth="queues")
        + peer_pool("pilots", path, mode="pilot", pilot_cpus=2, relay_listen="127.0.0.1")
    )
    wide = home.sh(GATED, "--pool", "hpc", "--array", "1-3", "--cpus", 16, "--time", "5m")
    home.until_running(wide, 2)
    wait_until(lambda: home.json("peer")["pools"][0]["queued_tasks"] == 1)
    wait_until(lambda: pool_of(peer, "slurm")["running"] == 2)
    peer.kill_server()
    long = next(each for each in peer.json("availability")["pools"][0]["classes"] if each["queue"] == "long")
    assert (long["max_nodes"], long["free"]["cpus"], long["later"][-1]["certain"]["cpus"]) == (2, 0, 32)
    home.write("go", "")
    home.finish(wide)
    assert sorted(home.lines("starts")) == list("123")

    home.write("ranks.sh", "#!/bin/sh\n#SBATCH -N 2 -p short -o ranks\nsrun printenv SLURMD_NODENAME\n")
    ranks, sweep = home.submit("ranks.sh"), home.submit("--pool", "pilots", "--array", "1-3", "--", "true")
    assert {each["in_pilot"] for each in home.finish(ranks, sweep)["attempts"]} == {True}
    assert sorted(home.lines("ranks")) == ["small1", "small2"]
    assert "ours to lease" in peer("peer", "lease", "lab", "small1", "--for", "1h", status=2).stderr

    as_root.configure(peer_pool("hpc", path))
    as_root.until_why(as_root.submit("--fetch", "who", "--", "touch", "who"), "it maps root to root, which cannot own")
