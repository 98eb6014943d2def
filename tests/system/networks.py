"""Network namespaces in a star, with links that can be cut. Nothing in them can reach this machine's own network."""

import ctypes
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests import testbed

CLONE_NEWNET = 0x40000000
HUB = "192.0.2.1"


class Network:
    """A namespace is a thread's, and so is whatever that thread starts."""

    def __init__(self, stack):
        testbed.require_namespaces()
        testbed.require_programs("ip")
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        assert self.inside(ctypes.CDLL(None).unshare, CLONE_NEWNET) == 0
        self.id = self.inside(threading.get_native_id)
        self.ip("link set lo up")

    def inside(self, call, *arguments, **options):
        return self._thread.submit(call, *arguments, **options).result()

    def ip(self, command):
        self.inside(subprocess.run, ["/usr/sbin/ip", *command.split()], check=True)

    def house(self, *people):
        """All their commands run here, and so does a server that one of those starts."""
        for person in people:
            person.start = partial(self.inside, person.start)


class Hub(Network):
    def __init__(self, stack):
        super().__init__(stack)
        self._stack, self._spokes = stack, 0
        self.ip(f"address add {HUB}/32 dev lo")

    def spoke(self, name):
        self._spokes += 1
        network, address = Network(self._stack), f"192.0.2.{1 + self._spokes}"
        self.ip(f"link add {name} type veth peer name hub netns {network.id}")
        self.ip(f"address add {HUB} peer {address} dev {name}")
        network.ip(f"address add {address} peer {HUB} dev hub")
        network.ip("link set hub up")
        self.restore(name)
        return network

    def cut(self, name):
        self.ip(f"link set {name} down")

    def restore(self, name):
        self.ip(f"link set {name} up")
