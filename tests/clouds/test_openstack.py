import pytest

from anyq.clouds.cloud import CloudFull, CloudRefused, CloudThrottled, CloudUnreachable, VmState
from tests.clouds.driving import living, running, until, wish
from tests.clouds.openstack_stand_in import NETWORKS, fault


def test_a_survey_has_every_page_or_fails(openstack):
    strangers, cloud = {openstack.add_stranger() for _ in range(5)}, openstack.cloud()
    assert living(cloud).keys() == strangers
    assert len(openstack.wire.sent("GET /servers/detail")) == 3
    openstack.wire.spoil("GET /servers/detail", None, fault(400, "marker [x] not found"))
    with pytest.raises(CloudUnreachable, match="marker"):
        cloud.survey()


def test_throttling_says_how_long_to_wait(openstack):
    cloud = openstack.cloud()
    for status, headers, wait_s in [(429, {"Retry-After": "7"}, 7), (413, {"Retry-After": "3"}, 3), (429, {}, None)]:
        openstack.wire.spoil("GET /servers/detail", fault(status, "slow down", **headers))
        with pytest.raises(CloudThrottled) as raised:
            cloud.survey()
        assert raised.value.retry_after_s == wait_s


def test_a_full_quota_is_not_a_refusal(openstack):
    cloud, openstack.nova.max_cores = openstack.cloud(), 3
    with pytest.raises(CloudFull, match="Quota exceeded for cores"):
        cloud.create(wish(openstack, flavour="large"))
    openstack.nova.max_cores = 4
    openstack.wire.spoil("POST /servers", fault(403, "Policy doesn't allow os_compute_api:servers:create"))
    with pytest.raises(CloudRefused, match="Policy"):
        cloud.create(wish(openstack, flavour="large"))
    assert running(cloud, wish(openstack, flavour="large")).address == "192.0.2.1"


def test_a_creation_whose_answer_was_lost_is_found_by_its_tag_and_not_by_its_name(openstack):
    cloud, request = openstack.cloud(), wish(openstack)
    namesake = openstack.add_stranger(request.tag)
    openstack.wire.spoil("POST /servers", fault(504, "Gateway Timeout"), after_effect=True)
    with pytest.raises(CloudUnreachable):
        cloud.create(request)
    assert [namesake, cloud.create(request)] == list(openstack.nova.servers)


def test_the_request_has_the_pools_settings(openstack):
    cloud = openstack.cloud(networks=["private"], security_groups=["ssh"], zone="b")
    sent = openstack.nova.wishes[cloud.create(wish(openstack, user_data="#!/bin/sh\necho é\n"))]
    assert sent["networks"] == [{"uuid": each} for each in NETWORKS]
    assert (sent["security_groups"], sent["availability_zone"]) == ([{"name": "ssh"}], "b")
    assert sent["user_data"].decode() == "#!/bin/sh\necho é\n"
    assert {each.name: each.gpus for each in openstack.cloud(flavours=[]).flavours()} == {
        "small": 0,
        "large": 0,
        "gpu": 2,
    }


@pytest.mark.parametrize(
    ("way", "status", "state"),
    [("shelve", "SHELVED_OFFLOADED", VmState.STOPPED), ("suspend", "SUSPENDED", VmState.SAVED)],
)
def test_a_vm_holds_its_cores_until_it_is_saved(openstack, way, status, state):
    cloud = openstack.cloud(save=way)
    vm = running(cloud, wish(openstack))
    cloud.save(vm.id)
    with pytest.raises(CloudUnreachable, match="still"):
        cloud.resume(vm.id)
    assert [living(cloud)[vm.id].state for _ in range(2)] == [VmState.STOPPING, state]
    assert openstack.nova.servers[vm.id]["status"] == status
    cloud.resume(vm.id)
    assert [living(cloud)[vm.id].state for _ in range(2)] == [VmState.STARTING, VmState.RUNNING]


def test_failures_come_later_with_their_reason_and_delete_nothing(openstack):
    cloud = openstack.cloud()
    vm = running(cloud, wish(openstack))
    openstack.nova.next_fault = "Image upload failed"
    cloud.save(vm.id)
    assert until(cloud, vm.id, VmState.FAILED).reason == "Image upload failed"
    with pytest.raises(CloudRefused, match="Image upload failed"):
        cloud.save(vm.id)
    openstack.nova.next_fault = "No valid host was found."
    assert until(cloud, cloud.create(wish(openstack, "2")), VmState.FAILED).reason == "No valid host was found."
    assert not openstack.wire.sent("DELETE /servers/ID")


def test_a_cell_that_is_down_hides_no_vm(openstack):
    cloud = openstack.cloud()
    vm = running(cloud, wish(openstack))
    openstack.nova.servers[vm.id] = {"id": vm.id, "status": "UNKNOWN"}
    for call in (cloud.survey, lambda: cloud.delete(vm.id)):
        with pytest.raises(CloudUnreachable, match="part of the cloud is down"):
            call()


def test_a_token_that_has_expired_is_replaced(openstack):
    cloud, stranger = openstack.cloud(), openstack.add_stranger()
    cloud.survey()
    openstack.nova.tokens.clear()
    assert list(living(cloud)) == [stranger]


def test_a_cloud_that_is_too_old_is_refused_by_name(openstack):
    openstack.add_stranger()
    openstack.nova.max_version = "2.38"
    with pytest.raises(CloudRefused, match=r"2\.47"):
        openstack.cloud().survey()
