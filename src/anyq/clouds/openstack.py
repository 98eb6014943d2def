"""One project of an OpenStack cloud, from compute API 2.47 (Pike) on."""

import base64
import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import openstack
from keystoneauth1.exceptions import ClientException
from openstack.exceptions import BadRequestException, DuplicateResource, HttpException, NotFoundException, SDKException
from requests import RequestException

from anyq.clouds import common
from anyq.clouds.cloud import (
    AT_REST,
    TAG_KEY,
    TERMS_KEY,
    CloudError,
    CloudFull,
    CloudRefused,
    CloudThrottled,
    CloudUnreachable,
    Flavour,
    Terms,
    Vm,
    VmRequest,
    VmState,
)

if TYPE_CHECKING:
    from anyq.config.clouds import OpenStackConfig

# Nova has no codes for these. "over a limit" is how unified limits say that a quota is used up.
_NO_ROOM = re.compile(
    r"(?i)quota exceeded|is over a limit|number of ports exceeded|no fixed IP addresses available"
    r"|no valid host|insufficient compute resources"
)
_STATES = {  # In all the others it holds its cores.
    "BUILD": VmState.STARTING,
    "SUSPENDED": VmState.SAVED,
    "SHUTOFF": VmState.STOPPED,
    "SHELVED": VmState.STOPPED,
    "SHELVED_OFFLOADED": VmState.STOPPED,
    "ERROR": VmState.FAILED,
    "SOFT_DELETED": VmState.GONE,
    "DELETED": VmState.GONE,
}
_TASKS = {  # The status stays as it was until these are over.
    ("deleting", "soft-deleting"): VmState.DELETING,
    ("shelving", "suspending", "powering-off"): VmState.STOPPING,
    ("unshelving", "resuming", "powering-on", "spawning"): VmState.STARTING,
}


class Adapter:
    settle_s = (
        120.0  # A server is listed once the call that makes it is answered, but a lost call may still be at work.
    )
    recreate_s = settle_s

    def __init__(self, config: "OpenStackConfig", tag_prefix: str) -> None:
        self._config, self._prefix = config, tag_prefix
        self._connection: Any = None
        self._lock = threading.Lock()

    def flavours(self) -> list[Flavour]:
        with self._api() as api:
            found = {each.name: _flavour(each.name, each) for each in api.compute.flavors() if not each.is_disabled}
        return common.listed_flavours(self._config, found)

    def create(self, request: VmRequest, terms: Terms | None = None) -> str:
        config = self._config
        image = common.checked_image(config, self._prefix, request)
        user_data = common.user_data_with_keys(request, self._config.max_user_data_bytes)
        with self._api() as api:
            # Nova has no token that makes a call safe to repeat. The name is a pattern, and is not unique.
            for server in api.compute.servers(name=f"^{request.tag}$"):
                if _tag_of(server) == request.tag and not _lacked_room(server):
                    return str(server.id)
            networks = [{"uuid": api.network.find_network(each, ignore_missing=False).id} for each in config.networks]
            wish = {
                "name": request.tag,
                "image_id": api.image.find_image(image, ignore_missing=False).id,
                "flavor_id": api.compute.find_flavor(request.flavour, ignore_missing=False).id,
                "networks": networks or "auto",
                "metadata": {TAG_KEY: request.tag} | ({TERMS_KEY: terms.text()} if terms else {}),
                "user_data": base64.b64encode(user_data).decode(),
                "security_groups": [{"name": each} for each in config.security_groups],
                "availability_zone": config.zone,
            }
            return str(api.compute.create_server(**{name: value for name, value in wish.items() if value}).id)

    def survey(self) -> list[Vm]:
        with self._api() as api:
            try:
                return [self._describe(each) for each in api.compute.servers()]
            except BadRequestException as error:  # The last server of a page was deleted before we asked for the next.
                raise CloudUnreachable(error.details) from error

    def save(self, vm_id: str) -> None:
        self._put_to_rest(vm_id, self._config.save)

    def stop(self, vm_id: str) -> None:
        """One that is merely shut off keeps its place on its host, so it is shelved where the pool shelves."""
        self._put_to_rest(vm_id, "shelve" if self._config.save == "shelve" else "stop")

    def resume(self, vm_id: str) -> None:
        with self._api() as api:
            server = self._own(api, vm_id)
            if (state := _state_of(server)) == VmState.STOPPING:
                raise CloudUnreachable(f"server {vm_id} is still {server.task_state}")
            if state not in (VmState.STARTING, VmState.RUNNING):
                verb = {"SUSPENDED": "resume", "SHUTOFF": "start"}.get(server.status, "unshelve")
                getattr(api.compute, f"{verb}_server")(server)

    def delete(self, vm_id: str) -> None:
        with self._api() as api:
            if server := self._find(api, vm_id):
                api.compute.delete_server(server)

    def tell(self, vm_id: str, terms: Terms) -> None:
        with self._api() as api:
            api.compute.set_server_metadata(self._own(api, vm_id), **{TERMS_KEY: terms.text()})

    @contextlib.contextmanager
    def _api(self) -> Iterator[Any]:
        config = self._config
        try:
            with self._lock:
                if self._connection is None:
                    given = {"cloud": config.cloud, "auth_url": config.endpoint, "region_name": config.region}
                    options: dict[str, Any] = {name: value for name, value in given.items() if value}
                    self._connection = openstack.connect(
                        app_name="anyq", api_timeout=float(config.call_timeout), **options
                    )
                connection = self._connection
            yield connection
        except HttpException as error:
            raise _translated(error) from error
        except DuplicateResource as error:
            raise CloudRefused(str(error)) from error
        except (SDKException, ClientException, RequestException) as error:
            self._connection = None  # It remembers that a service could not be found, and its old credentials.
            raise CloudUnreachable(str(error)) from error

    def _put_to_rest(self, vm_id: str, verb: str) -> None:
        with self._api() as api:
            server = self._own(api, vm_id)
            if _state_of(server) not in (VmState.STOPPING, *AT_REST):
                getattr(api.compute, f"{verb}_server")(server)

    def _find(self, api: Any, vm_id: str) -> Any:
        try:
            server = api.compute.get_server(vm_id)
        except NotFoundException:
            return None
        if not common.own_tag(_tag_of(server), self._prefix):
            raise common.not_ours(vm_id)
        return server

    def _own(self, api: Any, vm_id: str) -> Any:
        if (server := self._find(api, vm_id)) is None or _state_of(server) in (VmState.DELETING, VmState.GONE):
            raise common.no_such_vm(vm_id)
        if server.status == "ERROR":
            raise CloudRefused(f"server {vm_id} is in error: {_reason_of(server)}")
        return server

    def _describe(self, server: Any) -> Vm:
        tag = _tag_of(server)
        if not (server.flavor and server.flavor.vcpus):
            raise CloudRefused("the cloud does not list servers' sizes; anyq needs compute API 2.47 or later")
        flavour = _flavour(server.flavor.original_name, server.flavor)
        addresses = [each for network in (server.addresses or {}).values() for each in network]
        addresses.sort(key=lambda each: (each.get("OS-EXT-IPS:type") != "floating", each["version"]))
        return Vm(
            id=server.id,
            tag=common.own_tag(tag, self._prefix),
            state=_state_of(server),
            name=server.name,
            flavour=flavour.name,
            cpus=flavour.cpus,
            memory_mib=flavour.memory_mib,
            gpus=flavour.gpus,
            address=addresses[0]["addr"] if addresses else None,
            reason=_reason_of(server),
            is_anyqs=tag is not None,
            lacked_room=_lacked_room(server),
        )


