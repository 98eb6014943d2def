"""The tables under [pools] whose kind is a cloud."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from anyq.config.pools import PoolConfig
from anyq.config.values import Count, Delay, Mib, Positive, Seconds

Money = Annotated[float, Meta(ge=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]


class CloudConfig(PoolConfig, kw_only=True):
    image: Text | None = None  # For agents' VMs, and for leases that name none. Without it, no job runs here.
    images: dict[Text, Text] = {}  # Names that leases may ask for.
    prices: dict[Text, Money] = {}  # Of an hour, by flavour.
    max_instances: Count = 10
    budget: Money | None = None  # In the unit of `prices`.
    budget_period: Literal["day", "month", "ever"] = "month"
    external: bool | None = None
    spot: bool = False  # For agents' VMs only.
    group: Text | None = None  # Is charged for the project's VMs that anyq did not make.
    server_address: Text | None = None  # HOST or HOST:PORT, as VMs reach the server.
    agent_user: Text = "anyq"
    python: Text = "python3"
    idle_timeout: Delay = Delay(300)
    boot_timeout: Seconds = Seconds(600)
    poll_interval: Seconds = Seconds(10)
    call_timeout: Seconds = Seconds(60)
    calls_per_second: Annotated[float, Meta(gt=0)] = 2
    shares_software: bool = False

    def __post_init__(self) -> None:
        names = self.flavour_names
        if unknown := [name for name in self.prices if names and name not in names]:
            raise ValueError(f"prices: {unknown[0]!r} is not one of the pool's flavours")
        if self.budget is not None:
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
    cpus: Positive | None = None  # What all VMs together may have. Default: `max_instances` alone limits them.
    memory: Mib | None = None
    shutdown_timeout: Delay = Delay(30)

    @property
    def flavour_names(self) -> list[str]:
        return list(self.flavours)


class OpenStackConfig(CloudConfig, kw_only=True):
    cloud: Text | None = None  # An entry of clouds.yaml. Default: the OS_ variables.
    endpoint: Text | None = None  # Of the identity service.
    region: Text | None = None
    flavours: list[Text] = []
    networks: list[Text] = []
    security_groups: list[Text] = []
    zone: Text | None = None
    save: Literal["shelve", "suspend"] = "shelve"

    @property
    def flavour_names(self) -> list[str]:
        return self.flavours


class Ec2Config(CloudConfig, kw_only=True):
    flavours: Annotated[list[Text], Meta(min_length=1)]
    endpoint: Text | None = None
    region: Text | None = None
    profile: Text | None = None
    subnet: Text | None = None
    security_groups: list[Text] = []
    disk: Mib | None = None
    hibernate: bool = False

    @property
    def flavour_names(self) -> list[str]:
        return self.flavours
