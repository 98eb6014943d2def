"""Tickets from a real MIT KDC, from the client's header to the server's verdict."""

import base64

import pytest

from anyq.client.remote import RemoteServer
from anyq.errors import InputError, SignInError
from anyq.paths import Paths
from tests.testbed import wait_until

MAPPED = {"tbuser1/admin@ANYQ.TEST": "tbuser2", "visitor@OTHER.TEST": "tbuser3"}


@pytest.fixture
def accept(gate, realm, monkeypatch, tmp_path):
    for name, value in (realm.env | {"XDG_RUNTIME_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    keytab = realm.keytab("root", "HTTP/127.0.0.1", "host/localhost")

    def configure(**changes):
        gate.configure({"kerberos": {"keytab": str(keytab), "realms": ["ANYQ.TEST"]} | changes})

    configure()
    return configure


@pytest.fixture
def proof(realm, accept, monkeypatch):
    def of(principal, host="127.0.0.1", life="1h"):
        monkeypatch.setenv("KRB5CCNAME", realm.ticket(principal, life=life)["KRB5CCNAME"])
        return RemoteServer(f"https://{host}", Paths()).authorization().removeprefix("Negotiate ")

    return of


def test_a_ticket_is_good_once(gate, accept, proof):
    accept(organisation="lab")
    person = gate.admit(ticket := proof("tbuser1"), "Negotiate")
    assert (person.user, person.how, person.organisation) == ("tbuser1", "kerberos tbuser1@ANYQ.TEST", "lab")
    accept()
    assert "replay" in gate.refusal(ticket, "Negotiate")
    assert gate.signin.challenges()[0] == "Negotiate"


def test_instances_and_other_realms_need_a_mapping(gate, accept, proof):
    for principal in (*MAPPED, "tbuser1@OTHER.TEST"):
        assert f"{principal} has no account" in gate.refusal(proof(principal), "Negotiate")
    accept(principals=MAPPED)
    assert {principal: gate.admit(proof(principal), "Negotiate").user for principal in MAPPED} == MAPPED
    assert "no account" in gate.refusal(proof("tbuser1@OTHER.TEST"), "Negotiate")


def test_tickets_for_other_services_and_damaged_ones_are_refused(gate, proof):
    import gssapi

    assert "ticket is refused" in gate.refusal(proof("tbuser1", host="localhost"), "Negotiate")
    for_login = gssapi.SecurityContext(name=gssapi.Name("host@localhost", gssapi.NameType.hostbased_service)).step()
    assert "not for HTTP" in gate.refusal(base64.b64encode(for_login).decode(), "Negotiate")
    good = base64.b64decode(proof("tbuser1"))
    for damaged in (good[:-1] + bytes([good[-1] ^ 1]), good[:200], b"NTLMSSP\0\1\0\0\0", b"\0"):
        assert "Kerberos ticket" in gate.refusal(base64.b64encode(damaged).decode(), "Negotiate")
    assert "malformed" in gate.refusal("not base 64", "Negotiate")


def test_an_expired_ticket_is_named(realm, proof):
    proof("tbuser1", life="2s")

    def complaint():
        try:
            RemoteServer("https://127.0.0.1", Paths()).authorization()
        except SignInError as error:
            return str(error)

    assert "expired" in wait_until(complaint)


def test_an_unusable_keytab_is_explained(accept, realm, tmp_path):
    (exposed := realm.keytab("root", "HTTP/127.0.0.1")).chmod(0o644)
    (empty := tmp_path / "empty").touch(0o600)
    for keytab, words in [(exposed, "every user may"), (empty, "keytab: "), (tmp_path / "none", "No such file")]:
        with pytest.raises(InputError, match=words):
            accept(keytab=str(keytab))
    with pytest.raises(InputError, match="needs its realm"):
        accept(principals={"robot/ci": "ci"})
