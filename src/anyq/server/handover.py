"""What a batch pool is given for one attempt: the native job, and the order that its wrapper reads."""

import os
import zlib

from msgspec.structs import replace

from anyq.agent.recipe import Json, Task
from anyq.config import BatchConfig
from anyq.core.model import Attempt, Demand
from anyq.formats.templates import literal
from anyq.matching import ads
from anyq.pools import registry
from anyq.pools.adapter import Adapter, NativeRequest
from anyq.pools.shares import with_margin
from anyq.secret_variables import is_secret
from anyq.server.channel import set_up
from anyq.server.courier import Courier
from anyq.server.door import Door
from anyq.server.engine import Engine
from anyq.server.places import Afar, Here

Nodes = dict[str, list[str]]

_MAY_REQUEUE = "--requeue"  # Without it, a task that checkpoints could not requeue itself.
PILOT_PATIENCE_S = 300  # That an idle pilot waits for a server that has gone away.


def tag_prefix(instance: str, pool: str) -> str:
    """Two pools may be the same cluster, and must not take each other's jobs for strays."""
    return f"anyq-{instance}-{pool if pool.isalnum() else pool.encode().hex()}-"


class Handover:
    def __init__(self, engine: Engine, name: str, config: BatchConfig, adapter: Adapter, place: Here | Afar) -> None:
        self.engine, self.name, self.config, self.adapter, self.place = engine, name, config, adapter, place

    def acting_adapter(self) -> Adapter:
        """For the calls that must be made as the jobs' owner."""
        return registry.acting(self.adapter, self.place.runner) if self.engine.is_shared else self.adapter

    def tag(self, attempt: int) -> str:
        return f"{tag_prefix(self.engine.store.instance, self.name)}{attempt}"

    def nodes_of(self, rows: list[int]) -> Nodes:
        nodes: Nodes = {}
        for row in rows:
            if node := self.engine.state.nodes.nodes[row]:
                nodes.setdefault(node.kind.name, []).append(node.name)
        return nodes

    def request_for(self, attempt: Attempt, nodes: Nodes) -> NativeRequest:
        job, demand = self.engine.state.jobs[attempt.job], self.engine.state.shapes[attempt.shape].demand
        request = self.request(attempt.id, job.name, demand, nodes)
        if not job.rerunnable:
            return replace(request, extra=[option for option in request.extra if option != _MAY_REQUEUE])
        return request

    def request(self, attempt: int, name: str, demand: Demand, nodes: Nodes) -> NativeRequest:
        config, pool = self.config, self.engine.state.pools[self.name]
        is_native = ads.is_native(demand, config.site_ad()) and not config.requirements
        request = demand.request.copy()
        if not all("disk_mib" in kind.capacity for kind in pool.classes if kind.name in nodes):
            request.pop("disk_mib", None)  # The pool would refuse any amount. `explain.caveats` tells the user.
        if (demand.is_staged or demand.container) and "time_s" in request:  # The pool counts the time to fetch those.
            limits_s = [kind.max_time_s for kind in pool.classes if kind.name in nodes]
            request["time_s"] = with_margin(request["time_s"], limits_s)
        extra = [*demand.native.get(config.kind, ()), *config.options]
        if config.kind == "slurm" and not demand.is_pilot and "--no-requeue" not in extra:
            extra.append(_MAY_REQUEUE)
        elif config.kind == "slurm" and demand.is_pilot and request.get("nodes", 1) > 1:
            extra.append("--no-kill")  # It outlives one of its nodes.
        return NativeRequest(
            tag=self.tag(attempt),
            name=name,
            argv=self._agent("forwarded", attempt),
            folder=self.place.folder,
            log=f"{self.place.folder}/logs/{attempt}",
            request=request,
            nodes=nodes,
            requirements=demand.requirements if is_native and not self.engine.state.nodes.barred.any() else None,
            rank=demand.rank if is_native else None,
            attributes=demand.attributes,
            account=pool.terms.account_for(demand),
            extra=extra,
        )

    @property
    def python(self) -> str:
        return self.place.python

    def _agent(self, verb: str, attempt: int) -> list[str]:
        argv = [self.python, "-I", "-S", self.place.bundle, verb, self.place.folder, str(attempt)]
        if not self.config.is_away and not self.config.setup_lines:
            return argv
        return ["/bin/bash", "-l", "-c", f'{set_up(self.config.setup_lines)}exec "$@"', "anyq", *argv]

    async def order(self, attempt: Attempt, courier: Courier | None, door: Door) -> Json:
        """This sends the task's inputs ahead, if it has any."""
        ours = {} if self.engine.is_shared else dict(os.environb)  # A deputy has next to no variables.
        if self.config.is_away:  # From its checksum, one could guess a password.
            ours = {name: value for name, value in ours.items() if not is_secret(os.fsdecode(name), os.fsdecode(value))}
        order = {
            "instance": self.engine.store.instance,
            "pool": self.name,
            "passed_variables": self.adapter.passed_variables,
            "id_variable": self.adapter.id_variable,
            "node_variable": self.adapter.node_variable,
            "control_commands": self.adapter.control_commands,
            "ours": {name.decode(errors="replace"): zlib.crc32(value) for name, value in ours.items()},
        }
        if pilot := self.engine.state.jobs[attempt.job].pilot:
            request = self.engine.state.shapes[attempt.shape].demand.request
            argv = self.adapter.on_every_node(self._agent("pilot", attempt.id), request.get("nodes", 1))
            log = literal(f"{self.place.folder}/logs/{attempt.id}")
            command = {
                "argv": [*map(literal, argv)],
                "cwd": literal(self.place.folder),
                "stdout": log,
                "stderr": log,
                "append": True,
            }
            recipe = {"job": attempt.job, "alias": 0, "logs": "", "command": command, "environment": {}}
            recipe |= {"time_s": request["time_s"]} if "time_s" in request else {}
            patience_s = PILOT_PATIENCE_S if pilot.origin else request["time_s"]
            posting = {
                "credentials": door.credentials(f"pilot:{self.name}:{attempt.id}"),
                "patience_s": [self.config.pilot_connect_timeout, patience_s],
            }
            return order | {"recipe": recipe, "task": Task(attempt.id, 0, 0, 0, None), "pilot": posting}
        recipe, task = self.engine.recipe_and_task(attempt)
        if courier is not None:
            await courier.send_credentials([attempt.job])
            courier.adapt(recipe)
            if shipment := courier.shipment(attempt):
                (task,) = await courier.send_out([shipment])
        return order | {"recipe": recipe, "task": task}
