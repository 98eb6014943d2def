"""The kinds of batch system that anyq can drive."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from anyq.pools.adapter import Adapter, PoolUnreachable
from anyq.pools.clients import ClientAdapter
from anyq.pools.clients import Spelling as Spelling
from anyq.pools.gridengine import adapter as gridengine
from anyq.pools.htcondor import adapter as htcondor
from anyq.pools.lsf import adapter as lsf
from anyq.pools.pbs import adapter as pbs
from anyq.pools.runner import CommandMissing, Runner
from anyq.pools.slurm import adapter as slurm

_DETECTION_TIMEOUT_S = 10


class _Kind(NamedTuple):
    make: Callable[[Runner, str, bool, Spelling], Adapter]
    is_set_up: Callable[[Runner, float], Awaitable[bool]]


_KINDS = {
    "slurm": _Kind(slurm.SlurmAdapter, slurm.is_set_up),
    "htcondor": _Kind(htcondor.HTCondorAdapter, htcondor.is_set_up),
    "gridengine": _Kind(gridengine.GridEngineAdapter, gridengine.is_set_up),
    "pbs": _Kind(pbs.PbsAdapter, pbs.is_set_up),
    "lsf": _Kind(lsf.LsfAdapter, lsf.is_set_up),
}
KINDS = tuple(_KINDS)
# All that `acting` runs through its runner, as runner.command_name calls them.
CHANGING_COMMANDS = frozenset(
    {"sbatch", "scancel", "scontrol", "condor_submit", "condor_rm", "condor_qedit", "qsub", "qdel", "bsub", "bkill"}
)


def make_adapter(
    kind: str, runner: Runner, tag_prefix: str, everyone: bool = False, spelling: Spelling | None = None
) -> Adapter:
    """With `everyone` it lists all users' jobs, and describes what any of them may use."""
    return _KINDS[kind].make(runner, tag_prefix, everyone, spelling or Spelling())


def acting(adapter: Adapter, runner: Runner) -> Adapter:
    """`adapter` as last described, for the jobs of `runner`'s account. Its queries still use its own runner."""
    assert isinstance(adapter, ClientAdapter)
    return adapter.acting(runner)


async def detect(runner: Runner) -> list[str]:
    """The kinds that are set up where `runner` runs commands, whether or not they answer just now."""
    verdicts = await asyncio.gather(*(_is_set_up(kind, runner) for kind in _KINDS.values()))
    return [name for name, is_set_up in zip(KINDS, verdicts, strict=True) if is_set_up]


async def _is_set_up(kind: _Kind, runner: Runner) -> bool:
    try:
        return await kind.is_set_up(runner, _DETECTION_TIMEOUT_S)
    except CommandMissing:
        return False
    except PoolUnreachable:
        return True  # A client hangs when it knows of a server to wait for.
