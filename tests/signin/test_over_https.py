"""A real shared server, reached over HTTPS with each kind of credential."""

import asyncio
import base64
import contextlib
import json
import re
import shutil
import socket
import ssl
import subprocess
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import httpx
import psutil
import pytest

from anyq.paths import Paths
from anyq.server import api
from anyq.server.signin.checks import SignIn
from tests.signin import issuer as issuers
from tests.signin.certificates import certificate
from tests.system.service import ANA, BO, FARM, SERVER, Service
from tests.system.user import LOCAL, User
from tests.testbed import wait_until

USER_SCOPES = ("read", "create", "modify", "cancel")
SIGNIN = """
[groups.higgs]
users = ["@/cms/higgs"]
[groups.rest]
users = ["tbuser1", "tbuser2"]
[signin.tokens]
max_life = "90d"
max_per_user = 100
[signin.kerberos]
keytab = "{keytab}"
realms = ["ANYQ.TEST"]
[[signin.issuers]]
url = "{issuer.url}"
ca_file = "{issuer.ca_file}"
audiences = ["{issuer.audience}"]
organisation = "cms"
subjects = {{ alice = "tbuser1", bob = "tbuser2", superuser = "root", system = "daemon", ghost = "no-such-account" }}
"""


@pytest.fixture(scope="module")
def site(realm):
    """`bo` is an administrator."""
    with contextlib.ExitStack() as stack:
        site = Service(stack, "", settings=f'administrators = ["{BO}"]\nrequests_per_second = 0')
        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = f"127.0.0.1:{probe.getsockname()[1]}"
        authority, key = certificate(site.folder, "server")
        site.head += f'https = {{ listen = "{listen}", certificate = "{authority}", key = "{key}" }}\n'
        site.issuer = stack.enter_context(issuers.started(site.folder))
        site.issuer.audience = site.url = f"https://{listen}"
        site.configure(FARM + SIGNIN.format(keytab=realm.keytab(SERVER, "HTTP/127.0.0.1"), issuer=site.issuer))
        site.server.env |= realm.env
        site.server("server", "start")
        site.afar = {"ANYQ_SERVER": site.url, "ANYQ_CA_FILE": str(authority), "XDG_RUNTIME_DIR": str(site.folder)}
        site.afar |= realm.env | {"KRB5CCNAME": f"FILE:{site.folder}/no-ticket"}
        tls = ssl.create_default_context(cafile=authority)
        site.http = stack.enter_context(httpx.Client(base_url=site.url, verify=tls, trust_env=False))
        site.master = site.bo("token", "create", "--scope", ",".join([*USER_SCOPES, "administer"])).stdout.strip()
        yield site


@pytest.fixture
def routes(tmp_path, monkeypatch):
    """The method, an example of the path, and the scope of every route that the application has."""

    async def application():
        (paths := Paths()).create()
        engine = MagicMock(is_shared=False, paths=paths, in_background=lambda chore: chore.close())
        return api.create(engine, MagicMock(engine=engine, signin=SignIn(paths)))

    def scope_of(handler):
        return handler.opt.get("scope", "administer")

    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    found = [
        SimpleNamespace(method=method, path=re.sub(r"{.*?}", "1", route.path), scope=scope_of(handler))
        for route in asyncio.run(application()).routes
        for method, (handler, _) in route.route_handler_map.items()
        if not handler.opt.get("is_public")
    ]
    assert {"/jobs", "/tokens", "/server/stop"} < {route.path for route in found}
    return found


def call(site, token, method="GET", path="/tokens", **content):
    return site.http.request(method, path, headers={"Authorization": f"Bearer {token}"}, json=content)


def mint(site, maker=None, **wish):
    answer = call(site, maker or site.master, "POST", **wish)
    assert answer.status_code == 200, answer.text
    return SimpleNamespace(**answer.json())


