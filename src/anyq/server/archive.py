"""A backup's file: a compressed tar of the store, the keys and the configuration."""

import gzip
import os
import re
import shutil
import tarfile
import time
import zlib
from pathlib import Path
from typing import IO

import msgspec

from anyq import __version__
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.store.database import Store
from anyq.units import show_mib

MANIFEST, STORE, CONFIG, KEYS = "manifest.json", "anyq.db", "anyq.toml", "keys"
_MEMBER = re.compile(rf"{re.escape(MANIFEST)}|{re.escape(STORE)}|{re.escape(CONFIG)}|{KEYS}(/(?!\.\.?(/|\Z))[^/]+)+")


class Manifest(msgspec.Struct):
    made_at: float
    version: str


def pack(store: Store, paths: Paths, target: IO[bytes]) -> None:
    """It takes a while, and holds up no commit."""
    folder = Path(paths.state, "backup.partial")
    shutil.rmtree(folder, ignore_errors=True)
    needed, free = 2 * store.used_bytes(), shutil.disk_usage(paths.state).free
    if needed > free:  # Or the backup would fill the disk, and stop the server from taking work.
        raise AnyqError(f"a backup needs {show_mib(needed / 2**20)} in {paths.state}; {show_mib(free / 2**20)} is free")
    folder.mkdir(0o700)
    try:
        (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(time.time(), __version__)))
        store.copy_to(str(folder / STORE))
        members = {MANIFEST: folder / MANIFEST, STORE: folder / STORE, CONFIG: Path(paths.config)}
        members |= {str(each.relative_to(paths.state)): each for each in Path(paths.state, KEYS).rglob("*")}
        with tarfile.open(fileobj=target, mode="w:gz", compresslevel=1, dereference=True) as archive:
            for name, path in members.items():
                if path.is_file():
                    with path.open("rb") as file:
                        archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)
        target.flush()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def unpack(source: IO[bytes], folder: Path) -> Manifest:
    try:
        with gzip.open(source) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if (
                    not _MEMBER.fullmatch(member.name)
                    or not member.isfile()
                    or not (data := archive.extractfile(member))
                ):
                    raise ValueError(f"it holds {member.name!r}")
                (folder / member.name).parent.mkdir(0o700, parents=True, exist_ok=True)
                with open(os.open(folder / member.name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    shutil.copyfileobj(data, file)
                    file.flush()
                    os.fsync(file)
            stream.read()  # The checksum is at the end.
        if missing := [name for name in (MANIFEST, STORE) if not (folder / name).exists()]:
            raise ValueError(f"it has no {missing[0]}")
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except (gzip.BadGzipFile, zlib.error, EOFError, tarfile.TarError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"the file is damaged, or is not a backup of anyq: {error}") from error
