"""The server against its own OpenAPI description, by schemathesis."""

import os
import re
import socket

import hypothesis
import pytest
import requests
import schemathesis
import urllib3
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.api.conftest import finish, get, post, serving, submit
from tests.system.test_shared_rights import ROUTES
from tests.system.user import AGENTS

EXAMPLES = int(os.environ.get("ANYQ_API_EXAMPLES", 4))  # Of each operation, valid and invalid.
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


class OverSocket(requests.adapters.HTTPAdapter):
    """Whatever the URL, the request goes to this Unix socket."""

    def __init__(self, path):
        class Connection(urllib3.connection.HTTPConnection):
            def _new_conn(self):
                (ours := socket.socket(socket.AF_UNIX)).connect(path)
                return ours

        super().__init__()
        self.pool = urllib3.HTTPConnectionPool("anyq")
        self.pool.ConnectionCls = Connection

    def get_connection_with_tls_context(self, *_, **__):
        return self.pool


def described(user):
    """The description with its answers closed too, so that a field which it lacks is a failure; and how to call."""
    document = get(user, "/openapi.json")
    for schema in document["components"]["schemas"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", OverSocket(user.socket))
    del document["security"]  # The socket needs none.
    return schemathesis.openapi.from_dict(document), {"base_url": "http://anyq", "session": session}


@pytest.fixture(scope="module")
def idle():
    """No agent ever joins its pool, so no generated command is run."""
    with serving(AGENTS) as user:
        for settings in ({}, {"hold": True}, {"indices": [(5, 7, 1)]}):
            submit(user, count=3, **settings)
        yield user
        assert get(user, "/server")["agents"] == []


def test_every_route_but_the_pages_is_described(anyq):
    operations = {
        f"{method.upper()} {path}": operation
        for path, item in get(anyq, "/openapi.json")["paths"].items()
        for method, operation in item.items()
    }
    assert operations.keys() == {route for route in ROUTES if not re.match(r"GET /($|page/|static/)", route)}
    for route, operation in operations.items():
        assert operation["summary"], route
        assert operation["responses"]["200"]["content"].get("application/json") != {"schema": {}}, route


def make_harmless(case):
    """It must not wait, nor have the server write to a generated path."""
    for name in ("wait_s", "for_s"):
        if re.fullmatch(r"[\d.]+(e-?\d+)?", str((case.query or {}).get(name, ""))) and float(case.query[name]) <= 3600:
            case.query[name] = 0
    if isinstance(case.body, dict):
        case.body.pop("has_log", None)
        if isinstance(case.body.get("graph"), dict):
            case.body["graph"] = {
                name: each for name, each in case.body["graph"].items() if name not in ("file", "log")
            }


def make_plausible(case):
    """Or nearly every case would end at the first check."""
    if "job" in case.path_parameters:
        case.path_parameters["job"] = case.path_parameters["job"] % 4 + 1
    if isinstance(case.body, dict) and "parts" in case.body:
        for part in (parts := case.body["parts"] or [{"count": 0, "command": {}}]):
            part["count"] = part["count"] % 3 + 1
            part["command"] |= {"argv": part["command"].get("argv") or ["true"], "cwd": "/nowhere"}
        case.body["parts"] = parts


@pytest.mark.parametrize("mode", list(GenerationMode), ids=lambda mode: mode.value)
def test_generated_requests_get_described_answers(idle, mode):
    schema, reach = described(idle)
    for operation in [each.ok() for each in schema.exclude(path="/server/stop").get_all_operations()]:

        @hypothesis.seed(7)
        @hypothesis.settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(mode))
        def check(case):
            make_harmless(case)
            if mode is GenerationMode.POSITIVE:
                make_plausible(case)
            more = {"params": {"for_s": 0}} if case.path == "/events" else {}
            # Litestar takes "null" for a parameter that is left out.
            refusal = (
                [] if re.search("null|None", str(case.query or ""), re.IGNORECASE) else [checks.negative_data_rejection]
            )
            case.call_and_validate(checks=CHECKS + refusal, **reach, **more)

        takes_any_text = all(each.definition["schema"] == {"type": "string"} for each in operation.iter_parameters())
        if mode is GenerationMode.POSITIVE or operation.body or not takes_any_text:
            check()


def test_the_answers_about_work_that_has_run_are_as_described(anyq):
    schema, reach = described(anyq)
    place = get(anyq, "/events/next")["next"]
    job, waiting = finish(anyq, submit(anyq, "echo; exit $ANYQ_TASK_ID", 2)), submit(anyq, begin_at=2**36)
    attempt = get(anyq, f"/jobs/{job}/attempts")["items"][0]["attempt"]
    spec = {"format": "command", "name": "x", "parts": [{"count": 1, "command": {"argv": ["true"], "cwd": "/"}}]}
    drain = {"nodes": get(anyq, "/nodes")[0]["nodes"], "begins_at": 2**36}

    def check(method, path, job=job, **parts):
        case = schema[path][method].Case(path_parameters={"job": job, "verb": "cancel"}, **parts)
        assert case.call_and_validate(checks=CHECKS, **reach).status_code == 200, path

    for path in ("", "/tasks", "/attempts", "/status", "/why"):
        check("GET", "/jobs/{job}" + path)
        check("GET", "/jobs/{job}" + path, waiting)
    for path in ("/jobs", "/pools", "/nodes", "/shares", "/history", "/server", "/imitated/nodes"):
        check("GET", path)
    check("GET", "/jobs/{job}/output", query={"task": 0, "attempt": attempt, "stream": "stdout"})
    check("GET", "/usage", query={"by": ["group", "user", "pool", "day"]})
    check("GET", "/events/next", query={"after": place})
    check("POST", "/jobs", query={"wait_s": 50}, body=spec)
    check("POST", "/plans", body=spec)
    check("POST", "/imitated/jobs", body={"ended_since": 0})
    check("GET", "/job-lines")
    check("POST", "/job-actions", body={"verb": "release", "targets": [{"job": 1}, {"job": 10**9}]})
    check("POST", "/drains", body=drain)
    check("PATCH", "/jobs/{job}", waiting, body={"priority": 1})
    check("POST", "/jobs/{job}/actions/{verb}", waiting)
    post(anyq, "/drains", drain | {"undo": True})
