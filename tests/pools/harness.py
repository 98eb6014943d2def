"""Driving an adapter from ordinary test functions."""

import asyncio
import itertools
import secrets
from dataclasses import dataclass

from anyq.core.native import UNENDED
from anyq.pools.adapter import NativeRequest
from anyq.pools.registry import make_adapter
from anyq.pools.runner import CommandMissing, Completed, LocalRunner
from tests.testbed import USER, Bed, wait_until

AWKWARD = 'a b \'c\' "d" %j $HOME $(x) $$(y) $ENV(HOME) `id` \\ \\" #é日\r\n'
AWKWARD += "#SBATCH --hold\n#PBS -h\n#$ -h\n#BSUB -H\nqueue 2\\"


@dataclass(frozen=True)
class System:
    """How a test does things by hand on a system, and where systems may differ."""

    kind: str
    hold: str
    release: tuple
    show: tuple
    retag: str  # A command that changes the tag of the job {}.
    print_node: str = "echo $HOSTNAME"
    unknown_id: str = "999999"
    edits: bool = False
    spans_nodes: bool = True
    tells_signals: bool = True  # Apart from exit codes above 128.
    counted: tuple = ("cpus", "memory_mib", "widget")  # In what is free.
    named_resources: bool = True
    assigns_gpus: bool = True
    warns_before_killing: bool = True
    records_tags: bool = True
    records_unstarted: bool = True


_PBS = {"hold": "-h", "release": ("qrls",), "show": ("qstat", "-f"), "unknown_id": "999999.head"}
_PBS["retag"] = "qalter -v ANYQ_TAG=mine {}"
SYSTEMS = {
    "slurm": System(
        "slurm",
        "--hold",
        ("scontrol", "release"),
        ("scontrol", "show", "job"),
        "scontrol update JobId={} Comment=mine",
        "echo $SLURMD_NODENAME",
        edits=True,
    ),
    "htcondor": System(
        "htcondor",
        "hold = true",
        ("condor_release",),
        ("condor_q", "-l"),
        'condor_qedit {} AnyqTag="mine"',
        """sed -n 's/^Name = "\\(slot[0-9]*\\)[_0-9]*\\(@.*\\)"/\\1\\2/p' $_CONDOR_MACHINE_AD""",
        "999999.0",
        edits=True,
        spans_nodes=False,
    ),
    "gridengine": System(
        "gridengine",
        "-h",
        ("qrls",),
        ("qstat", "-j"),
        "qalter -hold_jid mine {}",
        spans_nodes=False,
        tells_signals=False,
        assigns_gpus=False,
        warns_before_killing=False,
        records_tags=False,
        records_unstarted=False,
    ),
    "openpbs": System("pbs", **_PBS),
    "torque": System("pbs", **_PBS, counted=("cpus", "memory_mib"), named_resources=False),
    "lsf": System(
        "lsf", "-H", ("bresume",), ("bjobs", "-l"), "bmod -Jd mine {}", tells_signals=False, counted=("cpus",)
    ),
}


class Pool:
    """An adapter on a real system or a stand-in, with a tag prefix of its own. Its coroutines are plain methods."""

    def __init__(self, name, bed, folder):
        self.name, self.system, self.bed, self.folder = name, SYSTEMS[name], bed, folder
        self.kind = self.system.kind
        self.runner = LocalRunner(bed.env, USER) if isinstance(bed, Bed) else bed
        self.prefix = f"t{secrets.token_hex(4)}-"
        self.adapter = make_adapter(self.kind, self.runner, self.prefix)
        self.classes = self.describe().classes
        self._numbers = itertools.count()

    def __getattr__(self, name):
        return lambda *arguments: asyncio.run(getattr(self.adapter, name)(*arguments))

    def job(self, code="true", **fields):
        defaults = {
            "tag": f"{self.prefix}{next(self._numbers)}",
            "name": "test",
            "argv": ["/bin/sh", "-c", code],
            "folder": str(self.folder),
            "log": str(self.folder / "log"),
            "request": {},
            "nodes": self.nodes(),
        }
        return NativeRequest(**defaults | fields)

    def held_job(self, code="true", extra=(), **fields):
        return self.job(code, extra=[*extra, self.system.hold], **fields)

    def nodes(self, wanted=lambda node_class: True):
        return {each.name: list(each.nodes) for each in self.classes if wanted(each)}

    def find(self, native_id):
        listed = [job for job in self.survey([native_id]) if job.id == native_id]
        return next(iter(listed or self.history([native_id])), None)

    def wait(self, native_id):
        return wait_until(lambda: (job := self.find(native_id)) and job.state not in UNENDED and job, 40)

    def wait_for(self, native_id, state):
        return wait_until(lambda: (job := self.find(native_id)) and job.state is state and job)

    def release(self, native_id):
        self.by_hand(*self.system.release, native_id)

    def shown(self, native_id):
        """The system's own account of a queued job."""
        return self.by_hand(*self.system.show, native_id)

    def by_hand(self, *argv):
        done = asyncio.run(self.runner.run(argv))
        assert done.status == 0, done
        return done.stdout

    def written(self, name):
        path = self.folder / name
        return wait_until(lambda: path.exists() and path.read_text(), 40)


def differences(classes, others):
    """What only one of two descriptions says, which is easier to read than both in full."""

    def facts(description):
        for each in description:
            yield each.name, *each.capacity.items()
            for node, ad in {"all": each.ad, **each.nodes}.items():
                yield from ((each.name, node, *attribute) for attribute in ad.items())

    return set(facts(classes)) ^ set(facts(others))


class CountingRunner:
    def __init__(self, runner):
        self._runner, self.user, self.commands = runner, runner.user, []

    async def run(self, argv, **options):
        self.commands.append(argv)
        return await self._runner.run(argv, **options)


class CannedRunner:
    """Answers a command with the first entry whose key is part of it. An entry may be a function of the command."""

    user = "ana"

    def __init__(self, answers):
        self.answers = answers
        self.commands = []

    async def run(self, argv, *, stdin="", timeout_s=None):
        command = " ".join(argv)
        self.commands.append(command)
        answer = next(answer for key, answer in self.answers.items() if key in command)
        answer = answer(command) if callable(answer) else answer
        return Completed(0, answer, "") if isinstance(answer, str) else answer


def missing(command):
    raise CommandMissing(command)


def canned_job(**fields):
    defaults = {"tag": "t-1", "name": "n", "argv": ["/bin/true"], "folder": "/", "log": "/dev/null", "request": {}}
    return NativeRequest(**defaults | fields)