def _tag_of(server: Any) -> str | None:
    if server.name is None:  # All that is listed of a server whose cell is down is its id.
        raise CloudUnreachable(f"part of the cloud is down, so nothing is known of server {server.id}")
    return (server.metadata or {}).get(TAG_KEY)


def _state_of(server: Any) -> VmState:
    for tasks, state in _TASKS.items():
        if (server.task_state or "").startswith(tasks):
            return state
    return _STATES.get(server.status, VmState.RUNNING)


def _reason_of(server: Any) -> str:
    return str((server.fault or {}).get("message") or server.task_state or "")


def _lacked_room(server: Any) -> bool:
    """Nova looks for a host, and checks the quota again, only after it has answered the call."""
    is_unbuilt = server.status == "ERROR" and not server.launched_at
    return is_unbuilt and _NO_ROOM.search(_reason_of(server)) is not None


def _flavour(name: str, size: Any) -> Flavour:
    gpus = _gpus(size.extra_specs or {})
    return Flavour(name=name, cpus=size.vcpus, memory_mib=size.ram, disk_mib=size.disk * 1024, gpus=gpus)


def _gpus(specs: Mapping[str, str]) -> int:
    """An alias does not say what kind of device it passes through, and nearly always it is a GPU."""
    counts = [each.partition(":")[2].strip() for each in specs.get("pci_passthrough:alias", "").split(",")]
    counts += [specs.get("resources:VGPU", ""), specs.get("resources:PGPU", "")]
    return sum(int(each) for each in counts if each.isdecimal())


def _translated(error: HttpException) -> CloudError:
    words, status = str(error.details or error.message), error.status_code or 404
    retry_after = "" if error.response is None else error.response.headers.get("Retry-After", "")
    if status in (400, 403, 409, 413) and _NO_ROOM.search(words):
        return CloudFull(words)
    if status == 429 or (status == 413 and retry_after):
        return CloudThrottled(words, float(retry_after) if retry_after.isdecimal() else None)
    # A conflict is a server that is busy with something else.
    return (CloudUnreachable if status in (401, 408, 409) or status >= 500 else CloudRefused)(words)
