"""Capacity that a person holds on purpose: a VM in a cloud, or a batch pool's pilots that stay for a set time."""

import asyncio
import re
import time
from typing import Annotated, TypedDict

from msgspec import Meta
from msgspec.structs import replace

from anyq.clouds import common
from anyq.clouds.cloud import CloudRefused, VmRequest
from anyq.config.clouds import CloudConfig
from anyq.core import control, fit, leases, money, pilots, provision, quota
from anyq.core.model import QUOTA, Demand, Fate, Job, Pilot
from anyq.core.outbox import Outbox
from anyq.core.state import Pool, Shape
from anyq.core.vms import EndAction, Vm
from anyq.errors import AnyqError, InputError, NotFoundError
from anyq.nodes import NodeClass
from anyq.policy import charging
from anyq.server import lease_views, misfits, rights, validation
from anyq.server.desk import Desk
from anyq.server.lease_views import Lease
from anyq.server.signin.person import Person
from anyq.spec import Request
from anyq.store import json_text, sizes
from anyq.units import show_amount

MAX_USER_DATA_BYTES = 48 * 1024
MAX_LEASES = 1000  # Of one user in one cloud, that are not over.
_PUBLIC_KEY = re.compile(r"(\S.* )?(ssh|ecdsa|sk)-[\w@.-]+ +[A-Za-z0-9+/]+=*( .*)?")
_OF_VMS = ("name", "image", "flavour", "ssh_key", "user_data", "on_end")

Name = Annotated[str, Meta(min_length=1, max_length=255)]


class LeaseWishes(TypedDict, total=False):
    """From `name` on, these are for a cloud pool. `ssh_key` and `user_data` are the files' text."""

    pools: list[str]
    request: Request
    group: str
    queues: list[str]
    account: str
    requirements: str
    key: Name
    name: Name
    image: Name
    flavour: Name
    ssh_key: Annotated[str, Meta(max_length=16_384)]
    user_data: str
    on_end: EndAction


