"""What DAG files mean, and how they are refused."""

import json
import re

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from anyq.errors import InputError
from anyq.formats.dagman import forms, lines, outline
from anyq.server import validation
from anyq.spec import JobSpec
from tests.formats.jobs import tasks
from tests.formats.test_mangled import EDITS

NODE_FIELDS = {"retry": "R", "return": "RC", "success": "OK", "dag": "ID", "dag_status": "ST", "failed_count": "FC"}
EVERYTHING = """\
# A comment.
SUBMIT-DESCRIPTION shared {
  executable = run.sh
  arguments = $(x) $(RETRY) $(Cluster).$(Process)
  log = l.$(DAG_NODE_NAME)
  queue $(n:2)
}
Job A n.sub
JOB B shared
job C {
  shell = echo $(DAG_PARENT_NAMES)
}
JOB D n.sub DIR . NOOP
FINAL F n.sub
SPLICE S inner.dag
VARS ALL_NODES x="1" +Site="\\"a\\""
VARS B APPEND n="3" \\
  request_memory="2G"
SCRIPT PRE A run.sh $JOB $RETRY
SCRIPT DEBUG d.out ALL POST B run.sh $RETURN $JOBID
RETRY A 2 UNLESS-EXIT 3
PRE_SKIP A 7
ABORT-DAG-ON C 9 RETURN 0
PRIORITY C -4
CATEGORY ALL_NODES slow
MAXJOBS slow 2
ENV SET A=1;B=2
PARENT A S CHILD B C
PARENT C CHILD D
"""


def named(job):
    """Each task by its node's name, with "/pre", "/post" or the number of a further process."""
    validation.check(job)
    found, filled = {}, tasks(job, **NODE_FIELDS)
    for node in job["graph"]["nodes"]:
        found |= {f"{node['name']}/{kind}": filled[node[kind]] for kind in ("pre", "post") if kind in node}
        for n in range(node.get("count", 1)):
            found[node["name"] + f"/{n}" * bool(n)] = filled[node["first"] + n]
    return found


def arguments(job):
    return {name: " ".join(task["argv"][1:]) for name, task in named(job).items()}


def links(job):
    names = [node["name"] for node in job["graph"]["nodes"]]
    return {f"{names[a]}>{names[b]}" for parents, children in job["graph"]["edges"] for a in parents for b in children}


@pytest.fixture(autouse=True)
def inner(folder):
    folder.write("inner.dag", "JOB X n.sub\nJOB Y n.sub\nJOB Z n.sub\nPARENT X CHILD Y\n")


def test_every_command(folder):
    job = folder.read(EVERYTHING)
    assert folder.notes == []
    assert arguments(job) == {
        "A/pre": "A R",
        "A": "A 1",
        "B": "1 R 900.0",
        "B/1": "1 R 900.1",
        "B/2": "1 R 900.2",
        "B/post": "RC 900.2",
        "C": "-c echo A,S+Y,S+Z",
        "D": "",
        "F": "F none",
        **{f"S+{name}": f"S+{name} none" for name in "XYZ"},
    }
    assert links(job) == {"S+X>S+Y", "C>D", *(f"{a}>{b}" for a in ("A", "S+Y", "S+Z") for b in "BC")}
    found, (a, _, c, d, *_) = named(job), job["graph"]["nodes"]
    assert (a["retries"], a["unless_exit"], a["pre_skip"], c["abort_on"], d["is_noop"]) == (2, 3, 7, (9, 0), True)
    assert (job["graph"]["final"], job["graph"]["limits"], a["category"]) == (4, {"slow": 2}, "slow")
    assert (found["B"]["request"], found["B"]["attributes"]) == ({"memory_mib": 2048}, {"Site": '"a"'})
    assert (found["B"]["log"], job["has_log"], found["B/post"]["stderr"]) == ("l.B", True, "d.out")
    assert (job["environment"], found["A"]["inherits"]) == ({"A": "1", "B": "2"}, [])
    assert found["A/pre"]["argv"][0] == f"{folder.path}/run.sh" and "inherits" not in found["A/pre"]


