"""Routes and habits, applied to a job's demand with the real helper."""

import json
import re

import pytest

from anyq.errors import InputError
from tests.simulation.test_documented import toml_of

POOLS = '[pools.farm]\nkind = "agents"\n[pools.hpc]\nkind = "slurm"\n'
EXAMPLE, HABITS = toml_of("routes.md")


def editing(*edits):
    return f"[queues.short]\nlimits = {{ time = '1h' }}\n[routes.r]\nedits = {json.dumps(edits)}\n"


def test_the_manuals_example_makes_one_organisations_spare_jobs_nice_and_ties_them_to_a_host_group(site):
    route = site(POOLS + EXAMPLE)
    job = route(organisation="lhcb", queues=["spare"], requirements="Memory > 5 // large")
    assert (job.route, job.nice, job.pools, job.queue, job.queues) == ("spare", True, ["farm"], "spare", [])
    assert job.requirements == '(Memory > 5) && (TARGET.HostGroup == "disk")'
    assert route.said == [
        "pool farm",
        "set NiceUser = true",
        'add to Requirements: TARGET.HostGroup == "disk"',
        'default MaxRuntime = "12h"',
    ]
    assert job.request == {"time_s": 12 * 3600}
    with pytest.raises(InputError, match="route others: queue spare is for LHCb"):
        route(organisation="cms", queues=["spare"])
    assert (route(organisation="lhcb").route, route.said) == (None, [])


def test_pool_options_narrow_a_routes_pools_and_cannot_leave_them(site):
    route = site(POOLS + EXAMPLE)
    assert route(organisation="lhcb", queues=["spare"], pools=["hpc", "farm"]).pools == ["farm"]
    with pytest.raises(InputError, match="its jobs go to pool farm, and this one asks for hpc"):
        route(organisation="lhcb", queues=["spare"], pools=["hpc"])


def test_edits_are_made_in_the_order_written(site):
    edits = ["copy A to B", "delete A", "default A = 2", "default b = 9", "evaluate C = A * B", "set D = A * B"]
    route = site(editing(*edits, "copy Absent to C", "evaluate E = {A, Owner}[1]"))
    assert route(attributes={"a": "3"}).attributes == {"B": "3", "A": "2", "C": "6", "D": "A * B", "E": '"ana"'}
    assert route.said[1:4] == ["delete A: it was 3", "default A = 2", "default b: the job has its own, 3"]


@pytest.mark.parametrize(
    ("edit", "stated", "expected"),
    [
        ('set RequestMemory = "2G"', {"memory_mib": 8, "memory_per": "cpu"}, {"memory_mib": 2048}),
        ("evaluate RequestMemory = 1000 * RequestCpus", {"cpus": 3}, {"cpus": 3, "memory_mib": 3000}),
        ("default RequestMemory = 500", {"memory_mib": 8}, {"memory_mib": 8}),
        ("default RequestCpus = 8", {"cpus": 1}, {"cpus": 8}),
        ("set RequestCpus = 6", {"cpus": 4, "ranks": 4}, {"cpus": 6}),
        ("set RequestCpus = 8", {"cpus": 4, "ranks": 4}, {"cpus": 8, "ranks": 4}),
        ("set RequestDisk = 2048", {}, {"disk_mib": 2}),
        ("set MaxRuntime = min({MaxRuntime, 60})", {"time_s": 90}, {"time_s": 60}),
        ("set MaxRuntime = Absent", {"time_s": 90}, {"time_s": 90}),
        ("delete RequestGPUs", {"gpus": 1, "gpu_type": "a100"}, {}),
        ("set RequestWholeNode = true", {}, {"whole_node": True}),
        ('set AnyqQueue = "short"', {}, {"time_s": 3600}),
    ],
)
def test_edits_change_the_request(site, edit, stated, expected):
    assert site(editing(edit))(request=stated).request == expected


def test_edits_change_the_partition_account_container_and_rank(site):
    edits = ['set AnyqPartition = "a, b"', 'set AcctGroup = strcat("x_", Owner)', 'default ContainerImage = "alma:9"']
    route = site(editing(*edits, "set Rank = Mips"))
    job = route(queues=["short"], attributes={"AccountingGroup": '"rich"', "acctgroup": '"rich"'})
    assert (job.queue, job.queues, job.account, job.attributes) == ("short", ["a", "b"], "x_ana", {})
    assert (job.container, job.rank, route(container="own:1").container) == ("alma:9", "Mips", "own:1")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("copy Wish to RequestCpus", 'RequestCpus must be a number, not "--many"'),
        ("copy Wish to NiceUser", "NiceUser must be true or false"),
        ("copy Wish to ContainerImage", "image"),
        ("copy Wish to AnyqQueue", "there is no queue '--many'"),
        ("evaluate X = Wish + 1", "is an error for this job"),
        ("set RequestMemory = -1", "cannot be -1"),
    ],
)
def test_an_edit_that_gives_nonsense_refuses_the_job(site, edit, cause):
    with pytest.raises(InputError, match=f"route r: .*{cause}"):
        site(editing(edit))(attributes={"Wish": '"--many"'})


