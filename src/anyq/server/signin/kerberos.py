"""Accepts Kerberos tickets in `Authorization: Negotiate` (RFC 4559)."""

import asyncio
import base64
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gssapi
from gssapi.raw.misc import GSSError

from anyq.config.signin import KerberosConfig
from anyq.errors import InputError, SignInError
from anyq.server.signin.person import Person

# Its own, so that callers who have not signed in cannot occupy the threads that the rest of the server needs.
_THREADS = ThreadPoolExecutor(2, "kerberos")


class Kerberos:
    def __init__(self, config: KerberosConfig, replay_cache: Path) -> None:
        self._config = config
        try:
            if os.stat(config.keytab).st_mode & 0o007:
                raise InputError(f"signin.kerberos.keytab: every user may use {config.keytab}; run `chmod o=` on it")
            replay_cache.parent.mkdir(0o700, parents=True, exist_ok=True)
            # The default replay cache is in /var/tmp, where any user could get there first.
            store: dict[bytes | str, bytes | str] = {
                "keytab": f"FILE:{config.keytab}",
                "rcache": f"file2:{replay_cache}",
            }
            self._credentials = gssapi.Credentials(usage="accept", store=store)
        except OSError as error:
            raise InputError(f"signin.kerberos.keytab: {error.filename}: {error.strerror}") from error
        except GSSError as error:
            raise InputError(f"signin.kerberos.keytab: {_reason(error)}") from error

    async def identify(self, proof: str) -> Person:
        principal = await asyncio.get_running_loop().run_in_executor(_THREADS, self._accept, proof)
        return Person(
            user=self._account(principal), how=f"kerberos {principal}", organisation=self._config.organisation
        )

    def _accept(self, proof: str) -> str:
        context = gssapi.SecurityContext(creds=self._credentials, usage="accept")
        try:
            context.step(base64.b64decode(proof, validate=True))
            if not context.complete or context.mech != gssapi.MechType.kerberos:
                raise SignInError("Negotiate is accepted only with a Kerberos ticket in its first message")
            # The keytab may hold the host's other keys too.
            if not (service := str(context.target_name)).startswith("HTTP/"):
                raise SignInError(f"the Kerberos ticket is for {service}, not for HTTP")
            return str(context.initiator_name)
        except ValueError as error:
            raise SignInError("the Kerberos ticket is malformed") from error
        except GSSError as error:
            raise SignInError(f"the Kerberos ticket is refused: {_reason(error)}") from error

    def _account(self, principal: str) -> str:
        if principal in self._config.principals:
            return self._config.principals[principal]
        plain = re.fullmatch(r"([^/@\\]+)@([^@\\]+)", principal)
        if not plain or plain[2] not in self._config.realms:
            raise SignInError(f"the Kerberos principal {principal} has no account here")
        return plain[1]


def _reason(error: GSSError) -> str:
    is_major = not error.min_code
    return "; ".join(error.get_all_statuses(error.maj_code if is_major else error.min_code, is_major))
