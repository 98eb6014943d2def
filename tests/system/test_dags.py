"""DAGs from the command line: on real pools, against condor_dagman, and across failures."""

import fcntl
import re
import shutil
from collections import Counter

from tests.system.service import ANA, SERVER, owner_of
from tests.system.user import LOCAL, batch_pool, running
from tests.testbed import wait_until

# Notes its arguments, and exits with the first.
TRACER = '#!/bin/sh\necho "$@" >> {}/trace\nexit $1\n'
NODE = "executable = t.sh\nown = file\narguments = $(rc:0) $(JOB) $(RETRY) $(own) $(v) $(Process)\nqueue $(n:1)\n"
DIAMOND = """\
JOB A node.sub
JOB B node.sub
JOB C node.sub
JOB D node.sub
PARENT A CHILD B C
PARENT B C CHILD D
"""
RULES = """\
JOB A node.sub
JOB B node.sub
JOB retried node.sub
JOB noop node.sub NOOP
JOB skipped node.sub
JOB unready node.sub
JOB hopeless node.sub
JOB done node.sub DONE
JOB forgiven node.sub
JOB orphan node.sub
SPLICE S inner.dag
VARS ALL_NODES v="all"
VARS A own="vars" v="a\\\\b-$(JOB)"
VARS B APPEND own="appended" n="2"
VARS retried rc="3"
VARS hopeless rc="4"
VARS forgiven rc="5"
RETRY retried 1
RETRY hopeless 3 UNLESS-EXIT 4
SCRIPT PRE retried t.sh 0 pre $JOB $RETRY $MAX_RETRIES x$JOB $NODE_COUNT
SCRIPT POST retried t.sh $RETURN post $JOB $RETRY $PRE_SCRIPT_RETURN $SUCCESS $JOB_COUNT
SCRIPT POST noop t.sh 0 post $JOB $RETURN $PRE_SCRIPT_RETURN
SCRIPT POST forgiven t.sh 0 post $JOB $RETURN
SCRIPT PRE skipped t.sh 7 pre $JOB
SCRIPT POST skipped t.sh 0 post $JOB
PRE_SKIP skipped 7
SCRIPT PRE unready t.sh 1 pre $JOB
SCRIPT POST unready t.sh 0 post $JOB
PARENT A skipped noop done CHILD B
PARENT forgiven CHILD S
PARENT hopeless CHILD orphan
"""


def prepare(user, dag):
    user.write("t.sh", TRACER.format(user.work))
    user.write("node.sub", NODE)
    user.write("inner.dag", "JOB X node.sub\n")
    user.write("my.dag", dag)


def traced(user):
    """The nodes that have run, in order."""
    return [line.split()[1] for line in user.lines("trace")]


def events(user, name):
    return Counter(re.findall(r"(?m)^(\d{3}) \((\d+\.\d+)", "\n".join(user.lines(name))))


def test_the_same_steps_run_as_under_condor_dagman_and_the_same_are_rescued(make_user, htcondor):
    ours, theirs = make_user(LOCAL, htcondor), make_user(LOCAL, htcondor)
    prepare(ours, RULES), prepare(theirs, RULES)
    settings = {"_CONDOR_DAGMAN_USE_STRICT": "0", "_CONDOR_DAGMAN_USER_LOG_SCAN_INTERVAL": "1"}  # Strict refuses /tmp.
    htcondor.run("condor_submit_dag", "my.dag", cwd=theirs.work, env=settings)
    said = ours("run", "my.dag", status=1).stderr
    htcondor.run("condor_wait", "my.dag.dagman.log", cwd=theirs.work)
    assert sorted(ours.lines("trace")) == sorted(theirs.lines("trace")) and len(ours.lines("trace")) == 16
    done = [[line for line in each.lines("my.dag.rescue001") if line.startswith("DONE")] for each in (ours, theirs)]
    assert sorted(done[0]) == sorted(done[1]) and len(done[0]) == 7
    assert "Node hopeless, task" in said and "did not run to their end: node orphan." in said