def test_attributes_do_not_get_a_job_round_a_route(site):
    route = site(
        """
        [routes.capped]
        requirements = 'Size > 3 || (MaxRuntime ?: 1e9) > 3600 || AnyqOrganisation == "cms"'
        max_running = 1
        edits = ["set Requirements = Group == 1 && MY.Size < Room && RequestCpus < 9 && MaxRuntime < Limit"]
        """
    )
    forged = {"MaxRuntime": "1", "AnyqOrganisation": '"x"', "AnyqRoute": '""', "Group": "1"}
    assert route(organisation="cms", request={"time_s": 60}, attributes=forged).route == "capped"
    assert route(attributes=forged).route == "capped"
    job = route(request={"time_s": 7200}, attributes=forged)
    assert (
        job.requirements == "TARGET.Group == 1 && MY.Size < TARGET.Room && RequestCpus < 9 && MaxRuntime < TARGET.Limit"
    )
    assert "MaxRuntime" not in job.attributes
    with pytest.raises(InputError, match="cannot use the job's value of size"):
        route(attributes={"Size": '"large"'})
    assert route(request={"time_s": 60}, growth=100).growth is None


def test_a_second_queue_does_not_get_a_job_round_a_route(site):
    route = site("[routes.capped]\nrequirements = 'AnyqQueue == \"long\"'\nmax_running = 1")
    job = route(queues=["a", "long", "b"], growth=2)
    assert (job.route, job.queues, job.growth) == (None, ["a", "b"], 2)
    job = route(queues=["long", "a"])
    assert (job.route, job.queue, job.queues) == ("capped", "long", ["long"])


def test_a_like_job_is_routed_without_the_helper_unless_chance_has_a_say(site, helper, monkeypatch):
    route, by_chance = site(POOLS + HABITS + EXAMPLE), site(editing("evaluate Lot = random()"))
    job = {"organisation": "lhcb", "queues": ["spare"], "attributes": {"JobFlavour": '"workday"'}}
    assert by_chance() != by_chance()
    first = route(**job)
    monkeypatch.setattr(helper[1], "_send", None)
    assert route(**job) == first


def test_habits_fill_in_what_the_job_leaves_open(site):
    route = site(HABITS)
    workday = {"jobflavour": '"WorkDay"'}
    assert route(attributes=workday, request={"time_s": 8 * 3600}).request == {"time_s": 10 * 3600}
    assert route.said == ['JobFlavour = "WorkDay": a time limit of 10h']
    assert route(attributes=workday, request={"time_s": 60}).request == {"time_s": 60}
    assert route.said == ['JobFlavour = "WorkDay": not a time limit of 10h, since the job states its own']
    job = route(queues=["gpu_short"])
    assert (job.queue, job.queues, job.request) == ("short", ["short"], {"gpus": 1, "time_s": 3600})
    job = route(request={"cpus": 4, "resources": {"h_vmem": 2048, "licence": 1}}, attributes={"maxWallTime": "30"})
    assert job.request == {"cpus": 4, "memory_mib": 8192, "time_s": 1800, "resources": {"licence": 1}}
    with pytest.raises(InputError, match=r"maxWallTime = \"soon\": 'soon' is not a time"):
        route(attributes={"maxWallTime": '"soon"'})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (editing('set Owner = "root"'), "routes.r.edits[0]: a route cannot change Owner"),
        (editing("copy X to anyqgroup"), "a route cannot change anyqgroup"),
        (editing("delete Requirements"), "can only `set` Requirements"),
        (editing("set A 1"), "is not like `set NAME = EXPRESSION`"),
        (editing("change A = 1"), "does not start with one of set, default"),
        (editing("set A = 1 +"), "routes.r.edits[0] is not a ClassAd expression"),
        ("[routes.r]\nrequirements = '('", "routes.r.requirements is not a ClassAd expression"),
        (POOLS + "[routes.r]\npools = ['cloud']", "routes.r.pools: there is no pool 'cloud'"),
        ("[routes.r]\nmax_jobs = 1", "routes.r.max_jobs: unknown key"),
        ("[routes.r]\n[routes.s]", "routes.s: no job can reach it"),
        ("[routes.r]\nrefuse = 'no'\nmax_idle = 0", "has no pools, caps or edits"),
        ("[[habits]]\ntime = '1h'", "habits[0]: give one of attribute, partition and resource"),
        ("[[habits]]\nresource = 'x'", "habits[0]: say what it means"),
        ("[[habits]]\nresource = 'x'\nbecomes = 'ram'", "habits[0].becomes: 'ram' is not one of"),
        ("[[habits]]\npartition = 'x'\nrequirements = '&&'", "habits[0].requirements is not a ClassAd expression"),
    ],
)
def test_a_mistake_in_the_file_is_named(site, text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        site(text)