def test_bad_credentials_are_refused_on_every_route(site, routes):
    revoked, expired = mint(site), mint(site, life_s=0.001)
    assert call(site, revoked.token).status_code == 200
    site.bo("token", "revoke", revoked.id)
    tokens = [*site.issuer.bad_tokens(), ("revoked", revoked.token), ("expired", expired.token)]
    tokens += [("not from this server", site.master[:-1])]
    tokens += [("not an ordinary account", site.issuer.token(sub=sub)) for sub in ("superuser", "system", "ghost")]
    headers = [(words, {"Authorization": f"Bearer {token}"}) for words, token in tokens]
    headers += [("sign in with", {}), ("sign in with", {"Authorization": "Basic cm9vdDo="})]
    headers += [("Kerberos", {"Authorization": f"Negotiate {base64.b64encode(b'no ticket').decode()}"})]
    for route in routes:
        for words, header in headers:
            answer = site.http.request(route.method, route.path, headers=header, json={})
            assert (answer.status_code, words in answer.json()["error"]) == (401, True), (route, answer.text)
            assert answer.headers["WWW-Authenticate"].startswith("Negotiate, Bearer")


def test_a_missing_scope_is_refused_on_every_route(site, routes):
    def lacking(*scopes):
        rest = [each for each in (*USER_SCOPES, "administer") if each not in scopes]
        theirs = site.issuer.token(sub="bob", scope=" ".join(f"compute.{each}" for each in rest))
        return mint(site, scopes=rest).token, theirs

    tokens = {scope: lacking(scope) for scope in (*USER_SCOPES, "administer")}
    for route in routes:
        # The routes for actions pick their scope by the verb.
        verbs = {"cancel": "cancel", "hold": "modify", "release": "modify", "retry": "modify"}
        for verb, scope in ({"": route.scope} if route.scope else verbs).items():
            is_in_path = verb and route.path.endswith("1")
            path, content = (route.path[:-1] + verb, {}) if is_in_path else (route.path, {"verb": verb, "targets": []})
            for token in tokens[scope] if is_in_path or verb != "retry" else ():
                answer = call(site, token, route.method, path, **content)
                assert (answer.status_code, f"scope {scope!r}" in answer.text) == (403, True), (route, answer.text)


def test_a_token_from_creation_to_revocation(site):
    made = site.ana("token", "create", "--name", "laptop", "--expires", "2d", "--scope", "read,create")
    assert "may read, create as tbuser1 until" in made.stderr
    afar = site.afar | {"ANYQ_TOKEN": (token := made.stdout.strip())}
    job = site.bo.submit("--", "true", env=afar)  # Whoever holds it is ana.
    assert site.ana.json("show", job)["owner"] == ANA
    assert "scope 'cancel'" in site.bo("cancel", job, env=afar, status=1).stderr
    assert "scope 'cancel'" in site.bo("cancel", job, env={"ANYQ_TOKEN": token}, status=1).stderr
    (listed,) = [each for each in json.loads(site.ana("token", "list", "--json").stdout) if each["name"] == "laptop"]
    assert listed["expires_at"] - listed["created_at"] == pytest.approx(2 * 86400)
    assert re.search(rf"{listed['id']} +tbuser1 +laptop +read,create", site.ana("token", "list").stdout)
    assert site.ana("token", "revoke", token).stdout == f"revoked {listed['id']}\n"
    assert "revoked" in site.bo("jobs", env=afar, status=1).stderr
    assert {("socket", listed["id"]), (f"token {listed['id']}", None)} <= {
        (each["how"], each.get("token")) for each in site.audit()
    }
    for path in (site.server.home / "state").rglob("*"):
        assert not path.is_file() or token[-30:].encode() not in path.read_bytes(), path


def test_only_administrators_touch_other_users_tokens(site):
    anas, bos = mint(site, user=ANA), mint(site)
    assert anas.scopes == bos.scopes == list(USER_SCOPES)
    assert {each["user"] for each in call(site, anas.token).json()} == {ANA}
    assert {each["user"] for each in call(site, site.master, path="/tokens?everyone=true").json()} == {ANA, BO}
    for token, other in ((anas.token, bos), (bos.token, anas)):  # Bo's lacks the scope for the role.
        assert call(site, token, path="/tokens?everyone=true").status_code == 403
        assert call(site, token, "POST", user=other.user).status_code == 403
        assert call(site, token, "DELETE", f"/tokens/{other.id}").status_code == 404
    assert "only an administrator" in site.ana("token", "create", "--scope", "administer", status=1).stderr
    assert "--user" in site.root("token", "create", status=2).stderr
    for user in ("root", SERVER, "no-such-account", "a\0b", "\udc80"):
        content = json.dumps({"user": user})
        answer = site.http.post("/tokens", headers={"Authorization": f"Bearer {site.master}"}, content=content)
        assert answer.status_code == 400, answer.text
    site.root("token", "revoke", anas.id)
    assert call(site, anas.token).status_code == 401