def test_a_file_saved_on_windows_with_tabs_reads_like_a_clean_one(folder):
    clean = folder.read(EVERYTHING)
    assert folder.read("\ufeff" + re.sub(r"(?m)^(\S+) ", "\\1\t", EVERYTHING).replace("\n", " \r\n")) == clean


def test_nodes_that_share_a_file_share_a_part_and_one_reading(folder, monkeypatch):
    readings, read = [], forms.Form.__init__
    monkeypatch.setattr(forms.Form, "__init__", lambda *given: readings.append(read(*given)))
    folder.write("m.sub", "executable = run.sh\narguments = $(x)\nrequest_memory = $(m)\nqueue\n")
    job = folder.read("".join(f'JOB n{n} m.sub\nVARS n{n} x="{n}" m="{1 + n % 2}"\n' for n in range(200)))
    assert len(readings) == 1 and [part["count"] for part in job["parts"]] == [100, 100]
    assert arguments(job) == {f"n{n}": str(n) for n in range(200)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x = file\narguments = $(x)", ["file", "file", "c"]),
        ("x = $(x)+\narguments = $(x)", ["a+", "+", "c"]),
        ("if defined x\narguments = set\nelse\narguments = empty\nendif", ["set", "empty", "empty"]),
        ("include : $(x:b).inc", ["in a", "in b", None]),
        ("arguments = $(x)\nqueue x in (item)", ["item", "item", "item"]),
    ],
)
def test_variables_come_before_the_file_unless_appended(folder, body, expected):
    folder.write("v.sub", f"executable = run.sh\n{body}\n")
    folder.write("a.inc", "arguments = in a"), folder.write("b.inc", "arguments = in b")
    text = 'JOB A v.sub\nJOB B v.sub\nJOB C v.sub\nVARS A x="a"\nVARS B x=""\nVARS C APPEND x="c"\n'
    found = arguments(folder.read(text))
    assert all(wanted in (None, found[name]) for name, wanted in zip("ABC", expected, strict=True))


def test_each_node_keeps_its_own_image_environment_and_retries(folder):
    folder.write("i.sub", "docker_image = $(image)\nmax_retries = $(n)\ngetenv = $(names)\nqueue\n")
    text = 'JOB A i.sub\nJOB B i.sub\nVARS A image="a" n="1" names="true"\nVARS B image="b" n="2" names="P"\n'
    job = folder.read(text, environ={"P": "1", "Q": "2"})
    a, b = named(job).values()
    assert a["own"]["container"] != b["own"]["container"] and "container" not in job
    assert ("inherits" in a, b["inherits"]) == (False, ["P"])
    assert [node["job_retries"] for node in job["graph"]["nodes"]] == [1, 2]


def test_a_folder_applies_to_the_file_the_job_and_its_scripts(folder):
    folder.write("d/n.sub", "executable = ../run.sh\ninitialdir = .\nqueue\n")
    found = named(folder.read("JOB A n.sub DIR d\nSCRIPT POST A p.sh\n"))
    assert found["A"]["argv"] == [f"{folder.path}/run.sh"] and found["A"]["cwd"].startswith(f"{folder.path}/d")
    assert (found["A/post"]["argv"], found["A/post"]["cwd"]) == ([f"{folder.path}/d/p.sh"], f"{folder.path}/d")


def test_only_later_nodes_may_name_files_that_are_not_there_yet(folder):
    folder.write("l.sub", "executable = built\ntransfer_input_files = made\nqueue\n")
    assert named(folder.read("JOB A n.sub\nJOB B l.sub\nPARENT A CHILD B\n"))["B"]["staging"]["inputs"] == ["made"]
    assert "an earlier step must make it" in folder.notes[0]
    with pytest.raises(InputError, match=r"l.sub:1: .* there is no file .* \(for node 'B'\)"):
        folder.read("JOB B l.sub\n")


