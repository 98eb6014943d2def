"""The submit-file reader against `condor_submit -dry-run`."""

import os
import re

import pytest

from anyq.errors import InputError
from anyq.formats.htcondor import values
from tests import testbed
from tests.formats.jobs import Folder, tasks

classad2 = pytest.importorskip("classad2")

SHOW = "arguments = [$(a)][$(b)][$(Item)] $(Process) $(Step) $(Row) $(ItemIndex)\n"
ACCEPTED = [
    "queue",
    "arguments = $(Cluster).$(process) $(ClusterId) $(PROCID) $(JobId)\noutput = o.$(Process)\nerror = e{}\nQUEUE 3",
    "arguments = a  'b c' \\\"d\\\" e\\f $x # note\nqueue",
    """arguments = "a 'b  c' ""d"" '' 'it''s' x'y z'w é"\nqueue""",
    "args = a\nRequestCpus = 2\nstdout = o\nstderr = e\nprio = 3\npreferences = Memory\nJobBatchName = n\nqueue",
    "arguments = a \\\n   b\\\n  c\n# comment \\\noutput = o\nqueue",
    "arguments @=end\n  a\n@end\nqueue",
    "a = 1\na = $(a) 2\ne =\narguments = $(A) $(no)x $(no:d e) $(e:f) $(no:$(a))\nqueue",
    "arguments = $(DOLLAR)(a) $(a b) $(c)\nc = late\nqueue",
    "n0 = x\nn1 = y\narguments = $(n$(Process))\nqueue 2",
    "arguments = $ENV(GIVEN) $ENV(NOPE) $ENV(NOPE:d) $(SUBMIT_FILE) $(OPSYS)\nqueue",
    "f = /a/b/c.tar.gz\narguments = $Fp(f) $Fd(f) $Fdd(f) $Fdb(f) $Fn(f) $Fx(f) $Fxb(f) $Fnx(f) $Fpb(f) $Fpn(f)\nqueue",
    "f = d/c.x\narguments = $Ff(f) $Ffp(f) $Fdnx(f) $Fqa(f) $BASENAME(f) $BASENAME(f,.x) $DIRNAME(f) $Fn(no)\nqueue",
    "n = $(Process) * 2 + 1\narguments = $INT(n) $INT(n,%04d) $REAL(n) $REAL(n,%.2f) $INT(Process,x%03d)\nqueue 3",
    "n = -7 / 2\nm = 1 + 2 * 3 > 6 ? 10 % 4 : 0\nr = 7 / 2.0\narguments = $INT(n) $INT(m) $REAL(r) $EVAL(1+2)\nqueue",
    "l = a, b, c\narguments = $CHOICE(Process,l) $CHOICE(1,x,y)\nqueue 3",
    "s = abcdef\narguments = $SUBSTR(s,1,2) $SUBSTR(s,-2) $SUBSTR(s,1,-1)\nqueue",
    "e =\nif defined e\narguments = 1\nelif version >= 8.1\narguments = 2\nelse\narguments = 3\nendif\nqueue",
    "t = true\nif ! $(t)\nargs = 1\nelif $(no)\nargs = 2\nelse\nif defined t\noutput = o\nendif\nendif\nqueue",
    "include : more\ninclude ifexist : absent\narguments = $(included)\nqueue",
    SHOW + "n = 2\nqueue $(n) * 2",
    SHOW + "queue 2 in (x y)",
    SHOW + "queue a in x, y z",
    SHOW + "queue 2 a in (\n x, y\n # no\n z\n)",
    SHOW + "queue a in [1:5:2] (a b c d e f)",
    SHOW + "queue a in [-2:] a b c d",
    SHOW + "queue a,b from (\n 1 2 3\n 4,5, 6\n 7, 8\n 9\n # no\n ,10\n)",
    SHOW + "queue a b from rows",
    SHOW + "queue from [1:] rows",
    SHOW + "queue a from (x y)",
    SHOW + "queue a from seq 3 5 |",
    SHOW + "x = 5\nqueue a from (\n$(x)\n)",
    SHOW + "queue matching *.dat d/* a.*",
    SHOW + "queue a matching files (*.dat d*)",
    SHOW + "initialdir = d\nqueue a matching dirs *",
    "queue arguments from (\n-a 1\n-b 2\n)",
    "queue input, rank from (\na.dat 1\nb.dat 2\n)",
    "request_memory = $(m)\nrequest_disk = $(m)\nqueue m from (\n2000\n2g\n1.5G\n2 GB\n100k\n1T\n3 * 4\n)",
    "request_cpus = $(Process) + 1\nrequest_gpus = 1\nrequest_fpga = 2\nqueue 2",
    "request_cpus = 2\n+RequestCpus = 4\nqueue",
    'requirements = (OpSys == "LINUX") && \\\n regexp("a#", Machine)\n+A = rhel8\nMY.B = "x$(Process)"\n+C =\nqueue 2',
    "environment = A=1;B=x y; C=$(Process)\nqueue 2",
    """environment = "A=1 B='x y' C= D=""q"" GIVEN=own"\ngetenv = GIV*\nqueue""",
    "getenv = GIVEN, HOME\nqueue",
    "initialdir = d\ninput = c.dat\noutput = /dev/null\nqueue",
    'transfer_input_files = a.dat , d/\ntransfer_output_files = a b,c\ntransfer_output_remaps = "c = d/e"\nqueue',
    'should_transfer_files = YES\ntransfer_output_files = ""\nqueue',
    'priority = +20\nhold = true\nmax_retries = 3\nbatch_name = "a b"\naccounting_group = g\nqueue',
    "shell = echo a > b\nqueue",
]
REFUSED = [
    "request_memory = 2GB # note",
    "request_memory = 2GiB",
    "requirements = a &&",
    "requirements = (a",
    'rank = "a',
    "+A = two words",
    'arguments = a "b"',
    'arguments = "a" b',
    'arguments = "a \'b"',
    "arguments = $CHOICE(5,a,b)",
    "environment = A",
    "universe = nonesuch",
    "executable = absent",
    "initialdir = absent",
    "should_transfer_files = perhaps",
    "priority = high",
    "no equals sign",
    "endif",
    "include : absent",
    "error : stop",
    "queue 2 # two",
    "queue from absent",
    "queue from (",
]
ENVIRON = {"GIVEN": "yes", "HOME": "/home/someone", "PATH": "/usr/bin:/bin"}


