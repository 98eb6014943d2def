"""Reading each kind of trace from small examples, and the archive's logs where they are at hand."""

import gzip
import io
import json
import sys
import time
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from anyq.errors import InputError
from anyq.simulation import traces
from anyq.simulation.traces import json_stream, tally
from anyq.simulation.workload import PastJob, Workload

ARCHIVE = Path(__file__).parents[2].parent / "shared" / "traces"

SWF = """\
; MaxNodes: 8
; MaxProcs: 64 (8 on each node)
; UnixStartTime: 1000
1 50 -1 100 4 -1 -1 2 60 2048 1 7 3 -1 5 9 -1 -1
2 10.5 3 20.25 4.0 -1 -1 0 0 -1 0 7.0 -1
3 50 -1 7 1
4 60 -1 0 1 -1 -1 1 60 -1 5 1 1 -1 1 1 -1 -1
5 60 -1 -1 1 -1 -1 1 60 -1 5 1 1 -1 1 1 -1 -1
6 60 -1 10 -1 -1 -1 -1 60 -1 1 1 1 -1 1 1 -1 -1
7 -1 -1 10 1 -1 -1 1 60 -1 1 1 1 -1 1 1 -1 -1
"""
SACCT = """\
JobID|Submit|Eligible|Start|End|Elapsed|Timelimit|NCPUS|NNodes|ReqMem|AllocTRES|User|Account|Partition|Cluster|State
1|1000|1030|1040|9000|1-01:01:01|2-00:00:00|8|2|4G|cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=8G|ana|phys|gpu|hpc|COMPLETED
1.batch|1040|1040|1040|9000|1-01:01:01||4|1||cpu=4,mem=4G,node=1||phys||hpc|COMPLETED
2_1|1010|Unknown|1020|1080|01:00|UNLIMITED|1|1|100M||bo|chem|main|hpc|CANCELLED by 1000
3_[1-9]|1010|1010|Unknown|Unknown|00:00:00|01:00:00|1|1|100M||bo|chem|main|hpc|PENDING
4+0|1010|1010|1020|Unknown|00:05:00|Partition_Limit|1|1|100M||bo|chem|main|hpc|RUNNING
5|1010|1010|None|1020|00:00:00|Partition_Limit|1|1|100M||bo|chem|main|hpc|CANCELLED by 0
"""
TABLE = """\
JobID           JobName     Submit ElapsedRaw TimelimitR      NCPUS      User      State
------------ ---------- ---------- ---------- ---------- ---------- --------- ----------
3            éééé|x       1000         40         60          4       ana CANCELLED+
12345678.ba+      batch       1000         40                     3            COMPLETED
"""
CONDOR = """\
AccountingGroup = "group_cms.prod.ana"
CompletionDate = 1500
JobCurrentStartDate = 1400
JobPrio = -3
JobStatus = 4
MaxRuntime = 7200
AllowedExecuteDuration = 3600
MemoryProvisioned = 2048
Owner = "ana"
QDate = 1020
RemoteWallClockTime = 350.0
RequestCpus = 4
RequestGPUs = 1
RequestMemory = ifthenelse(MemoryUsage =!= undefined,MemoryUsage,1)

AcctGroup = "nice-user"
CompletionDate = 0
JobCurrentStartDate = 1100
JobStatus = 3
MemoryProvisioned = 128
Owner = "bo"
QDate = 1000
RemoteWallClockTime = 30.0
RequestMemory = 100

JobStatus = 3
QDate = 900
RemoteWallClockTime = 0.0

JobStatus = 4
JobUniverse = 7
QDate = 900
RemoteWallClockTime = 9000.0
"""
CONDOR_ADS = [
    {name: json.loads(text) if "(" not in text else f"/Expr({text})/" for name, text in pairs}
    for block in CONDOR.split("\n\n")
    for pairs in [[line.split(" = ") for line in block.splitlines()]]
]
SACCT_JOB = {
    "job_id": 1,
    "user": "ana",
    "account": "phys",
    "state": {"current": ["TIMEOUT"]},
    "time": {"submission": 990, "eligible": 1000, "start": 1010, "end": 1070, "elapsed": 60}
    | {"limit": {"set": True, "infinite": False, "number": 1}},
    "tres": {"allocated": [{"type": "cpu", "name": "", "count": 8}, {"type": "gres", "name": "gpu", "count": 2}]},
}
OWN_JOBS = [
    PastJob(submitted_at=1007.5, run_s=3, cpus=2, nodes=1, whole_node=True, time_s=9, user="ana", nice=True),
    PastJob(submitted_at=1000, run_s=0.25, preemptible=True, priority=-2),
]
OWN = '{"anyq_history": 1}\n' + "".join(msgspec.json.encode(job).decode() + "\n" for job in OWN_JOBS)
EXAMPLES = {
    "swf": SWF,
    "sacct": SACCT,
    "sacct table": TABLE,
    "sacct json": json.dumps({"meta": {}, "errors": [], "jobs": [SACCT_JOB]}, indent=2),
    "condor long": CONDOR,
    "condor json": json.dumps(CONDOR_ADS, indent=2),
    "condor jsonl": "".join(json.dumps(ad) + "\n" for ad in CONDOR_ADS),
    "anyq": OWN,
}
SAVED_AS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines around": lambda data: b"\n \n" + data + b"\n\t\n\n",
    "no final newline": bytes.rstrip,
    "gzip": gzip.compress,
    "gzip in two members": lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return traces.read(str(tmp_path / "trace"))

    return read