def test_a_later_node_remembers_what_was_read_for_it(folder):
    folder.write("l.sub", "include : common\nqueue from list\n")
    folder.write("common", "executable = plain.sh\n"), folder.write("list", "a\n"), folder.write("plain.sh", "true\n")
    job = folder.read("JOB A l.sub\nJOB B l.sub\nSUBDAG EXTERNAL S inner.dag\nPARENT A CHILD B S\n")
    sources = {name: [path.rpartition("/")[2] for path in each.get("sources", ())] for name, each in named(job).items()}
    assert (sources["A"], sources["S+Z"]) == ([], ["inner.dag", "n.sub"])
    assert sources["B"] == ["l.sub", "common", "list", "plain.sh"]


def test_a_dag_as_pegasus_writes_it(folder):
    body = (
        "executable = run.sh\nremote_initialdir = /work\noutput = out\nrequest_memory = 100 * ($(RETRY) + 1)\nqueue\n"
    )
    lines = [f'JOB n{n} {folder.write(f"{n}.sub", body)}\nVARS n{n} +DAGNodeRetry="$(RETRY)"\n' for n in range(9)]
    last = named(folder.read("".join(lines)))["n8"]
    assert (last["cwd"], last["stdout"]) == ("/work", str(folder.path / "out"))
    assert (last["attributes"]["DAGNodeRetry"], last["request"]) == ("0", {"memory_mib": 100})
    assert len(folder.notes) == 1 and folder.notes[0].endswith("at every try (and in 17 more places)")


def test_a_subdag_hands_its_retries_to_its_nodes(folder):
    folder.write("own.dag", "JOB X n.sub\nJOB Y n.sub\nRETRY Y 5\n")
    job = folder.read("SUBDAG EXTERNAL S own.dag\nRETRY S 2\nSCRIPT POST ALL_NODES run.sh\n")
    assert [node["retries"] for node in job["graph"]["nodes"]] == [2, 5]
    assert "job:3: SCRIPT is not honoured for a SUBDAG" in folder.notes


def test_options_reach_the_jobs_but_not_the_scripts(folder):
    found = named(folder.read("JOB A n.sub\nSCRIPT PRE A run.sh\n", request={"cpus": 8}))
    assert found["A"]["request"] == {"cpus": 8} and "request" not in found["A/pre"]


def test_higher_priority_comes_first(folder):
    job = folder.read("JOB A n.sub\nJOB B n.sub\nJOB C n.sub\nPRIORITY C 5\nPRIORITY A -1\n")
    assert [node["first"] for node in job["graph"]["nodes"]] == [2, 1, 0]


def test_the_newest_rescue_file_says_what_is_done(folder):
    folder.write("job.rescue001", "DONE B\n"), folder.write("job.rescue002", "# Rescue\nDONE A\nDONE S\nRETRY B 1\n")
    job = folder.read("JOB A gone.sub\nJOB B n.sub\nSUBDAG EXTERNAL S inner.dag\n")
    assert [node["name"] for node in job["graph"]["nodes"] if not node.get("is_done")] == ["B"]
    assert "job.rescue002: 4 of the 5 nodes are done already" in folder.notes[-1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("JOB B n.sub\nJOB C n.sub\nPARENT A CHILD B\nPARENT B CHILD C\nPARENT C CHILD B", "job:6: .* B -> C -> B"),
        ("PARENT A CHILD A", "job:2: the nodes form a cycle: A -> A"),
        ("PARENT a CHILD A", "no node 'a'; letter case counts"),
        ("PARENT A", "write PARENT NODE"),
        ("JOB A n.sub", "already a node 'A'"),
        ("JOB B n.sub # why", "a comment needs a line of its own"),
        ("JOB B made.sub", "job:2: there is no file 'made.sub'"),
        ("JOB B /dev/zero", "not a regular file"),
        ("JOB B {\nexecutable = run.sh", "no line '}' ends"),
        ("JOB B {\nexecutable = run.sh\nqueue\nqueue\n}", "job:5: .* only one queue statement"),
        ("JOB B {\nexecutable = run.sh\nexecutable = x$(RETRY)\n}", r"job:4: \$\(RETRY\).* only as they are"),
        ("JOB B {\nexecutable = run.sh\nqueue 9999999\n}", "more than 1,000,000 jobs and scripts"),
        ("VARS A x=1", "each value in double quotes"),
        ("RETRY A many", "'many' is not a whole number"),
        ("FINAL F n.sub\nPARENT A CHILD F", "FINAL node has no parents"),
        ("SPLICE S inner.dag\nRETRY S 1", "RETRY for a SPLICE or SUBDAG"),
        ("SUBDAG EXTERNAL S made.dag", "SUBDAG that is made while the DAG runs"),
        ("INCLUDE job", "'job' takes in itself"),
        ("SERVICE S n.sub", "SERVICE"),
        ("PROVISIONER P n.sub", "PROVISIONER"),
        ("SCRIPT DEFER 1 10 PRE A run.sh", "SCRIPT DEFER"),
        ("SCRIPT HOLD A run.sh", "SCRIPT HOLD"),
        ("SCRIPT POST A run.sh $EXIT_CODES", r"\$EXIT_CODES"),
        ("JOBS B n.sub", "'JOBS' is not a command"),
    ],
)
def test_refusals(folder, text, cause):
    with pytest.raises(InputError, match=cause):
        folder.read(f"JOB A n.sub\n{text}\n")


