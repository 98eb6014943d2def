"""The kinds of cloud that anyq can drive. Each one's library is loaded only when a pool needs it."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyq.clouds.cloud import Cloud
from anyq.errors import InputError

if TYPE_CHECKING:
    from anyq.config.clouds import CloudConfig

_LIBRARIES = {"libvirt": ("libvirt", "pycdlib"), "openstack": ("openstack",), "ec2": ("boto3",)}


def require_library(kind: str) -> None:
    if not all(map(find_spec, _LIBRARIES[kind])):
        raise InputError(f"a pool of kind {kind} needs a library that is not installed: pip install 'anyq[{kind}]'")


def make_cloud(config: "CloudConfig", tag_prefix: str) -> Cloud:
    """It makes no call yet. `tag_prefix` is that of one pool of one server, and starts no other's."""
    require_library(config.kind)
    cloud: Cloud = import_module(f"anyq.clouds.{config.kind}").Adapter(config, tag_prefix)
    return cloud
