"""`anyq server backup`, `restore`, `recover` and `move-store`."""

import base64
import contextlib
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from anyq.cli import text
from anyq.cli.submitting import say
from anyq.client.api import Client
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.units import counted

if TYPE_CHECKING:
    from anyq.server.restore import Restored

_IDS_SHOWN = 10


def backup(arguments: Namespace) -> int:
    """The file appears whole or not at all."""
    path = os.path.abspath(arguments.file)
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{arguments.file} is not a regular file; name the file to write")
    try:
        descriptor, partial = tempfile.mkstemp(prefix=".anyq-backup-", dir=os.path.dirname(path))
    except OSError as error:
        raise InputError(f"cannot write {arguments.file}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            for piece in _pieces(Client()):
                file.write(piece)
            file.flush()
            os.fsync(file)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    if arguments.json:
        text.print_json({"file": path, "size_bytes": os.path.getsize(path)})
    else:
        print(f"wrote {arguments.file} ({counted(os.path.getsize(path), 'byte')})")
        say("keep it private: it has the server's keys, and every job's script and environment")
    return 0


def _pieces(client: Client) -> Iterator[bytes]:
    route, offset = f"/server/backups/{int.from_bytes(os.urandom(6))}", 0
    client.call("POST", route)
    try:
        while (encoded := client.call("GET", route, offset=offset)) != "":
            piece = base64.b64decode(encoded or "")  # There is none until the copy is ready.
            offset += len(piece)
            yield piece
    finally:
        client.close()  # An interrupt may have left half an answer.
        with contextlib.suppress(AnyqError):
            client.call("DELETE", route)


def _must_be_at_home(done: str) -> None:
    if Client(may_start=False).is_named:
        raise InputError(f"a shared server is {done} on its host, as its account, with its ANYQ_HOME or XDG variables")


def move_store(arguments: Namespace) -> int:
    from msgspec import to_builtins

    from anyq.server import moving

    _must_be_at_home("moved")
    done = moving.move(Paths())
    if arguments.json:
        text.print_json(to_builtins(done))
    else:
        jobs, attempts = counted(done.rows["jobs"], "job"), counted(done.rows["attempts"], "attempt")
        print(f"moved {jobs} and {attempts} to the database {done.database}, and checked every row")
        print(f"the old store is kept as {done.kept}")
    return 0


def restore(arguments: Namespace) -> int:
    from anyq.server import restore as restoring

    _must_be_at_home("restored")
    try:
        source = sys.stdin.buffer if arguments.file == "-" else open(arguments.file, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {arguments.file}: {error.strerror}") from error
    with source:
        return _report(restoring.restore(Paths(), source, arguments.last_job), arguments)


def recover(arguments: Namespace) -> int:
    from anyq.server import restore as restoring

    _must_be_at_home("recovered")
    return _report(restoring.recover(Paths(), arguments.last_job), arguments)


def _report(done: "Restored", arguments: Namespace) -> int:
    from msgspec import to_builtins

    if arguments.json:
        text.print_json(to_builtins(done))
        return 0
    what = (
        "the store can be used again" if done.made_at is None else f"restored the backup of {text.moment(done.made_at)}"
    )
    print(f"{what}; the next job is number {done.next_job}")
    if done.held:
        ids = " ".join(map(str, done.held[:_IDS_SHOWN])) + " ..." * (len(done.held) > _IDS_SHOWN)
        print(f"held {counted(len(done.held), 'job')} whose tasks may have run since: {ids}")
        print("look at what they wrote, then `anyq release` or `anyq cancel` each")
    if done.kept:
        print(f"what it replaced is in {done.kept}")
    if done.keys_restored:
        print("the keys are the backup's, so revoke again any token that was revoked since")
    if done.unused_config:
        print(f"the configuration was left as it is; the backup's differs, and is in {done.unused_config}")
    return 0
