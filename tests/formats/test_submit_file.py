import pytest

from anyq.errors import InputError
from tests.formats.jobs import arguments, task, tasks


def test_defaults(folder):
    job = folder.submit("queue", environ={"A": "1"})
    program = str(folder.path / "run.sh")
    assert (job["name"], job["environment"], job["executables"]) == ("run.sh", {}, {program: "#!/bin/sh\n"})
    assert (task(job)["argv"], task(job)["request"], folder.notes) == ([program], {}, [])
    assert not {"indices", "stdout", "stderr", "stdin", "staging", "requirements"} & {*job, *task(job)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("arguments = 'a b' {c} $x # d\nqueue", [["'a", "b'", "{c}", "$x", "#", "d"]]),
        ("""arguments = "'a b' ""c"" '' 'it''s'"\nqueue""", [["a b", '"c"', "", "it's"]]),
        ("arguments = $(a)\na = 1\na = $(A) 2\nqueue", [["1", "2"]]),
        ("arguments = $(clusterID).$(PROCID)\nqueue 2", [["900.0"], ["900.1"]]),
        (
            "arguments = $(Process) $(Step) $(Item)\nqueue\nqueue 2\nqueue 2 in (x)",
            [["0", "0"], ["1", "0"], ["2", "1"], ["3", "0", "x"], ["4", "1", "x"]],
        ),
        ("arguments = a\nqueue\narguments = b\nqueue 0\nqueue", [["a"], ["b"]]),
        ("arguments = $(Item)\nqueue from seq 2 | sort -r |", [["2"], ["1"]]),
        ("arguments = $(a)\nqueue a from (\nx\n\n# y\nz\n)", [["x"], ["z"]]),
        ("arguments = $(b)\nqueue a,b from (x, y\x1fz)", [["z"]]),
        ("arguments = $$([$(Process) * 2 + 1]) $$([ProcId])\nqueue 2", [["1", "0"], ["3", "1"]]),
        ("arguments = $RANDOM_CHOICE(a) $RANDOM_INTEGER(4, 4)\nqueue 2", [["a", "4"], ["a", "4"]]),
        ("arguments = $INT(-7/2) $INT(-7%2) $INT(max({1, 2}))\nqueue", [["-3", "-1", "2"]]),
        ("if false\nif true\nqueue\nelse\nqueue\nendif\nelse\narguments = b\nqueue\nendif", [["b"]]),
        ("include : echo arguments = a |\ninclude ifexist : absent\nqueue", [["a"]]),
    ],
)
def test_arguments(folder, text, expected):
    assert arguments(folder.submit(text, environ={"PATH": "/usr/bin:/bin"})) == expected


def test_a_million_tasks_are_one_part(folder):
    job = folder.submit("arguments = $(Step) $INT(Process,%07d)\noutput = o.$(Cluster).$(Process)\nqueue 1000000")
    (part,) = job["parts"]
    assert (part["count"], job["indices"], "variants" in part) == (10**6, [(0, 10**6 - 1, 1)], False)
    assert (part["command"]["argv"][1:], part["command"]["stdout"]) == (["{task}", "{task:07}"], "o.{alias}.{task}")


def test_items_carry_only_what_differs(folder):
    folder.write("rows", "".join(f"{n} {1 + n // 5000}G\n" for n in range(10_000)))
    job = folder.submit("output = o$(n)\nerror = e$(Process)\nrequest_memory = $(m)\nqueue 3 n,m from rows")
    assert [(part["count"], part["request"]["memory_mib"]) for part in job["parts"]] == [(15000, 1024), (15000, 2048)]
    assert job["parts"][1]["variants"][0] == {"stdout": "o5000"}


def test_an_item_can_leave_a_stream_unset(folder):
    job = folder.submit("queue a,output from (\n1 o\n2\n)")
    assert [each.get("stdout") for each in tasks(job)] == ["o", None]


def test_process_numbers_in_requests_and_expressions(folder):
    job = folder.submit("request_cpus = $(Process) + 1\nrequirements = SlotID == ProcId\nqueue 2")
    assert [(each["request"], each["attributes"]) for each in tasks(job)] == [
        ({"cpus": 1}, {"ProcId": "0"}),
        ({"cpus": 2}, {"ProcId": "1"}),
    ]


def test_arguments_define_macros_that_the_file_may_replace(folder):
    assert arguments(folder.submit("b = file\narguments = $(a) $(b)\nqueue", args=["a=1", "b=2"])) == [["1", "file"]]
    with pytest.raises(InputError, match="'a' is not name=value"):
        folder.submit("queue", args=["a"])


