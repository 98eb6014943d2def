"""anyq's condor_* commands side by side with HTCondor's, and its event log under the real condor_wait."""

import re
import subprocess

from tests import testbed
from tests.system.user import LOCAL, running
from tests.testbed import wait_until

WAITING = 'executable = /bin/sleep\narguments = 1000 $(Process)\nrequest_memory = 128\nlog = log\n+Project = "p q"\n'
# A, B and C stand for the first three clusters.
SESSION = """\
condor_q
condor_submit waiting.sub hold=true -queue 3
condor_submit -terse -batch-name named -a requirements=false waiting.sub -queue 2
condor_submit -append log=/dev/null -file waiting.sub
until it runs
condor_q
condor_q -nobatch
condor_q -all -nob A B.1
condor_q -totals
condor_q -idle
condor_q tbuser1
condor_q 999999
condor_q -af ClusterId ProcId JobStatus Owner Cmd Args Project JobBatchName RequestMemory Absent
condor_q -hold -af:l, JobStatus ProcId
condor_q A -af:h Cmd ProcId
condor_q -af:jt Owner -constraint ProcId==1&&Project=!=undefined
condor_q -format %d. ClusterId -format %s\\n Owner
condor_q -json -attributes ProcId,Cmd B
condor_q -long -attributes ProcId,Cmd B
condor_q -json 999999
condor_hold B.0
condor_hold B.0
condor_release B
condor_release B
condor_rm A.1
until it is gone
condor_rm A.1
condor_rm A.7
condor_rm 999999
condor_rm nobody
condor_q A
condor_rm -constraint ProcId==2
condor_rm B
condor_rm -all
condor_submit absent.sub
condor_submit_dag absent.dag
"""
FAILURES = [
    "condor_q -bad",
    "condor_rm",
    "condor_rm -bad",
    "condor_submit -bad",
    "condor_submit executable=absent -queue 1",
]


class Terminal:
    """Types commands, and takes out of their answers what must differ: ids, times, hosts, and the widths for them."""

    def __init__(self, user, bed, path):
        self.user, self.bed, self.path, self.clusters = user, bed, path, {}
        user.write("waiting.sub", WAITING)

    def run(self, *words, **options):
        env = self.user.env | {"PATH": self.path}
        return self.bed.run(*words, cwd=self.user.work, env=env, check=False, stdin=subprocess.DEVNULL, **options)

    def __call__(self, line):
        done = self.run(*re.sub(r"\b[ABC]\b", lambda found: self.clusters[found[0]], line).split())
        if line.startswith("condor_submit") and not done.returncode:
            self.clusters["ABC"[len(self.clusters)]] = re.search(r"(\d+)\.", done.stdout)[1]
        errors = "".join(
            each for each in done.stderr.splitlines(True) if not each.startswith(("To monitor", "WARNING"))
        )
        if line.startswith("condor_submit") and not done.returncode:
            errors = ""
        return done.returncode, self.plain(done.stdout), self.plain(errors)

    def plain(self, text):
        text = re.sub(r"Schedd: .* @|@\S+:|\d+/\d+[/ ]+\d+[: ][\d:]+|\d\+[\d:]{8}", "~", text)
        for name, number in self.clusters.items():
            text = re.sub(
                rf"(?m)((?:^ *|cluster |Job |ID: |- | ){number}(?=\.\d|\.\w)|(?:^|cluster |ID: ){number}\b)",
                lambda found, name=name, number=number: found[0].replace(number, name),
                text,
            )
        return re.sub(r"(?m)^ +", "", re.sub(r"  +", " ", text))


def kinds(user):
    """The events of each job, in the order of submission. HTCondor also tells of sizes and transfers."""
    found = {}
    for kind, job in re.findall(r"(?m)^(\d{3}) \((\d+\.\d+)", "\n".join(user.lines("log"))):
        found.setdefault(job, []).extend([kind] * (kind not in ("006", "040")))
    return list(found.values())


