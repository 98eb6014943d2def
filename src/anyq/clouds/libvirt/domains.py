"""A VM's definition, and the mark in it that says whose it is."""

import uuid
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, tostring

from anyq.clouds.cloud import TERMS_KEY

if TYPE_CHECKING:
    from anyq.config.clouds import LibvirtConfig

NAMESPACE = "urn:anyq:vm"
DISK, SEED, TERMS = ".qcow2", "-seed.iso", "-lease.json"  # After its tag, the names of a VM's volumes.


class Phase(StrEnum):
    """A domain is defined before it has volumes and undefined after, so that no crash leaves one unaccounted for."""

    MAKING = "making"
    MADE = "made"
    DELETING = "deleting"


class Mark(NamedTuple):
    tag: str
    flavour: str
    storage: str
    phase: str

    def xml(self) -> str:
        return text(node("vm", **self._asdict()))


def id_of(tag: str) -> str:
    """A copy of a domain has its mark, but not this id."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{NAMESPACE}:{tag}"))


def node(element: str, /, *content: Element | str | int, **attributes: str) -> Element:
    made = Element(element, attributes)
    made.extend(each for each in content if isinstance(each, Element))
    made.text = "".join(str(each) for each in content if not isinstance(each, Element))
    return made


def text(element: Element) -> str:
    return tostring(element, encoding="unicode")


def definition(config: "LibvirtConfig", mark: Mark, folder: str, has_kvm: bool, has_terms: bool) -> str:
    def disk(suffix: str, target: str, form: str, *more: Element) -> Element:
        source, driver = node("source", file=f"{folder}/{mark.tag}{suffix}"), node("driver", name="qemu", type=form)
        return node("disk", driver, source, node("target", dev=target, bus="virtio"), *more, type="file", device="disk")

    size, card = config.flavours[mark.flavour], node("model", type="virtio")
    log = [node("log", file=f"{config.console_logs}/{mark.tag}.log", append="on")] if config.console_logs else []
    devices = [
        disk(DISK, "vda", "qcow2"),
        disk(SEED, "vdb", "raw", node("readonly")),
        *([disk(TERMS, "vdc", "raw", node("readonly"), node("serial", TERMS_KEY))] if has_terms else []),
        node("interface", card, type="user")
        if config.network == "user"
        else node("interface", card, node("source", network=config.network), type="network"),
        node("serial", *log, type="pty"),
        node("rng", node("backend", "/dev/urandom", model="random"), model="virtio"),
        node("controller", type="usb", model="none"),
        node("memballoon", model="none"),
    ]
    domain = node(
        "domain",
        node("name", mark.tag),
        node("uuid", id_of(mark.tag)),
        node("metadata", node(f"{{{NAMESPACE}}}vm", **mark._asdict())),
        node("vcpu", size.cpus),
        node("memory", int(size.memory), unit="MiB"),
        node("os", node("type", "hvm"), node("boot", dev="hd")),
        node("features", node("acpi"), node("apic")),
        *([node("cpu", mode="host-passthrough")] if has_kvm else []),
        node("devices", *devices),
        type="kvm" if has_kvm else "qemu",
    )
    return text(domain)
