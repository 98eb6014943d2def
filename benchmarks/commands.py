"""Every command and every route, on a small site and on a large one.

ANYQ_ONLY picks lines of the report by a regular expression, as in ANYQ_ONLY='large (sacct|GET /nodes)'.
"""

import contextlib
import getpass
import json
import multiprocessing
import os
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from anyq.cli.main import COMMANDS
from anyq.client.api import Client, connect
from anyq.compat.main import COMMANDS as COMPATIBLE
from anyq.core.model import Demand
from anyq.paths import Paths
from anyq.server.recipes import alias
from benchmarks import command_cases as cases
from benchmarks.big_site import CORES, GROUPS, POOL, Laboratory
from benchmarks.dispatch import running
from benchmarks.fleet import be_fleet
from benchmarks.harness import anyq, seconds, server
from benchmarks.stored import Lot, fill_with
from tests.testbed import wait_until

SITES = {"small": Laboratory(nodes=5, tasks=1000, users=50), "large": Laboratory(nodes=2500)}
LINES = [*cases.READING.strip().splitlines(), *cases.CHANGING.strip().splitlines()]
ASK_EVERY_S = 0.03
CONFIG = '[server]\nlisten = "127.0.0.1"\n[peers.other]\nusers = ["user0"]\n[pools.here]\nkind = "local"\ncpus = 4\n'


def _lots(site):
    """We have an array and a tenth as many separate jobs, of which a fifth have ended. Others have an array each."""
    ours, separate = Demand(owner=getpass.getuser(), pools=[POOL]), site.tasks // 10
    lots = [
        Lot(1, site.tasks, site.tasks // 10, ours),
        Lot(separate // 5, 1, 1, ours),
        Lot(separate * 4 // 5, 1, 0, ours),
    ]
    theirs = (Demand(owner=f"user{each}", group=f"group{each % GROUPS}", pools=[POOL]) for each in range(site.users))
    return lots + [Lot(1, 10, 0, each) for each in theirs]


def _names(site):
    last = 1 + site.tasks // 10
    names = {"array": 1, "array_alias": alias(0), "ended": 2, "job": last, "job_alias": alias(site.tasks + last - 2)}
    jobs = " ".join(map(str, range(last - site.tasks // 1000, last)))
    return names | {"jobs": jobs, "nodes": f"node[0-{site.nodes // 5}]"}


@contextlib.contextmanager
def _busy(site):
    """Every core of its imitated nodes has a task."""
    with server(CONFIG + site.config()) as home, contextlib.chdir(home):
        anyq("server", "stop")
        fill_with(_lots(site))
        for name, text in (cases.FILES | {"list.txt": "".join(f"{n}\n" for n in range(site.tasks // 10))}).items():
            (home / name).write_text(text)
        with contextlib.closing(Client()) as client:
            invitation, (ours, theirs) = client.call("POST", "/invitations", {"pool": POOL}), multiprocessing.Pipe()
            with running(be_fleet, site, invitation, invitation["addresses"][:1], theirs):
                wait_until(lambda: ours.send(None) or ours.recv()["running"] >= site.nodes * CORES, 120)
                yield client


def _check_coverage(description):
    excused = [each for some in cases.EXCUSED.values() for each in some]
    known = [f"anyq {each}" for each in COMMANDS] + [each for some in COMPATIBLE.values() for each in some]
    known += [f"{method.upper()} {path}" for path, methods in description["paths"].items() for method in methods]
    patterns = {each: re.sub(r"{\w+}", "[^/? ]+", each) + "($|[? ])" for each in known if each not in excused}
    if missing := [each for each, pattern in patterns.items() if not any(re.match(pattern, line) for line in LINES)]:
        raise RuntimeError(f"neither timed nor excused: {', '.join(missing)}")
    if stale := set(excused) - set(known):
        raise RuntimeError(f"excused, but not there: {', '.join(stale)}")


def _request(method, target, body):
    with contextlib.closing(connect(Paths())) as connection:
        if target.startswith("/events?"):  # A stream states no length.
            line = connection.detach()
            line.sendall(f"GET {target} HTTP/1.1\r\nHost: anyq\r\nConnection: close\r\n\r\n".encode())
            content = line.makefile("rb").read()
            status = int(content.split()[1])
        else:
            status, _, content = connection.request(method, target, b"" if body is None else body.encode(), 300)
    if status >= 300:
        raise RuntimeError(f"{method} {target}: {content[:300]}")


def _command(words, folder, may_fail):
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment)
    if done.returncode and not (may_fail and not done.stderr):
        raise RuntimeError(f"{words[:5]}: {done.stderr[:300]}")


def _longest_wait_s(is_over):
    """Of a client that submits a job now and then."""
    waits, job = [0], json.dumps(cases.SPEC).encode()
    with contextlib.closing(connect(Paths())) as connection:
        while not is_over.wait(ASK_EVERY_S if waits[-1] else ASK_EVERY_S / 10):
            waits.append(seconds(connection.request, "POST", "/jobs", job, 300))
    return max(waits)


def _timed(line, names, folder):
    """How long it takes, and the longest that it holds up another client."""
    words, is_over, body = line.format_map(names).split(), threading.Event(), cases.bodies(names).get(line)
    with ThreadPoolExecutor(1) as thread:
        held_up = thread.submit(_longest_wait_s, is_over)
        try:
            if words[0].isupper():
                taken_s = seconds(_request, *words, None if body is None else json.dumps(body))
            else:
                taken_s = seconds(_command, words, folder, line.startswith(cases.MAY_FAIL))
        finally:
            is_over.set()
        return taken_s, held_up.result()


def commands(_rounds):
    """milliseconds for every command and route, and for the slowest submission of another client meanwhile"""
    for name, site in SITES.items():
        if lines := [each for each in LINES if re.search(os.environ.get("ANYQ_ONLY", ""), f"{name} {each}")]:
            began_at = time.monotonic()
            with _busy(site) as client:
                print(f"  {name}: {site.nodes:,} nodes, made in {time.monotonic() - began_at:.0f} s", flush=True)
                folder = anyq("compat").strip()
                figures = {line: _timed(line, _names(site), folder) for line in lines}
                _check_coverage(client.call("GET", "/openapi.json"))
            for line, (taken_s, held_up_s) in sorted(figures.items(), key=lambda pair: -pair[1][0]):
                print(f"    {name} {line:64}{1000 * taken_s:10,.0f}{1000 * held_up_s:8,.0f}", flush=True)
