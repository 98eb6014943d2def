"""What every cloud must do."""

import copy
import json
import socket
import uuid
from pathlib import Path

import pytest
from msgspec.structs import replace

from anyq.clouds.cloud import AT_REST, CloudError, CloudRefused, CloudUnreachable, Terms, VmState
from tests.clouds.beds import PREFIX
from tests.clouds.driving import KEY, living, running, until, wish
from tests.testbed import wait_until


@pytest.fixture(params=["libvirt", "ec2", "openstack"])
def bed(request):
    bed = copy.copy(request.getfixturevalue(request.param))
    if request.param == "libvirt":
        bed.table = bed.table | {"image": "blank.qcow2", "shutdown_timeout": 0}
    return bed


def test_flavours_are_those_of_the_pool_with_its_prices(bed):
    names = list(bed.table["flavours"])
    flavours = bed.cloud(prices={names[0]: 0.25}, budget="unlimited").flavours()
    assert [each.name for each in flavours] == names
    assert [each.price_per_hour for each in flavours] == [0.25] + [0] * (len(names) - 1)
    sizes = {"libvirt": (1, 160), "ec2": (2, 1024), "openstack": (1, 512)}
    assert (flavours[0].cpus, flavours[0].memory_mib, flavours[0].arch) == (*sizes[bed.table["kind"]], "x86_64")


def test_a_vms_whole_life_with_every_call_made_twice(bed):
    cloud, request = bed.cloud(), wish(bed, ssh_key=KEY, user_data="#!/bin/sh\necho 'é & <b>'\n", savable=True)
    vm = running(cloud, request, Terms(kind="borrowed", ends_at=1_800_000_000.5))
    assert bed.cloud().create(request) == vm.id  # As after a restart.
    flavour = cloud.flavours()[0]
    assert (vm.tag, vm.flavour, vm.cpus, vm.memory_mib) == (request.tag, flavour.name, flavour.cpus, flavour.memory_mib)
    assert list(living(cloud)) == [vm.id]

    assert bed.terms(vm) == {"kind": "borrowed", "ends_at": "2027-01-15T08:00:00Z"}
    cloud.tell(vm.id, Terms(kind="allocated"))
    assert bed.terms(vm) == {"kind": "allocated", "ends_at": None}

    for call, states in [(cloud.save, AT_REST), (cloud.resume, [VmState.RUNNING]), (cloud.stop, [VmState.STOPPED])]:
        call(vm.id)
        call(vm.id)
        until(cloud, vm.id, *states)
        call(vm.id)
    assert cloud.create(request) == vm.id
    assert living(cloud)[vm.id].state == VmState.STOPPED
    cloud.resume(vm.id)
    until(cloud, vm.id, VmState.RUNNING)

    cloud.delete(vm.id)
    cloud.delete(vm.id)
    wait_until(lambda: not living(cloud))
    cloud.delete(vm.id)
    with pytest.raises(CloudRefused, match="has been deleted"):
        cloud.resume(vm.id)


def test_vms_without_our_tag_are_listed_and_never_touched(bed):
    cloud = bed.cloud()
    stranger = bed.add_stranger(name=f"{PREFIX}7")
    other_servers = running(bed.cloud("anyq-other-"), wish(bed, tag="anyq-other-1")).id
    before = living(cloud)
    assert {each.id: (each.tag, each.is_anyqs) for each in before.values()} == {
        stranger: ("", False),
        other_servers: ("", True),
    }
    assert all(each.cpus and each.memory_mib and each.state == VmState.RUNNING for each in before.values())
    for vm_id in before:
        for call in (
            cloud.save,
            cloud.stop,
            cloud.resume,
            cloud.delete,
            lambda it: cloud.tell(it, Terms(kind="allocated")),
        ):
            with pytest.raises(CloudRefused, match="left alone"):
                call(vm_id)
    with pytest.raises(CloudRefused):
        cloud.create(wish(bed, tag="anyq-other-1"))
    assert [living(cloud), living(cloud)] == [before, before]


def test_an_id_that_never_was_is_gone_already(bed):
    cloud, nobody = bed.cloud(), "i-0123456789abcdef0" if bed.table["kind"] == "ec2" else str(uuid.uuid4())
    cloud.delete(nobody)
    with pytest.raises(CloudError):
        cloud.save(nobody)


def test_what_cannot_be_made_is_refused_and_leaves_nothing(bed):
    cloud, request = bed.cloud(images={"lost": "ami-00000000"}), wish(bed)
    for change, words in [
        ({"flavour": "vast"}, "there is no flavour 'vast'; there are"),
        ({"image": "private"}, "there is no image 'private'; the pool's images are: .*, lost"),
        ({"image": "lost"}, "ami-00000000"),
        ({"tag": f"{PREFIX}../x"}, "is not a tag"),
    ]:
        with pytest.raises(CloudRefused, match=words):
            cloud.create(replace(request, **change))
    assert cloud.survey() == []


def test_a_cloud_that_does_not_answer_is_unknown_and_not_empty(bed, tmp_path, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        settings = {"libvirt": {"uri": f"qemu+unix:///system?socket={tmp_path}/none"}, "ec2": {"endpoint": url}}
        if bed.table["kind"] == "openstack":
            clouds = json.loads(Path(bed.env["OS_CLIENT_CONFIG_FILE"]).read_text())
            clouds["clouds"]["stand-in"]["auth"]["auth_url"] = f"{url}/v3"
            (tmp_path / "clouds.yaml").write_text(json.dumps(clouds))
            for name in bed.env:
                monkeypatch.setenv(name, str(tmp_path / "clouds.yaml"))
        cloud = bed.cloud(**settings.get(bed.table["kind"], {}))
        for call in (cloud.survey, cloud.flavours, lambda: cloud.create(wish(bed)), lambda: cloud.delete("x")):
            with pytest.raises(CloudUnreachable):
                call()
