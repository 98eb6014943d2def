"""The Executor on this machine's pool."""

import asyncio
import concurrent.futures as futures
import json
import linecache
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import anyq
from anyq.client.api import Client
from anyq.executor.wire import Refused, await_answer
from tests.python.programs import run_code, started
from tests.system.user import is_alive, kill
from tests.testbed import wait_until

pytestmark = pytest.mark.usefixtures("user")


@pytest.fixture
def gated():
    """It notes each start, and then waits for leave to end."""

    def call(value=None):
        with open("starts", "a") as file:
            print(os.getpid(), file=file)
        while not os.path.exists("go"):
            time.sleep(0.02)
        return value

    return call


@pytest.fixture
def make_executor():
    made = []
    yield lambda *arguments, **options: made.append(anyq.Executor(*arguments, **options)) or made[-1]
    for each in made:
        each.terminate_workers()
        anyq.wait(map(anyq.Job, each.jobs))


def starts(user, count):
    return list(map(int, wait_until(lambda: len(lines := user.lines("starts")) >= count and lines)))


def states(executor):
    return {each.state for each in anyq.jobs(ids=executor.jobs)}


def test_results_come_back_and_workers_end_with_the_block(user):
    offset, large = 5, os.urandom(3 * 2**20)
    with anyq.Executor(2, name="mine") as executor:
        assert list(executor.map(lambda a, b: a * b + offset, range(3000), range(9999), chunksize=7)) == [
            n * n + 5 for n in range(3000)
        ]
        assert executor.submit(lambda fn, *, self: (fn, self), 1, self=2).result() == (1, 2)
        assert executor.submit(lambda data: data[::-1], large).result() == large[::-1]
        assert executor.submit(lambda: (os.getcwd(), os.environ["ANYQ_POOL"])).result() == (str(user.work), "here")
        shared = []
        assert list(executor.map(lambda each: each.append(1) or len(each), [shared] * 200)) == [1] * 200
        assert list(executor.map(lambda _: shared.append(1) or len(shared), range(200))) == [1] * 200
        later = executor.submit(len, shared)
        shared.append("after it was submitted")

        async def awaited():
            return await asyncio.get_running_loop().run_in_executor(executor, abs, -3)

        assert (later.result(), asyncio.run(awaited())) == (0, 3)
        with futures.ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda n: executor.submit(abs, -n).result(), range(200))) == list(range(200))
        executor.submit(print, "to the log")
    assert all(each.has_ended and each.name == "mine" for each in anyq.jobs(ids=executor.jobs))
    assert "".join(anyq.Job(job).output() for job in executor.jobs) == "to the log\n"
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_exceptions_come_back_with_their_tracebacks(make_executor):
    class Mine(Exception):
        pass

    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def throw(kind, *arguments):
        raise kind(*arguments)

    executor = make_executor(1)
    error = executor.submit(throw, Mine, "why").exception()
    assert isinstance(error, Mine) and error.args == ("why",)
    assert isinstance(error.__cause__, anyq.RemoteTraceback)
    assert f"task {executor.jobs[0]}.0 in pool here" in (story := str(error.__cause__))
    assert "raise kind(*arguments)" in story and "worker" not in story
    linecache.cache["<cell 1>"] = (0, None, ["lambda: 1 / 0\n"], "<cell 1>")  # As in a notebook.
    error = executor.submit(eval(compile("lambda: 1 / 0", "<cell 1>", "eval"))).exception()
    assert '"<cell 1>", line 1, in <lambda>\n    lambda: 1 / 0\n' in str(error.__cause__)
    assert executor.submit(sys.exit, 3).exception().code == 3
    with pytest.raises(anyq.RemoteError, match="Awkward: 1 and 2"):
        executor.submit(throw, Awkward, 1, 2).result()
    for future in (executor.submit(threading.Lock), executor.submit(id, threading.Lock())):
        with pytest.raises(TypeError, match="cannot pickle"):
            future.result()
    with pytest.raises(ZeroDivisionError):
        list(executor.map(lambda n: 1 / n, [1, 0]))
    assert executor.submit(int).result() == 0 and len(executor.jobs) == 1


