"""A VM's disks. They are made through libvirt, so the hypervisor may be another host, and the daemon another user."""

import io
import json
from xml.etree.ElementTree import Element

import libvirt
import pycdlib
from defusedxml.ElementTree import fromstring

from anyq.clouds.cloud import CloudRefused, Terms, VmRequest
from anyq.clouds.common import ssh_keys
from anyq.clouds.libvirt.domains import DISK, SEED, TERMS, node, text

SECTOR_BYTES = 512


class Volumes:
    def __init__(self, connection: libvirt.virConnect, storage: str, tag: str) -> None:
        self._connection, self._tag = connection, tag
        self._pool = connection.storagePoolLookupByName(storage)
        self.folder: str = fromstring(self._pool.XMLDesc()).findtext("target/path")

    def image(self, name: str) -> libvirt.virStorageVol:
        if self._find(name) is None:
            self._pool.refresh()  # It may have been copied into the folder.
        if (found := self._find(name)) is None:
            raise CloudRefused(f"there is no image {name!r} in the storage pool {self._pool.name()} ({self.folder})")
        return found

    def make_disk(self, image: libvirt.virStorageVol, size_mib: int) -> None:
        """An overlay: the image itself is only read."""
        if self._find(self._tag + DISK) is None:
            form = fromstring(image.XMLDesc()).find("target/format").get("type")
            backing = node("backingStore", node("path", image.path()), node("format", type=form))
            self._make(DISK, max(size_mib * 2**20, image.info()[1]), "qcow2", backing)

    def write_seed(self, request: VmRequest) -> None:
        """What cloud-init calls a NoCloud data source."""
        about = {"instance-id": self._tag, "local-hostname": self._tag, "public-keys": ssh_keys(request)}
        seed, content = pycdlib.PyCdlib(), io.BytesIO()
        seed.new(interchange_level=3, vol_ident="cidata", rock_ridge="1.09")
        for name, value in {"meta-data": json.dumps(about, ensure_ascii=False), "user-data": request.user_data}.items():
            data, iso_path = value.encode(), f"/{name.replace('-', '_').upper()}.;1"
            seed.add_fp(io.BytesIO(data), len(data), iso_path, rr_name=name, file_mode=0o100400)
        seed.write_fp(content)
        self._write(SEED, content.getvalue())

    def write_terms(self, terms: Terms) -> None:
        """In place: the guest sees the change the next time that it opens the disk."""
        self._write(TERMS, f"{terms.text()}\n".encode().ljust(SECTOR_BYTES))

    def delete(self) -> None:
        for suffix in (DISK, SEED, TERMS):
            if (volume := self._find(self._tag + suffix)) is not None:
                volume.delete()

    def _find(self, name: str) -> libvirt.virStorageVol | None:
        try:
            return self._pool.storageVolLookupByName(name)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_STORAGE_VOL:
                raise
            return None

    def _make(self, suffix: str, size: int, form: str, *more: Element) -> libvirt.virStorageVol:
        target = node("target", node("format", type=form), node("permissions", node("mode", "0600")))
        volume = node("volume", node("name", self._tag + suffix), node("capacity", size), target, *more)
        return self._pool.createXML(text(volume))

    def _write(self, suffix: str, content: bytes) -> None:
        volume = self._find(self._tag + suffix) or self._make(suffix, len(content), "raw")
        stream, unsent = self._connection.newStream(), io.BytesIO(content)
        volume.upload(stream, 0, len(content))
        stream.sendAll(lambda _stream, count, _: unsent.read(count), None)
        stream.finish()
