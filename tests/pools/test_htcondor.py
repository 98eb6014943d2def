"""What is HTCondor's own, on the real system."""

import asyncio

import pytest
from classad2 import ClassAd

from anyq.adtext import quote
from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import detect, make_adapter
from anyq.pools.runner import LocalRunner
from tests import testbed
from tests.pools.harness import AWKWARD, canned_job, differences


def test_slots_are_described_with_their_policy(htcondor_pool):
    large, small = htcondor_pool.classes
    assert [(each.capacity["cpus"], each.capacity["memory_mib"], len(each.nodes)) for each in (large, small)] == [
        (6, 6000, 1),
        (1, 500, 2),
    ]
    ad = large.ad | {"Cpus": "6", "Memory": "6000", "Disk": "100000", "GPUs": "2"}
    slot = ClassAd("[" + ";".join(f"{name} = {text}" for name, text in ad.items()) + "]")
    needs = "Requirements = true; RequestCpus = 1; RequestMemory = 1; RequestDisk = 1"
    verdicts = {"RequestWidget = 3": True, "RequestWidget = 4": False, 'Project = "banned"': False}
    assert {more: slot.symmetricMatch(ClassAd(f"[{needs}; {more}]")) for more in verdicts} == verdicts
    assert [ad["SlotID"] for ad in small.nodes.values()] == ["2", "3"]


def test_a_busy_static_slot_is_described_as_when_empty(htcondor_pool):
    small = htcondor_pool.classes[1]
    node = min(small.nodes)
    htcondor_pool.submit(htcondor_pool.job("echo up >started; exec sleep 100", nodes={small.name: [node]}))
    htcondor_pool.written("started")
    busy = ["condor_status", "-constraint", 'Activity == "Busy" && ImageSize > 0', "-af", "Name"]
    testbed.wait_until(lambda: node in htcondor_pool.bed.run(*busy).stdout)
    assert htcondor_pool.free()[node]["cpus"] == 0
    assert differences(htcondor_pool.describe().classes, htcondor_pool.classes) == set()


def test_expressions_and_attributes_keep_their_meaning(htcondor_pool):
    values = [AWKWARD, "a\\.b$", "$$(Name)", 'say "hi"', "é", "ends in \\", ""]
    attributes = {f"Text{number}": quote(value) for number, value in enumerate(values)}
    checks = [f"size(MY.Text{number}) == {len(value.encode())}" for number, value in enumerate(values)]
    job = htcondor_pool.held_job(
        "grep '^SlotID' $_CONDOR_MACHINE_AD >slot",
        attributes=attributes,
        requirements=" && // a comment\n".join(
            [*checks, 'regexp("^slot\\\\d@.*$", TARGET.Name)', "TARGET.SlotID == 3"]
        ),
        rank="-TARGET.SlotID",
        extra=["concurrency_limits = db", '+Kept = "$(x)"'],
    )
    native_id = htcondor_pool.submit(job)
    query = ["condor_q", native_id, *(word for name in attributes for word in ("-format", "%s|", name))]
    assert htcondor_pool.bed.run(*query).stdout == "|".join([*values, ""]).replace("\r\n", "\n")
    assert {'Kept = "$(x)"', 'ConcurrencyLimits = "db"'} <= set(htcondor_pool.shown(native_id).splitlines())
    htcondor_pool.update(native_id, job)
    htcondor_pool.release(native_id)
    assert htcondor_pool.written("slot") == "SlotID = 3\n"


def test_a_job_past_its_time_has_timed_out_and_leaves_the_queue(htcondor_pool):
    native_id = htcondor_pool.submit(htcondor_pool.job("exec sleep 100", request={"time_s": 1, "cpu_time_s": 50}))
    assert htcondor_pool.wait(native_id).state is NativeState.TIMED_OUT
    assert testbed.wait_until(lambda: htcondor_pool.history([native_id]))[0].state is NativeState.TIMED_OUT


def test_an_evicted_job_is_lost_and_never_rerun(htcondor_pool):
    native_id = htcondor_pool.submit(htcondor_pool.job("echo run >>runs; exec sleep 100"))
    htcondor_pool.written("runs")
    htcondor_pool.bed.run("condor_vacate_job", native_id)
    assert testbed.wait_until(lambda: htcondor_pool.history([native_id]), 30)[0].state is NativeState.LOST
    assert htcondor_pool.written("runs") == "run\n"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"request": {"nodes": 2}}, "several nodes"),
        ({"request": {"ranks": 4, "ranks_per_node": 2}}, "several nodes"),
        ({"requirements": "true) || (true"}, "cannot take"),
        ({"requirements": "$(x)"}, "cannot take"),
        ({"rank": "1 +"}, "Parse error"),
        ({"attributes": {"anyqtag": '"x"'}}, "cannot be set"),
        ({"attributes": {"Rude": "true"}}, "be polite"),
        ({"extra": ["Executable = /bin/false"]}, "conflicts"),
    ],
)
def test_refusals_give_their_reason(htcondor_pool, fields, reason):
    with pytest.raises(JobRefused, match=reason):
        htcondor_pool.submit(htcondor_pool.job(**fields))


def test_root_is_told_that_it_cannot_own_jobs(htcondor_site):
    with pytest.raises(PoolUnreachable, match="root cannot own jobs"):
        asyncio.run(make_adapter("htcondor", LocalRunner(htcondor_site.env), "t-").describe())


def test_a_pool_that_is_down_is_set_up_but_unreachable():
    with testbed.started("htcondor") as bed:
        runner = LocalRunner(bed.env, testbed.USER)
        adapter = make_adapter("htcondor", runner, "t-")
        job = canned_job(nodes={each.name: list(each.nodes) for each in asyncio.run(adapter.describe()).classes})
        bed.run(testbed.ROOT / "testbed/htcondor", "stop", bed.folder, root=True)
        assert "htcondor" in asyncio.run(detect(runner))

        async def ask():
            calls = [adapter.describe(), adapter.free(), adapter.survey(), adapter.submit(job)]
            return await asyncio.gather(
                *calls, adapter.cancel(["1.0"]), adapter.update("1.0", job), return_exceptions=True
            )

        assert [type(answer) for answer in asyncio.run(ask())] == [PoolUnreachable] * 6
