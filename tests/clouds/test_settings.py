import email
import json
import sys

import pytest

from anyq.clouds import common, registry
from anyq.clouds.cloud import VmRequest
from anyq.config.kinds import read_pool
from anyq.errors import AnyqError, InputError

EC2 = {"kind": "ec2", "endpoint": "https://ec2.example.org", "region": "eu-west-1", "image": "ami-0123"}
EC2 |= {"flavours": ["m5.large"], "max_instances": 50}
LIBVIRT = {"kind": "libvirt", "flavours": {"small": {"cpus": 1, "memory": "1G"}}}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (EC2 | {"flavours": []}, "pools.c.flavours: expected array of length >= 1"),
        (EC2 | {"budget": 10}, "without a price for 'm5.large'"),
        (EC2 | {"prices": {"m5.lrage": 1}}, "'m5.lrage' is not one of the pool's flavours"),
        (EC2 | {"prices": {"m5.large": float("nan")}}, "pools.c.prices"),
        (EC2 | {"endpoint": "http://ec2.example.org"}, "boot data is secret"),
        (EC2 | {"endpoint": "http://127.0.0.1.example.org"}, "boot data is secret"),
        (EC2 | {"flavors": []}, "pools.c.flavors: unknown key; the keys here are .*flavours"),
        (EC2 | {"server_address": "https://anyq.example.org"}, "pools.c.server_address: expected an address"),
        ({"kind": "openstack", "budget": 1}, "must list its flavours"),
        (LIBVIRT | {"prices": {"small": 1}}, 'cost money.*budget = "unlimited"'),
        ({"kind": "ec2", "flavours": ["m5.large"]}, "cost money"),
        (EC2 | {"endpoint": "https://ec2.eu-west-1.amazonaws.com"}, "cost money"),
        (EC2 | {"budget": "none"}, "pools.c.budget"),
        (LIBVIRT | {"spot": True}, "only a pool of kind ec2"),
        (LIBVIRT | {"flavours": {"small": {"cpus": 1}}}, "pools.c.flavours: .*memory"),
        (LIBVIRT | {"flavours": ["small"]}, "pools.c.flavours: expected a table"),
    ],
)
def test_mistakes_are_named(table, words):
    with pytest.raises(InputError, match=words):
        read_pool("c", table)


def test_what_is_paid_for_or_external_needs_opting_into():
    priced = LIBVIRT | {"prices": {"small": 1}, "budget": "unlimited"}
    tables = [LIBVIRT, EC2 | {"external": False}, EC2, {"kind": "openstack"}, priced]
    assert [read_pool("c", each).needs_opt_in for each in tables] == [False, False, True, True, True]


def test_spending_without_a_cap_needs_no_prices():
    assert read_pool("c", {"kind": "ec2", "flavours": ["m5.large"], "budget": "unlimited"}).spending_cap is None


def test_leases_get_only_the_images_that_are_offered():
    pool = read_pool("c", EC2 | {"images": {"debian": "ami-1"}})
    assert [pool.image_for(each) for each in (None, "debian", "ami-1")] == ["ami-0123", "ami-1", "ami-1"]
    with pytest.raises(InputError, match="the pool's images are: ami-0123, debian"):
        pool.image_for("ami-2")
    assert read_pool("c", EC2 | {"any_image": True}).image_for("ami-2") == "ami-2"


def test_vms_dial_an_address_that_they_can_reach():
    def way(table, host):
        return read_pool("c", table).way_to((host, 7400))

    assert way(EC2, "192.0.2.1") == ("192.0.2.1", 7400)
    assert way(EC2 | {"server_address": "anyq.example.org"}, "127.0.0.1") == ("anyq.example.org", 7400)
    assert way(EC2 | {"server_address": "[2001:db8::1]:443"}, "::1") == ("2001:db8::1", 443)
    assert way(LIBVIRT | {"network": "user"}, "127.0.0.1") == ("10.0.2.2", 7400)
    with pytest.raises(AnyqError, match=r"set server\.listen"):
        way(LIBVIRT, "127.0.0.1")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(InputError, match=r"pip install 'anyq\[ec2\]'"):
        registry.make_cloud(read_pool("c", EC2), "anyq-")


SCRIPT = "#!/bin/sh\necho 'é'\nFrom here\n"
MULTIPART = (
    'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="b"\n\n--b\nContent-Type: text/x-shellscript\n\n'
)


@pytest.mark.parametrize("user_data", [SCRIPT, f"{MULTIPART}{SCRIPT}\n--b--\n"])
def test_ssh_keys_join_user_data_and_leave_it_as_it_was(user_data):
    keys = '# mine\r\nssh-ed25519 AAAA "a: b"\r\n\r\nssh-rsa BBBB\r\n'
    request = VmRequest(tag="anyq-1", image="", flavour="", ssh_key=keys, user_data=user_data)
    message = email.message_from_bytes(common.user_data_with_keys(request, 16384))
    theirs, ours = (part.get_payload(decode=True).decode() for part in message.walk() if not part.is_multipart())
    assert theirs == SCRIPT
    assert json.loads(ours.partition("\n")[2])["ssh_authorized_keys"] == ['ssh-ed25519 AAAA "a: b"', "ssh-rsa BBBB"]