def test_the_commands_answer_as_the_real_ones_do(make_user, htcondor):
    ours, theirs = make_user(LOCAL, htcondor), make_user(LOCAL, htcondor)
    mine = Terminal(ours, htcondor, ours("compat").stdout.strip() + ":/usr/bin:/bin")
    real = Terminal(theirs, htcondor, htcondor.env["PATH"])
    # Real ids of several digits cannot be taken for any other number in the answers.
    while not re.match(
        r"\d\d", htcondor.run("condor_submit", "-terse", "executable=/bin/true", "hold=true", "-queue", "1").stdout
    ):
        pass
    real("condor_rm -all")
    wait_until(lambda: not real("condor_q -af ProcId")[1])
    for line in SESSION.splitlines():
        if line == "until it runs":
            wait_until(lambda: all(each("condor_q -run -af ProcId")[1] for each in (mine, real)))
        elif line == "until it is gone":
            wait_until(lambda: not real("condor_q A.1 -af ProcId")[1])
        else:
            assert mine(line) == real(line), line
    for line in FAILURES:
        assert mine(line)[0] == real(line)[0] == 1, line
    wait_until(lambda: not any(each("condor_q -af ProcId")[1] for each in (mine, real)))
    assert kinds(ours) == kinds(theirs) and kinds(ours)[3] == ["000", "012", "013", "009"]
    assert htcondor.run("condor_wait", "log", cwd=ours.work).stdout == "All jobs done.\n"


def test_condor_wait_follows_the_log_and_htcondors_own_reader_understands_it(make_user, htcondor):
    anyq = make_user(LOCAL, htcondor)
    shell = Terminal(anyq, htcondor, anyq("compat").stdout.strip() + ":/usr/bin:/bin")
    anyq.write("t.sh", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.05; done\n[ $1 != kill ] || kill -9 $$\nexit $1\n")
    anyq.write("job.sub", "executable = t.sh\nlog = log\nmax_retries = 1\nqueue arguments in (0 3 kill)\n")
    cluster = shell.run("condor_submit", "-terse", "job.sub").stdout.partition(".")[0]
    assert htcondor.run("condor_wait", "-wait", "1", "log", cwd=anyq.work, check=False).returncode == 1
    options = {"cwd": anyq.work, "env": htcondor.env, "stdout": subprocess.PIPE, "text": True, **testbed.as_user()}
    with running(subprocess.Popen(["condor_wait", "log", cluster], **options)) as waiting:
        anyq.write("go", "")
        assert (waiting.communicate(timeout=90)[0], waiting.returncode) == ("All jobs done.\n", 0)
    assert kinds(anyq) == [["000", "001", "005"]] + [["000", "001", "004", "001", "005"]] * 2
    code = """if 1:
        import htcondor2
        for each in htcondor2.JobEventLog("log").events(0):
            if each.type == htcondor2.JobEventType.JOB_TERMINATED:
                print(each.cluster, each.proc, each.get("ReturnValue"), each.get("TerminatedBySignal"))"""
    endings = htcondor.run(htcondor.env["CONDOR_PYTHON"], "-c", code, cwd=anyq.work).stdout.splitlines()
    assert sorted(endings) == [f"{cluster} 0 0 None", f"{cluster} 1 3 None", f"{cluster} 2 None 9"]

    anyq.write("my.dag", "JOB A {\nexecutable = /bin/true\nhold = true\n}\nJOB B job.sub NOOP\n")
    cluster = re.search(r"1 job\(s\) submitted to cluster (\d+)", shell.run("condor_submit_dag", "my.dag").stdout)[1]
    assert re.search(rf"my.dag\+{cluster} .* 1 +_ +_ +1 +2 {cluster}.0\n", shell.run("condor_q").stdout)
    assert shell.run("condor_release", cluster).returncode == 0
    assert htcondor.run("condor_wait", "my.dag.dagman.log", cwd=anyq.work).stdout == "All jobs done.\n"
    assert anyq.json("show", 2)["state"] == "done"
