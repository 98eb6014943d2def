"""The tables under [pools] whose kind is a cloud."""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from anyq.config.pools import PoolConfig
from anyq.config.server import Address
from anyq.config.values import Count, Delay, Mib, Positive, Seconds
from anyq.errors import AnyqError, InputError
from anyq.nodes import Ad

QEMU_HOST = "10.0.2.2"  # The host's loopback, as a guest on QEMU's user network sees it.
_PRIVATE_URL = re.compile(
    r"(https://([\w.-]+|\[[0-9a-fA-F:]+\])|http://(127\.0\.0\.1|localhost|\[::1\]))(:\d+)?(/\S*)?"
)
_AMAZON_URL = re.compile(r"(?i)https://[\w.-]+\.(amazonaws\.com(\.cn)?|aws)\.?(:|/|$)")

Money = Annotated[float, Meta(ge=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]


class CloudConfig(PoolConfig, kw_only=True):
    image: Text | None = None  # For agents' VMs, and for leases that name none. Without it, no job runs here.
    images: dict[Text, Text] = field(default_factory=dict)  # Names that leases may ask for.
    any_image: bool = False  # Whether they may name any other: snapshots and disks hold other people's data.
    prices: dict[Text, Money] = field(default_factory=dict)  # Of an hour, by flavour.
    max_instances: Count = 10
    cpus: Positive | None = None  # What all the project's VMs together may have.
    memory: Mib | None = None
    dedicated: bool | None = None  # Whether its capacity keeps guarantees. Default: unless it needs opting into.
    budget: Money | Literal["unlimited"] | None = None  # In the unit of `prices`. Required where VMs cost money.
    budget_period: Literal["day", "month", "ever"] = "month"
    budget_outage: Delay = Delay(3600)  # Money is kept back for leases to run on for so long without the server.
    external: bool | None = None
    spot: bool = False  # For agents' VMs only.
    group: Text | None = None  # Is charged for the project's VMs that anyq did not make.
    server_address: Address | None = None  # HOST or HOST:PORT, as VMs reach the server.
    python: Text = "python3"
    burst_after: Delay = Delay(10)  # For work that fits the site's own capacity too.
    pilot_time: Seconds = Seconds(3600)  # The life of an agent's VM whose tasks' length is known.
    max_time: Seconds = Seconds(86400)  # The longest life of an agent's VM.
    idle_timeout: Delay = Delay(300)
    boot_timeout: Seconds = Seconds(600)
    poll_interval: Seconds = Seconds(10)
    call_timeout: Seconds = Seconds(60)
    calls_per_second: Annotated[float, Meta(gt=0)] = 2
    shares_software: bool = False
    max_user_data_bytes: ClassVar[int | None] = None  # With the SSH keys.

    def __post_init__(self) -> None:
        names = self.flavour_names
        if unknown := [name for name in self.prices if names and name not in names]:
            raise ValueError(f"prices: {unknown[0]!r} is not one of the pool's flavours")
        if self.budget is None and self.costs_money:
            raise ValueError(
                "budget: this pool's VMs cost money; set a budget, with a price for each flavour, "
                'or write budget = "unlimited" to spend without a cap'
            )
        if self.spending_cap is not None:
            if not names:
                raise ValueError("a pool with a budget must list its flavours, and give each a price")
            if unpriced := [name for name in names if name not in self.prices]:
                raise ValueError(f"prices: a budget cannot be kept without a price for {unpriced[0]!r}")
        if self.spot and self.kind != "ec2":
            raise ValueError("spot: only a pool of kind ec2 has spot instances")

    @property
    def flavour_names(self) -> list[str]:
        """Empty if the pool may use all that the cloud has."""
        raise NotImplementedError

    @property
    def costs_money(self) -> bool:
        return any(self.prices.values())

    @property
    def spending_cap(self) -> float | None:
        return None if self.budget == "unlimited" else self.budget

    def site_ad(self) -> Ad:
        return self._stated_runtimes() | super().site_ad()

    def image_for(self, name: str | None) -> str:
        """The cloud's own name for the image that a lease asks for."""
        offered = ([self.image] if self.image else []) + list(self.images)
        image = self.image if name is None else self.images.get(name, name)
        if image and (self.any_image or image == self.image or image in self.images.values()):
            return image
        problem = "no image was named, and the pool has no default" if name is None else f"there is no image {name!r}"
        raise InputError(f"{problem}; the pool's images are: {', '.join(offered) or 'none'}")

    def way_to(self, door: tuple[str, int]) -> tuple[str, int]:
        """What a VM dials, given where the server listens."""
        if self.server_address is not None:
            host, _, port = self.server_address.partition("]:" if self.server_address[0] == "[" else ":")
            return host.lstrip("["), int(port or door[1])
        if door[0].startswith(("127.", "::1")):
            problem = "the server listens only on this machine's loopback, which VMs cannot reach"
            raise AnyqError(f"{problem}; set server.listen, or the pool's server_address")
        return door

    @property
    def is_away(self) -> bool:
        return True

    @property
    def needs_opt_in(self) -> bool:
        """Whether only work that names the pool, or is routed to it, may come here."""
        return any(self.prices.values()) or (self.kind != "libvirt" if self.external is None else self.external)


class Size(Struct, kw_only=True, forbid_unknown_fields=True):
    cpus: Positive
    memory: Mib
    disk: Mib | None = None


class LibvirtConfig(CloudConfig, kw_only=True):
    flavours: Annotated[dict[Text, Size], Meta(min_length=1)]
    uri: Text = "qemu:///system"
    storage: Text = "default"  # The storage pool that holds the images, and takes the VMs' disks.
    network: Text = "default"  # A network of libvirt's, or "user" for QEMU's own.
    shutdown_timeout: Delay = Delay(60)
    emulate: bool = False  # Even where the host offers KVM.
    console_logs: Text | None = None  # A folder on the hypervisor.

    @property
    def flavour_names(self) -> list[str]:
        return list(self.flavours)

    def way_to(self, door: tuple[str, int]) -> tuple[str, int]:
        if self.network == "user" and self.server_address is None and door[0] == "127.0.0.1":
            return QEMU_HOST, door[1]
        return super().way_to(door)


class ServiceConfig(CloudConfig, kw_only=True):
    endpoint: Text | None = None
    region: Text | None = None
    security_groups: list[Text] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.endpoint is not None and not _PRIVATE_URL.fullmatch(self.endpoint):
            raise ValueError(
                'endpoint: expected an address like "https://cloud.example.org", since boot data is secret'
            )


class OpenStackConfig(ServiceConfig, kw_only=True):
    cloud: Text | None = None  # An entry of clouds.yaml. Default: the OS_ variables.
    flavours: list[Text] = field(default_factory=list)
    networks: list[Text] = field(default_factory=list)
    zone: Text | None = None
    save: Literal["shelve", "suspend"] = "shelve"
    max_user_data_bytes: ClassVar[int] = 65535 // 4 * 3  # The limit is on its base64.

    @property
    def flavour_names(self) -> list[str]:
        return self.flavours


class Ec2Config(ServiceConfig, kw_only=True):
    flavours: Annotated[list[Text], Meta(min_length=1)]
    profile: Text | None = None
    subnet: Text | None = None
    disk: Mib | None = None
    hibernate: bool = False
    max_user_data_bytes: ClassVar[int] = 16 * 1024

    @property
    def costs_money(self) -> bool:
        """Amazon charges whether or not the pool states prices. Another cloud with its API may not."""
        return super().costs_money or self.endpoint is None or _AMAZON_URL.match(self.endpoint) is not None

    @property
    def flavour_names(self) -> list[str]:
        return self.flavours
