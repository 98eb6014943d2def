"""HTCondor-CE's routes, converted and then applied."""

import itertools
import re
from pathlib import Path

import classad2
import pytest

from anyq.adtext import quote
from anyq.errors import InputError
from anyq.policy.ce.conversion import convert
from anyq.policy.ce.settings import Settings

SAMPLES = Path(__file__).parent / "ce"


@pytest.fixture
def converted(tmp_path):
    def run(*texts, organisations=None):
        paths = [tmp_path / f"{number}.conf" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return convert(list(map(str, paths)), organisations or {})

    return run


def one_route(*lines):
    return "\n".join(["JOB_ROUTER_ROUTE_NAMES = R", "JOB_ROUTER_ROUTE_R @=jrt", "UNIVERSE VANILLA", *lines, "@jrt\n"])


def test_old_routes_do_in_anyq_what_they_say(site):
    conversion = convert([str(SAMPLES / "old.conf")], {})
    route = site(conversion.text())
    job = route(organisation="lhcb", attributes={"queue": '"spare"', "Project": '"b"'})
    assert (job.route, job.pools, job.nice, job.account) == ("Spare_cycles", ["htcondor"], True, "group_spare")
    assert job.attributes == {"queue": '"spare"', "OriginalProject": '"b"', "Site": '"north"'}
    assert (job.queue, job.requirements) == ("spare", 'TARGET.HostGroup == "disk"')
    job = route(organisation="cms", attributes={"maxMemory": "500", "x509UserProxyFirstFQAN": '"/cms/Role=pilot"'})
    assert (job.route, job.queues, job.attributes["Label"]) == ("Cluster", ["long"], '"Cluster:ana"')
    assert job.request == {"cpus": 8, "memory_mib": 500, "time_s": 5400}
    with pytest.raises(InputError, match="no route takes this job"):
        route(attributes={"x509UserProxyVOName": '"cms"'})
    assert [(each.max_running, each.max_idle) for each in conversion.routes.values()][:2] == [(300, 200), (5000, 200)]
    notes = "\n".join(conversion.all_notes())
    assert all(each in notes for each in ("set_PeriodicRemove", "Pilots: switched off", "FailureRateThreshold"))


def test_new_routes_agree_with_htcondors_own_router(site, htcondor):
    route = site(convert([str(SAMPLES / "new.conf")], {}).text())
    config = htcondor.folder / "router.conf"
    config.write_text(f"include : {htcondor.env['CONDOR_CONFIG']}\n{(SAMPLES / 'new.conf').read_text()}")
    cases = list(itertools.product([0, 2], [100, 20000], ["", "cms", "atlas"], ["", "short", "test"], ["", "b"]))
    ads = []
    for number, (gpus, memory, organisation, queue, project) in enumerate(cases):
        stated = {"RequestGpus": gpus, "x509UserProxyVOName": organisation, "queue": queue, "Project": project}
        ad = {"ClusterId": number + 1, "ProcId": 0, "Case": number, "JobUniverse": 5, "JobStatus": 1, "Owner": "ana"}
        ad |= {"User": "ana@x", "RequestMemory": memory} | {name: each for name, each in stated.items() if each}
        ads.append(classad2.ClassAd(ad).printOld())
    printed = htcondor.run(
        *("condor_job_router_info", "-route-jobs", "-", "-jobads", "-"),
        input="\n".join(ads),
        env={"CONDOR_CONFIG": str(config)},
    ).stdout
    blocks = [dict(re.findall(r"(?m)^(\w+) = (.*)", each)) for each in printed.split("\n\n")]
    theirs = {int(each["Case"]): each for each in blocks if "Case" in each}
    assert {each["RouteName"] for each in theirs.values()} == {'"Graphics"', '"Large"', '"Organised"'}, printed
    for number, (gpus, memory, organisation, queue, project) in enumerate(cases):
        fields = {"request": {"gpus": gpus, "memory_mib": memory}, "organisation": organisation}
        fields |= {"queues": [queue] * bool(queue), "attributes": {"Project": quote(project)} if project else {}}
        if number not in theirs:
            with pytest.raises(InputError, match="no route takes this job"):
                route(**fields)
            continue
        job, names = route(**fields), ("Kind", "Project", "OriginalProject", "Plan", "Cards", "Label")
        assert quote(job.route) == theirs[number]["RouteName"], cases[number]
        assert job.attributes == {name: text for name, text in theirs[number].items() if name in names}, cases[number]


def test_settings_are_read_as_htcondor_reads_them(htcondor):
    path = htcondor.folder / "settings.conf"
    path.write_text(
        "A = one\n a = $(A) two \\\n three\n# a remark\nB = $(C) $(Absent:else)\nC = early\nc = late\n"
        "if defined A\n D = yes\nelif true\n D = no\nelse\n D = never\nendif\nE @=end\nx $(D)\n@end\n"
    )
    settings = Settings()
    settings.read(str(path))
    theirs = htcondor.run("condor_config_val", *"ABCDE", env={"CONDOR_CONFIG": str(path)}).stdout
    assert [settings.expanded(f"$({name})").split() for name in "ABCDE"] == [e.split() for e in theirs.splitlines()]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (['REQUIREMENTS AuthTokenSubject != "x"'], "no AuthTokenSubject that it can vouch for"),
        (['REQUIREMENTS AuthTokenIssuer != "https://a/"'], "--organisation https://a/=NAME"),
        (['REQUIREMENTS regexp("a", AuthTokenIssuer)'], "can only be compared"),
        (['REQUIREMENTS eval("x509" + "userproxysubject")'], "eval()"),
        (["t = true", "REQUIREMENTS $(t)"], "does not expand $(t)"),
        (['REQUIREMENTS Owner = "a"'], "compare with =="),
        (["REQUIREMENTS"], "a value is missing"),
        (['REQUIREMENT Owner == "a"'], "does not know this statement"),
        (["if defined MY.A", "REQUIREMENTS A", "endif"], "under an `if`"),
        (["UNIVERSE grid", 'GridResource = "condor ce.example.org ce.example.org:9619"'], "add a pool for it"),
    ],
)
def test_a_route_that_cannot_be_converted_takes_no_job(converted, site, lines, cause):
    conversion = converted(one_route(*lines))
    assert any("switched off" in each and cause in each for each in conversion.all_notes()), conversion.all_notes()
    with pytest.raises(InputError, match="no route takes this job"):
        site(conversion.text())(organisation="a", attributes={"A": "true"})