class Leases:
    def __init__(self, desk: Desk) -> None:
        self.desk, self.engine, self.site = desk, desk.engine, desk.site

    async def create(self, wishes: LeaseWishes, person: Person) -> Lease:
        validation.check_request(wishes.get("request", {}))
        of_vms = [each for each in _OF_VMS if each in wishes]
        known = [*self.site.drivers, *self.site.clouds]
        names = wishes.get("pools") or (list(self.site.clouds) if of_vms else known)
        if len(names) != 1 or names[0] not in known:
            raise InputError(f"name one batch pool or cloud with --pool; there are: {', '.join(known) or 'none'}")
        if of_vms and names[0] in self.site.drivers:
            raise InputError(f"--{of_vms[0].replace('_', '-')} is for a VM, and pool {names[0]} is a batch pool")
        await self.site.storage.charge(person.user, sizes.JOB_BYTES + len(json_text.encode(wishes)))
        await self.site.refresh()
        job = await (self._vm if names[0] in self.site.clouds else self._pilots)(wishes, names[0], person)
        await self.engine.durable()
        return self._view(job)

    async def _fitting(self, wishes: LeaseWishes, name: str, request: Request, person: Person) -> tuple[Shape, Pool]:
        where = Demand(
            group=wishes.get("group", ""),
            queues=wishes.get("queues", []),
            account=wishes.get("account"),
            requirements=wishes.get("requirements"),
        )
        shape, _ = await self.desk.routed(
            replace(self.desk.whose(where, person), pools=[name], request=request, is_pilot=True)
        )
        clauses, state = await self.site.verdicts.assess(shape, explain=True), self.engine.state
        pool = state.pools[name]
        if not fit.fitting(state, shape)[pool.rows].any():
            problem = AnyqError if pool.has_flavours and not pool.classes else InputError
            raise problem(f"pool {name} cannot give that: {misfits.misfit(state, shape, pool, clauses)}")
        return shape, pool

    def _repeated(self, pool: Pool, key: str | None, person: Person) -> Job | None:
        own = [each for each in pool.pilots.values() if each.owner == person.user]
        return next((each for each in own if key and each.pilot and each.pilot.key == key), None)

    async def _pilots(self, wishes: LeaseWishes, name: str, person: Person) -> Job:
        request, key = wishes.get("request", {}), wishes.get("key")
        if "cpus" not in request or "time_s" not in request:
            raise InputError("say how much and how long, as in `anyq lease create --cpus 1000 --time 24h`")
        cpus, gpus = request.pop("cpus"), request.pop("gpus", 0)
        for each in ("memory_mib", "disk_mib"):
            if each in request:
                request[each] = -(-request[each] // cpus)
        shape, pool = await self._fitting(wishes, name, request, person)
        whole = replace(shape.demand, request={"cpus": cpus, "gpus": gpus})
        charging.charged(self.site.config, whole, whole.group)  # Refuses what its limits would never let start.
        if job := self._repeated(pool, key, person):
            return job
        demand, count = provision.for_lease(self.engine.state, pool, shape, cpus, gpus)
        with self.engine.changing() as state:
            return pilots.request(state, pool, demand, count, Pilot(pool=pool.name, key=key), time.time())

    async def _vm(self, wishes: LeaseWishes, name: str, person: Person) -> Job:
        config, request, key = self.site.config.pools[name], wishes.get("request", {}), wishes.get("key")
        assert isinstance(config, CloudConfig)
        vm = Vm(
            flavour="",
            name=wishes.get("name"),
            image=config.image_for(wishes.get("image")),
            ssh_key=_public_keys(wishes["ssh_key"]) if "ssh_key" in wishes else None,
            user_data=_user_data(wishes.get("user_data", "")),
            on_end=wishes.get("on_end", "save"),
            time_s=request.pop("time_s", None),
        )
        _check_boot_data(config, vm)
        if vm.name and not vm.name.isprintable():
            raise InputError("a lease's name must be printable text")
        shape, pool = await self._fitting(wishes, name, request, person)
        if job := self._repeated(pool, key, person):
            return job
        if sum(each.is_lease and each.owner == person.user for each in pool.pilots.values()) >= MAX_LEASES:
            raise InputError(f"you have {MAX_LEASES:,} leases in pool {name}, which is the limit; release some")
        flavour = self._flavour(shape, pool, wishes.get("flavour"))
        vm.flavour = flavour.name
        whole = quota.demand_for(shape.demand, pool, flavour, vm.time_s)
        vm.time_s = charging.charged(self.site.config, whole, whole.group).request.get("time_s")
        with self.engine.changing() as state:
            return leases.create(state, pool, shape.demand, flavour, vm, key, time.time())

    def _flavour(self, shape: Shape, pool: Pool, wanted: str | None) -> NodeClass:
        state = self.engine.state
        if wanted is not None and wanted not in pool.rows_by_name:
            known = misfits.listed(list(pool.rows_by_name))
            raise InputError(f"pool {pool.name} has no flavour {wanted!r}; it has {known}")
        if (flavour := leases.cheapest(state, pool, shape, wanted)) is None:
            if wanted is None:
                raise InputError(
                    f"pool {pool.name}'s flavours state no disk, so --disk cannot be promised; leave it out"
                )
            raise InputError(f"flavour {wanted} has less than was asked for, or does not meet --requires")
        (whole,) = state.pools[pool.name + QUOTA].classes
        for name, amount in quota.need_of(flavour).items():
            if amount > whole.capacity[name]:
                needs, has = (show_amount(name, each) for each in (amount, whole.capacity[name]))
                raise InputError(f"flavour {flavour.name} needs {needs}, and pool {pool.name} may have {has} in all")
        least_s = money.leaving_s(state, pool) + money.INSTALMENT_S
        if (budget := pool.cloud.budget) is not None and money.affordable_s(
            budget, money.price(pool, flavour.name)
        ) < least_s:
            raise InputError(f"pool {pool.name}'s budget of {budget:g} is too small for flavour {flavour.name}")
        return flavour

    async def listing(self, person: Person) -> list[Lease]:
        stored = await asyncio.to_thread(self.engine.store.leases)
        jobs = (self.engine.state.jobs.get(job.id, job) for job in stored)
        visible = [job for job in jobs if job.is_lease and rights.oversees(self.site.config, person, job)]
        return sorted(map(self._view, visible), key=lambda view: view["id"])

    def show(self, number: int, person: Person) -> Lease:
        return self._view(self._job(number, person))

    def events(self, outbox: Outbox) -> list[Lease]:
        return [self._view(job) for job in outbox.jobs.values() if job.is_lease]

    async def renew(self, number: int, person: Person) -> Lease:
        await rights.require_eligible(self.site.config, self.engine.shape(self._job(number, person).parts[0][1]).demand)
        job, now = self._job(number, person), time.time()
        if not job.pilot or not job.pilot.vm:
            raise AnyqError(f"lease {number} is a native job of a batch pool, which cannot be extended; create another")
        leases.check_renewal(self.engine.state, job, now)
        with self.engine.changing() as state:
            leases.renew(state, job, now)
        await self.engine.durable()
        return self._view(job)

    async def release(self, number: int, person: Person) -> Lease:
        job = self._job(number, person)
        with self.engine.changing() as state:
            if job.pilot and job.pilot.vm:
                leases.doom(state, job, Fate.CANCELLED, f"it was released by {person.user}", time.time())
            else:
                control.cancel(state, job, (0, job.size), time.time())
        await self.engine.durable()
        return self._view(job)

    def _job(self, number: int, person: Person) -> Job:
        if (job := self.engine.any_lease(number)) is None:
            raise NotFoundError(f"there is no lease {number}")
        rights.require(self.site.config, person, job)
        return job

    def _view(self, job: Job) -> Lease:
        return lease_views.view(self.engine.state, job, self.engine.shape(job.parts[0][1]))


def _public_keys(text: str) -> str:
    if "PRIVATE KEY" in text:
        raise InputError("--ssh-key: that is a private key; give the public one, whose name ends in .pub")
    keys = [line for each in text.splitlines() if (line := each.strip()) and not line.startswith("#")]
    if not keys or not all(line.isprintable() and _PUBLIC_KEY.fullmatch(line) for line in keys):
        raise InputError(
            "--ssh-key: expected public keys as in authorized_keys, such as `ssh-ed25519 AAAA... you@host`"
        )
    return "\n".join(keys)


def _check_boot_data(config: CloudConfig, vm: Vm) -> None:
    """Now, since the lease may wait for days before the cloud is asked."""
    request = VmRequest(tag="x" * 63, image="", flavour="", ssh_key=vm.ssh_key, user_data=vm.user_data)
    try:
        if config.max_user_data_bytes:
            common.user_data_with_keys(request, config.max_user_data_bytes)
    except CloudRefused as error:
        raise InputError(f"--user-data: {error}") from error


def _user_data(text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeError as error:
        raise InputError("--user-data: it is not UTF-8 text") from error
    if size > MAX_USER_DATA_BYTES:
        raise InputError(f"--user-data: it has {size:,} bytes, and the limit is {MAX_USER_DATA_BYTES:,}")
    return text
