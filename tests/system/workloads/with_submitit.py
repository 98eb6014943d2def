"""Run by test_slurm_clients.py, in a folder of its own."""

import os
import time

import submitit


def divide(a, b):
    return a / b


def rank():
    return submitit.JobEnvironment().global_rank


def sleep():
    open("asleep", "w").close()
    time.sleep(600)


class Counter(submitit.helpers.Checkpointable):
    """It can only finish in a second run that starts from the first one's state."""

    runs = 0

    def __call__(self):
        self.runs += 1
        while self.runs == 1:
            time.sleep(0.05)
        return self.runs


def executor(**parameters):
    chosen = submitit.AutoExecutor("logs")
    assert chosen.cluster == "slurm"
    chosen.update_parameters(**{"timeout_min": 5, **parameters})
    return chosen


checkpointed = executor(timeout_min=1, slurm_signal_delay_s=45).submit(Counter())
doomed = executor().submit(sleep)
while not os.path.exists("asleep"):
    time.sleep(0.05)
doomed.cancel()
*quotients, failure = executor(slurm_array_parallelism=2).map_array(divide, [1, 9, 1], [2, 3, 0])
assert [job.result() for job in quotients] == [0.5, 3]
assert "ZeroDivisionError" in str(failure.exception())
assert executor(tasks_per_node=2).submit(rank).results() == [0, 1]
assert checkpointed.result() == 2
assert "Requeued job" in checkpointed.stdout()
for job, state in ((quotients[1], "COMPLETED"), (failure, "FAILED"), (doomed, "CANCELLED")):
    while (found := job.get_info(mode="force")["State"]) == "RUNNING":
        time.sleep(0.5)
    assert found.startswith(state), (job, found)
print("finished")
