import contextlib
import os

import pytest

from tests import testbed
from tests.system.service import ANA, BO, FARM, RULE, Service
from tests.system.user import AGENTS, LOCAL, User, agent, batch_pool
from tests.testbed import wait_until

QUEUES = {
    "SLURM_CONF": (("squeue", "-h", "-o", "%i"), ("scancel", "--me")),
    "CONDOR_CONFIG": (("condor_q", "-af", "ClusterId"), ("condor_rm", "-all")),
    "SGE_ROOT": (("qstat",), ("qdel", "-u", testbed.USER)),
}


def native_queue(bed):
    (listing, _) = next(commands for variable, commands in QUEUES.items() if variable in bed.env)
    return bed.run(*listing).stdout.split()


def _empty(bed):
    (_, removal) = next(commands for variable, commands in QUEUES.items() if variable in bed.env)
    if bed.folder.exists() and native_queue(bed):
        bed.run(*removal, check=False)
        wait_until(lambda: not native_queue(bed))


@pytest.fixture
def make_user(request):
    failed_before = request.session.testsfailed
    with contextlib.ExitStack() as stack:
        users = []

        def make(config=LOCAL, *beds):
            folder = stack.enter_context(testbed.shared_folder(testbed.USER if beds else os.geteuid()))
            users.append(user := User(folder, config, beds))
            for bed in [bed for bed in beds if bed.env.keys() & QUEUES.keys()]:
                stack.callback(_empty, bed)
            stack.callback(user.leave)
            return user

        yield make
        if request.session.testsfailed > failed_before:
            print(
                *(user.log() + user("pools", status=None).stdout + user("why", 1, status=None).stdout for user in users)
            )
        logs = [user.log() for user in users if not getattr(user, "expects_errors", False)]
    assert not any("Traceback" in log for log in logs), "\n".join(logs)


@pytest.fixture
def anyq(make_user):
    return make_user()


@pytest.fixture(params=["local", "slurm", "htcondor", "gridengine"])
def on_each_pool(request, make_user):
    """A user whose one pool is named after its kind."""
    if request.param == "local":
        user = make_user(LOCAL.replace("here", "local"))
    else:
        user = make_user(batch_pool(request.param), request.getfixturevalue(request.param))
    user.pool = request.param
    return user


@pytest.fixture
def make_site(make_user):
    """A user with a policy, and two cores on each of `agents`, or else on this machine."""
    with contextlib.ExitStack() as stack:

        def make(policy="", agents=()):
            user = make_user((AGENTS if agents else LOCAL.replace("cpus = 4", "cpus = 2")) + policy)
            user.agents = {name: stack.enter_context(agent(user, name)) for name in agents}
            wait_until(lambda: sum(each["up"] for each in user.json("nodes")) == max(1, len(agents)))
            return user

        yield make


@pytest.fixture(scope="session")
def sudo():
    with testbed.started("sudo", RULE):
        yield


def _empty_for_all(bed):
    for variable, removal in (
        ("SLURM_CONF", ("scancel", "-u")),
        ("CONDOR_CONFIG", ("condor_rm",)),
        ("SGE_ROOT", ("qdel", "-u")),
    ):
        for account in (ANA, BO) if variable in bed.env else ():
            bed.run(*removal, account, root=True, check=False)
    if bed.env.keys() & QUEUES.keys():
        _empty(bed)


@pytest.fixture
def make_service(request, sudo):
    """The server is not started yet."""
    failed_before = request.session.testsfailed
    with contextlib.ExitStack() as stack:
        services = []

        def make(pools=FARM, *beds, settings=""):
            for bed in beds:
                stack.callback(_empty_for_all, bed)
            services.append(Service(stack, pools, beds, settings))
            return services[-1]

        yield make
        logs = "\n".join(each.server.log() for each in services)
        if request.session.testsfailed > failed_before:
            print(logs, *(each.root("why", 1, status=None).stdout for each in services))
    assert "Traceback" not in logs, logs