def test_cancelling_waiting_and_timeouts(user, make_executor, gated):
    executor = make_executor(1)
    first, second, third, fourth = (executor.submit(gated, n) for n in range(4))
    starts(user, 1)
    assert first.running() and not first.cancel() and second.cancel()
    assert futures.wait([first, second], return_when=futures.FIRST_COMPLETED).done == {second}
    with pytest.raises(TimeoutError):
        next(executor.map(gated, [1], timeout=0.01))
    executor.shutdown(wait=False, cancel_futures=True)
    assert set(futures.wait([third, fourth]).done) == {third, fourth} and third.cancelled()
    Path("go").touch()
    assert [each.result() for each in futures.as_completed([first])] == [0]
    executor.shutdown()
    assert len(user.lines("starts")) == 1 and states(executor) == {"done"}


def test_it_grows_with_demand_even_behind_quick_calls_and_shrinks_when_idle(user, make_executor, gated):
    def sometimes(is_long):
        return gated() if is_long else None

    executor = make_executor(6, idle_s=1)
    for _ in range(20):
        executor.submit(sometimes, False).result()
    calls = [executor.submit(sometimes, True) for _ in range(6)]
    assert len(set(starts(user, 4))) == 4  # The pool has four cores.
    Path("go").touch()
    assert not futures.wait(calls).not_done
    wait_until(lambda: states(executor) <= {"done", "cancelled"})
    assert executor.submit(abs, -1).result() == 1


def test_a_call_outlives_its_worker_but_one_that_kills_them_all_fails_alone(user, make_executor, gated):
    executor = make_executor(1, call_retries=1)
    call = executor.submit(gated, "mine")
    kill(*starts(user, 1))
    starts(user, 2)
    Path("go").touch()
    assert call.result() == "mine"

    def fatal(n):
        return os._exit(7) if n == 30 else n

    calls = [executor.submit(fatal, n) for n in range(60)]
    with pytest.raises(anyq.WorkerLostError, match="as had 1 before it: it exited with status 7"):
        calls.pop(30).result()
    assert [each.result() for each in calls] == [n for n in range(60) if n != 30]


def test_preemption_costs_a_call_no_retry(user, make_executor, gated):
    executor = make_executor(1, call_retries=0, group="low", cpus=4)
    call = executor.submit(gated, "mine")
    starts(user, 1)
    anyq.submit(["touch", "go"], group="high").wait(check=True)
    assert call.result() == "mine"
    assert [each.state for each in anyq.Job(executor.jobs[0]).attempts()] == ["evicted", "running"]


def test_a_running_call_survives_the_server(user, make_executor, gated):
    executor = make_executor(1)
    call = executor.submit(gated, "mine")
    (worker,) = starts(user, 1)
    user.kill_server()
    Path("go").touch()
    assert call.result() == "mine"
    assert executor.submit(os.getpid).result() == worker and len(user.lines("starts")) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"python": "/no/python"}, "cannot start in pool here.*there is no /no/python"),
        ({"python": "./other"}, r"needs Python 3\.\d+, as the executor has; .*other is Python 2\.1"),
        ({"gpus": 99}, "no pool can run"),
        ({"pool": "nowhere"}, "there is no pool 'nowhere'"),
        ({"initializer": lambda: 1 / 0}, "initializer of its workers failed: ZeroDivisionError"),
    ],
)
def test_workers_that_cannot_start_break_it_with_the_cause(user, make_executor, options, words):
    if options.get("python") == "./other":
        options = {"python": str(user.write("other", '#!/bin/sh\necho "$0 is Python 2.1" >&2; exit 1\n'))}
    executor = make_executor(2, **options)
    with pytest.raises(futures.BrokenExecutor, match=f"(?s){words}"):
        executor.submit(int).result()
    with pytest.raises(anyq.BrokenExecutorError):
        executor.submit(int)


