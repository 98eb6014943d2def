"""A hypervisor under libvirt, with QEMU."""

from anyq.clouds.libvirt.adapter import Libvirt as Adapter

__all__ = ["Adapter"]
