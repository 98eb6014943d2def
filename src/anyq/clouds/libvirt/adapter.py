"""Each call has a connection of its own, so that a daemon that restarts costs at most one call."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import libvirt
from defusedxml.ElementTree import fromstring

from anyq.clouds import common
from anyq.clouds.cloud import (
    CloudError,
    CloudFull,
    CloudRefused,
    CloudUnreachable,
    Flavour,
    Terms,
    Vm,
    VmRequest,
    VmState,
)
from anyq.clouds.libvirt import domains
from anyq.clouds.libvirt.domains import Mark, Phase
from anyq.clouds.libvirt.volumes import Volumes

if TYPE_CHECKING:
    from anyq.config.clouds import LibvirtConfig

SHUTDOWN_POLL_S = 0.2
_SHORTAGES = ("No space left", "Disk quota exceeded", "Cannot allocate memory")
# The last two are what an earlier call of ours causes, if the daemon is still carrying it out.
_PASSING = (
    libvirt.VIR_ERR_NO_CONNECT,
    libvirt.VIR_ERR_INVALID_CONN,
    libvirt.VIR_ERR_RPC,
    libvirt.VIR_ERR_OPERATION_TIMEOUT,
    libvirt.VIR_ERR_OPERATION_INVALID,
    libvirt.VIR_ERR_STORAGE_VOL_EXIST,
)
_WITH_ALL_ITS_STATE = (
    libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
    | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
    | libvirt.VIR_DOMAIN_UNDEFINE_NVRAM
)


class Libvirt:
    settle_s = 10.0  # Only a call that outlives its caller shows late.
    recreate_s = 0.0

    def __init__(self, config: "LibvirtConfig", tag_prefix: str) -> None:
        self._config, self._prefix = config, tag_prefix
        libvirt.registerErrorHandler(lambda *_: None, None)  # Or it prints each one as well as raising it.

    def flavours(self) -> list[Flavour]:
        with self._connected() as connection:
            arch = connection.getInfo()[0]
        sizes = {
            name: Flavour(
                name=name, cpus=size.cpus, memory_mib=int(size.memory), disk_mib=int(size.disk or 0), arch=arch
            )
            for name, size in self._config.flavours.items()
        }
        return common.listed_flavours(self._config, sizes)

    def create(self, request: VmRequest, terms: Terms | None = None) -> str:
        vm_id = domains.id_of(request.tag)
        with self._connected() as connection:
            found = self._find(connection, vm_id)
            if found and found[1].phase != Phase.MAKING:
                return vm_id
            try:
                domain, mark = found if found and found[0].isActive() else self._start(connection, request, terms)
            except libvirt.libvirtError as error:
                if not isinstance(_translated(error, connection), CloudUnreachable):
                    self.delete(vm_id)  # It has never run.
                raise
            _set_mark(domain, mark._replace(phase=Phase.MADE))
        return vm_id

    def survey(self) -> list[Vm]:
        found = []
        with self._connected() as connection:
            for domain in connection.listAllDomains():
                with _unless(libvirt.VIR_ERR_NO_DOMAIN):
                    found.append(self._describe(domain))
        return found

    def save(self, vm_id: str) -> None:
        with self._connected() as connection:
            if (domain := self._own(connection, vm_id)[0]).isActive():
                domain.managedSave()  # If this fails, libvirt lets the guest run on.

    def stop(self, vm_id: str) -> None:
        with self._connected() as connection:
            domain, deadline = self._own(connection, vm_id)[0], time.monotonic() + self._config.shutdown_timeout
            with _unless(libvirt.VIR_ERR_OPERATION_INVALID):  # It is not running.
                domain.shutdown()
            while domain.isActive() and time.monotonic() < deadline:
                time.sleep(SHUTDOWN_POLL_S)
            _pull_the_plug(domain)

    def resume(self, vm_id: str) -> None:
        with self._connected() as connection:
            if not (domain := self._own(connection, vm_id)[0]).isActive():
                domain.create()

    def delete(self, vm_id: str) -> None:
        with self._connected() as connection:
            if found := self._find(connection, vm_id):
                domain, mark = found
                _set_mark(domain, mark._replace(phase=Phase.DELETING))
                _pull_the_plug(domain)
                Volumes(connection, mark.storage, mark.tag).delete()
                domain.undefineFlags(_WITH_ALL_ITS_STATE)

    def tell(self, vm_id: str, terms: Terms) -> None:
        with self._connected() as connection:
            _, mark = self._own(connection, vm_id)
            Volumes(connection, mark.storage, mark.tag).write_terms(terms)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[libvirt.virConnect]:
        connection = None
        try:
            connection = libvirt.open(self._config.uri)
            yield connection
        except libvirt.libvirtError as error:
            raise _translated(error, connection) from error
        finally:
            if connection is not None:
                with contextlib.suppress(libvirt.libvirtError):
                    connection.close()

    def _start(
        self, connection: libvirt.virConnect, request: VmRequest, terms: Terms | None
    ) -> tuple[libvirt.virDomain, Mark]:
        config = self._config
        volumes = Volumes(connection, config.storage, request.tag)
        image = volumes.image(common.checked_image(config, self._prefix, request))
        mark = Mark(request.tag, request.flavour, config.storage, Phase.MAKING)
        has_kvm = (
            not config.emulate and fromstring(connection.getCapabilities()).find("*/*/domain[@type='kvm']") is not None
        )
        domain = connection.defineXML(domains.definition(config, mark, volumes.folder, has_kvm, terms is not None))
        volumes.make_disk(image, int(config.flavours[request.flavour].disk or 0))
        volumes.write_seed(request)
        if terms is not None:
            volumes.write_terms(terms)
        domain.create()
        return domain, mark

    def _find(self, connection: libvirt.virConnect, vm_id: str) -> tuple[libvirt.virDomain, Mark] | None:
        with _unless(libvirt.VIR_ERR_NO_DOMAIN):
            domain = connection.lookupByUUIDString(vm_id)
            if (mark := _mark_of(domain)) is None or not common.own_tag(mark.tag, self._prefix):
                raise common.not_ours(vm_id)
            return domain, mark
        return None

    def _own(self, connection: libvirt.virConnect, vm_id: str) -> tuple[libvirt.virDomain, Mark]:
        if (found := self._find(connection, vm_id)) is None or found[1].phase == Phase.DELETING:
            raise common.no_such_vm(vm_id)
        return found

    def _describe(self, domain: libvirt.virDomain) -> Vm:
        mark, (_, memory_kib, _, cpus, _) = _mark_of(domain), domain.info()
        tag, (state, reason) = common.own_tag(mark and mark.tag, self._prefix), _state_of(domain, mark)
        has_address = tag and state == VmState.RUNNING and self._config.network != "user"
        return Vm(
            id=domain.UUIDString(),
            tag=tag,
            state=state,
            name=domain.name(),
            flavour=mark.flavour if mark else "",
            cpus=cpus,
            memory_mib=memory_kib // 1024,
            address=_address_of(domain) if has_address else None,
            reason=reason,
            is_anyqs=mark is not None,
        )


def _translated(error: libvirt.libvirtError, connection: libvirt.virConnect | None) -> CloudError:
    if connection is None or not connection.isAlive() or error.get_error_code() in _PASSING:
        return CloudUnreachable(str(error))
    return (CloudFull if any(words in str(error) for words in _SHORTAGES) else CloudRefused)(str(error))


@contextlib.contextmanager
def _unless(code: int) -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() != code:
            raise


def _pull_the_plug(domain: libvirt.virDomain) -> None:
    with _unless(libvirt.VIR_ERR_OPERATION_INVALID):  # It is not running.
        domain.destroy()


def _mark_of(domain: libvirt.virDomain) -> Mark | None:
    definition = fromstring(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE))
    found = definition.find(f"metadata/{{{domains.NAMESPACE}}}vm")
    if found is None or domains.id_of(found.get("tag", "")) != domain.UUIDString():
        return None
    return Mark(*(found.get(name, "") for name in Mark._fields))


def _set_mark(domain: libvirt.virDomain, mark: Mark) -> None:
    kind, lasting = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_CONFIG
    domain.setMetadata(kind, mark.xml(), "anyq", domains.NAMESPACE, lasting)


def _state_of(domain: libvirt.virDomain, mark: Mark | None) -> tuple[VmState, str]:
    if mark is not None and mark.phase != Phase.MADE:
        return VmState.STARTING if mark.phase == Phase.MAKING else VmState.DELETING, ""
    match domain.state():
        case [libvirt.VIR_DOMAIN_SHUTOFF, _]:
            return VmState.SAVED if domain.hasManagedSaveImage() else VmState.STOPPED, ""
        case [libvirt.VIR_DOMAIN_SHUTDOWN, _] | [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_SAVE]:
            return VmState.STOPPING, ""
        case [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP]:
            return VmState.STARTING, ""
        case [libvirt.VIR_DOMAIN_PAUSED, _]:
            return VmState.RUNNING, "paused"
        case [libvirt.VIR_DOMAIN_CRASHED, _]:
            return VmState.FAILED, "crashed"
    return VmState.RUNNING, ""


def _address_of(domain: libvirt.virDomain) -> str | None:
    with contextlib.suppress(libvirt.libvirtError):  # Not every network hands out addresses itself.
        for interface in domain.interfaceAddresses(libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_LEASE).values():
            for address in interface["addrs"] or ():
                return str(address["addr"])
    return None
