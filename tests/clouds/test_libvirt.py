"""On real libvirt and QEMU, with nothing to boot. Guests are in tests/system/test_vms.py."""

import contextlib

import pytest

from anyq.clouds.cloud import CloudError, CloudRefused, Terms, VmState
from tests.clouds.driving import living, running, wish


class Killed(BaseException):
    pass


@pytest.fixture
def cloud(libvirt):
    return libvirt.cloud(image="blank.qcow2")


@contextlib.contextmanager
def killed_at(method, after=0):
    """The caller dies as it is about to call this method of libvirt's, having called it `after` times."""
    import libvirt

    kind, name = method.split(".")
    real, calls = getattr(getattr(libvirt, kind), name), iter(range(after))

    def call(*arguments):
        if next(calls, None) is None:
            raise Killed
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(getattr(libvirt, kind), name, call)
        yield


def test_a_creation_cut_short_at_any_step_is_listed_and_can_be_finished(libvirt, cloud):
    request = wish(libvirt, image="blank.qcow2")
    steps = [("virStoragePool.createXML", 0), ("virStoragePool.createXML", 1), ("virStream.sendAll", 0)]
    for step in [*steps, ("virDomain.create", 0), ("virDomain.setMetadata", 0)]:
        with killed_at(*step):
            cloud.create(request, Terms(kind="allocated"))
        assert [(each.tag, each.state) for each in cloud.survey()] == [(request.tag, VmState.STARTING)]
    vm = running(cloud, request, Terms(kind="allocated"))
    assert (list(living(cloud)), libvirt.terms(vm)["kind"], len(libvirt.volumes())) == ([vm.id], "allocated", 3)

    for step in [("virDomain.destroy", 0), ("virStorageVol.delete", 1), ("virDomain.undefineFlags", 0)]:
        with killed_at(*step):
            cloud.delete(vm.id)
        assert living(cloud)[vm.id].state == VmState.DELETING
    cloud.delete(vm.id)
    assert (cloud.survey(), libvirt.volumes()) == ([], [])


def test_a_half_made_vm_can_be_deleted(libvirt, cloud):
    with killed_at("virDomain.create"):
        cloud.create(wish(libvirt, image="blank.qcow2"))
    cloud.delete(cloud.survey()[0].id)
    assert (cloud.survey(), libvirt.volumes()) == ([], [])


def test_a_vm_that_cannot_start_leaves_nothing(libvirt):
    cloud = libvirt.cloud(network="nowhere")
    with pytest.raises(CloudRefused, match="nowhere"):
        cloud.create(wish(libvirt))
    assert (cloud.survey(), libvirt.volumes()) == ([], [])


def test_a_failed_save_leaves_the_vm_running_and_a_deleted_one_leaves_no_memory(libvirt, cloud):
    vm, saves = running(cloud, wish(libvirt, image="blank.qcow2")), libvirt.folder / "config/libvirt/qemu/save"
    disks = libvirt.volumes()
    saves.chmod(0o500)
    try:
        with pytest.raises(CloudError, match="Permission denied"):
            cloud.save(vm.id)
    finally:
        saves.chmod(0o700)
    assert (living(cloud)[vm.id], libvirt.volumes()) == (vm, disks)
    assert {(libvirt.folder / "images" / name).stat().st_mode & 0o777 for name in disks} == {0o600}
    cloud.save(vm.id)
    assert living(cloud)[vm.id].state == VmState.SAVED
    cloud.delete(vm.id)
    assert not list(saves.iterdir())


def test_a_copy_with_our_mark_or_a_namesake_is_a_stranger(libvirt, cloud):
    request = wish(libvirt, image="blank.qcow2")
    mark = f"<a:vm xmlns:a='urn:anyq:vm' tag='{request.tag}' flavour='small' storage='default' phase='made'/>"
    copy = libvirt.add_stranger(request.tag, mark)
    with pytest.raises(CloudRefused, match="left alone"):
        cloud.delete(copy)
    with pytest.raises(CloudRefused, match="already exists"):
        cloud.create(request)
    assert [(each.id, each.tag, each.state) for each in cloud.survey()] == [(copy, "", VmState.RUNNING)]
