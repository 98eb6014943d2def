"""The Python API and the Executor on batch pools, on agents, and through a shared server."""

import socket

from tests.python.programs import examples, run_code, started
from tests.signin.certificates import certificate
from tests.system.service import ANA, FARM
from tests.system.user import AGENTS, agent, batch_pool, kill
from tests.testbed import wait_until

CALLS = """
import anyq, getpass, os
with anyq.Executor(1) as executor:
    assert list(executor.map(lambda n: n * 2, range(500))) == list(range(0, 1000, 2))
    assert executor.submit(lambda data: data, data := os.urandom(2**22)).result() == data
    assert "<lambda>" in str(executor.submit(lambda: 1 / 0).exception().__cause__)
    print(*executor.submit(lambda: (os.environ["ANYQ_POOL"], os.getuid())).result())
    executor.submit(print, "logged")
print(anyq.Job(executor.jobs[0]).wait().state, anyq.Job(executor.jobs[0]).output().strip())
"""
LOOPBACK = '[server]\nlisten = "127.0.0.1"\n'


def test_forwarded_workers_and_the_manual_s_lease(make_user, slurm):
    anyq = make_user(LOOPBACK + batch_pool("slurm"), slurm)
    assert run_code(anyq, CALLS).split() == ["slurm", str(anyq.work.stat().st_uid), "done", "logged"]
    (leasing,) = [each for each in examples("python.md") if "anyq.lease(" in each]
    printed = run_code(anyq, f"import anyq\n{leasing}print([(each.id, each.cpus) for each in anyq.leases()])")
    assert printed == "[(1, 2)]\n"
    wait_until(lambda: anyq.json("lease", "list")[0]["state"] == "released")


def test_a_call_moves_when_its_node_goes_silent(make_user):
    anyq = make_user(AGENTS)
    code = """
import anyq, os, time
def call():
    if not os.path.exists("first"):
        print(os.getpid(), file=open("first", "w"), flush=True)
        time.sleep(1000)
    return "moved"
with anyq.Executor(1, patience_s=1) as executor:
    print(executor.submit(call).result(), flush=True)
    executor.terminate_workers()
"""
    with agent(anyq, "one") as first, started(anyq, anyq.write("program.py", code)) as program:
        wait_until(lambda: anyq.lines("first"))
        kill(first.pid)
        with agent(anyq, "two"):
            assert program.communicate()[0].splitlines()[-1] == "moved"


def test_through_a_shared_server_s_https(make_service):
    site = make_service("")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        listen = f"127.0.0.1:{probe.getsockname()[1]}"
    authority, key = certificate(site.folder, "server")
    site.head += f'https = {{ listen = "{listen}", certificate = "{authority}", key = "{key}" }}\n'
    site.configure(FARM)
    site.start().add_agent()
    token = site.ana("token", "create").stdout.strip()
    afar = {"ANYQ_SERVER": f"https://{listen}", "ANYQ_CA_FILE": str(authority), "ANYQ_TOKEN": token}
    assert run_code(site.ana, CALLS, env=afar).split() == ["farm", str(site.ana.work.stat().st_uid), "done", "logged"]
    hers, his = (each.call("PUT", f"/switchboards/{'0' * 32}")[1]["worker"] for each in (site.ana, site.bo))
    assert ANA in hers["who"] and hers["secret"] != his["secret"]
