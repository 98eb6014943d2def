"""What EC2's documentation describes and moto does not do is put on the wire by hand."""

import base64
import re

import pytest
from werkzeug.wrappers import Response

from anyq.clouds import ec2 as adapter
from anyq.clouds.cloud import CloudFull, CloudRefused, CloudThrottled, CloudUnreachable, Terms, VmState
from tests.clouds.driving import living, running, wish

NOTHING_LISTED = "<DescribeInstancesResponse><reservationSet/></DescribeInstancesResponse>"


def error(code, status=400, message="so it says"):
    errors = f"<Errors><Error><Code>{code}</Code><Message>{message}</Message></Error></Errors>"
    return Response(f"<Response>{errors}<RequestID>1</RequestID></Response>", status)


def test_errors_are_told_apart_and_never_retried_here(ec2):
    cloud = ec2.cloud()
    for code, status, kind in [
        ("RequestLimitExceeded", 503, CloudThrottled),
        ("InstanceLimitExceeded", 400, CloudFull),
        ("VcpuLimitExceeded", 400, CloudFull),
        ("InsufficientInstanceCapacity", 500, CloudFull),
        ("MaxSpotInstanceCountExceeded", 400, CloudFull),
        ("InternalError", 500, CloudUnreachable),
        ("RequestExpired", 400, CloudUnreachable),
        ("IdempotentParameterMismatch", 400, CloudUnreachable),
        ("UnauthorizedOperation", 403, CloudRefused),
        ("InvalidSubnetID.NotFound", 400, CloudRefused),
    ]:
        ec2.wire.reset()
        ec2.wire.spoil("RunInstances", error(code, status))
        with pytest.raises(kind, match=f"{code}: so it says") as raised:
            cloud.create(wish(ec2))
        assert (raised.type, len(ec2.wire.sent("RunInstances"))) == (kind, 1)
    assert not living(cloud)


@pytest.mark.parametrize("answer", [error("Unavailable", 503), Response("Bad Gateway", 502)], ids=["own", "proxy"])
def test_a_launch_whose_answer_was_lost_is_found_by_its_tag(ec2, answer):
    ec2.wire.spoil("RunInstances", answer, after_effect=True)
    with pytest.raises(CloudUnreachable):
        ec2.cloud().create(wish(ec2))
    assert [ec2.cloud().create(wish(ec2))] == list(living(ec2.cloud()))


def test_a_launch_that_is_not_listed_yet_is_repeated_word_for_word(ec2):
    cloud, request = ec2.cloud(), wish(ec2, user_data="#!/bin/sh\n", ssh_key="ssh-ed25519 AAAA")
    cloud.create(request)
    ec2.wire.spoil("DescribeInstances", Response(NOTHING_LISTED))
    cloud.create(request)
    first, second = (each.form for each in ec2.wire.sent("RunInstances"))
    assert first == second
    assert first["ClientToken"] == request.tag


def test_an_instance_that_is_not_known_yet_is_neither_gone_nor_acted_on(ec2):
    cloud = ec2.cloud()
    vm_id = cloud.create(wish(ec2))
    ec2.wire.spoil("DescribeInstances", *[error("InvalidInstanceID.NotFound")] * 2)
    with pytest.raises(CloudUnreachable, match="too new"):
        cloud.save(vm_id)
    cloud.delete(vm_id)
    assert living(cloud)[vm_id].state == VmState.RUNNING


def test_a_survey_has_every_page_or_fails(ec2, monkeypatch):
    monkeypatch.setattr(adapter, "PAGE", 5)
    strangers, cloud = {ec2.add_stranger() for _ in range(6)}, ec2.cloud()
    assert {(each.id, each.cpus, each.memory_mib) for each in cloud.survey()} == {(each, 4, 8192) for each in strangers}
    assert len(ec2.wire.sent("DescribeInstances")) == 2
    ec2.wire.spoil("DescribeInstances", None, error("RequestLimitExceeded", 503))
    with pytest.raises(CloudThrottled):
        cloud.survey()


