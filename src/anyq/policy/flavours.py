"""A cloud's flavours as classes of nodes."""

from anyq.adtext import quote
from anyq.clouds.cloud import Flavour
from anyq.nodes import NodeClass


def node_class(flavour: Flavour) -> NodeClass:
    capacity = {"cpus": flavour.cpus, "memory_mib": flavour.memory_mib, "gpus": flavour.gpus}
    arch = {"x86_64": "X86_64", "arm64": "aarch64"}.get(flavour.arch, flavour.arch)
    ad = {"Arch": quote(arch), "OpSys": '"LINUX"', "AnyqFlavour": quote(flavour.name)}
    return NodeClass(
        name=flavour.name,
        capacity=capacity | ({"disk_mib": flavour.disk_mib} if flavour.disk_mib else {}),
        ad=ad | {"AnyqPrice": repr(float(flavour.price_per_hour))},
        nodes={flavour.name: {}},
    )
