"""Jobs that carry their owner's ticket, token or proxy."""

import base64
import datetime
import json
import shutil
import time
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.signin import realm
from tests.system.service import ANA, owner_of
from tests.system.test_remote import remote  # noqa: F401
from tests.system.user import GATED, batch_pool
from tests.testbed import wait_until


def give_token(person, name, life_s=3600):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + life_s}).encode()).decode().rstrip("=")
    person.env["BEARER_TOKEN"] = f"e30.{claims}.{name}"
    return person.env["BEARER_TOKEN"]


def test_a_job_is_held_when_its_token_expires_and_goes_on_when_that_is_refreshed(anyq):
    give_token(anyq, "first")
    blocker = anyq.sh(GATED)
    job, held = (
        anyq.sh('cat "$BEARER_TOKEN_FILE"; echo "$BEARER_TOKEN"', "--credential", "token", "--after", blocker)
        for _ in "ab"
    )
    wait_until(lambda: give_token(anyq, "brief", 2) and not anyq("credentials", "--refresh", status=None).returncode)
    anyq.until_why(job, "its bearer token has expired")
    anyq("hold", held)
    anyq.write("go", "")
    anyq.kill_server()
    anyq.finish(blocker)
    assert "has no valid one" in anyq("release", job, status=2).stderr
    assert "has expired" in anyq("submit", "--credential", "token", "--", "true", status=2).stderr
    fresh = give_token(anyq, "fresh")
    anyq("credentials", "--refresh")
    anyq.finish(job)
    assert (anyq("logs", job).stdout, anyq.json("show", held)["state"]) == (f"{fresh}\n", "held")


def test_a_running_job_on_a_remote_pool_sees_a_refresh(remote, slurm):  # noqa: F811
    anyq = remote(("slurm", slurm))
    give_token(anyq, "first")
    anyq.write("in", "")
    job = anyq.sh(
        'until grep -q second "$BEARER_TOKEN_FILE"; do sleep 0.1; done', "--credential", "token", "--input", "in"
    )
    anyq.until_running(job)
    give_token(anyq, "second")
    anyq("credentials", "--refresh")
    anyq.finish(job)


def write_proxy(person):
    key, now, pem = (
        ec.generate_private_key(ec.SECP256R1()),
        datetime.datetime.now(datetime.UTC),
        serialization.Encoding.PEM,
    )
    name, ends_at = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "proxy")]),
        now + datetime.timedelta(hours=12),
    )
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, ends_at).sign(key, hashes.SHA256())
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    shutil.chown(
        path := person.write("proxy", (certificate.public_bytes(pem) + private).decode(), 0o600), person.account
    )
    person.env["X509_USER_PROXY"] = str(path)
    return ends_at.timestamp()


@pytest.mark.parametrize("kind", ["agents", "slurm"])
def test_on_a_shared_server_a_ticket_and_a_proxy_reach_the_job_and_nobody_else(make_service, slurm, kind):
    site = (make_service(batch_pool("slurm"), slurm) if kind == "slurm" else make_service()).start()
    if kind == "agents":
        site.add_agent()
    assert "no X.509 proxy" in site.ana("submit", "--credential", "x509", "--", "true", status=2).stderr
    ends_at = write_proxy(site.ana)
    with realm.started() as kdc:
        site.ana.env |= kdc.ticket(ANA, ANA)
        code = 'echo "$X509_USER_PROXY"; echo "${KRB5CCNAME#FILE:}"; cmp proxy "$X509_USER_PROXY" && klist'
        printed = site.ana("run", "--credential", "kerberos", "--credential", "x509", "--", "sh", "-c", code).stdout
    assert f"{ANA}@{realm.REALM}" in printed
    for path in map(Path, printed.splitlines()[:2]):
        assert (path.parent.name, owner_of(path), path.stat().st_mode & 0o077) == ("credentials", ANA, 0)
    assert site.ana.json("credentials")[1]["expires_at"] == pytest.approx(ends_at, abs=1)
    assert site.bo.json("credentials") == []