def test_swf_with_missing_fields(read):
    first = {"cpus": 2, "memory_mib": 4, "time_s": 60, "user": "7", "group": "3", "queue": "5", "site": "9"}
    jobs = [
        PastJob(submitted_at=10.5, run_s=20.25, cpus=4, user="7"),
        PastJob(submitted_at=50, run_s=100, **first),
        PastJob(submitted_at=50, run_s=7),
    ]
    left_out = {"no run time": 2, "no processors": 1, "no submit time": 1}
    assert read(SWF) == Workload(format="swf", jobs=jobs, left_out=left_out, cpus=64, epoch=1000)
    assert read(SWF.replace("MaxProcs", "Note")).cpus == 8
    assert read(SWF.replace(" ", "\t")) == read(SWF.replace("\n", "\n\n")) == read(SWF)


@pytest.mark.parametrize("statuses", [(1, 2, 3), (2, 4, 0), (2, 3)])
def test_a_swf_job_that_ran_in_parts_counts_once(read, statuses):
    lines = {0: "5 -1 30", 1: "5 -1 30", 2: "5 -1 10", 3: "-1 8 20", 4: "-1 8 20"}
    workload = read("".join(f"1 {lines[status]} 1 -1 -1 1 -1 -1 {status}\n" for status in statuses))
    assert workload.jobs == [PastJob(submitted_at=5, run_s=30)]
    assert workload.left_out == {"part of another record's job": len(statuses) - 1}


@pytest.mark.parametrize(
    ("name", "jobs", "left_out", "cpus"),
    [("KTH-SP2-1996", 28481, 8, 100), ("LCG-2005", 187520, 521, 24515), ("NASA-iPSC-1993-3.1-cln", 18066, 173, 128)],
)
def test_the_archives_logs(name, jobs, left_out, cpus):
    if not (path := ARCHIVE / f"{name}.swf.gz").exists():
        pytest.skip(f"needs {path.name}, from the Parallel Workloads Archive, in ../shared/traces")
    workload = traces.read(str(path))
    assert (len(workload.jobs), workload.left_out, workload.cpus) == (jobs, {"no run time": left_out}, cpus)


def test_sacct(read):
    small = {"memory_mib": 100, "nodes": 1, "user": "bo", "group": "chem", "queue": "main"}
    large = {"cpus": 8, "memory_mib": 8192, "gpus": 2, "nodes": 2, "user": "ana", "group": "phys", "queue": "gpu"}
    jobs = [
        PastJob(submitted_at=0, run_s=60, site="hpc", **small),
        PastJob(submitted_at=20, run_s=90061, time_s=172800, site="hpc", **large),
    ]
    assert read(SACCT) == Workload(format="sacct", jobs=jobs, left_out={"not ended": 2, "never ran": 1}, epoch=1010)


def test_sacct_in_any_order_case_and_delimiter(read):
    rows = [line.split("|") for line in SACCT.splitlines()]
    rows[0] = [cell.upper() for cell in rows[0]]
    forms = ["|".join, lambda row: "|".join([*row[::-1], ""]), "\t".join, lambda row: ",".join(map(json.dumps, row))]
    forms.append(lambda row: "|".join(map(json.dumps, row)))
    assert [read("\n".join(map(form, rows))) for form in forms] == [read(SACCT)] * len(forms)


