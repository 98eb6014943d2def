"""A laboratory's agents in one process. Each has its own TLS and speaks as an agent does, but runs nothing."""

import contextlib
import functools
import itertools
import json
import queue
import random
import re
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor

from anyq.agent import attributes, dial
from anyq.agent.link import Link
from anyq.agent.service import HEARTBEAT_S, LAST_RETRY_S, PROTOCOL
from benchmarks.big_site import CORES, STARTS, read_ad

STEP_S = 0.005
_POLICIES = list(dict.fromkeys(STARTS))


def pool_expressions():
    """A node states only values, so the expressions of its ad are in the pool's configuration."""
    ad = {name: text for name, text in read_ad("machine.ad").items() if not re.match(attributes.VALUE, text)}
    del ad["CurrentTime"]
    return ad | {"Start": " && ".join(f"(StartPolicy != {n} || ({text}))" for n, text in enumerate(_POLICIES))}


@functools.cache
def _may_state(name, text):
    return bool(re.match(attributes.VALUE, text)) and not attributes.is_reserved(name)


def _hello(invitation, number, ad):
    stated = {name: text for name, text in ad.items() if _may_state(name, text)}
    facts = {"arch": "X86_64", "release": {}, "gpus": [], "gpu_models": [], "cpus": CORES}
    facts |= {"memory_mib": int(ad["Memory"]), "disk_mib": int(ad["Disk"]) // 1024}
    facts["attributes"] = stated | {"StartPolicy": str(_POLICIES.index(ad["Start"]))}
    hello = {"protocol": PROTOCOL, "instance": invitation["instance"], "pool": invitation["pool"], "pid": 0}
    return hello | {"node": f"node{number}#0", "facts": facts, "sequence": 1, "holdings": {"booted_at": 0}}


def _dial(relay, invitation):
    for _ in range(10):
        with contextlib.suppress(OSError):
            connection = relay.connect(dial.CONNECT_TIMEOUT_S)
            connection.sendall(json.dumps({name: invitation[name] for name in ("who", "secret")}).encode() + b"\n")
            return connection
        time.sleep(LAST_RETRY_S)
    raise ConnectionError("the server does not take the agent")


class _Node:
    def __init__(self, link):
        self.link, self.sequence, self.received, self.running = link, 1, 0, {}

    def send(self, **message):
        self.sequence += 1
        self.link.send({"sequence": self.sequence, **message})

    def listen(self):
        self.link.flush()
        for message in self.link.receive():
            self.received, now = max(self.received, message["received"]), time.time()
            if new := {task[0]: (shape, now) for shape, _, tasks in message.get("assign", ()) for task in tasks}:
                self.running |= new
                self.send(report={"started": [(attempt, now) for attempt in new]})

    def beat(self, _):
        self.send()

    def change(self, chance):
        changed = {"LoadAvg": str(chance.randrange(100) / 100), "KeyboardIdle": str(chance.randrange(10**6))}
        self.link.send({"changed": changed})

    def end(self, _):
        if self.running:
            shape, at = self.running.pop(attempt := next(iter(self.running)))
            self.send(report={"ended": [[attempt, "exited", at, time.time(), 0]], "closed": {shape: 1}})


def be_fleet(laboratory, invitation, relays, pipe):
    """The pipe brings messages a second by kind, or None. Either is answered with how things stand."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    poller, chance, dialled = select.epoll(), random.Random(3), queue.SimpleQueue()
    nodes, order, ads = {}, [], enumerate(laboratory.node_ads())
    rates = {"beat": laboratory.nodes / HEARTBEAT_S}
    sent, owed = dict.fromkeys(("beat", "change", "end"), 0), dict.fromkeys(("beat", "change", "end"), 0.0)
    turns = dict.fromkeys(sent, 0)
    diallers, last = ThreadPoolExecutor(32), time.monotonic()
    ways = [dial.Whereabouts.of(invitation | {"addresses": [address]}) for address in relays]
    for relay in itertools.islice(itertools.cycle(ways), laboratory.nodes):
        diallers.submit(_dial, relay, invitation).add_done_callback(dialled.put)
    poller.register(pipe.fileno(), select.EPOLLIN)
    while True:
        while not dialled.empty():
            order.append(node := _Node(Link(dialled.get().result(), poller)))
            nodes[node.link.descriptor] = node
            node.link.send(_hello(invitation, *next(ads)))
        for descriptor, _ in poller.poll(STEP_S):
            if descriptor in nodes:
                nodes[descriptor].listen()
                continue
            rates = pipe.recv() or rates
            running = sum(len(each.running) for each in order)
            pipe.send(sent | {"running": running, "connected": sum(each.received > 0 for each in order)})
        elapsed_s, last = min(time.monotonic() - last, 2), time.monotonic()
        for kind, rate in rates.items() if order else ():
            count, owed[kind] = divmod(owed[kind] + rate * elapsed_s * len(order) / laboratory.nodes, 1)
            for _ in range(int(count)):
                turns[kind] = (turns[kind] + 1) % len(order)
                getattr(chance.choice(order) if kind == "end" else order[turns[kind]], kind)(chance)
            sent[kind] += int(count)
