"""Three clouds to test against: real libvirt, moto for EC2, and a stand-in for OpenStack.

A bed has `table`, its pool's settings, and `env`, which gives a client made-up credentials and hides any real ones.
"""

import contextlib
import json
import os
import re
import subprocess
import uuid
from unittest import mock

from anyq.clouds.registry import make_cloud
from anyq.config.kinds import read_pool
from tests import testbed
from tests.clouds import openstack_stand_in
from tests.clouds.wire import Wire, serving

PREFIX = "anyq-test-"


class CloudBed:
    def cloud(self, prefix=PREFIX, **settings):
        return make_cloud(read_pool("cloud", self.table | settings), prefix)

    def toml(self, name="cloud", **settings):
        return f"[pools.{name}]\n" + "".join(
            f"{key} = {_toml(value)}\n" for key, value in (self.table | settings).items()
        )

    @contextlib.contextmanager
    def in_this_process(self):
        kept = {name: value for name, value in os.environ.items() if not re.match(r"(?i)AWS_|OS_|\w+_proxy", name)}
        with mock.patch.dict(os.environ, kept | self.env, clear=True):
            yield self


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


class Libvirt(CloudBed):
    def __init__(self, bed):
        self.bed, self.folder, self.uri, self.env = bed, bed.folder, bed.env["LIBVIRT_DEFAULT_URI"], {}
        self.table = {"kind": "libvirt", "uri": self.uri, "image": "guest.qcow2", "network": "user", "emulate": True}
        self.table |= {"flavours": {"small": {"cpus": 1, "memory": 160}}, "console_logs": str(self.folder / "consoles")}
        # It has nothing to boot, which spares the processor where no guest is needed.
        self.virsh("vol-create-as", "default", "blank.qcow2", "1M", "--format", "qcow2")

    def virsh(self, *arguments, **options):
        command = ["virsh", "--quiet", "--connect", self.uri, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    def add_stranger(self, name="stranger", metadata=""):
        number = str(uuid.uuid4())
        parts = f"<name>{name}</name><uuid>{number}</uuid><metadata>{metadata}</metadata><vcpu>1</vcpu>"
        definition = f"<domain type='qemu'>{parts}<memory unit='MiB'>32</memory><os><type>hvm</type></os></domain>"
        self.virsh("create", "/dev/stdin", input=definition)
        return number

    def console(self, tag):
        path = self.folder / "consoles" / f"{tag}.log"
        return path.read_text(errors="replace").splitlines() if path.exists() else []

    def complaints(self):
        lines = (line for path in (self.folder / "consoles").iterdir() for line in self.console(path.stem))
        return [line for line in lines if re.search("Error|anyq agent: (?!connected)", line)]

    def volumes(self):
        return sorted({path.name for path in (self.folder / "images").iterdir()} - {"guest.qcow2", "blank.qcow2"})

    def terms(self, vm):
        return json.loads((self.folder / "images" / f"{vm.tag}-lease.json").read_text())

    def reset(self):
        for name in self.virsh("list", "--name").split():
            self.virsh("destroy", name)
        for name in self.virsh("list", "--all", "--name").split():
            self.virsh("undefine", "--managed-save", name)
        for name in self.volumes():
            self.virsh("vol-delete", "--pool", "default", name)


class Ec2(CloudBed):
    def __init__(self, wire, port):
        import boto3

        self.wire = wire
        self.table = {"kind": "ec2", "endpoint": f"http://127.0.0.1:{port}", "region": "eu-west-1"}
        self.table |= {"image": "ami-03cf127a", "flavours": ["t3.micro", "m5.large"]}
        self.env = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
        self.env |= {
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with self.in_this_process():
            self.api = boto3.Session().client("ec2", self.table["region"], endpoint_url=self.table["endpoint"])

    def add_stranger(self, name="stranger"):
        tags = [{"ResourceType": "instance", "Tags": [{"Key": "Name", "Value": name}]}]
        wish = {"ImageId": self.table["image"], "InstanceType": "c5.xlarge", "TagSpecifications": tags}
        return self.api.run_instances(MinCount=1, MaxCount=1, **wish)["Instances"][0]["InstanceId"]

    def instance(self, number):
        return self.api.describe_instances(InstanceIds=[number])["Reservations"][0]["Instances"][0]

    def terms(self, vm):
        return json.loads(next(tag["Value"] for tag in self.instance(vm.id)["Tags"] if tag["Key"] == "anyq-lease"))

    def terminate_for_capacity(self, number):
        from moto.ec2.models.instances import StateReason

        self.api.terminate_instances(InstanceIds=[number])
        code = "Server.InsufficientInstanceCapacity"
        self._backend().get_instance(number).state_reason = StateReason(f"{code}: Insufficient capacity.", code)

    def _backend(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.ec2.models import ec2_backends

        return ec2_backends[DEFAULT_ACCOUNT_ID][self.table["region"]]

    def reset(self):
        self._backend().reservations.clear()  # A whole reset reloads its images.
        self.wire.reset()


class OpenStack(CloudBed):
    def __init__(self, wire, port, folder):
        self.wire, self.nova = wire, wire.app
        self.table = {"kind": "openstack", "cloud": "stand-in", "image": "debian", "flavours": ["small", "large"]}
        auth = {"auth_url": f"http://127.0.0.1:{port}/identity/v3", "application_credential_id": "made-up"}
        auth["application_credential_secret"] = openstack_stand_in.SECRET
        entry = {"auth_type": "v3applicationcredential", "auth": auth, "region_name": "one"}
        (folder / "clouds.yaml").write_text(json.dumps({"clouds": {"stand-in": entry}}))
        self.env = dict.fromkeys(("OS_CLIENT_CONFIG_FILE", "OS_CLIENT_SECURE_FILE"), str(folder / "clouds.yaml"))

    def add_stranger(self, name="stranger"):
        return self.nova.add(name, "2")

    def terms(self, vm):
        return json.loads(self.nova.servers[vm.id]["metadata"]["anyq-lease"])

    def reset(self):
        self.nova.reset()
        self.wire.reset()


@contextlib.contextmanager
def libvirt():
    with testbed.started("vm") as bed:
        yield Libvirt(bed)


@contextlib.contextmanager
def ec2():
    from moto.moto_server.werkzeug_app import create_backend_app

    with serving(wire := Wire(create_backend_app("ec2"), lambda request: request.form["Action"])) as port:
        yield Ec2(wire, port)


@contextlib.contextmanager
def openstack():
    def name_of(request):
        return f"{request.method} " + re.sub(r"[0-9a-f-]{36}", "ID", request.path.removeprefix("/compute/v2.1"))

    with (
        serving(wire := Wire(openstack_stand_in.StandIn(), name_of)) as port,
        testbed.shared_folder(os.geteuid()) as folder,
    ):
        yield OpenStack(wire, port, folder)