def test_joined_sacct_exports_count_a_job_once(read):
    workload = read(SACCT + SACCT)
    assert (workload.jobs, workload.left_out["listed twice"]) == (read(SACCT).jobs, 2)


@pytest.mark.parametrize(
    ("column", "value", "field", "expected"),
    [
        ("ReqMem", "500Mc", "memory_mib", 2000),
        ("ReqMem", "1.50Gn", "memory_mib", 3072),
        ("ReqMem", "2G", "memory_mib", 2048),
        ("ReqMem", "0n", "memory_mib", 0),
        ("ReqMem", "0?", "memory_mib", 0),
        ("ReqTRES", "billing=4,gres/gpu:a100=2,gres/gpu:t4=1,gres/gpumem=9G", "gpus", 3),
        ("NCPUS", "1.50K", "cpus", 1536),
        ("TimelimitRaw", "90", "time_s", 5400),
        ("TimelimitRaw", "Partition_Limit", "time_s", None),
        ("Timelimit", "30:00", "time_s", 1800),
        ("JobName|User", "a|b|c|ana", "user", "ana"),
    ],
)
def test_sacct_values(read, column, value, field, expected):
    (job,) = read(f"JobID|Submit|Start|End|{column}|ReqCPUS|NNodes\n1|10|20|50|{value}|4|2\n").jobs
    assert (getattr(job, field), job.run_s) == (expected, 30)


def test_sacct_dates_are_local_time(read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        workload = read("JobID|Submit|Start|End|NCPUS\n1|1970-01-02T01:00:00|2025-03-30T01:30:00|2025-03-30T03:30:00|1")
    time.tzset()
    assert (workload.epoch, workload.jobs[0].run_s) == (86400, 3600)


def test_sacct_table_and_later_json(read):
    assert read(TABLE).jobs == [PastJob(submitted_at=0, run_s=40, cpus=4, time_s=3600, user="ana")]
    expected = PastJob(submitted_at=0, run_s=60, cpus=8, gpus=2, time_s=60, user="ana", group="phys")
    assert read(EXAMPLES["sacct json"]) == Workload(format="sacct", jobs=[expected], epoch=1000)


def test_condor_history_in_each_form(read):
    large = {"cpus": 4, "memory_mib": 2048, "gpus": 1, "time_s": 3600, "group": "group_cms.prod", "priority": -3}
    jobs = [
        PastJob(submitted_at=0, run_s=30, memory_mib=100, nodes=1, user="bo", nice=True),
        PastJob(submitted_at=20, run_s=100, nodes=1, user="ana", **large),
    ]
    left_out = {"never ran": 1, "ran outside the pool's slots": 1}
    forms = [CONDOR, EXAMPLES["condor json"], EXAMPLES["condor jsonl"], CONDOR.replace(" = ", "\t=\t")]
    forms += [CONDOR.replace("\n\n", "\n*** Offset = 0 ClusterId = 1\n"), f"\n-- Schedd: a : <b?c=d>\n{CONDOR}"]
    expected = Workload(format="condor_history", jobs=jobs, left_out=left_out, epoch=1000)
    assert list(map(read, forms)) == [expected] * len(forms)


def test_anyqs_own_history(read):
    jobs = [msgspec.structs.replace(job, submitted_at=job.submitted_at - 1000) for job in OWN_JOBS[::-1]]
    assert read(OWN) == Workload(format="anyq", jobs=jobs, epoch=1000)


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("example", EXAMPLES)
def test_how_a_file_was_saved_makes_no_difference(read, example, saved_as):
    assert read(SAVED_AS[saved_as](EXAMPLES[example].encode())) == read(EXAMPLES[example])


@pytest.mark.parametrize("example", sorted(EXAMPLES.keys() - {"swf"}))
def test_a_name_that_is_not_utf8_can_be_printed(read, example):
    assert "an\\xe9" in {job.user for job in read(EXAMPLES[example].encode().replace(b"ana", b"an\xe9")).jobs}


@pytest.mark.parametrize("saved_as", ["crlf", "gzip"])
def test_standard_input(read, monkeypatch, saved_as):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED_AS[saved_as](SWF.encode()))))
    assert traces.read("-") == read(SWF)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_longer_than_one_read(read, indent):
    jobs = [SACCT_JOB | {"job_id": n, "steps": "x" * 600_000 * (n == 900)} for n in range(2000)]
    text = json.dumps({"jobs": jobs}, indent=indent)
    assert len(read(text).jobs) == 2000
    with pytest.raises(InputError, match=f"line {text.count(chr(10)) + 1}: the JSON is damaged or cut short"):
        read(text[:-1])


