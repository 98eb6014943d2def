"""Figures for the path between the server and its agents, over TLS."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import time

from anyq.agent import main, service, slots
from anyq.client.api import Client
from anyq.formats import command_job
from benchmarks.harness import SLOTS, anyq, in_turns, server
from tests.testbed import wait_until

CONFIG = '[server]\nlisten = "127.0.0.1"\n[pools.lab]\nkind = "agents"\n'
DISPATCHED = 300_000
DELAY_S = 0.05  # Each way.


class SlotsThatSkipTheSpawn(slots.Slots):
    def _continue(self, shape, *_):
        now = time.time()
        self.ended += [
            [task.attempt, "exited", now, now + 1e-6, 0, None, None] for _, task in self.queues.pop(shape, ())
        ]
        self._close(shape)


def be_agent(invitation, name, cpus, skips):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if skips:
        service.Slots = SlotsThatSkipTheSpawn
    main.by_hand(
        invitation, {"name": name, "cpus": cpus, "memory_mib": None, "hours": None, "folder": os.environ["ANYQ_HOME"]}
    )


@contextlib.contextmanager
def running(target, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def submit(client, argv, **overrides):
    return client.submit(command_job(argv, {"output": os.devnull, **overrides}, "/tmp", os.environ)[0])["id"]


def dispatch_rate(jobs):
    with server(CONFIG), contextlib.closing(Client()) as client:
        ids = [submit(client, ["/bin/true"], array=f"1-{DISPATCHED // jobs}") for _ in range(jobs)]
        with running(be_agent, client.call("POST", "/invitations", {}), "agent", SLOTS, True):
            ends = [client.wait(job) for job in ids[::-1]]
        assert all(each["state"] == "done" for each in ends)
        return DISPATCHED / (max(each["ended_at"] for each in ends) - min(each["started_at"] for each in ends))


def dispatch(rounds):
    """tasks a second to an agent that skips the spawn, with durable commits (goal: 30,000)"""
    in_turns({"one array": lambda: dispatch_rate(1), "1,000 jobs": lambda: dispatch_rate(1000)}, rounds)


def be_slow_network(port, address):
    async def carry(reader, writer):
        while data := await reader.read(2**16):
            asyncio.get_running_loop().call_later(DELAY_S, writer.write, data)

    async def connect(*near):
        far = await asyncio.open_connection(*address)
        with contextlib.suppress(OSError):
            await asyncio.gather(carry(near[0], far[1]), carry(far[0], near[1]))

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


def attempts_from_afar(sizes, code, count):
    with server(CONFIG), contextlib.closing(Client()) as client, contextlib.ExitStack() as stack:
        invitation = client.call("POST", "/invitations", {})
        stack.enter_context(running(be_slow_network, 7401, invitation["addresses"][0]))
        for number, cpus in enumerate(sizes):
            stack.enter_context(
                running(be_agent, invitation | {"addresses": [["127.0.0.1", 7401]]}, f"a{number}", cpus, False)
            )
        wait_until(lambda: len(client.call("GET", "/nodes")) == len(sizes))
        job = submit(client, ["sh", "-c", code], array=f"1-{count}")
        assert client.wait(job)["state"] == "done"
        return json.loads(anyq("show", "--json", job))["attempts"]


def busy_percent():
    attempts = attempts_from_afar([SLOTS], "exec sleep 0.05", 2000)
    span_s = max(each["ended_at"] for each in attempts) - min(each["started_at"] for each in attempts)
    return 100 * sum(each["ended_at"] - each["started_at"] for each in attempts) / SLOTS / span_s


def recall_round_trips():
    """A long task comes shortly before the end, so the other agent runs dry while tasks wait behind it."""
    attempts = attempts_from_afar([1, 1], 'if [ "$ANYQ_TASK_ID" = 84 ]; then exec sleep 4; fi; exec sleep 0.05', 100)
    stuck = next(each for each in attempts if each["task"] == 84)
    others = sorted((each for each in attempts if each["node"] != stuck["node"]), key=lambda each: each["started_at"])
    assert max(each["ended_at"] for each in attempts) == stuck["ended_at"]
    gaps = [
        b["started_at"] - a["ended_at"] for a, b in itertools.pairwise(others) if b["started_at"] > stuck["started_at"]
    ]
    return max(gaps) / (2 * DELAY_S)


def delay(rounds):
    """50 ms tasks, with 100 ms added to every round trip"""
    ways = {
        "% of slot time busy (goal: 90)": busy_percent,
        "round trips until a stuck task runs elsewhere": recall_round_trips,
    }
    in_turns(ways, rounds)
