import re
import subprocess
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from anyq.core.model import TaskState
from tests import testbed
from tests.api.conftest import finish, get, post, serving, submit
from tests.system.user import ANYQ, LOCAL
from tests.testbed import wait_until


def every(user, path, **query):
    page = get(user, path, **query)
    assert len(page["items"]) == query["limit"] or page["next"] is None
    return page["items"] + (every(user, path, **query | {"cursor": page["next"]}) if page["next"] else [])


def test_jobs_are_found_by_what_is_asked_for_and_paged_without_loss(anyq):
    kinds = [("Straße 100%", "lab"), ("strasse_x", "lab.optics"), ("'; --", "labour"), ("Straße", "lab")]
    a, b, c, d = ids = [submit(anyq, name=name, group=group, hold=True) for name, group in kinds]
    post(anyq, f"/jobs/{b}/actions/cancel")
    for query, found in (
        ({}, [d, c, b, a]),
        ({"order": "oldest"}, ids),
        ({"search": "STRASSE"}, [d, b, a]),
        ({"search": "%"}, [a]),
        ({"search": "_"}, [b]),
        ({"search": "optics"}, [b]),
        ({"name": "Straße"}, [d]),
        ({"name": "'; --"}, [c]),
        ({"group": "lab"}, [d, b, a]),
        ({"states": ["cancelled", "done"]}, [b]),
        ({"owner": "nobody"}, []),
        ({"name": "null"}, []),
    ):
        assert [job["id"] for job in every(anyq, "/jobs", ids=[*ids, 10**30], limit=2, **query)] == found, query
    assert c in [job["id"] for job in get(anyq, "/jobs", search=c)["items"]]
    first = get(anyq, "/jobs", limit=2)
    submit(anyq, hold=True)
    assert [job["id"] for job in get(anyq, "/jobs", limit=2, cursor=first["next"])["items"]] == [b, a]
    assert [job["id"] for job in anyq.json("jobs", "--search", "straße")] == [a, b, d]


def test_tasks_and_attempts_agree_with_each_tasks_own_status(anyq):
    code = "case $ANYQ_TASK_ID in 12) exit 1;; 10|14) ;; *) sleep 600;; esac"
    job = submit(anyq, code, 9, indices=[(10, 26, 2)], throttle=2, retries=2)
    post(anyq, f"/jobs/{job}/actions/hold", task=22)
    post(anyq, f"/jobs/{job}/actions/cancel", task=24)
    counts = {"done": 2, "failed": 1, "running": 2, "queued": 2, "held": 1, "cancelled": 1}
    wait_until(
        lambda: get(anyq, f"/jobs/{job}")["counts"] == counts == get(anyq, "/jobs", ids=job)["items"][0]["counts"]
    )
    tasks = every(anyq, f"/jobs/{job}/tasks", limit=2)
    assert ([each["task"] for each in tasks], Counter(each["state"] for each in tasks)) == ([*range(10, 27, 2)], counts)
    for each in tasks:
        status = get(anyq, f"/jobs/{job}/status", task=each["task"])
        assert (status["state"], status["attempt"]) == (each["state"], each["attempt"])
    for states in (*([state.value] for state in TaskState), ["queued", "failed", "held"]):
        wanted = [each for each in tasks if each["state"] in states]
        assert every(anyq, f"/jobs/{job}/tasks", limit=1, states=states) == wanted
    attempts = every(anyq, f"/jobs/{job}/attempts", limit=2)
    assert [each["task"] for each in attempts] == [10, 12, 12, 12, 14, 16, 18]
    assert every(anyq, f"/jobs/{job}/attempts", limit=1, task=12) == attempts[1:4]
    assert every(anyq, f"/jobs/{job}/attempts", limit=1, result="failed") == attempts[3:4]
    figures = metrics(anyq)
    assert (figures["anyq_tasks", "running"], figures["anyq_tasks", "queued"]) == (2, 2)
    assert figures["anyq_pool_free_cpus", "here"] == 2
    post(anyq, f"/jobs/{job}/actions/cancel")
    finish(anyq, job)