REFUSED = {
    "trace: it is empty": "\n",
    "trace: it has no jobs": "; MaxProcs: 4\n",
    r"no job that can be simulated \(no run time: 1\)": "1 0 0 0 1\n",
    "not in the Standard Workload Format": SWF.encode("utf-16"),
    "line 6: an SWF record needs at least 5": SWF.replace("3 50 -1 7 1", "3 50 -1 7"),
    r"line 4: field 4 \(run time\) is 'nan'": SWF.replace(" 100 ", " nan "),
    r"line 4: field 4 \(run time\) is '-7'": SWF.replace(" 100 ", " -7 "),
    r"line 4: field 2 \(submit time\) is 'inf'": SWF.replace("1 50", "1 inf"),
    r"line 4: field 8 \(requested processors\) is '1e30'": SWF.replace(" 2 60", " 1e30 60"),
    "line 11: the line is longer than 1,048,576": SWF + "1" * 2**21,
    "gzip data is cut short": gzip.compress(SWF.encode())[:-9],
    "gzip data is damaged": gzip.compress(SWF.encode())[:-8] + bytes(8),
    "expands to over 250 times": gzip.compress(b";" + (b" " * 1000 + b"\n") * 20_000),
    "line 1: .* no column Submit or ElapsedRaw; export with: .* sacct --allusers": "JobID|AllocCPUS\n1|1\n",
    "without its heading": SACCT.partition("\n")[2],
    "line 2: the line has 17 fields, and the heading has 16": SACCT.replace("|ana|", "|a|na|"),
    "line 2: Eligible is '01/02/2024'": SACCT.replace("|1030|", "|01/02/2024|"),
    "line 2: NCPUS is '-8'": SACCT.replace("|8|", "|-8|"),
    "line 3: a name is cut short in the table": TABLE.replace("      ana", "anastasi+"),
    "line 3: the values do not line up": TABLE.replace("       1000", "         1000", 1),
    "sacct reported errors": '{"errors": [{"error": "no database"}], "jobs": []}',
    "not a job as `sacct --json` prints one": '{"jobs": [{"job_id": 1}]}',
    "export with `condor_history -long`": " ID     OWNER          SUBMITTED   RUN_TIME     ST COMPLETED   CMD\n",
    "line 16: the job has no QDate": CONDOR.replace("QDate = 1000\n", ""),
    "line 1: the job has no RemoteWallClockTime": "QDate = 1\nOwner = 2\n",
    "line 1: RequestCpus is inf": CONDOR.replace("Cpus = 4", "Cpus = 1e999"),
    "a second QDate": CONDOR.replace("\n\n", "\n"),
    "nested too deeply": "[" * 100_000,
    "reads version 1 of its history, not 2": OWN.replace(": 1}", ": 2}"),
    "line 3: run_s is nan": OWN.replace("0.25", "NaN"),
    "line 2: .*Expected `int`, got `str`": OWN.replace('"cpus":2', '"cpus":"2"'),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_place_and_cause(read, message):
    with pytest.raises(InputError, match=message):
        read(REFUSED[message])


def test_limits_on_jobs_and_records(read, monkeypatch):
    monkeypatch.setattr(tally, "MAX_JOBS", 5)
    with pytest.raises(InputError, match="line 9: there are more than 5 jobs"):
        read(SWF)
    monkeypatch.setattr(json_stream, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        read('[{"Owner": "' + "x" * 10**6)


def test_a_file_that_cannot_be_opened(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*: Is a directory"):
        traces.read(str(tmp_path))


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    example=st.sampled_from(list(EXAMPLES.values())),
    place=st.integers(0, 900),
    length=st.integers(0, 12),
    damage=st.sampled_from([b"-", b"9" * 400, b"null", b"[]", b"\xff", b"\n", b"|", b'"', b"\0"])
    | st.binary(max_size=3),
)
def test_damage_gives_jobs_or_a_message(read, example, place, length, damage):
    data = example.encode()
    place %= len(data)
    try:
        workload = read(data[:place] + damage + data[place + length :])
    except InputError as error:
        assert str(error).encode()
    else:
        assert msgspec.json.encode(workload)
        assert all(job.run_s > 0 and job.cpus > 0 and job.submitted_at >= 0 for job in workload.jobs)