def test_an_agents_spot_instance_bids_its_price_and_leaves_no_volume(ec2):
    cloud = ec2.cloud(prices={"t3.micro": 0.00005}, budget="unlimited", disk="100G", hibernate=True)
    cloud.create(wish(ec2, spot=True, disposable=True, user_data="#cloud-config\n"))
    (sent,) = (each.form.to_dict() for each in ec2.wire.sent("RunInstances"))
    expected = {
        "InstanceMarketOptions.MarketType": "spot",
        "InstanceMarketOptions.SpotOptions.MaxPrice": "0.000050",
        "InstanceInitiatedShutdownBehavior": "terminate",
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
        "BlockDeviceMapping.1.Ebs.VolumeSize": "100",
        "MetadataOptions.HttpTokens": "required",
        "HibernationOptions.Configured": None,
        "UserData": base64.b64encode(b"#cloud-config\n").decode(),
    }
    assert {name: sent.get(name) for name in expected} == expected


def test_a_lease_hibernates_and_a_refusal_to_do_so_leaves_it_running(ec2):
    cloud = ec2.cloud(hibernate=True, disk="100G")
    vm = running(cloud, wish(ec2, flavour="m5.large", savable=True), Terms(kind="allocated"))
    (sent,) = (each.form for each in ec2.wire.sent("RunInstances"))
    assert (sent["BlockDeviceMapping.1.Ebs.Encrypted"], sent["BlockDeviceMapping.1.Ebs.VolumeSize"]) == ("true", "108")
    assert (sent["InstanceInitiatedShutdownBehavior"], sent["MetadataOptions.InstanceMetadataTags"]) == (
        "stop",
        "enabled",
    )

    ec2.wire.spoil("StopInstances", error("UnsupportedOperation", message="it is not ready to hibernate yet"))
    with pytest.raises(CloudUnreachable):
        cloud.save(vm.id)
    assert living(cloud)[vm.id].state == VmState.RUNNING
    cloud.save(vm.id)
    assert [each.form["Hibernate"] for each in ec2.wire.sent("StopInstances")] == ["true", "true"]

    listing = ec2.wire.pass_on(ec2.wire.sent("DescribeInstances")[-1]).get_data(True)
    reason = "<stateReason><code>Client.UserInitiatedHibernate</code></stateReason>"
    ec2.wire.spoil("DescribeInstances", Response(re.sub("(?s)<stateReason>.*?</stateReason>", reason, listing)))
    assert living(cloud)[vm.id].state == VmState.SAVED


def test_an_instance_that_was_terminated_for_want_of_capacity_is_replaced_under_a_new_token(ec2):
    cloud = ec2.cloud()
    first = cloud.create(wish(ec2))
    ec2.terminate_for_capacity(first)
    assert [(vm.id, vm.lacked_room) for vm in cloud.survey()] == [(first, True)]
    second = cloud.create(wish(ec2, launch=1))
    assert list(living(cloud)) == [second]
    assert len({call.form["ClientToken"] for call in ec2.wire.sent("RunInstances")}) == 2


def test_user_data_past_the_limit_is_refused_before_any_call(ec2):
    with pytest.raises(CloudRefused, match="16,386 bytes, and the cloud takes 16,384"):
        ec2.cloud().create(wish(ec2, user_data="é" * 8193))
    assert not ec2.wire.calls


def test_flavours_have_their_gpus_and_processors(ec2):
    flavours = ec2.cloud(flavours=["g4dn.12xlarge", "m6g.large"]).flavours()
    assert [(each.gpus, each.arch) for each in flavours] == [(4, "x86_64"), (0, "aarch64")]
    with pytest.raises(CloudRefused, match=r"no flavour 'm5\.lrage'"):
        ec2.cloud(flavours=["m5.lrage"]).flavours()
