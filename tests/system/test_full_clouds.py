"""A lease waits while its cloud has no room, however the cloud says so. Against the stand-in for OpenStack."""

import pytest

from tests.clouds import beds
from tests.clouds.openstack_stand_in import fault
from tests.system.test_leases import lease, user_of
from tests.testbed import wait_until

NO_HOST = "No valid host was found. There are not enough hosts available."
OVER_A_LIMIT = (
    "Project p is over a limit for [Resource class:VCPU is over limit of 4 due to current usage 4 and delta 1]"
)


@pytest.fixture
def openstack():
    with beds.openstack() as bed:
        yield bed


def test_a_lease_waits_while_the_project_is_over_a_limit(make_user, openstack):
    openstack.wire.spoil("POST /servers", fault(403, OVER_A_LIMIT))
    anyq = user_of(make_user, openstack)
    anyq("lease", "create")
    lease(anyq, 1, state="running")
    assert len(openstack.wire.sent("POST /servers")) == 2


@pytest.mark.parametrize(("words", "restarts"), [(NO_HOST, False), (OVER_A_LIMIT, True)], ids=["host", "limit"])
def test_a_lease_waits_for_a_host_and_leaves_no_failed_server(make_user, openstack, words, restarts):
    nova = openstack.nova
    nova.build_fault = words
    anyq = user_of(make_user, openstack)
    anyq("lease", "create")
    wait_until(lambda: words in str(anyq.json("lease", "list", 1)))
    if restarts:
        anyq.kill_server()
    nova.build_fault = None
    lease(anyq, 1, state="running")
    assert [server["status"] for server in nova.servers.values()] == ["ACTIVE"]


def test_a_lease_that_is_released_while_it_waits_leaves_nothing(make_user, openstack):
    openstack.nova.build_fault = NO_HOST
    anyq = user_of(make_user, openstack)
    anyq("lease", "create")
    wait_until(lambda: NO_HOST in str(anyq.json("lease", "list", 1)))
    anyq("lease", "release", 1)
    lease(anyq, 1, state="released")
    wait_until(lambda: not openstack.nova.servers)


def test_a_lease_whose_server_fails_for_another_reason_is_not_tried_again(make_user, openstack):
    openstack.nova.build_fault = "Image is unacceptable"
    anyq = user_of(make_user, openstack)
    anyq("lease", "create")
    assert "Image is unacceptable" in str(lease(anyq, 1, state="failed"))
    assert len(openstack.wire.sent("POST /servers")) == 1