@pytest.mark.parametrize(
    ("text", "request_", "attributes"),
    [
        ("request_memory = 4 * 1024\nrequest_disk = 2000", {"memory_mib": 4096, "disk_mib": 2}, {}),
        ("request_gpus = 0\nrequest_Fpga = 2", {"resources": {"fpga": 2}}, {}),
        ("request_memory = 2 * Base\n+Base = 5", {}, {"Base": "5", "RequestMemory": "2 * Base"}),
        ('+JobFlavour = "workday"', {"time_s": 28800}, {"JobFlavour": '"workday"'}),
        ("+MaxRuntime = 60*60\nallowed_job_duration = 5000", {"time_s": 3600}, {"MaxRuntime": "60*60"}),
        ("allowed_execute_duration = 50", {"time_s": 50}, {}),
    ],
)
def test_requests(folder, text, request_, attributes):
    only = task(folder.submit(f"{text}\nqueue"))
    assert (only["request"], only.get("attributes", {}), folder.notes) == (request_, attributes, [])


def test_policy(folder):
    lines = 'max_retries = 2\npriority = +20\nnice_user = true\nhold = True\nmax_materialize = 5\nbatch_name = "a b"'
    job = folder.submit(f"{lines}\naccounting_group = g\nconcurrency_limits = db\ndeferral_time = 2000000000\nqueue 9")
    keys = ("retries", "priority", "nice", "hold", "throttle", "name", "account", "begin_at", "native")
    assert [job[key] for key in keys] == [
        2,
        20,
        True,
        True,
        5,
        "a b",
        "g",
        2e9,
        {"htcondor": ["concurrency_limits = db"]},
    ]


@pytest.mark.parametrize(
    ("getenv", "names"), [("true", "A AB C"), ("false", ""), ("C", "C"), ("a*, !AB", "A"), ("!C", "A AB")]
)
def test_getenv(folder, getenv, names):
    job = folder.submit(f"getenv = {getenv}\nqueue", environ=dict.fromkeys(["A", "AB", "C", "SLURM_JOB_ID"], "1"))
    assert list(job["environment"]) == names.split()


@pytest.mark.parametrize(
    ("text", "staging"),
    [
        ("should_transfer_files = IF_NEEDED", None),
        ("should_transfer_files = NO\ntransfer_input_files = absent", None),
        ("ShouldTransferFiles = yes", {"executable": True}),
        ('transfer_output_files = ""\ntransfer_executable = false', {"executable": False, "outputs": []}),
        (
            "initialdir = d\ntransfer_input_files = in$(Process), ./\npreserve_relative_paths = true",
            {"executable": True, "inputs": ["in0", "./"], "keep_paths": True},
        ),
        (
            'transfer_output_remaps = "a = o/$(Process); b=c\\;d"',
            {"executable": True, "remaps": {"a": "o/0", "b": "c;d"}},
        ),
    ],
)
def test_file_transfer(folder, text, staging):
    folder.write("d/in0", "")
    assert task(folder.submit(f"{text}\nqueue")).get("staging") == staging


def test_options_override_the_file(folder):
    folder.write("d/a", "")
    text = (
        "initialdir = d\narguments = $(Process) $INT($(Process)+1)\noutput = f$INT($(Process)+1)\nrequirements = a || b"
    )
    overrides = {"array": "5,9", "output": "o%a", "requirements": "c", "request": {"memory_mib": 9, "cpus": 3}}
    job = folder.submit(f"{text}\nrequest_memory = X\n+site = 1\nqueue 3", attributes={"Site": "2"}, **overrides)
    last = tasks(job)[-1]
    assert arguments(job) == [["5", "6"], ["9", "10"]]
    assert last["stdout"] == last["stderr"] == f"{folder.path}/o9"
    assert (last["requirements"], last["attributes"]) == ("(a || b) && (c)", {"Site": "2"})
    assert (last["request"], last["imitated"]["OMP_NUM_THREADS"]) == (overrides["request"], "3")
    with pytest.raises(InputError, match="job:2: --array"):
        folder.submit("queue in (a b)", array="1-2")