def test_a_dags_tasks_are_listed_in_the_states_that_the_dag_gives_them(anyq):
    for name in ("true", "false"):
        anyq.write(f"{name}.sub", f"executable = /bin/{name}\nqueue\n")
    nodes = "JOB A false.sub\nSCRIPT POST A /bin/true\nJOB B false.sub\nJOB C true.sub\nPARENT B CHILD C\n"
    job = finish(anyq, anyq.submit(anyq.write("flow.dag", nodes)))
    found = {
        state: [each["dag_node"] for each in every(anyq, f"/jobs/{job}/tasks", limit=1, states=state)]
        for state in ("done", "failed", "cancelled", "queued")
    }
    assert found == {"done": ["A", "A (POST)"], "failed": ["B"], "cancelled": ["C"], "queued": []}


def test_the_commands_go_through_every_page(anyq):
    job = finish(anyq, submit(anyq, "echo $ANYQ_TASK_ID", 25))
    attempts = anyq.json("show", job)["attempts"]
    assert [each["task"] for each in attempts] == [*range(25)]
    assert "there are more attempts" in anyq("show", job).stderr
    assert anyq("logs", job).stdout.split() == [*map(str, range(25))]
    assert get(anyq, f"/jobs/{job}/output/size", task=24, attempt=attempts[24]["attempt"], stream="stdout") == 3


def metrics(user):
    families = text_string_to_metric_families(user.http.get("/metrics").raise_for_status().text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_metrics_count_what_has_ended_and_gain_no_series_by_it(anyq):
    before = metrics(anyq)
    finish(anyq, submit(anyq, "exit 1", 3, name="a new name"))
    after = metrics(anyq)
    growth = {key: after[key] - before[key] for key in after}
    assert (growth["anyq_attempts_ended_total", "exited", "here"], growth["anyq_jobs", "failed"]) == (3, 1)
    manual = (testbed.ROOT / "docs/api.md").read_text()
    assert [name for name, *_ in after if name.startswith("anyq_") and f"`{name[5:]}`" not in manual] == []


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/jobs?state=failed", "no parameter 'state'"),
        ("/jobs?limit=1001", "the parameter limit is wrong"),
        ("/jobs?cursor=x", "the parameter cursor is wrong"),
        ("/events?kinds=jobs", "the parameter kinds is wrong"),
    ],
)
def test_a_wrong_parameter_is_named(anyq, path, words):
    answer = anyq.http.get(path)
    assert (answer.status_code, words in answer.json()["error"]) == (400, True)


def test_a_slip_in_naming_a_task_cancels_nothing(anyq):
    job = submit(anyq, count=3, hold=True)
    for query, words in {
        "index=1": "takes force, task",
        "task=null": "null",
        "task=1&task=2": "more than once",
    }.items():
        answer = anyq.http.post(f"/jobs/{job}/actions/cancel?{query}")
        assert (answer.status_code, words in answer.json()["error"]) == (400, True)
    assert get(anyq, "/jobs", search="null")["items"] == []
    assert post(anyq, f"/jobs/{job}/actions/cancel")["tasks"] == 3


def test_a_misspelt_requirement_is_refused(anyq):
    part = {"count": 1, "command": {"argv": ["true"], "cwd": "/"}, "request": {"memory": 100}}
    answer = anyq.http.post("/jobs", json={"format": "command", "name": "x", "parts": [part]})
    assert (answer.status_code, "no field 'memory' - at `$.parts[0].request`" in answer.text) == (400, True)


def test_the_manuals_examples_work():
    testbed.require_programs("curl")
    blocks = re.findall(r"```sh\n(.*?)```", (testbed.ROOT / "docs/api.md").read_text(), re.DOTALL)
    script = "".join(block for block in blocks if "https://" not in block)
    with serving(LOCAL) as user:
        (user.bin / "anyq").symlink_to(ANYQ)
        done = subprocess.run(["bash", "-ec", script], env=user.env, cwd=user.work, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(words in done.stdout for words in ("hello from task 2\n", "event: ready", "anyq_jobs{", '"openapi"'))
