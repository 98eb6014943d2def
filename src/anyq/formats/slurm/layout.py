"""From sbatch's counts per node, rank, core and GPU to one task's totals, and the variables that describe them."""

from __future__ import annotations

from anyq.errors import InputError
from anyq.formats.slurm import values
from anyq.limits import MAX_AMOUNT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.slurm.directives import Directives
    from anyq.spec import Request


class Layout:
    """Whatever is stated per node, rank or core follows the command line's `wanted` totals."""

    def __init__(self, directives: Directives, wanted: Request, named_nodes: int) -> None:
        self.request: Request = {}
        self.variables: dict[str, str] = {}
        self._directives = directives
        self._wanted = wanted
        self._per_task = directives.get("tres-per-task", values.resources) or []
        self._place_ranks(named_nodes)
        self._count_gpus()
        self._count_cpus()
        self._count_resources()
        self._count_memory()
        self._describe()

    def _place_ranks(self, named_nodes: int) -> None:
        directives = self._directives
        ranks = directives.get("ntasks", values.count)
        per_node = directives.get("ntasks-per-node", values.count)
        fewest, most = directives.get("nodes", values.node_range) or (named_nodes, named_nodes)
        if "nodes" in self._wanted:
            fewest = most = self._wanted["nodes"]
            ranks = ranks and max(ranks, fewest)
            if ranks and per_node and ranks > per_node * fewest:
                per_node = None
        elif ranks and fewest > ranks:
            if "nodes" in directives:
                directives.note("nodes", f"is lowered to {ranks}, the number of ranks, as it is by sbatch")
            fewest = most = ranks
        if ranks and per_node:
            needed = _share(ranks, per_node)
            if most and needed > most:
                raise directives.error("ntasks", f"{ranks} ranks do not fit on {most} node(s) at {per_node} each")
            fewest = max(fewest, needed)
        self.nodes = fewest or 1
        self.ranks = ranks or self.nodes * (per_node or 1)
        self._per_node = per_node
        self._states_ranks = bool(ranks or per_node)
        pool_chooses = self.nodes == 1 and most != 1 and self.ranks > 1 and not per_node
        if not pool_chooses and (fewest or per_node):
            self.request["nodes"] = self.nodes
        if most > fewest and "nodes" in directives:
            directives.note("nodes", "is a range; " + ("the pool chooses" if pool_chooses else f"anyq takes {fewest}"))

    def _count_gpus(self) -> None:
        directives = self._directives
        sockets = self.nodes * (directives.get("sockets-per-node", values.count) or 1)
        sources = {
            "gres": (directives.get("gres", values.resources), self.nodes),
            "gpus": (directives.get("gpus", values.gpus), 1),
            "gpus-per-node": (directives.get("gpus-per-node", values.gpus), self.nodes),
            "gpus-per-socket": (directives.get("gpus-per-socket", values.gpus), sockets),
            "gpus-per-task": (directives.get("gpus-per-task", values.gpus), self.ranks),
            "tres-per-task": (self._per_task, self.ranks),
        }
        totals: dict[str, int] = {}
        for option, (entries, times) in sources.items():
            for name, kind, number in entries or []:
                if name == "gpu" and number:
                    totals[option] = totals.get(option, 0) + number * times
                    if kind and self.request.setdefault("gpu_type", kind) != kind:
                        raise directives.error(option, "anyq cannot give one task GPUs of several types")
        self.gpus = self._wanted.get("gpus", max(totals.values(), default=0))
        if "gpus-per-task" in totals and not self._states_ranks:
            self._set_ranks(max(self.ranks, self.gpus * self.ranks // totals["gpus-per-task"]))
        if "gpus-per-task" in totals and self.ranks > 1:
            directives.note("gpus-per-task", "sets the total; to bind GPUs to ranks, give it to srun as well")
        if per_gpu := directives.get("ntasks-per-gpu", values.count):
            if self.gpus and "ntasks" not in directives:
                self._set_ranks(self.gpus * per_gpu)
            elif not totals and "gpus" not in self._wanted:
                self.gpus = _share(self.ranks, per_gpu)
        if self.gpus:
            self.request["gpus"] = self.gpus

    def _set_ranks(self, ranks: int) -> None:
        if ranks != self.ranks:
            self.ranks, self._states_ranks = ranks, True
            self._per_node = self._per_node and _share(ranks, self.nodes)

    def _count_cpus(self) -> None:
        directives = self._directives
        stated = directives.get("cpus-per-task", values.count)
        stated = stated or next((number for name, _, number in self._per_task if name == "cpu"), None)
        per_gpu = directives.get("cpus-per-gpu", values.count) or 0
        if stated and per_gpu:
            raise directives.error("cpus-per-gpu", "it cannot be combined with --cpus-per-task")
        floor = max(per_gpu * self.gpus, (directives.get("mincpus", values.count) or 0) * self.nodes)
        per_rank = max(stated or 1, _share(floor, self.ranks))
        if total := self._wanted.get("cpus"):
            if total < self.nodes:
                raise InputError(
                    f"--cpus: {total} is fewer than the job's {self.nodes} nodes; it is the total over all"
                )
            if total % self.ranks:  # Ranks are all of one size, so their number has to give.
                keeps_size = total % per_rank == 0 and total // per_rank >= self.nodes
                self._set_ranks(total // per_rank if keeps_size else total)
                option = next((name for name in ("ntasks", "ntasks-per-node", "nodes") if name in directives), None)
                if option:
                    directives.note(option, f"gives way to --cpus {total}: the job has {self.ranks} rank(s)")
            per_rank = total // self.ranks
        self.cpus = self.request["cpus"] = per_rank * self.ranks
        if stated or (total and per_rank > 1) or (total and self.ranks == 1):
            self.variables["SLURM_CPUS_PER_TASK"] = str(per_rank)
        if per_gpu and not total:
            self.variables["SLURM_CPUS_PER_GPU"] = str(per_gpu)

    def _count_resources(self) -> None:
        directives = self._directives
        per_node = directives.get("gres", values.resources) or []
        for option, entries, times in (("gres", per_node, self.nodes), ("tres-per-task", self._per_task, self.ranks)):
            for name, kind, number in entries:
                if name not in ("gpu", "cpu") and number:
                    counted = self.request.setdefault("resources", {})
                    counted[name] = counted.get(name, 0) + self._bounded(option, number * times)
                    if kind:
                        directives.note(option, f"asks for {name} of type {kind}, but anyq counts {name} of any type")
        if disk := directives.get("tmp", values.mebibytes):
            self.request["disk_mib"] = self._bounded("tmp", disk * self.nodes)
        if "exclusive" in directives:
            self.request["whole_node"] = True
            if scope := directives.values["exclusive"].replace("exclusive", ""):
                if scope not in ("user", "mcs", "topo"):
                    raise directives.error("exclusive", "its value can only be user, mcs or topo")
                directives.note("exclusive", f"is limited to {scope}, but anyq takes the whole node")

    def _count_memory(self) -> None:
        for option, variable, times in (
            ("mem", "SLURM_MEM_PER_NODE", self.nodes),
            ("mem-per-cpu", "SLURM_MEM_PER_CPU", self.cpus),
            ("mem-per-gpu", "SLURM_MEM_PER_GPU", self.gpus),
        ):
            size = self._directives.get(option, values.mebibytes)
            if size == 0:
                self.request["whole_memory"] = True
            elif size and not times:
                self._directives.note(option, "has no effect, since the job has no GPUs")
            elif size:
                total = self.request["memory_mib"] = self._wanted.get("memory_mib", self._bounded(option, size * times))
                self.variables[variable] = str(total // times)
                if option == "mem-per-cpu" and total % times == 0:
                    self.request["memory_per"] = "cpu"
        if "memory_mib" in self._wanted and "memory_mib" not in self.request:
            self.variables["SLURM_MEM_PER_NODE"] = str(self._wanted["memory_mib"] // self.nodes)

    def _bounded(self, option: str, total: int) -> int:
        if total > MAX_AMOUNT:
            raise self._directives.error(option, "the total over the whole job is too large")
        return total

    def _describe(self) -> None:
        def on_each_node(total: int) -> str:
            return f"{_share(total, self.nodes)}(x{self.nodes})" if self.nodes > 1 else str(total)

        variables = self.variables
        variables["SLURM_JOB_NUM_NODES"] = variables["SLURM_NNODES"] = str(self.nodes)
        variables["SLURM_CPUS_ON_NODE"] = str(_share(self.cpus, self.nodes))
        variables["SLURM_JOB_CPUS_PER_NODE"] = on_each_node(self.cpus)
        variables["SLURM_TASKS_PER_NODE"] = on_each_node(self.ranks)
        if self._states_ranks or self.ranks > 1:
            self.request["ranks"] = self.ranks
        if self._states_ranks:
            variables["SLURM_NTASKS"] = variables["SLURM_NPROCS"] = str(self.ranks)
        if self._per_node:
            self.request["ranks_per_node"] = min(self._per_node, self.ranks)
            variables["SLURM_NTASKS_PER_NODE"] = str(self._per_node)
        if self.gpus:
            variables["SLURM_GPUS_ON_NODE"] = str(_share(self.gpus, self.nodes))
            for option, sharers in (("gpus", 1), ("gpus-per-node", self.nodes), ("gpus-per-task", self.ranks)):
                if option in self._directives:
                    variables["SLURM_" + option.upper().replace("-", "_")] = str(_share(self.gpus, sharers))


def _share(total: int, among: int) -> int:
    return -(-total // among)