@pytest.mark.parametrize(
    ("text", "system"),
    [
        ("universe = local", "local"),
        ("request_gpus = 1\nrequire_gpus = Capability > 7", "htcondor"),
        ('+SingularityImage = "/i.sif"', "htcondor"),
        ("shell = cd $_CONDOR_SCRATCH_DIR", "htcondor"),
        ("shell = cd $_CONDOR_SCRATCH_DIR\nshould_transfer_files = YES", None),
    ],
)
def test_a_job_that_would_be_wrong_elsewhere_is_restricted(folder, text, system):
    assert folder.submit(f"{text}\nqueue").get("system") == system


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("arguments = $(nope)\nqueue 3", "job:2: $(nope) is not defined"),
        ("dagman_log = a\nqueue 3", "job:2: dagman_log is not honoured"),
        ("periodic_remove = true\nqueue", "job:2: periodic_remove is not honoured"),
        ("notification = Error\nqueue", "job:2: notification applies only on HTCondor"),
        ("reqest_memory = 1\nqueue", "job:2: reqest_memory has no effect"),
        ("request_cpu = 2\nqueue", "job:2: request_cpu is ignored"),
        ("queue\noutput = a", "job:3: output has no effect, since no queue"),
        ('+JobFlavour = "workdy"\nqueue', "job:2: this JobFlavour sets no time limit"),
        ("priority = $(Process)\nqueue 2", "job:2: priority is one for the whole job"),
        ("queue\nhold = true\nqueue", "job:3: hold is one for the whole job"),
        ("batch_name = a_$(Cluster)\nqueue", "job:2: $(Cluster) is left out"),
        ("warning : careful\nqueue", "job:2: careful"),
    ],
)
def test_what_is_not_honoured_is_named(folder, text, note):
    folder.submit(text)
    assert [each[: len(note)] for each in folder.notes] == [note]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("request_memory = 2GB # note", "not an expression"),
        ("request_cpus = 2 # note", "a comment needs a line of its own"),
        ("request_memory = 2GiB", "not a size"),
        ("request_cpus = -1", "negative"),
        ("requirements = (a &&", "not an expression"),
        ("+A = two words", "operator is missing"),
        ('arguments = a "b"', "double quote is out of place"),
        ('arguments = "a \'b"', "single quote is not closed"),
        ("arguments = $$(Arch)", "cannot fill in"),
        ("arguments = $INT(a b)", "cannot work out"),
        ("arguments = $INT($(Cluster) + 1)", "gets its id after"),
        ("environment = A", "not NAME=value"),
        ("hold = perhaps", "neither true nor false"),
        ("universe = docker", "docker universe"),
        ("container_image = a.sif", "container"),
        ("transfer_input_files = osdf:///a", "URL"),
        ("transfer_input_files = absent", "absent' does not exist"),
        ("input = in$(Process)\nqueue 2", "in1' does not exist"),
        ("input = in$(Process)\nqueue in (a b)", "in1' does not exist"),
        ("initialdir = absent", "does not exist"),
        ("executable = absent", "there is no file"),
        ("executable =", "no executable"),
        ("executable = <program>", "placeholder"),
        ("request_memory = {memory}", "placeholder"),
        ("{% for a in b %}", "placeholder"),
        ("what is this", "neither `name = value` nor a statement"),
        ("if true", "no `endif`"),
        ("else", "no `if`"),
        ("error : stop", "stop"),
        ("include : absent", "cannot read 'absent'"),
        ("queue two", "not a number of jobs"),
        ("queue 99999999", "more than 10,000,000"),
        ("queue from (", "no closing bracket"),
        ("queue from absent", "cannot read"),
        ("queue from exit 3 |", "failed with status 3"),
        ("arguments = $INT($(Process)+1)\nqueue 1000000", "task by task"),
        ("arguments = $(a)\na = $(b)\nb = $(a)", "in terms of itself"),
        ("arguments = $(a)\na = $(Item)\n" + "a = $(a)$(a)\n" * 16, "more than 5,000 times"),
        ("include : job", "include itself"),
        ("arguments = $(a0)\n" + "".join(f"a{n} = $(a{n + 1})$(a{n + 1})\n" for n in range(50)) + "a50 = x", "expands"),
        ("arguments = " + "$(" * 500 + ")" * 500, "nested"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_line_is_an_error_with_its_place(folder, text, cause):
    folder.write("in0", "")
    with pytest.raises(InputError, match=f"^job:2: .*{cause}"):
        folder.submit(f"{text}\nqueue")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output = a", "job:2: there is no queue statement"),
        ("queue matching *.absent", "job:2: nothing is queued"),
        ("a = xx\n" + "a = $(a)$(a)\n" * 60 + "queue", "job:22: a grows"),
    ],
    ids=["no queue", "no items", "doubling"],
)
def test_a_file_that_gives_no_job_is_an_error(folder, text, message):
    with pytest.raises(InputError, match=message):
        folder.submit(text)


def test_includes_that_fan_out_are_refused(folder):
    for n in range(15):
        folder.write(f"i{n}", f"include ifexist : i{n + 1}\n" * 9)
    with pytest.raises(InputError, match="too many includes"):
        folder.submit("include : i0\nqueue")
