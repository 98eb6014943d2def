"""A token issuer on the loopback. It signs with `cryptography` alone, so that it shares no code with the verifier."""

import base64
import contextlib
import hmac
import json
import ssl
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from tests.signin.certificates import certificate

DISCOVERY = "/.well-known/openid-configuration"
EVERY_CAPABILITY = "compute.read compute.create compute.modify compute.cancel"


def encoded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def jwk(kid, key):
    numbers = key.public_key().public_numbers()
    if isinstance(key, rsa.RSAPrivateKey):
        return {"kid": kid, "kty": "RSA", "e": "AQAB", "n": encoded(numbers.n.to_bytes(key.key_size // 8))}
    x, y = (encoded(number.to_bytes(32)) for number in (numbers.x, numbers.y))
    return {"kid": kid, "kty": "EC", "crv": "P-256", "x": x, "y": y}


def _signature(alg, key, message):
    if alg == "RS256":
        return key.sign(message, padding.PKCS1v15(), hashes.SHA256())
    if alg == "ES256":
        numbers = utils.decode_dss_signature(key.sign(message, ec.ECDSA(hashes.SHA256())))
        return b"".join(number.to_bytes(32) for number in numbers)
    if alg == "HS256":  # Keyed with the public key, which a verifier that trusts `alg` would accept.
        public = key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        return hmac.digest(public, message, "sha256")
    return b""


@contextlib.contextmanager
def serving(answer, tls_files):
    """Yield the URL of an HTTPS server that replies with `answer(request) -> (status, headers, content)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = answer(self)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*tls_files)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Issuer:
    def __init__(self, ca_file):
        self.ca_file, self.url, self.audience = ca_file, "", "https://anyq.test"
        self.keys = {"ec": new_key()}
        self.requests = []
        self.overrides = {}  # By path: a document, or a status.

    def key_set(self):
        return {"keys": [jwk(kid, key) for kid, key in self.keys.items()]}

    def answer(self, request):
        self.requests.append(request.path)
        documents = {DISCOVERY: {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}, "/keys": self.key_set()}
        found = (documents | self.overrides).get(request.path, 404)
        return (found, {}, {}) if isinstance(found, int) else (200, {}, found)

    def token(self, *, kid="ec", alg="ES256", key=None, header=None, ver="1.0", wlcg_groups=None, **claims):
        """A good one, but for the arguments. None leaves a claim out."""
        now = int(time.time())
        usual = {"iss": self.url, "sub": "alice", "aud": self.audience, "jti": str(uuid.uuid4())}
        usual |= {"iat": now, "nbf": now, "exp": now + 1200, "scope": EVERY_CAPABILITY}
        claims = usual | {"wlcg.ver": ver, "wlcg.groups": wlcg_groups} | claims
        message = ".".join(
            encoded(json.dumps({name: value for name, value in part.items() if value is not None}).encode())
            for part in ({"alg": alg, "kid": kid, **(header or {})}, claims)
        )
        return f"{message}.{encoded(_signature(alg, key or self.keys[kid], message.encode()))}"

    def bad_tokens(self):
        """By the words with which each must be refused."""
        now, forger = int(time.time()), new_key()
        head, _, signature = self.token().split(".")
        return [
            ("has expired", self.token(exp=now - 1)),
            ("not valid yet", self.token(nbf=now + 600)),
            ("another audience", self.token(aud="https://storage.test")),
            ("is not trusted", self.token(iss=f"{self.url}/other")),
            ("signature is wrong", self.token(key=forger)),
            ("signature is wrong", self.token(key=forger, header={"jwk": jwk("ec", forger)})),
            ("signature is wrong", f"{head}.{self.token(sub='bob').split('.')[1]}.{signature}"),
            ("does not publish", self.token(kid="other", key=forger, header={"jku": f"{self.url}/forged"})),
            ("algorithm, 'none'", self.token(alg="none")),
            ("algorithm, 'HS256'", self.token(alg="HS256")),
            ("has no account", self.token(sub="stranger")),
        ]


@contextlib.contextmanager
def started(folder):
    tls_files = certificate(folder, "issuer")
    issuer = Issuer(tls_files[0])
    with serving(issuer.answer, tls_files) as issuer.url:
        yield issuer
