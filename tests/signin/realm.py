"""Tickets from the MIT KDC of testbed/kdc."""

import contextlib
import importlib.util
import shutil
import uuid

from tests import testbed

REALM = "ANYQ.TEST"


class Realm:
    def __init__(self, bed):
        self.bed = bed
        self.env = {"KRB5_CONFIG": bed.env["KRB5_CONFIG"]}

    def _keys_of(self, principal):
        return self.bed.folder / "keytabs" / (principal.replace("/", "_") + f"@{REALM}" * ("@" not in principal))

    def keytab(self, owner, *principals):
        """The path of a new one that only `owner` can read."""
        path = self.bed.folder / f"{uuid.uuid4()}.keytab"
        script = "".join(f"rkt {self._keys_of(principal)}\n" for principal in principals) + f"wkt {path}\n"
        self.bed.run("ktutil", input=script, root=True)
        shutil.chown(path, owner)
        return path

    def ticket(self, principal, owner="root", life="1h"):
        """The variables with which `owner` has a ticket, in a new cache."""
        cache = self.bed.folder / f"{uuid.uuid4()}.cache"
        self.bed.run("kinit", "-c", cache, "-l", life, "-k", "-t", self._keys_of(principal), principal, root=True)
        shutil.chown(cache, owner)
        return self.env | {"KRB5CCNAME": f"FILE:{cache}"}


@contextlib.contextmanager
def started():
    if not importlib.util.find_spec("gssapi"):
        testbed.unavailable("needs the extra `kerberos`")
    with testbed.started("kdc") as bed:
        yield Realm(bed)
