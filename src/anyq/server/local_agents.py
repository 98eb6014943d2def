"""Starts the agents of this host's own pools."""

import os
import subprocess
import sys

from anyq.agent import shortage
from anyq.server.engine import Engine, log


class LocalAgents:
    def __init__(self, engine: Engine, bundle: str) -> None:
        self.engine, self.bundle = engine, bundle
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._failures: dict[str, int] = {}

    def start(self, pools: list[str]) -> None:
        """For the pools that have none. A new one gives way if an earlier one is still alive."""
        self._failures = {name: self._failures.get(name, 0) for name in pools}
        for name in pools:
            earlier = self._processes.get(name)
            if earlier is None or earlier.poll() is not None:
                self._failures[name] += earlier is not None and earlier.returncode > 0
                if self._failures[name] > 1:
                    self._note_problem(name, shortage.full_disk(self.engine.paths.state))
                try:
                    self._processes[name] = self._start(name)
                except OSError as error:
                    self._note_problem(name, shortage.cause_of(error, self.engine.paths.state) or str(error))

    def _note_problem(self, pool: str, cause: str | None) -> None:
        detail = f": {cause}" if cause else f"; see {self.engine.paths.log}"
        self.engine.state.pools[pool].problem = f"its agent does not start{detail}"

    def _start(self, pool: str) -> subprocess.Popen[bytes]:
        log.info("starting the agent of pool %s", pool)
        state, instance, host = self.engine.paths.state, self.engine.store.instance, os.uname().nodename
        arguments = [f"{state}/agents.sock", f"{state}/agents/{instance}/{host}/{pool}", instance, pool, host]
        command = [sys.executable, "-I", "-S", self.bundle, "agent", *arguments]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", start_new_session=True)