@pytest.mark.parametrize(
    "line",
    [
        'SET Owner "root"',
        "SET Requirements $(MY.Requirements) || true",
        "SET RequestCpus TARGET.TotalCpus",
        'SET AccountingGroup "group_a.fixed"',
        "COPY /Resource(.+)/ Original\\1",
        "COPY Environment Saved",
        'default_pilot_job_env = "A=1"',
        "MaxJobs = many",
        "EVALMACRO t 1",
        "SET Rank $(MY.Rank) + TARGET.Mips",
        "SET A $(ELSEWHERE)",
        "SET A $ENV(HOME)",
        "if defined MY.A\nDELETE B\nendif",
    ],
)
def test_what_is_left_out_is_named(converted, line):
    conversion = converted(one_route(line))
    assert conversion.routes["R"].edits == []
    assert f"not converted: `{line.splitlines()[len(line.splitlines()) // 2]}`" in conversion.notes["R"][0]


def test_issuers_groups_transforms_and_later_files(converted, site):
    first = one_route(
        'REQUIREMENTS AuthTokenIssuer == "https://a/" &&',
        '  stringListMember("/a/prod", AuthTokenGroups)',
        "UNIVERSE grid",
        'GridResource = "batch sge me@login"',
        "SET Requirements ($(MY.Requirements)) && Fast",
        "default_queue = all.q",
    )
    second = """
        JOB_ROUTER_TRANSFORM_Mark @=jrt
          EVALSET Partner x509UserProxyVOName
        @jrt
        JOB_ROUTER_TRANSFORM_Some @=jrt
          REQUIREMENTS A
        @jrt
        JOB_ROUTER_POST_ROUTE_TRANSFORM_NAMES = $(JOB_ROUTER_POST_ROUTE_TRANSFORM_NAMES) Mark Some
        JOB_ROUTER_ROUTE_NAMES = $(JOB_ROUTER_ROUTE_NAMES) Lost
        JOB_ROUTER_ROUND_ROBIN_SELECTION = True
        include : other.conf
    """
    conversion = converted(first, second, organisations={"https://a/": "a"})
    assert conversion.pools == {"gridengine_me_login": {"kind": "gridengine", "ssh": "me@login"}}
    route = site(conversion.text())
    job = route(organisation="a", memberships=["/a", "/a/prod"])
    assert (job.requirements, job.queues, job.attributes) == ("TARGET.Fast", ["all.q"], {"Partner": '"a"'})
    with pytest.raises(InputError, match="no route takes"):
        route(organisation="a", memberships=["/a"])
    notes = "\n".join(conversion.all_notes())
    assert all(each in notes for each in ("transform Some", "lists Lost", "ROUND_ROBIN", "include : other.conf"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A = 1\n", "have no route"),
        ("\nJOB_ROUTER_ENTRIES @=jre\n[]\n", "line 2: no line @jre ends"),
        ("JOB_ROUTER_ENTRIES = [ name = 1", "a '[' is not closed"),
        ("JOB_ROUTER_ENTRIES = [ name = 1 Requirements = A ]", "a ';' is missing"),
        ("JOB_ROUTER_ENTRIES = [ Requirements = $(A) ]", "$(A) is not set"),
        ("A = $(B)\nB = $(A)\nJOB_ROUTER_ENTRIES = $(A)", "is defined by itself"),
        ("if version > 9\nendif", "condor_ce_config_val -summary"),
        ("[pools.a]", "line 1: '[pools.a]' is not a setting"),
    ],
)
def test_a_broken_file_is_refused(converted, text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        converted(text)
