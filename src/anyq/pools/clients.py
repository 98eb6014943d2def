"""Whose jobs an adapter lists, and as whom it changes them."""

import copy
from collections.abc import Collection, Iterable
from typing import Self

from msgspec import Struct

from anyq.core.native import NativeJob
from anyq.pools.runner import Runner
from anyq.pools.text import is_tag


class Spelling(Struct, frozen=True):
    """How a site writes requests, where that cannot be discovered."""

    resource_names: dict[str, str] = {}  # Grid Engine's complexes, by anyq's names.
    memory_unit: str | None = None  # LSF's LSF_UNIT_FOR_LIMITS.


class ClientAdapter:
    """Queries go through `_runner`. Commands that submit or change a job go through `_actor`."""

    def __init__(self, runner: Runner, tag_prefix: str, everyone: bool, spelling: Spelling) -> None:
        self._runner = self._actor = runner
        self._tag_prefix = tag_prefix
        self._spelling = spelling
        self._serves_everyone = everyone
        self._owner = None if everyone else runner.user  # Whose jobs are listed. None is everybody.

    def acting(self, runner: Runner) -> Self:
        twin = copy.copy(self)
        twin._actor, twin._owner = runner, runner.user
        return twin

    def _tagged_or_known(self, jobs: Iterable[NativeJob], known: Collection[str]) -> list[NativeJob]:
        ids = set(known)
        return [job for job in jobs if job.id in ids or is_tag(job.tag, self._tag_prefix)]