def test_a_token_gives_no_more_than_it_has(site):
    ours = mint(site, user=ANA, scopes=["read", "create"], life_s=600)
    ends = int(time.time()) + 600
    theirs = site.issuer.token(scope="compute.read compute.create", exp=ends)
    for maker, ends_at in ((theirs, ends), (ours.token, ours.expires_at)):
        child = mint(site, maker)
        assert (child.scopes, child.expires_at) == (["read", "create"], ends_at)
        assert call(site, maker, "POST", scopes=["cancel"]).status_code == 403
        assert call(site, maker, "POST", life_s=601).status_code == 403
    assert child.id in site.ana("token", "revoke", ours.id).stdout
    assert call(site, child.token).status_code == 401
    assert "90d at most" in site.ana("token", "create", "--expires", "91d", status=2).stderr


def test_an_issuers_groups_admit_to_anyqs(site):
    member = site.issuer.token(wlcg_groups=["/cms/higgs"])
    for credential in ({"BEARER_TOKEN": member}, {"ANYQ_TOKEN": mint(site, member).token}):
        job = site.bo.submit("--group", "higgs", "--", "true", env=site.afar | credential)
        assert site.ana.json("show", job)["owner"] == ANA
    outsider = site.afar | {"BEARER_TOKEN": site.issuer.token(wlcg_groups=["/cms"])}
    assert "higgs" in site.bo("submit", "--group", "higgs", "--", "true", env=outsider, status=None).stderr
    refusal = site.audit()[-1]
    assert (refusal["how"], refusal["status"] >= 400) == (f"oidc {site.issuer.url} alice", True)


def test_kerberos(site, realm):
    assert "nothing to sign in" in site.ana("jobs", env=site.afar, status=1).stderr
    afar = site.afar | realm.ticket(ANA, owner=ANA)
    unwelcome = {"BEARER_TOKEN": site.issuer.token(aud="https://wlcg.cern.ch/jwt/v1/any")}
    job = site.ana.submit("--", "true", env=afar | unwelcome)
    assert site.audit()[-1]["how"] == "kerberos tbuser1@ANYQ.TEST"
    site.ana("cancel", job, job, env=afar)  # Each request needs a new proof.
    for principal, words in [("root", "not an ordinary account"), ("tbuser1@OTHER.TEST", "has no account")]:
        assert words in site.ana("jobs", env=site.afar | realm.ticket(principal, owner=ANA), status=1).stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_can_negotiate(site, realm):
    command = ["curl", "-sf", "--noproxy", "*", "--cacert", site.afar["ANYQ_CA_FILE"], "--negotiate", "-u", ":"]
    made = subprocess.check_output([*command, "-d", "{}", f"{site.url}/tokens"], env=realm.ticket(ANA))
    assert json.loads(made)["created_by"] == "tbuser1 by kerberos tbuser1@ANYQ.TEST"


def test_tokens_and_a_waiting_command_outlast_a_restart(site):
    afar = site.afar | {"ANYQ_TOKEN": mint(site, user=ANA).token}
    job = site.ana.submit("--", "true", env=afar)
    with site.ana.start("wait", job, env=afar) as waiting:
        wait_until(lambda: psutil.Process(waiting.pid).net_connections("tcp"))
        site.server.kill_server()
        site.server("server", "start")
        site.ana("cancel", job, env=afar)
        assert "cancelled" in "".join(waiting.communicate(timeout=60))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["create"], "personal server"),
        (["create", "--scope", "write"], "there is no scope 'write'"),
        (["create", "--expires", "0s"], "every token expires"),
        (["list", "--user", "x"], "takes no --user"),
        (["revoke", "../server"], "give a token's id"),
        (["revok", "0123456789ab"], "is not create, list or revoke"),
    ],
)
def test_mistakes_are_explained(tmp_path, words, complaint):
    user = User(tmp_path, LOCAL)
    try:
        assert complaint in user("token", *words, status=2).stderr
    finally:
        user.leave()
