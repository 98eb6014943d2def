"""HTCondor's output in situations that the test bed cannot produce."""

import asyncio
import json

import pytest
from classad2 import ClassAd

from anyq.core.native import NativeState
from anyq.pools.adapter import PoolUnreachable
from anyq.pools.registry import make_adapter
from tests.pools.harness import CannedRunner, canned_job


def slot(name, **attributes):
    ad = {"Name": name, "Cpus": 1, "Memory": 1024, "Disk": 50_000_000, "State": "Unclaimed", "Start": True}
    return ad | {"Requirements": "/Expr(START)/", "FileSystemDomain": "site"} | attributes


def described(*slots, **answers):
    site = {"FILESYSTEM_DOMAIN": "site\n", "ARCH": "X86_64\n", "OPSYS": "LINUX\n", "MAX_JOBS": ""}
    site |= {"condor_status": json.dumps(slots)}
    adapter = make_adapter("htcondor", CannedRunner(site | answers), "t-")
    return adapter, asyncio.run(adapter.describe()).classes


def test_a_desktop_in_use_is_described_as_it_is_when_left_alone():
    start = 'KeyboardIdle > 900 && LoadAvg < 0.3 && State != "Owner" && (ClockMin < 480 || ClockDay == 0) && Mips > 9'
    busy = {"KeyboardIdle": 2, "LoadAvg": 3.5, "State": "Owner", "ClockMin": 700, "ClockDay": 2, "Requirements": False}
    adapter, (desktop,) = described(slot("desk", Start=f"/Expr({start})/", Mips=10, KFlops=5, **busy))
    ad = ClassAd("[" + ";".join(f"{name} = {text}" for name, text in desktop.ad.items()) + "]")
    assert ad.eval("Requirements") is True
    assert "KFlops" not in ad
    assert asyncio.run(adapter.free()) == {}


def test_slots_that_are_alike_share_one_ad_and_keep_their_differences():
    slots = [slot(f"n{n}", Rack=n % 2, Disk=50_000_000 + n, LastHeardFrom=n) for n in range(300)]
    adapter, (alike,) = described(*slots)
    assert alike.nodes["n7"] == {"Name": '"n7"', "Rack": "1"}
    script = adapter.script(canned_job(nodes={alike.name: [name for name in alike.nodes if name != "n7"]}))
    assert ("!member(" in script, '{"n7"}' in script) == (True, True)


def test_slots_that_cannot_see_our_files_are_left_out():
    _, (near,) = described(slot("near"), slot("far", FileSystemDomain="elsewhere"))
    assert list(near.nodes) == ["near"]
    with pytest.raises(PoolUnreachable, match="no slot shares"):
        described(slot("far", FileSystemDomain="elsewhere"))


def test_slots_of_another_platform_are_left_out():
    platforms = {"ours": ("x86_64", "LINUX"), "arm": ("aarch64", "LINUX"), "windows": ("X86_64", "WINDOWS")}
    adapter, (ours,) = described(*(slot(name, Arch=arch, OpSys=system) for name, (arch, system) in platforms.items()))
    assert list(ours.nodes) == list(asyncio.run(adapter.free())) == ["ours"]


@pytest.mark.parametrize(
    ("attributes", "state"),
    [
        ({"JobStatus": 5, "HoldReasonCode": 34, "HoldReason": "over cgroup memory limit"}, NativeState.OUT_OF_MEMORY),
        ({"JobStatus": 5, "HoldReasonCode": 34, "HoldReason": "exceeded allocated disk"}, NativeState.ERROR),
        ({"JobStatus": 5, "HoldReasonCode": 3, "HoldReasonSubCode": 7301}, NativeState.TIMED_OUT),
        ({"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 1, "NumJobStarts": 1}, NativeState.LOST),
        ({"JobStatus": 3, "LastJobStatus": 2, "NumJobStarts": 1}, NativeState.ENDING),
        ({"JobStatus": 5, "HoldReasonCode": 26, "ShadowBday": 1}, NativeState.ENDING),
        ({"JobStatus": 5, "HoldReasonCode": 13, "HoldReason": "cannot transfer input"}, NativeState.ERROR),
        ({"JobStatus": 1, "NumJobStarts": 1, "LastHoldReasonCode": 26, "VacateReasonCode": 26}, NativeState.ERROR),
        ({"JobStatus": 1, "NumJobStarts": 1, "LastHoldReasonCode": 26, "VacateReasonCode": 1022}, NativeState.LOST),
        ({"JobStatus": 7}, NativeState.SUSPENDED),
    ],
)
def test_states(attributes, state):
    adapter, _ = described(condor_q=json.dumps([{"ClusterId": 4, "ProcId": 0, "AnyqTag": "t-1", **attributes}]))
    assert [(job.id, job.state) for job in asyncio.run(adapter.survey())] == [("4.0", state)]


@pytest.mark.parametrize(
    ("reason", "used_mib", "state"),
    [
        ("out of time (by user ana)", 1, NativeState.CANCELLED),
        ("Job restarted too many times", 1, NativeState.ERROR),
        ("Job ran for more than 3 days", 1, NativeState.TIMED_OUT),
        ("The expression 'RemoteWallClockTime > 9 || MemoryUsage > 128' is TRUE", 1, NativeState.TIMED_OUT),
        ("The expression 'RemoteWallClockTime > 9 || MemoryUsage > 128' is TRUE", 200, NativeState.OUT_OF_MEMORY),
    ],
)
def test_a_removal_is_read_by_its_reason(reason, used_mib, state):
    ad = {"ClusterId": 4, "ProcId": 0, "JobStatus": 3, "LastJobStatus": 2, "RemoveReason": reason}
    ad |= {"MemoryProvisioned": 128, "ResidentSetSize": used_mib * 1024}
    adapter, _ = described(condor_history=json.dumps([ad]))
    assert [job.state for job in asyncio.run(adapter.history(["4.0"]))] == [state]


@pytest.mark.parametrize("listing", ["Welcome!", "[\n", '[{"ClusterId": 1}]'])
def test_a_garbled_listing_is_not_an_empty_one(listing):
    with pytest.raises(PoolUnreachable):
        asyncio.run(described(condor_q=listing)[0].survey())