@pytest.mark.parametrize("line", ["INCLUDE f{0}\nINCLUDE f{0}", "SPLICE a f{0}\nSPLICE b f{0}"])
def test_files_that_double_at_each_level_are_refused(folder, monkeypatch, line):
    monkeypatch.setattr(lines, "MAX_FILES", 500)
    for level in range(40):
        folder.write(f"f{level}", line.format(level + 1))
    folder.write("f40", "DOT x\n" if "INCLUDE" in line else "JOB A n.sub\n")
    with pytest.raises(InputError, match="more than 500 times"):
        folder.read("JOB A n.sub\n" + line.format(0))


def test_limits_hold_for_all_nodes_together(folder, monkeypatch):
    nodes = "".join(f"JOB n{n} b.sub\n" for n in range(400))
    folder.write("b.sub", "executable = run.sh\na = " + "x" * 1000 + "\narguments = $(JOB)" + "$(a)" * 900)
    monkeypatch.setattr(forms, "MAX_WORK", 10**7)
    with pytest.raises(InputError, match="expands to more than"):
        folder.read(nodes)
    monkeypatch.setattr(outline, "_MAX_SETTINGS", 1000)
    with pytest.raises(InputError, match="job:403: the lines for ALL_NODES"):
        folder.read(nodes + "RETRY ALL_NODES 1\n" * 5)


@pytest.mark.parametrize(
    "damage",
    [
        {"edges": [([0], [1]), ([1], [0])]},
        {"edges": [([0], [2])]},
        {"edges": [([], [1])]},
        {"final": 1},
        {"nodes": [{"name": "A", "first": 0}, {"name": "B", "first": 0}]},
        {"nodes": [{"name": "A", "first": 0, "count": 3}, {"name": "B", "first": 3, "count": -1}]},
        {"nodes": [{"name": "A\nDONE B", "first": 0}, {"name": "B", "first": 1}]},
        {"file": "relative"},
    ],
)
def test_the_server_checks_a_graph_for_itself(folder, damage):
    job = folder.read("JOB A n.sub\nJOB B n.sub\nPARENT A CHILD B\n")
    job["graph"] |= damage
    with pytest.raises(InputError):
        validation.check(job)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=EDITS, dropped=st.sets(st.integers(0, 30), max_size=2))
def test_damage_gives_only_input_errors(folder, edits, dropped):
    text = "".join(line for n, line in enumerate(EVERYTHING.splitlines(keepends=True)) if n not in dropped)
    for start, length, junk in edits:
        start %= len(text)
        text = text[:start] + junk + text[start + length :]
    try:
        job = folder.read(text)
    except InputError as error:
        assert re.match(r"\S+:\d+: \S", str(error)) and "\0" not in str(error)
    else:
        assert "\\u0000" not in json.dumps(msgspec.convert(job, JobSpec))
        assert job["format"] != "dagman" or len(named(job)) == sum(part["count"] for part in job["parts"])
