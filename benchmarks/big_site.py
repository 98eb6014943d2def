"""A large laboratory, generated from a seed: its nodes' ads, the kinds of job that it runs, and its users."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

from anyq.adtext import quote
from anyq.formats import command_job
from anyq.nodes import NodeClass

ADS = Path(__file__).parents[2] / "shared" / "ads"
POOL, CORES = "lab", 8
GROUPS = 50

SYSTEMS = [("AlmaLinux", 9), ("AlmaLinux", 9), ("AlmaLinux", 8), ("RedHat", 9), ("Ubuntu", 22)]
STARTS = [
    "true",
    "true",
    "TARGET.MaxRuntime <= 172800",
    'TARGET.Experiment =!= "exp3" && TARGET.RequestMemory <= MY.TotalMemory / 4',
    'TARGET.Owner =!= "user7" && (TARGET.NiceUser =!= true || LoadAvg < 0.5)',
]
REQUIREMENTS = [
    "TARGET.OpSysMajorVer >= 9",
    '(TARGET.OpSysName == "AlmaLinux" || TARGET.OpSysName == "RedHat")',
    "TARGET.has_avx2 =?= true",
    "stringListMember(MY.Experiment, TARGET.Repositories)",
    "(TARGET.Rack % 7 != 3)",
    "TARGET.Mips >= 20000",
    'TARGET.Machine =!= "node17.example.org"',
    'regexp("^1[.](8|11)", TARGET.JavaVersion)',
]
RANKS = [None, None, "TARGET.Mips", "TARGET.Memory / 1024 + 10 * (TARGET.has_avx2 =?= true)"]


def read_ad(name):
    return dict(line.split(" = ", 1) for line in (ADS / name).read_text().splitlines() if line)


@dataclass(frozen=True)
class Kind:
    """What a job asks for. Every task takes one core."""

    memory_mib: int
    disk_mib: int
    time_s: int
    experiment: str
    requirements: str
    rank: str | None


@dataclass(frozen=True)
class Laboratory:
    nodes: int = 12_500
    tasks: int = 1_000_000
    kinds: int = 200
    users: int = 1000

    def scaled(self, factor):
        """With as many users and kinds of job."""
        return Laboratory(int(self.nodes * factor), int(self.tasks * factor), self.kinds, self.users)

    def node_ads(self):
        """Of empty nodes. A rack of 40 has one hardware and one system."""
        template, chance = read_ad("machine.ad"), random.Random(1)
        template |= {"NumDynamicSlots": "0", "TotalSlots": "1", "Cpus": str(CORES)}
        for number in range(self.nodes):
            if number % 40 == 0:
                rack = template | _rack(chance, number // 40)
            host = quote(f"node{number}.example.org")
            yield rack | {
                "Name": quote(f"slot1@node{number}.example.org"),
                "Machine": host,
                "UtsnameNodename": host,
                "HardwareAddress": quote(f"02:00:00:{number.to_bytes(3).hex(':')}"),
                "DaemonStartTime": str(1_700_000_000 + chance.randrange(10**7)),
                "KeyboardIdle": str(chance.randrange(10**6)),
                "LoadAvg": f"{chance.randrange(20) / 100}",
            }

    def node_classes(self):
        """One for each node, as agents have."""
        for ad in self.node_ads():
            name = ad["Machine"].strip('"')
            capacity = {"cpus": CORES, "memory_mib": int(ad["Memory"]), "disk_mib": int(ad["Disk"]) // 1024, "gpus": 0}
            yield NodeClass(name=name, capacity=capacity, ad=ad, nodes={name: {}})

    def job_kinds(self):
        usual, chance, kinds = read_ad("job.ad")["Requirements"], random.Random(2), {}
        memories = range(500, 1901, 100 if self.kinds <= 1000 else 1)
        while len(kinds) < self.kinds:
            kind = Kind(
                memory_mib=chance.choice(memories),
                disk_mib=chance.choice([100, 1000, 5000]),
                time_s=3600 * chance.choice([2, 8, 24, 72]),
                experiment=f"exp{chance.randrange(8)}",
                requirements=" && ".join([usual, *chance.sample(REQUIREMENTS, chance.randrange(4))]),
                rank=chance.choice(RANKS),
            )
            kinds[kind] = None
        return list(kinds)

    def workload(self):
        """A user, a group, a kind and a number of tasks. Every user and every kind has at least one entry."""
        kinds, count = self.job_kinds(), max(self.users, self.kinds)
        for number in range(count):
            user = number % self.users
            yield f"user{user}", f"group{user % GROUPS}", kinds[number % len(kinds)], self.tasks // count

    def config(self):
        """The groups' allocations add up to the whole site."""
        text = f'[pools.{POOL}]\nkind = "agents"\n'
        for group in range(GROUPS):
            users = ", ".join(f'"user{each}"' for each in range(group, self.users, GROUPS))
            text += f"[groups.group{group}]\nallocation = {{ cpus = {self.nodes * CORES // GROUPS} }}\n"
            text += f"users = [{users}]\n"
        return text


def _rack(chance, number):
    (system, version), memory_mib = chance.choice(SYSTEMS), chance.choice([15_940, 24_000, 32_050, 64_200])
    disk_kib = chance.choice([65_737_452, 230_000_000, 900_000_000])
    repositories = sorted(chance.sample([f"exp{each}" for each in range(8)], 6))
    return {
        **dict.fromkeys(("Memory", "TotalMemory", "DetectedMemory", "TotalSlotMemory"), str(memory_mib)),
        **dict.fromkeys(("Disk", "TotalDisk", "TotalSlotDisk"), str(disk_kib)),
        "OpSysName": quote(system),
        "OpSysMajorVer": str(version),
        "OpSysAndVer": quote(f"{system}{version}"),
        "has_avx2": chance.choice(["true", "true", "false"]),
        "Mips": str(chance.choice([16_000, 22_000, 27_000, 35_000])),
        "JavaVersion": quote(chance.choice(["1.7.0_65", "1.8.0_402", "1.11.0_22"])),
        "Repositories": quote(",".join(repositories)),
        "Rack": str(number),
        "Start": chance.choice(STARTS),
    }


def spec_of(kind, tasks, argv=("/bin/true",)):
    """An array, unless it has one task."""
    overrides = {"output": os.devnull, **({"array": f"1-{tasks}"} if tasks > 1 else {})}
    spec = command_job(list(argv), overrides, "/tmp", {"PATH": "/usr/bin:/bin"})[0]
    (part,) = spec["parts"]
    part["request"] = {"cpus": 1, "memory_mib": kind.memory_mib, "disk_mib": kind.disk_mib, "time_s": kind.time_s}
    part["requirements"], part["attributes"] = kind.requirements, {"Experiment": quote(kind.experiment)}
    if kind.rank:
        part["rank"] = kind.rank
    return spec
