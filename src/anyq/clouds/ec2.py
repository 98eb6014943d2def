"""Amazon EC2, and the clouds that speak its API."""

import contextlib
import math
import threading
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError

from anyq.clouds import common
from anyq.clouds.cloud import (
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
    from anyq.config.clouds import Ec2Config

Json = dict[str, Any]

PAGE = 1000
_STATES = {
    "pending": VmState.STARTING,
    "running": VmState.RUNNING,
    "stopping": VmState.STOPPING,
    "stopped": VmState.STOPPED,
    "shutting-down": VmState.DELETING,
    "terminated": VmState.GONE,
}
_NOT_FOUND = "InvalidInstanceID.NotFound"
_THROTTLED = ("RequestLimitExceeded", "RequestThrottled", "Throttling", "ThrottlingException")
_FULL = ("MaxSpotInstanceCountExceeded", "SpotMaxPriceTooLow", "UnfulfillableCapacity")
# An instance that is new or changing, an earlier call that did go through, or credentials that can be renewed.
_PASSING = (
    _NOT_FOUND,
    "IncorrectInstanceState",
    "IncorrectState",
    "IdempotentParameterMismatch",
    "AuthFailure",
    "ExpiredToken",
    "RequestExpired",
)


class Adapter:
    settle_s = 300.0  # The API is eventually consistent, and its guide says to allow up to five minutes.
    recreate_s = 0.0

    def __init__(self, config: "Ec2Config", tag_prefix: str) -> None:
        self._config, self._prefix = config, tag_prefix
        self._client: Any = None
        self._lock = threading.Lock()
        self._types: dict[str, Flavour] = {}

    def flavours(self) -> list[Flavour]:
        with self._api() as api:
            self._learn_types(api, self._config.flavours)
        return common.listed_flavours(self._config, self._types)

    def create(self, request: VmRequest, terms: Terms | None = None) -> str:
        image = common.checked_image(self._config, self._prefix, request)
        user_data = common.user_data_with_keys(request, self._config.max_user_data_bytes)
        with self._api() as api:
            # The token covers an instance too new to be listed. This covers a cloud that forgets or ignores tokens.
            for instance in _instances(api, Filters=[{"Name": f"tag:{TAG_KEY}", "Values": [request.tag]}]):
                if not _lacked_room(instance):
                    return str(instance["InstanceId"])
            wish = self._launch(request, terms) | {"BlockDeviceMappings": self._disks(api, request, image)}
            wish |= {"UserData": user_data} if user_data else {}
            token = f"{request.tag}.{request.launch}" if request.launch else request.tag
            launched = api.run_instances(ClientToken=token, ImageId=image, MinCount=1, MaxCount=1, **wish)
        return str(launched["Instances"][0]["InstanceId"])

    def survey(self) -> list[Vm]:
        with self._api() as api:
            instances = {each["InstanceId"]: each for each in _instances(api, MaxResults=PAGE)}
            self._learn_types(api, {each["InstanceType"] for each in instances.values()})
        return [self._describe(each) for each in instances.values()]

    def save(self, vm_id: str) -> None:
        self._stop(vm_id, keeps_memory=True)

    def stop(self, vm_id: str) -> None:
        self._stop(vm_id, keeps_memory=False)

    def resume(self, vm_id: str) -> None:
        with self._api() as api:
            if _state_of(self._own(api, vm_id)) not in (VmState.STARTING, VmState.RUNNING):
                api.start_instances(InstanceIds=[vm_id])

    def delete(self, vm_id: str) -> None:
        with self._api() as api:
            if self._find(api, vm_id):
                api.terminate_instances(InstanceIds=[vm_id])

    def tell(self, vm_id: str, terms: Terms) -> None:
        with self._api() as api:
            self._own(api, vm_id)
            api.create_tags(Resources=[vm_id], Tags=[{"Key": TERMS_KEY, "Value": terms.text()}])

    @contextlib.contextmanager
    def _api(self) -> Iterator[Any]:
        config = self._config
        try:
            with self._lock:
                if self._client is None:
                    timeout_s = float(config.call_timeout)
                    options = Config(connect_timeout=timeout_s, read_timeout=timeout_s, retries={"max_attempts": 0})
                    session = boto3.Session(profile_name=config.profile, region_name=config.region)
                    self._client = session.client("ec2", endpoint_url=config.endpoint, config=options)
                client = self._client
            yield client
        except ClientError as error:
            raise _translated(error.response) from error
        except ParamValidationError as error:
            raise CloudRefused(str(error)) from error
        except ResponseParserError as error:  # A proxy's own page, say.
            raise CloudUnreachable("its answer is not EC2's") from error
        except BotoCoreError as error:
            self._client = None  # It keeps the credentials that it was made with, even if there were none.
            raise CloudUnreachable(str(error)) from error

    def _launch(self, request: VmRequest, terms: Terms | None) -> Json:
        config = self._config
        marks = [{"Key": TAG_KEY, "Value": request.tag}, {"Key": "Name", "Value": request.tag}]
        told = [{"Key": TERMS_KEY, "Value": terms.text()}] if terms else []
        # No dearer than the budget takes it to be.
        bid = {"MaxPrice": f"{price:f}"} if (price := config.prices.get(request.flavour)) else {}
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate", **bid}
        wish = {
            "InstanceType": request.flavour,
            "TagSpecifications": [
                {"ResourceType": "instance", "Tags": marks + told},
                {"ResourceType": "volume", "Tags": marks},
            ],
            "MetadataOptions": {"HttpTokens": "required"} | ({"InstanceMetadataTags": "enabled"} if terms else {}),
            "InstanceInitiatedShutdownBehavior": "terminate" if request.disposable or request.spot else "stop",
            "InstanceMarketOptions": request.spot and {"MarketType": "spot", "SpotOptions": spot},
            "HibernationOptions": self._hibernates(request) and {"Configured": True},
            "SubnetId": config.subnet,
            "SecurityGroupIds": config.security_groups,
        }
        return {name: value for name, value in wish.items() if value}

    def _hibernates(self, request: VmRequest) -> bool:
        return self._config.hibernate and request.savable and not request.spot

    def _disks(self, api: Any, request: VmRequest, image_id: str) -> list[Json]:
        """An image may say that its volumes outlive an instance, and those would be paid for for ever."""
        if not (images := api.describe_images(ImageIds=[image_id])["Images"]):
            raise CloudRefused(f"there is no image {image_id}")
        disks = []
        for mapping in filter(lambda each: "Ebs" in each, images[0].get("BlockDeviceMappings", [])):
            volume: Json = {"DeleteOnTermination": True}
            if mapping["DeviceName"] == images[0].get("RootDeviceName"):
                size_gib = max(mapping["Ebs"].get("VolumeSize", 1), math.ceil((self._config.disk or 0) / 1024))
                if self._hibernates(request):  # Its memory goes to the root volume, which must be encrypted.
                    self._learn_types(api, [request.flavour])
                    (flavour,) = common.listed_flavours(self._config, self._types, [request.flavour])
                    size_gib += math.ceil(flavour.memory_mib / 1024)
                    volume["Encrypted"] = True
                volume["VolumeSize"] = size_gib
            disks.append({"DeviceName": mapping["DeviceName"], "Ebs": volume})
        return disks

    def _stop(self, vm_id: str, keeps_memory: bool) -> None:
        with self._api() as api:
            instance = self._own(api, vm_id)
            if _state_of(instance) in (VmState.STARTING, VmState.RUNNING):
                hibernates = keeps_memory and instance.get("HibernationOptions", {}).get("Configured")
                api.stop_instances(InstanceIds=[vm_id], **({"Hibernate": True} if hibernates else {}))

    def _find(self, api: Any, vm_id: str) -> Json | None:
        try:
            listed = list(_instances(api, InstanceIds=[vm_id]))
        except ClientError as error:
            if error.response["Error"].get("Code") != _NOT_FOUND:
                raise
            return None
        instance = next((each for each in listed if each["InstanceId"] == vm_id), None)
        if instance and not common.own_tag(_tags_of(instance).get(TAG_KEY), self._prefix):
            raise common.not_ours(vm_id)
        return instance

    def _own(self, api: Any, vm_id: str) -> Json:
        if (instance := self._find(api, vm_id)) is None:
            raise CloudUnreachable(f"instance {vm_id} is not listed; it may be too new")
        if _state_of(instance) in (VmState.DELETING, VmState.GONE):
            raise common.no_such_vm(vm_id)
        return instance

    def _learn_types(self, api: Any, names: Collection[str]) -> None:
        if unknown := sorted(set(names) - self._types.keys()):
            wanted = [{"Name": "instance-type", "Values": unknown}]  # Unlike a list of names, this allows strange ones.
            for each in api.get_paginator("describe_instance_types").paginate(Filters=wanted).search("InstanceTypes"):
                self._types[each["InstanceType"]] = Flavour(
                    name=each["InstanceType"],
                    cpus=each["VCpuInfo"]["DefaultVCpus"],
                    memory_mib=each["MemoryInfo"]["SizeInMiB"],
                    disk_mib=int(self._config.disk or 0),
                    gpus=sum(gpu["Count"] for gpu in each.get("GpuInfo", {}).get("Gpus", [])),
                    arch="aarch64"
                    if "arm64" in each.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
                    else "x86_64",
                )

    def _describe(self, instance: Json) -> Vm:
        tags, name, cores = _tags_of(instance), instance["InstanceType"], instance.get("CpuOptions", {})
        cpus = cores.get("CoreCount", 0) * cores.get("ThreadsPerCore", 1)
        flavour = self._types.get(name) or Flavour(name=name, cpus=cpus, memory_mib=0)
        return Vm(
            id=instance["InstanceId"],
            tag=common.own_tag(tags.get(TAG_KEY), self._prefix),
            state=_state_of(instance),
            name=tags.get("Name", ""),
            flavour=name,
            cpus=flavour.cpus,
            memory_mib=flavour.memory_mib,
            gpus=flavour.gpus,
            address=instance.get("PublicIpAddress") or instance.get("PrivateIpAddress"),
            reason=instance.get("StateReason", {}).get("Message", ""),
            is_anyqs=TAG_KEY in tags,
            lacked_room=_lacked_room(instance),
        )


def _instances(api: Any, **query: Any) -> Iterator[Json]:
    yield from api.get_paginator("describe_instances").paginate(**query).search("Reservations[].Instances[]")


def _tags_of(instance: Json) -> dict[str, str]:
    return {each["Key"]: each["Value"] for each in instance.get("Tags", [])}


def _state_of(instance: Json) -> VmState:
    state = _STATES.get(instance["State"]["Name"], VmState.FAILED)
    is_hibernated = instance.get("StateReason", {}).get("Code") == "Client.UserInitiatedHibernate"
    return VmState.SAVED if state == VmState.STOPPED and is_hibernated else state


def _lacked_room(instance: Json) -> bool:
    """EC2 can take a launch, and then terminate the instance for want of capacity or of quota for its volumes."""
    is_terminated = _state_of(instance) in (VmState.DELETING, VmState.GONE)
    return is_terminated and _means_full(_bare(instance.get("StateReason", {}).get("Code", "")))


def _bare(code: str) -> str:
    return code.removeprefix("Server.").removeprefix("Client.")


def _means_full(code: str) -> bool:
    return code in _FULL or code.startswith("Insufficient") or code.endswith("LimitExceeded")


def _translated(response: Json) -> CloudError:
    code = _bare(response["Error"].get("Code", ""))
    words, status = f"{code}: {response['Error'].get('Message')}", response["ResponseMetadata"]["HTTPStatusCode"]
    if code in _THROTTLED or status == 429:
        return CloudThrottled(words)
    if _means_full(code):
        return CloudFull(words)
    if code in _PASSING or status >= 500 or status == 408 or "not ready to hibernate" in words:
        return CloudUnreachable(words)
    return CloudRefused(words)