@pytest.fixture
def folder():
    with testbed.shared_folder() as path:
        folder = Folder(path)
        for name in ("a.dat", "b.dat", "d/c.dat"):
            folder.write(name, "")
        folder.write("rows", "1 2\n#3,4\n  5\t6 7  \n")
        folder.write("more", "included = yes")
        yield folder


def dry_run(htcondor, folder):
    env = {"GIVEN": ENVIRON["GIVEN"], "HOME": ENVIRON["HOME"]}
    return htcondor.run("condor_submit", "-dry-run", "-", "job", cwd=folder.path, env=env, check=False)


def job_ads(text):
    """The first ad is whole, and each later one has only its differences from that."""
    ads = []
    for block in re.sub(r'\\(?!")', r"\\\\", text).split("\n.\n"):  # In old ads, a backslash escapes only a quote.
        lines = dict(re.findall(r"(?m)^(\w+)=(.*)$", block))
        if "ProcId" in lines:
            ads.append({**(ads[0] if ads else {}), **lines})
    return [classad2.ClassAd({name: classad2.ExprTree(value) for name, value in ad.items()}) for ad in ads]


def normal(expression):
    return re.sub(r"\s", "", repr(classad2.ExprTree(expression) if isinstance(expression, str) else expression)).lower()


def words(text):
    """Split an ad's Arguments or Environment."""
    found = re.findall(r"(?:'(?:[^']|'')*'|[^\s'])+", text)
    return [re.sub("'((?:[^']|'')*)'", lambda quoted: quoted[1].replace("''", "'"), word) for word in found]