def test_cancelling_its_job_breaks_it(user, make_executor, gated):
    executor = make_executor(1)
    call = executor.submit(gated)
    starts(user, 1)
    user("cancel", *executor.jobs)
    with pytest.raises(anyq.BrokenExecutorError, match="somebody has cancelled job"):
        call.result()


def test_a_worker_retires_halfway_through_its_time(make_executor):
    executor = make_executor(1, time=3, call_retries=0)
    first = executor.submit(os.getpid).result()
    wait_until(lambda: executor.submit(os.getpid).result() != first)
    assert anyq.Job(executor.jobs[0]).wait().state == "done"


def test_a_program_with_its_own_main_and_modules_and_a_bare_python(user):
    user.write("helper.py", "def double(n): return 2 * n\n")
    user.write("bare", f'#!/bin/sh\nexec {os.path.realpath(sys.executable)} -S "$@"\n')
    code = """
import anyq, helper, os, sys
from dataclasses import dataclass
@dataclass
class Point: x: int
table = None
def load(n):
    global table
    table = {"n": n}
def use(point):
    open("made", "w").close()
    return Point(helper.double(point.x) + table["n"]), hasattr(sys.modules["cloudpickle"], "__file__")
executor = anyq.Executor(1, initializer=load, initargs=[100], inputs="helper.py", python=os.path.abspath("bare"))
executor.submit(use, Point(1)).add_done_callback(lambda done: print(done.result() == (Point(102), False)))
"""
    assert run_code(user, code) == "True\n"  # The program has waited for its call, and its worker's file is home.
    assert (user.work / "made").exists()


def test_what_the_initializer_has_set_up_is_seen_however_a_function_is_wrapped(user):
    code = """
import anyq, functools
filled, unit = {}, 1
def load(n):
    global bound
    bound = filled["n"] = n * unit
def use(n=0):
    return bound + filled["n"] + unit + n
class Callable:
    def __call__(self):
        return use()
with anyq.Executor(1, initializer=functools.partial(load, 100)) as executor:
    unit = 2
    calls = [(use,), (functools.partial(use, 1),), (Callable(),), (next, map(use, [3]))]
    print([executor.submit(*call).result() for call in calls])
"""
    assert run_code(user, code) == "[202, 203, 202, 205]\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_workers_end_with_their_client(user, number):
    code = """
import anyq, os, time
def call():
    print(os.getpid(), file=open("starts", "a"), flush=True)
    time.sleep(1000)
with anyq.Executor(2, cpus=4, name="orphans") as executor:
    for each in [executor.submit(call), executor.submit(call)]: each.result()
"""
    with started(user, user.write("program.py", code)) as program:
        (worker,) = starts(user, 1)
        wait_until(lambda: any("queued" in each.counts for each in anyq.jobs(name="orphans")))
        program.send_signal(number)
        program.wait()
    wait_until(lambda: not is_alive(worker) and all(each.has_ended for each in anyq.jobs(name="orphans")))


def test_only_the_right_secret_is_put_through(user):
    client = Client()
    mine, other = (client.call("PUT", f"/switchboards/{digit * 32}") for digit in "01")
    with await_answer(client.line(mine["executor"])):
        for secret in ("", other["worker"]["secret"], mine["executor"]["secret"]):
            with pytest.raises(Refused, match="secret is wrong"):
                await_answer(client.line({**mine["worker"], "secret": secret}))
        with pytest.raises(ConnectionError):
            await_answer(client.line({**mine["executor"], "ticket": "guessed"}))
    with pytest.raises(anyq.InputError, match="32 hexadecimal"):
        client.call("PUT", "/switchboards/a:b")
    client.close()


def test_a_worker_shows_its_secret_nowhere(user, make_executor):
    def own():
        script = Path(sys.argv[0])
        return script.read_text(), script.stat().st_mode, Path("/proc/self/cmdline").read_text(), dict(os.environ)

    executor = make_executor(1)
    script, mode, *public = executor.submit(own).result()
    secret = script.rpartition("'secret': '")[2][:64]
    assert len(bytes.fromhex(secret)) == 32 and not mode & 0o077
    assert secret not in json.dumps([public, user.json("show", executor.jobs[0])]) + user.log()
