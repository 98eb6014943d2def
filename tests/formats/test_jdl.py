"""gLite's and DIRAC's job descriptions."""

import pytest

from anyq.errors import InputError
from tests.formats import samples
from tests.formats.jobs import arguments, task, tasks

ECHO = 'Executable = "/bin/echo";\n'


@pytest.fixture(autouse=True)
def files(folder):
    for name, text in samples.FILES.items():
        folder.write(name, text)


def test_a_parametric_glite_job(folder):
    job = folder.read(samples.GLITE, environ={"SECRET": "1"})
    first = tasks(job)[0]
    assert arguments(job) == [["-n", str(n), "a b"] for n in (2, 4, 6)] and job["indices"] == [(2, 6, 2)]
    assert first["argv"][0] == str(folder.path / "run.sh") and first["argv"][0] in job["executables"]
    assert first["staging"] == {
        "executable": True,
        "inputs": [str(folder.path / "data")],
        "outputs": ["result"],
        "remaps": {"result": "7.2/result"},
    }
    assert (first["stdout"], first["stderr"], first["env"]) == ("out_2", "LOGS/2.err", {"WHO": "me"})
    assert first["request"] == {"nodes": 2, "cpus": 4, "cpu_time_s": 1800, "memory_mib": 1000}
    assert first["attributes"]["Least"] == "1000" and "TARGET.GlueHostMainMemoryRAMSize" in first["requirements"]
    assert "SECRET" not in job["environment"] and job["rerunnable"] is False
    assert any("job:9: DataRequirements is not honoured" in note for note in folder.notes)


def test_a_parametric_dirac_job(folder):
    job = folder.read(samples.DIRAC)
    first = tasks(job)[0]
    assert arguments(job) == [["1.5", "a", "901"], ["3.0", "b", "c", "901"], ["6.0", "d", "901"]]
    assert (job["name"], first["stdout"], first["request"]) == ("fit", "7.0/std.out", {"cpus": 4, "cpu_time_s": 3600})
    assert '!stringListIMember(TARGET.GlueSiteName, "C")' in first["requirements"]


def test_the_two_dialects_count_parameters_differently(folder):
    numbers = ECHO + "Parameters = 8; ParameterStart = 0; ParameterStep = 2;"
    assert arguments(folder.read(numbers + 'Arguments = "_PARAM_";')) == [[str(n)] for n in (0, 2, 4, 6)]
    assert arguments(folder.read(numbers + 'Arguments = "%s";')) == [[str(2 * n)] for n in range(8)]
    assert arguments(folder.read(ECHO + 'Parameters = "11"; Arguments = "%s %n";'))[3] == ["1", "03"]
    with pytest.raises(InputError, match="job:2: Parameters: it is ambiguous: gLite makes 4 jobs of this, and DIRAC 8"):
        folder.read(numbers)


def test_a_parameter_stays_text(folder):
    job = folder.read(ECHO + 'Arguments = "_PARAM_"; Parameters = {"$(id);", "{task}", _PARAM_x};')
    assert arguments(job) == [["$(id);"], ["{task}"], ["_PARAM_x"]]


def test_a_collection(folder):
    folder.write("more.jdl", ECHO + 'StdOutput = "o"; OutputSandbox = {"o"}; InputSandbox = root.InputSandbox;')
    first, second, third = tasks(folder.read(samples.COLLECTION.replace("]\n}", '], [File = "more.jdl"]\n}')))
    data = str(folder.path / "data")
    assert (first["staging"]["inputs"], first["stdout"], third["stdout"]) == ([data], "7.0/o", "7.2/o")
    assert (second["argv"], second["stdin"], second["request"]) == (["/bin/cat"], data, {"cpus": 2})
    assert len(third["staging"]["inputs"]) == 2


def test_an_inherited_requirement_sees_each_nodes_own_attributes(folder):
    nodes = ", ".join(f"[{ECHO} {own}]" for own in ("", "Least = 1", "Least = 2", ""))
    job = folder.read(f'Type = "collection"; Requirements = other.Memory > Least; Nodes = {{{nodes}}};')
    assert [each.get("attributes") for each in tasks(job)] == [None, {"Least": "1"}, {"Least": "2"}, None]


