"""Driving an adapter from ordinary test functions."""

import asyncio
import itertools
import secrets

from anyq.pools.adapter import NativeRequest, NativeState
from anyq.pools.registry import make_adapter
from anyq.pools.runner import Completed, LocalRunner
from tests.testbed import USER, wait_until

UNENDED = (NativeState.PENDING, NativeState.HELD, NativeState.RUNNING)
AWKWARD = 'a b \'c\' "d" %j $HOME $(x) $$(y) $ENV(HOME) `id` \\ \\" #é日\r\n#SBATCH --hold\n#PBS -h\nqueue 2\\'


class Pool:
    """An adapter on a real system, with a tag prefix of its own. Its coroutines are plain methods here."""

    def __init__(self, kind, bed, folder):
        self.kind, self.bed, self.folder = kind, bed, folder
        self.prefix = f"t{secrets.token_hex(4)}-"
        self.adapter = make_adapter(kind, LocalRunner(bed.env, USER), self.prefix)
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
        return self.job(code, extra=[*extra, "--hold" if self.kind == "slurm" else "hold = true"], **fields)

    def nodes(self, wanted=lambda node_class: True):
        return {each.name: list(each.nodes) for each in self.classes if wanted(each)}

    def find(self, native_id):
        listed = [job for job in self.survey() if job.id == native_id]
        return next(iter(listed or self.history([native_id])), None)

    def wait(self, native_id):
        return wait_until(lambda: (job := self.find(native_id)) and job.state not in UNENDED and job, 40)

    def release(self, native_id):
        self.bed.run(*(["scontrol", "release"] if self.kind == "slurm" else ["condor_release"]), native_id)

    def shown(self, native_id):
        """The system's own account of a queued job."""
        return self.bed.run(
            *(["scontrol", "show", "job"] if self.kind == "slurm" else ["condor_q", "-l"]), native_id
        ).stdout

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


def canned_job(**fields):
    defaults = {"tag": "t-1", "name": "n", "argv": ["/bin/true"], "folder": "/", "log": "/dev/null", "request": {}}
    return NativeRequest(**defaults | fields)
