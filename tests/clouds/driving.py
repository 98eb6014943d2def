from anyq.clouds.cloud import VmRequest, VmState
from tests.clouds.beds import PREFIX
from tests.testbed import wait_until

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIMadeUpMadeUpMadeUp zoë@laptop"


def wish(bed, name="1", **fields):
    usual = {"tag": PREFIX + name, "image": bed.table["image"], "flavour": next(iter(bed.table["flavours"]))}
    return VmRequest(**usual | fields)


def living(cloud):
    return {vm.id: vm for vm in cloud.survey() if vm.state != VmState.GONE}


def until(cloud, vm_id, *states):
    return wait_until(lambda: (vm := living(cloud).get(vm_id)) and vm.state in states and vm)


def running(cloud, request, terms=None):
    return until(cloud, cloud.create(request, terms), VmState.RUNNING)