@pytest.mark.parametrize("text", ACCEPTED)
def test_condor_submit_makes_the_same_jobs(htcondor, folder, text):
    job = folder.submit(text, environ=ENVIRON)
    done = dry_run(htcondor, folder)
    assert done.returncode == 0, done.stderr
    ads = job_ads(done.stdout)
    for ours, ad in zip(tasks(job, alias=ads[0]["ClusterId"]), ads, strict=True):
        assert ours["argv"] == [ad["Cmd"], *(ad["Args"].split() if "Args" in ad else words(ad["Arguments"]))]
        assert os.path.samefile(ours["cwd"], ad["Iwd"])
        assert [ours.get(key, "/dev/null") for key in ("stdin", "stdout", "stderr")] == [ad["In"], ad["Out"], ad["Err"]]
        assert job["environment"] | ours.get("env", {}) == dict(word.split("=", 1) for word in words(ad["Environment"]))
        assert_same_needs(ours, ad, text)
        assert_same_transfers(ours.get("staging", {}), ad)
        assert (job.get("priority", 0), job.get("hold", False)) == (ad["JobPrio"], ad["JobStatus"] == 5)
        assert (job.get("retries"), job.get("account")) == (ad.get("JobMaxRetries"), ad.get("AcctGroup"))
        assert job["name"] == ad.get("JobBatchName", os.path.basename(ad["Cmd"]))


def assert_same_needs(ours, ad, text):
    request = ours["request"]
    assert (request.get("cpus", 1), request.get("gpus")) == (ad.eval("RequestCpus"), ad.get("RequestGPUs"))
    assert request.get("resources", {}).get("fpga") == ad.get("RequestFpga")
    if "request_memory" in text:
        assert request["memory_mib"] == ad.eval("RequestMemory")
        assert request["disk_mib"] == -(-ad.eval("RequestDisk") // 1024)
    assert ("requirements" in ours) == ("requirements" in text)
    assert normal(ours.get("requirements", "TARGET.Arch")) in normal(ad.lookup("Requirements"))
    assert normal(ours.get("rank", "0.0")) == normal(ad.lookup("Rank"))
    for name in "ABC":
        if name in ad or name in ours.get("attributes", {}):
            assert normal(ours["attributes"][name]) == normal(ad.lookup(name))


def assert_same_transfers(staging, ad):
    assert ",".join(staging.get("inputs", [])) == ad.get("TransferInput", "")
    assert (",".join(staging["outputs"]) if "outputs" in staging else None) == ad.get("TransferOutput")
    assert staging.get("remaps", {}) == values.remaps(ad.get("TransferOutputRemaps", ""))


@pytest.mark.parametrize("text", REFUSED)
def test_condor_submit_refuses_the_same_files(htcondor, folder, text):
    with pytest.raises(InputError, match=r"^job:2: "):
        folder.submit(text if text.startswith("queue") else f"{text}\nqueue")
    done = dry_run(htcondor, folder)
    assert done.returncode or "ERROR" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "universe = docker\ndocker_image = debian",
        "universe = container\ndocker_image = debian\nexecutable = /bin/cat",
        "container_image = docker://debian\nexecutable = cat\ntransfer_executable = false",
        "container_image = docker://debian\nexecutable =",
        "container_image = d",
        "universe = docker",
        "universe = container",
        "universe = docker\ncontainer_image = docker://debian",
        "docker_image = debian\ncontainer_image = docker://debian",
        "docker_image = debian\nexecutable = /only/in/the/image",
    ],
)
def test_condor_submit_reads_container_jobs_alike(htcondor, folder, text):
    try:
        job = folder.submit(f"{text}\nqueue")
    except InputError:
        assert dry_run(htcondor, folder).returncode
        return
    (ours,), (ad,) = tasks(job), job_ads(dry_run(htcondor, folder).stdout)
    assert job["container"].removeprefix(f"{folder.path}/") == ad.get("DockerImage", ad.get("ContainerImage"))
    assert (ours["argv"][0], "own_program" in ours) == (ad["Cmd"], ad.get("TransferExecutable", True))