def test_a_dag_runs_on_slurm_with_its_scripts(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    prepare(anyq, DIAMOND + "SCRIPT POST A t.sh 0 post\n")
    view = anyq.finish(anyq.submit("my.dag"))
    assert traced(anyq) in (["A", "post", "B", "C", "D"], ["A", "post", "C", "B", "D"])
    assert all(each["native_id"] for each in view["attempts"]) and view["dag"]["counts"] == {"done": 4}


def test_a_failed_dag_resumes_by_retry_or_from_its_rescue_file(anyq):
    prepare(anyq, DIAMOND + "SCRIPT PRE B check.sh\nSCRIPT PRE D check.sh last\n")
    anyq.write("check.sh", "#!/bin/sh\nexit 9\n")
    assert (plan := anyq.json("plan", "my.dag"))["format"] == "dagman" and plan["dag"]["nodes"] == 4
    said = anyq("run", "my.dag", status=1).stderr
    assert "Node B (PRE), task 1.4, failed: it exited with status 9." in said
    assert anyq.json("show", 1)["dag"]["counts"] == {"done": 2, "failed": 1, "not run": 1}
    assert "Node D did not run: it needed node B." in anyq("why", "1.3").stdout
    anyq.write("check.sh", '#!/bin/sh\n[ "$1" != last ]\n')
    anyq("edit", 1, "--memory", "100M"), anyq("retry", 1)
    assert anyq.finish(1, status=1)["request"]["memory_mib"] == 100
    anyq.write("check.sh", "#!/bin/sh\n")
    assert "my.dag.rescue002: 3 of the 4 nodes are done already" in anyq("run", "my.dag").stderr
    assert traced(anyq) == ["A", "C", "B", "D"] and not list(anyq.work.glob("*.rescue???"))


def test_a_node_whose_submit_file_is_rewritten_fails_and_does_not_run_the_old_text(anyq):
    prepare(anyq, "JOB A node.sub\nSCRIPT PRE A /bin/sed -i s/file/new/ node.sub\n")
    assert "node.sub has changed since the DAG was submitted" in anyq("run", "my.dag", status=1).stderr
    anyq("run", "my.dag")
    assert anyq.lines("trace") == ["0 A 0 new 0"]


def test_a_dag_and_its_log_survive_the_server_being_killed(anyq):
    anyq.write("t.sh", "#!/bin/sh\necho 0 $1 >> trace\nuntil [ -e go.$1 ]; do sleep 0.05; done\n")
    anyq.write("node.sub", "executable = t.sh\narguments = $(JOB)\nlog = log\nqueue\n")
    anyq.write("my.dag", DIAMOND)
    job = anyq.submit("my.dag")
    for started, released in ((1, "A"), (3, "BC")):
        wait_until(lambda started=started: len(traced(anyq)) == started)
        assert "Waiting for other nodes: node" in anyq("why", job).stdout
        anyq.kill_server()
        for name in released:
            anyq.write(f"go.{name}", "")
        anyq("server", "start")
    anyq.write("go.D", "")
    anyq.finish(job)
    assert sorted(traced(anyq)) == ["A", "B", "C", "D"] and traced(anyq)[-1] == "D"
    assert list(events(anyq, "log").values()) == [1] * 12


def test_events_that_could_not_be_written_before_a_crash_are_written_once_after_it(anyq):
    anyq.write("job.sub", "executable = /bin/true\nlog = log.$(Process)\nqueue 2\n")
    with open(anyq.work / "log.1", "w") as locked:
        fcntl.lockf(locked, fcntl.LOCK_EX)
        with running(anyq.start("submit", "job.sub")):
            wait_until(lambda: "must wait" in anyq.log())
        assert events(anyq, "log.0") and not events(anyq, "log.1")
        anyq.kill_server()
    anyq.finish(1)
    assert [sorted(kind for kind, _ in events(anyq, f"log.{n}").elements()) for n in (0, 1)] == [
        ["000", "001", "005"]
    ] * 2


def test_a_shared_server_writes_logs_and_rescue_files_as_their_owner(make_service):
    site = make_service(LOCAL).start()
    site.add_agent()
    private = site.server.write("private", "", 0o600)
    shutil.chown(private, SERVER)
    site.ana.write("ok.sub", "executable = /bin/true\nlog = log\nqueue\n")
    site.ana.write("other.sub", f"executable = /bin/false\nlog = {private}\nqueue\n")
    site.ana.write("my.dag", "JOB A ok.sub\nJOB B other.sub\n")
    site.ana("run", "my.dag", status=1)
    assert {owner_of(site.ana.work / name) for name in ("log", "my.dag.rescue001")} == {ANA}
    assert len(events(site.ana, "log")) == 3 and private.read_text() == ""
    assert f"{private}: Permission denied" in site.server.log()
