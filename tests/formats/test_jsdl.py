"""JSDL documents."""

import pytest

from anyq.errors import InputError
from tests.formats import samples
from tests.formats.jobs import task

TRUE = "<h:Executable>/bin/true</h:Executable>"


def document(program=TRUE, resources="", rest="", title=""):
    """What is given is on line 2."""
    return (
        '<j:JobDefinition xmlns:j="http://schemas.ggf.org/jsdl/2005/11/jsdl" '
        'xmlns:h="http://schemas.ggf.org/jsdl/2006/07/jsdl-hpcpa"><j:JobDescription>\n'
        f"<j:Application>{title}<h:HPCProfileApplication>{program}</h:HPCProfileApplication></j:Application>"
        f"<j:Resources>{resources}</j:Resources>{rest}</j:JobDescription></j:JobDefinition>"
    )


def nested(*names, text):
    return f"<j:{names[0]}>{nested(*names[1:], text=text)}</j:{names[0].split()[0]}>" if names else str(text)


def test_a_posix_application_with_staging(folder):
    for name, text in samples.FILES.items():
        folder.write(name, text)
    job, here = folder.read(samples.JSDL), folder.path
    found = task(job)
    assert (job["name"], found["argv"], found["env"]) == ("fit", [f"{here}/run.sh", "a"], {"WHO": "me"})
    assert found["request"] == {"cpus": 2, "memory_mib": 101, "time_s": 60}
    assert (found["stdout"], found["append"], found["requirements"]) == (
        f"{here}/said",
        True,
        'TARGET.OpSys == "LINUX"',
    )
    assert found["staging"]["landings"] == {f"{here}/run.sh": "go", f"{here}/data": "data"}
    assert found["staging"]["remaps"] == {"result": f"{here}/kept/result.txt"} and not folder.notes


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (nested("TotalCPUCount", "LowerBoundedRange", text=2.5), {"cpus": 3}),
        (nested("TotalCPUCount", 'LowerBoundedRange exclusiveBound="true"', text=2), {"cpus": 3}),
        (nested("TotalCPUCount", "UpperBoundedRange", text=8), {"cpus": 1}),
        (nested("TotalCPUCount", text=nested("Exact", text=8) + nested("Exact", text=4)), {"cpus": 4}),
        (nested("totalcpucount", text=2), {"cpus": 2}),
        (nested("TotalPhysicalMemory", "UpperBoundedRange", text="2.147483648E9"), {"memory_mib": 2048}),
        (
            nested("TotalCPUTime", "Range", text=nested("LowerBound", text=5) + nested("UpperBound", text=60)),
            {"cpu_time_s": 60},
        ),
        (
            nested("TotalResourceCount", "Exact", text=2)
            + nested("IndividualCPUCount", "Exact", text=3)
            + nested("IndividualDiskSpace", "Exact", text=2**20)
            + nested("ExclusiveExecution", text="true"),
            {"nodes": 2, "cpus": 6, "disk_mib": 2, "whole_node": True},
        ),
    ],
)
def test_range_values(folder, resources, expected):
    assert task(folder.read(document(resources=resources)))["request"] == expected


def test_forms_that_published_documents_have(folder):
    program = '<h:Argument>-u > a</h:Argument><h:Output filesystemName="DATA">/o</h:Output>'
    resources = nested('FileSystem name="DATA"', "MountPoint", text="/data")
    resources += nested("CandidateHost", "HostName", text="n1") + nested("IndividualCPUSpeed", "Exact", text=1)
    found = task(folder.read("\n" + document(program, resources, title=nested("ApplicationName", text="Date"))))
    assert (found["argv"], found["stdout"], found["cwd"]) == (["date", "-u > a"], "/data/o", str(folder.path))
    assert "(n1)" in found["requirements"] and "staging" not in found
    assert [note.split()[:2] for note in folder.notes] == [
        ["job:3:", name] for name in ("ApplicationName", "Argument", "IndividualCPUSpeed")
    ]


def staging(name, side, uri):
    return nested("DataStaging", text=nested("FileName", text=name) + nested(side, "URI", text=uri))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document("<x:Executable/>"), "not well-formed XML: unbound prefix"),
        (document("", title=nested("ApplicationName", text="Gaussian")), "only its own site knows"),
        (document(TRUE * 2), "ambiguous"),
        (document(title="<j:SPMDApplication/>"), "starts one process"),
        (document(resources=nested("TotalPhysicalMemory", "Exact", text="2GB")), "sizes are bytes"),
        (document(resources=nested("TotalCPUCount", "Exact", text="1e99")), "too large"),
        (document(rest=staging("a", "Source", "https://example.org/a")), "only files of this host"),
        (document(rest=staging("a", "Source", "file:///no/such")), "there is no file '/no/such'"),
        (document(rest=staging("../a", "Target", "a")), "inside the job's folder"),
        (document(rest="<a>" * 5000), "nest more than"),
        ('<?xml version="1.0"?>\n<!DOCTYPE a [<!ENTITY b SYSTEM "job">]>' + document("&b;"), "no DOCTYPE or entities"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_their_line_and_cause(folder, text, message):
    with pytest.raises(InputError, match=f"^job:2: .*{message}"):
        folder.read(text)
