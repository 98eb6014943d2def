"""Bearer tokens from an issuer on the loopback, against the WLCG Common JWT Profile."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from anyq.errors import InputError, SignInError
from anyq.server.signin import issuer_keys
from tests.signin.certificates import certificate
from tests.signin.issuer import DISCOVERY, encoded, jwk, new_key

ANY = "https://wlcg.cern.ch/jwt/v1/any"


@pytest.fixture
def trust(gate, issuer):
    def configure(**changes):
        table = {"url": issuer.url, "audiences": [issuer.audience], "organisation": "cms"}
        table |= {"ca_file": str(issuer.ca_file), "subjects": {"alice": "al"}}
        gate.configure({"issuers": [table | {"groups": {"/cms/prod": "prod", "/cms": "cms"}} | changes]})

    configure()
    return configure


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(issuer_keys, "time", clock)
    return clock


async def background_work():
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


def test_a_token_gives_an_account_an_organisation_groups_and_scopes(gate, issuer, trust):
    issuer.keys["rsa"] = rsa.generate_private_key(65537, 2048)
    for signing in ({}, {"kid": "rsa", "alg": "RS256"}):
        claims = {"scope": "openid compute.read compute.cancel", "wlcg_groups": ["/cms/prod"], "unknown": {}}
        person = gate.admit(issuer.token(**signing, **claims, aud=["x", issuer.audience], nbf=None, ver="1.7"))
        assert (person.user, person.organisation, person.memberships) == ("al", "cms", ("/cms/prod",))
        assert (person.scopes, person.how) == ({"read", "cancel"}, f"oidc {issuer.url} alice")
    assert issuer.requests == [DISCOVERY, "/keys"]


def test_bad_tokens_are_refused_with_the_reason(gate, issuer, trust):
    now = time.time()
    for words, token in [
        *issuer.bad_tokens(),
        *((f"missing required field {name}", issuer.token(**{name: None})) for name in ("exp", "iat", "aud", "sub")),
        ("not valid yet", issuer.token(iat=now + 600, nbf=None)),
        ("another audience", issuer.token(aud=ANY)),
        ("another audience", issuer.token(aud=[])),
        ("another audience", issuer.token(aud=issuer.audience + ".evil")),
        ("WLCG profile", issuer.token(ver=None)),
        ("WLCG profile", issuer.token(ver="2.0")),
        ("WLCG profile", issuer.token(jti=None)),
        ("has no path", issuer.token(scope="compute.read storage.read")),
        ("malformed", issuer.token(exp=str(now + 60))),
        ("malformed", issuer.token(sub="alice\n")),
        ("malformed", issuer.token(wlcg_groups="/cms")),
        ("neither a JWT", issuer.token(exp=float("inf"))),
        ("name its key", issuer.token(kid=None, key=issuer.keys["ec"])),
        ("signature is wrong", issuer.token(alg="RS256", key=rsa.generate_private_key(65537, 2048))),
        ("signature is wrong", issuer.token(header={"crit": ["new"], "new": 1})),
        ("neither a JWT", "a.b.c"),
        ("must be ASCII", "x" * 70_000),
    ]:
        assert words in gate.refusal(token)
    assert issuer.requests == [DISCOVERY, "/keys"]
    assert gate.admit(issuer.token(nbf=now + 30)).user == "al"
    trust(audiences=[ANY])
    assert gate.admit(issuer.token(aud=ANY)).user == "al"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
HEADER_NAMES = st.sampled_from(["alg", "kid", "crit", "b64", "typ", "jwk", "x5c"])
CLAIM_NAMES = st.sampled_from(["iss", "sub", "aud", "exp", "nbf", "scope", "wlcg.groups", "groups"])


@settings(suppress_health_check=list(HealthCheck), max_examples=200)
@given(st.dictionaries(HEADER_NAMES, JSON, max_size=2), st.dictionaries(CLAIM_NAMES, JSON, max_size=1), JSON)
def test_a_mangled_token_is_only_ever_refused(gate, issuer, trust, header, claims, whole):
    token = issuer.token(key=new_key(), header=header, **claims)
    gate.refusal(token)
    for place in (0, 1):
        parts = token.split(".")
        parts[place] = encoded(json.dumps(whole).encode())
        gate.refusal(".".join(parts))


def test_accounts_come_from_the_subject_then_the_first_mapped_group_then_the_default(gate, issuer, trust):
    def account(*groups, sub="bob"):
        return gate.admit(issuer.token(sub=sub, wlcg_groups=groups)).user

    assert account("/cms/prod", sub="alice") == "al"
    assert (account("/cms/x", "/cms/prod", "/cms"), account("/cms", "/cms/prod")) == ("prod", "cms")
    assert "no account" in gate.refusal(issuer.token(sub="bob", wlcg_groups=["/cms/prod/child"]))
    trust(account="guest", banned_subjects=["mallory"])
    assert account() == "guest"
    assert "no account" in gate.refusal(issuer.token(sub="mallory", wlcg_groups=["/cms"]))


def test_an_issuer_speaks_only_for_its_own_groups(gate, issuer, trust):
    groups = ["/atlas", "/cmsx", "wheel", "/cms/higgs"]
    assert gate.admit(issuer.token(wlcg_groups=groups, groups=["wheel"])).memberships == ("/cms/higgs",)
    trust(profile="oidc")
    person = gate.admit(issuer.token(sub="bob", ver=None, jti=None, groups=["wheel", "/prod"]))
    assert (person.user, person.memberships) == ("prod", ("/cms/wheel", "/cms/prod"))


def test_default_scopes_are_only_for_tokens_without_capabilities(gate, issuer, trust):
    def scopes(scope, **claims):
        return gate.admit(issuer.token(scope=scope, **claims)).scopes

    assert scopes("openid") == scopes("compute.administer administer read") == set()
    trust(default_scopes=["read", "create"], account="guest")
    assert scopes("openid") == scopes(None, sub="bob", wlcg_groups=["/cms"]) == {"read", "create"}
    assert scopes("compute.cancel") == {"cancel"}
    assert scopes("storage.read:/") == scopes("openid", sub="bob") == set()


def test_unknown_keys_cause_one_fetch_a_minute(clock, gate, issuer, trust):
    async def many():
        headers = [f"Bearer {issuer.token(kid=str(kid), key=new_key())}" for kid in range(20)]
        return await asyncio.gather(*map(gate.signin.identify, headers), return_exceptions=True)

    assert {type(each) for each in gate.run(many())} == {SignInError}
    issuer.keys["next"] = new_key()
    assert "does not publish" in gate.refusal(issuer.token(kid="next"))
    assert issuer.requests.count("/keys") == 1
    clock.now += 60
    assert gate.admit(issuer.token(kid="next")).user == "al"
    assert issuer.requests.count("/keys") == 2


@pytest.mark.parametrize("cause", ["an hour", "a reload"])
def test_a_withdrawn_key_stops_working(clock, gate, issuer, trust, cause):
    gate.admit(token := issuer.token())
    issuer.keys = {"next": new_key()}
    if cause == "a reload":
        trust()
    else:
        clock.now += 3601
    assert "does not publish" in gate.refusal(token)


def test_keys_outlast_an_outage_of_two_days(clock, gate, issuer, trust, caplog):
    gate.admit(issuer.token())
    issuer.overrides[DISCOVERY] = 503
    trust()
    for clock.now in (4000, 86400, 2 * 86400):
        assert gate.admit(issuer.token()).user == "al"
        gate.run(background_work())
    clock.now += 60
    assert "cannot get the keys" in gate.refusal(issuer.token())
    assert "503" in caplog.text


@pytest.mark.filterwarnings("ignore:Key size")
def test_keys_are_taken_only_from_a_sound_issuer(gate, issuer, trust, tmp_path, caplog):
    weak = jwk("ec", rsa.generate_private_key(65537, 1024))
    useless = [weak, {"kid": "ec", "kty": "oct", "k": "AAAA"}, jwk("ec", issuer.keys["ec"]) | {"use": "enc"}, {}]
    for words, overrides in [
        ("calls itself", {DISCOVERY: {"issuer": "https://other.test", "jwks_uri": f"{issuer.url}/keys"}}),
        ("not HTTPS", {DISCOVERY: {"issuer": issuer.url, "jwks_uri": issuer.url.replace("https", "http")}}),
        ("not the JSON", {"/keys": b"<html>"}),
        ("larger than", {"/keys": b" " * 2**21}),
        ("no signing key", {"/keys": {"keys": useless}}),
    ]:
        issuer.overrides = overrides
        trust()
        assert "cannot get the keys" in gate.refusal(issuer.token())
        assert words in caplog.text
    issuer.overrides = {}
    trust(ca_file=str(certificate(tmp_path, "stranger")[0]))
    assert "cannot get the keys" in gate.refusal(issuer.token())
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


@pytest.mark.parametrize("path", [f"/cms{DISCOVERY}", f"{DISCOVERY}/cms"])
def test_an_issuer_with_a_path_is_found_in_either_place(gate, issuer, trust, path):
    url = f"{issuer.url}/cms/"
    issuer.overrides[path] = {"issuer": url, "jwks_uri": f"{issuer.url}/keys"}
    trust(url=url)
    assert gate.admit(issuer.token(iss=url)).user == "al"


def test_keys_from_a_file_need_no_network(clock, gate, issuer, trust, tmp_path):
    path = tmp_path / "keys.json"
    path.write_text(json.dumps(issuer.key_set()))
    trust(keys_file=str(path))
    assert gate.admit(issuer.token()).user == "al"
    issuer.keys["next"] = new_key()
    path.write_text(json.dumps(issuer.key_set()))
    assert gate.admit(issuer.token(kid="next")).user == "al"
    assert issuer.requests == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"url": "http://127.0.0.1"}, r"signin.issuers\[0\]: the url must be like https"),
        ({"audiences": []}, "list the audiences"),
        ({"audience": "x"}, "unknown key; the keys here are url, audiences"),
        ({"groups": {"/atlas": "x"}}, "not /cms or beneath it"),
        ({"groups": {}, "subjects": {}}, "nobody can sign in"),
        ({"default_scopes": ["administer"]}, "is not one of"),
        ({"keys_file": "/nonexistent"}, "/nonexistent: No such file"),
        ({"keys_file": __file__}, "not the JSON"),
        ({"ca_file": "/nonexistent"}, "/nonexistent: No such file"),
    ],
)
def test_a_bad_table_is_explained_and_changes_nothing(gate, issuer, trust, changes, words):
    with pytest.raises(InputError, match=words):
        trust(**changes)
    assert gate.admit(issuer.token()).user == "al"
