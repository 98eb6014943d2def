"""Finds the user's ticket, token or proxy, and sends it for their jobs to carry."""

import base64
import os
import tempfile
import time
from pathlib import Path

from anyq.client import bearer
from anyq.client.api import Client
from anyq.errors import InputError


def send(client: Client, kind: str) -> list[str]:
    """Return warnings."""
    content, expires_at = {"kerberos": _ticket, "token": _token, "x509": _proxy}[kind]()
    credential = {"content": base64.b64encode(content).decode(), "expires_at": expires_at}
    warnings: list[str] = client.call("PUT", f"/credentials/{kind}", credential)["warnings"]
    return warnings


def _ticket() -> tuple[bytes, float]:
    try:
        import gssapi
        from gssapi.raw import GSSError
    except ImportError as error:
        raise InputError("carrying a Kerberos ticket needs anyq's extra `kerberos`") from error
    with tempfile.TemporaryDirectory() as folder:  # The cache may be a keyring or a daemon, and not a file.
        try:
            credentials = gssapi.Credentials(usage="initiate")
            expires_at = time.time() + credentials.lifetime
            credentials.store({"ccache": f"FILE:{folder}/ticket"}, usage="initiate", overwrite=True)
        except GSSError as error:
            raise InputError("you have no valid Kerberos ticket; run kinit") from error
        return Path(folder, "ticket").read_bytes(), expires_at


def _token() -> tuple[bytes, float | None]:
    if (found := bearer.discover()) is None:
        raise InputError("you have no bearer token; name its file in BEARER_TOKEN_FILE")
    expires_at = bearer.unverified_claims(found[0]).get("exp")
    return found[0].encode(), expires_at if isinstance(expires_at, int | float) else None


def _proxy() -> tuple[bytes, float]:
    from cryptography import x509

    path = Path(os.environ.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.geteuid()}")
    try:
        if path.stat().st_uid != os.geteuid():
            raise InputError(f"{path} belongs to another user")
        content = path.read_bytes()
        return content, min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(content)).timestamp()
    except FileNotFoundError as error:
        raise InputError(f"you have no X.509 proxy in {path}; make one, or name it in X509_USER_PROXY") from error
    except ValueError as error:
        raise InputError(f"{path} does not hold an X.509 proxy") from error
