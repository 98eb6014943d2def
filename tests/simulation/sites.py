"""Small sites and workloads for the simulator."""

import copy
import tempfile
from pathlib import Path

from anyq.core import control
from anyq.core.model import Outcome
from anyq.core.state import State
from anyq.simulation import scenario
from anyq.simulation.clock import START
from anyq.simulation.run import Simulation
from anyq.simulation.workload import PastJob, Workload

HOUR = 3600


def site(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "anyq.toml").write_text(text)
        return scenario.of_file(f"{folder}/anyq.toml")


def nodes(count, cpus, name="farm", **more):
    extra = "".join(f", {key} = {value!r}" for key, value in more.items())
    return f'[pools.{name}]\nkind = "agents"\nsimulate = {{ nodes = {count}, cpus = {cpus}{extra} }}\n'


def jobs(count=1, at=0, run_s=HOUR, **fields):
    return [PastJob(submitted_at=at, run_s=run_s, **fields) for _ in range(count)]


def workload(*batches):
    found = sorted((job for batch in batches for job in batch), key=lambda job: job.submitted_at)
    return Workload(format="anyq", jobs=found)


class Watched(Simulation):
    """Keeps every run, with times on the workload's clock."""

    def __init__(self, text, *batches, seed=0):
        super().__init__(site(text), workload(*batches), seed)
        self.log, self.entries, self.zero = [], {}, START - self.workload.jobs[0].submitted_at

    def begin(self, attempt):
        run = super().begin(attempt)
        entry = {"job": self.past_jobs[attempt.job], "start": run.started_at - self.zero, "end": None, "run": run}
        self.log.append(entry | {"node": attempt.node})
        self.entries[attempt.id] = self.log[-1]
        return run

    def end(self, run):
        self.entries[run.attempt.id] |= {"end": self.clock.now - self.zero, "outcome": run.outcome}
        return super().end(run)

    def runs(self, batch):
        wanted = set(map(id, batch))
        return [each for each in self.log if id(each["job"]) in wanted]

    def starts(self, batch):
        return [each["start"] for each in self.runs(batch)]

    def evicted(self, batch=None):
        return [each for each in (self.runs(batch) if batch else self.log) if each["outcome"] is Outcome.EVICTED]

    def core_s(self, first, last, **fields):
        own = [each for each in self.log if all(getattr(each["job"], name) == value for name, value in fields.items())]
        return sum(each["job"].cpus * max(0, min(last, each["end"]) - max(first, each["start"])) for each in own)


class Store:
    """What a crash leaves."""

    def __init__(self):
        self.jobs, self.attempts, self.demands, self.counters = {}, {}, {}, State().counters

    def commit(self, state, outbox):
        """Return a copy of the outbox."""
        outbox.used = {}
        saved = copy.deepcopy(outbox)
        self.jobs |= saved.jobs
        self.attempts |= saved.attempts
        for number in saved.dropped:
            self.attempts.pop(number, None)
        self.demands |= {key: shape.demand for key, shape in state.shapes.items()}
        self.counters = copy.deepcopy(state.counters)
        return saved

    def load(self, simulation):
        simulation.state = State(counters=copy.deepcopy(self.counters))
        simulation.configure()
        for key, demand in self.demands.items():
            simulation.state.shape(key, demand)
        unfinished = [job for job in self.jobs.values() if not job.is_finished]
        open_attempts = [each for each in self.attempts.values() if not each.outcome]
        control.restore(simulation.state, *copy.deepcopy((unfinished, open_attempts)), simulation.clock.now)


def played(text, *batches, **options):
    simulation = Watched(text, *batches, **options)
    simulation.result = simulation.run()
    assert not simulation.result.never_ran, simulation.result.never_ran
    assert not simulation.result.never_finished, simulation.result.never_finished
    return simulation
