"""Which server the client picks, and what it is willing to send there."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from anyq.client import api, bearer, named
from anyq.client.api import Client
from anyq.errors import AnyqError, ForbiddenError, InputError, SignInError, TooManyRequestsError, UnavailableError
from tests.signin.certificates import certificate
from tests.signin.issuer import serving


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ANYQ_", "BEARER_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("KRB5CCNAME", f"FILE:{tmp_path}/no-ticket")
    monkeypatch.setenv("KRB5_CONFIG", os.devnull)
    monkeypatch.setattr(named, "SHARED_SOCKET", str(tmp_path / "shared.sock"))
    (tmp_path / ".config" / "anyq" / "tokens").mkdir(parents=True)
    return tmp_path


@pytest.fixture
def server(home, monkeypatch):
    """It gives its `replies`, and then echoes the Authorization header."""

    def answer(request):
        server.seen.append(request.headers["Authorization"])
        return server.replies.pop(0) if server.replies else (200, {}, server.seen[-1])

    server, tls_files = SimpleNamespace(seen=[], replies=[]), certificate(home, "server")
    with serving(answer, tls_files) as server.url:
        monkeypatch.setenv("ANYQ_SERVER", server.url)
        monkeypatch.setenv("ANYQ_CA_FILE", str(tls_files[0]))
        yield server


def sent():
    client = Client()
    try:
        return client.call("GET", "/server").removeprefix("Bearer ")
    finally:
        client.close()


def test_the_hosts_shared_server_is_for_those_without_their_own(home, monkeypatch):
    assert not Client().is_named
    (home / "shared.sock").touch()
    assert (Client().is_named, Client().is_remote) == (True, False)
    with pytest.raises(UnavailableError, match="cannot reach the shared server"):
        sent()
    assert not (home / ".local").exists()  # No server was started.
    with monkeypatch.context() as patch:
        patch.setenv("ANYQ_HOME", str(home))
        assert not Client().is_named
    (home / ".config" / "anyq" / "anyq.toml").touch()
    assert not Client().is_named
    for name, is_remote in [(f"{home}/s", False), (f"unix:{home}/s", False), ("https://[::1]:7443/", True)]:
        monkeypatch.setenv("ANYQ_SERVER", name)
        assert (Client().is_named, Client().is_remote) == (True, is_remote)


@pytest.mark.parametrize(
    "name", ["http://a.test", "a.test", "unix:s", "https://", "https://a.test/x", "https://u@a.test", "https://a:70000"]
)
def test_other_names_are_refused(name, monkeypatch):
    monkeypatch.setenv("ANYQ_SERVER", name)
    with pytest.raises(InputError, match=r"write https://HOST"):
        Client()


def test_a_server_with_the_wrong_certificate_is_sent_nothing(server, home, monkeypatch):
    monkeypatch.setenv("ANYQ_TOKEN", "secret")
    with monkeypatch.context() as patch, pytest.raises(AnyqError, match="Hostname mismatch"):
        patch.setenv("ANYQ_SERVER", server.url.replace("127.0.0.1", "localhost"))
        sent()
    monkeypatch.delenv("ANYQ_CA_FILE")
    with pytest.raises(AnyqError, match="cannot be trusted"):
        sent()
    assert server.seen == []
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "server.crt"))
    assert sent() == "secret"


def test_the_order_of_credentials(server, issuer, home, monkeypatch):
    (home / ".config/anyq/tokens/another.test").write_text("not-for-this-one")
    with pytest.raises(SignInError, match=r"nothing to sign in .* Kerberos"):
        sent()
    tokens = [issuer.token(aud=server.url) for _ in range(3)]
    (home / f"bt_u{os.geteuid()}").write_text(f" {tokens[0]}\n")
    monkeypatch.setenv("BEARER_TOKEN", " ")
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(home / "given"))
    assert sent() == tokens[0]
    (home / "given").write_text(tokens[1])
    assert sent() == tokens[1]
    monkeypatch.setenv("BEARER_TOKEN", tokens[2])
    assert sent() == tokens[2]
    (own := home / ".config/anyq/tokens" / server.url.removeprefix("https://")).write_text("from-file\n")
    own.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        sent()
    own.chmod(0o600)
    assert sent() == "from-file"
    monkeypatch.setenv("ANYQ_TOKEN", "from-variable")
    assert sent() == "from-variable"
    monkeypatch.setenv("ANYQ_TOKEN", "a\r\nHeader: injected")
    with pytest.raises(InputError, match="does not hold a token"):
        sent()


def test_a_discovered_token_goes_only_to_its_audience(server, issuer, monkeypatch):
    for token, words in [
        ("opaque", "not meant for this server"),
        (issuer.token(aud=server.url, exp=time.time() - 1), "has expired"),
        (other := issuer.token(aud="https://storage.test"), "not meant for this server"),
    ]:
        monkeypatch.setenv("BEARER_TOKEN", token)
        with pytest.raises(SignInError, match=words):
            sent()
    assert server.seen == []
    monkeypatch.setenv("ANYQ_AUDIENCE", "https://storage.test")
    assert sent() == other
    monkeypatch.setenv("BEARER_TOKEN", token := issuer.token(aud=["https://wlcg.cern.ch/jwt/v1/any"]))
    assert sent() == token


def test_a_token_that_another_user_planted_is_not_discovered(home, monkeypatch):
    (home / "bt_u54321").write_text("planted")
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert bearer.discover() is None


def test_refusals_become_errors_and_too_many_requests_a_pause(server, monkeypatch):
    monkeypatch.setenv("ANYQ_TOKEN", "t")
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=(pauses := []).append, monotonic=time.monotonic))
    busy = (429, {"Retry-After": 2}, {"error": "slow down"})
    server.replies = [busy] * 3
    assert sent() == "t"
    assert len(pauses) == 3 and all(2 <= pause <= 3 for pause in pauses)
    for replies, error, words in [
        ([busy] * api.MAX_TRIES, TooManyRequestsError, "slow down"),
        ([(401, {}, {"error": "who?"})], SignInError, "who?"),
        ([(403, {}, {"error": "no"})], ForbiddenError, "no"),
        ([(502, {}, b"<html>")], AnyqError, "status 502, is not an anyq server's"),
        ([(302, {"Location": server.url}, b"")], AnyqError, "status 302"),
    ]:
        server.replies = replies
        with pytest.raises(error, match=words):
            sent()


def test_a_socket_needs_neither_tls_nor_kerberos(home):
    code = "import sys, anyq.cli.submitting as s; s.Client(); print(*{'ssl', 'gssapi', 'base64'} & set(sys.modules))"
    env = os.environ | {"ANYQ_SERVER": str(home / "shared.sock")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == ""