@pytest.mark.parametrize(
    ("requirements", "expected"),
    [
        ("other.GlueCEPolicyMaxCPUTime > 30", {"cpu_time_s": 1800}),
        ('((60*2) <= OTHER.gluecepolicymaxwallclocktime && other.A == "&&") && B', {"time_s": 7200}),
        ("other.GlueHostMainMemoryRAMSize >= 512 && other.GlueHostMainMemoryRAMSize > 9", {"memory_mib": 512}),
        ('"other.GlueHostMainMemoryRAMSize > 100"', {"memory_mib": 100}),
        ("(other.GlueCEPolicyMaxCPUTime >= 30 || other.GlueCEPolicyMaxCPUTime == 0)", {"cpu_time_s": 1800}),
        ("A && true; A = other.GlueCEPolicyMaxCPUTime > self.T / 2; T = 50 + 10", {"cpu_time_s": 1800}),
        ("other.GlueCEPolicyMaxCPUTime > T; T = T + T", {}),
        ("other.GlueCEPolicyMaxCPUTime > other.T; T = 30", {}),
        ("other.GlueCEPolicyMaxCPUTime > 30 || other.GlueHostMainMemoryRAMSize == 0", {}),
        ("other.GlueCEPolicyMaxCPUTime > 30 || other.Fast", {}),
        ("!(other.GlueCEPolicyMaxCPUTime > 30)", {}),
        ("other.GlueCEPolicyMaxCPUTime < 30", {}),
    ],
)
def test_a_lower_bound_in_a_requirement_is_a_need(folder, requirements, expected):
    assert task(folder.read(f"{ECHO}Requirements = {requirements};"))["request"] == expected
    assert bool(expected) != any("no plain lower bound" in note for note in folder.notes)


def test_a_shell_reads_only_what_needs_one(folder):
    assert arguments(folder.read(ECHO + r"""Arguments = "-c 'echo $A > b' x\\\&y";""")) == [
        ["-c", "echo $A > b", "x&y"]
    ]
    job = folder.read(ECHO + 'Arguments = "$A"; Environment = "A=$HOME/`id`$(id)";')
    assert task(job)["argv"] == ["/bin/sh", "-c", r'export A="$HOME/\`id\`\$(id)"; "$0" $A', "/bin/echo"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Arguments = "a"\nStdOutput = "b";', "Arguments: a ; is missing"),
        ('Arguments = "a" StdOutput = "b";', "Arguments: a ; is missing"),
        ('Arguments = "a;', "a quote is not closed"),
        ("Arguments = \u201ca\u201d;", "U\\+201C"),
        ('InputSandbox = {"data" "run.sh"};', "a , is missing"),
        ('InputSandbox = {"data";', "closing } is missing"),
        ('InputSandbox = "nothing";', "there is no file 'nothing'"),
        ('InputSandbox = "gsiftp://se/a";', "only files of this host"),
        ('StdInput = "data";', "not in the InputSandbox"),
        ('Executable = "";', "there is no Executable"),
        ("VirtualOrganisation = <vo>;", "placeholder"),
        ("Requirements = other.A = 1;", "compare with =="),
        ('Type = "dag";', "DAGMan"),
        ("Parameters = {a, b}; Parameters.B = {c}; Site = A;", "another number of jobs"),
        ("Parameters = 1000000000;", "more than 200,000 jobs"),
        ("Parameters = 9999; ParameterFactor = 9;", "grows beyond"),
        pytest.param(f'Parameters = 100000; Arguments = "{"_PARAM_" * 1000}";', "expand to more than", id="bomb"),
        pytest.param("A = " + "{" * 5000, "nest more than", id="deep"),
    ],
)
def test_mistakes_name_their_line_and_cause(folder, text, message):
    with pytest.raises(InputError, match=f"^job:[12]: .*{message}"):
        folder.read(ECHO + text)
