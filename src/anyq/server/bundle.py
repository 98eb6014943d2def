"""Packs the agent into one file that any Python from 3.9 on can run."""

import hashlib
import io
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import anyq.agent

_SOURCES = Path(anyq.agent.__file__).parent


def packed(invitation: str | None = None) -> bytes:
    """With an invitation in it, running it joins a pool."""
    return _zipapp(_SOURCES.glob("*.py"), "main", invitation)


def loader(invitation: str) -> bytes:
    """Small enough for a VM's boot data. Running it fetches the agent from the server, and starts that."""
    return _zipapp([_SOURCES / name for name in ("__init__.py", "dial.py", "loader.py")], "loader", invitation)


def _zipapp(modules: Iterable[Path], entry: str, invitation: str | None) -> bytes:
    sources = {f"anyq/agent/{path.name}": path.read_bytes() for path in modules}
    start = f"from anyq.agent.{entry} import main\nmain({invitation!a})\n"
    sources |= {"anyq/__init__.py": b"", "__main__.py": start.encode()}
    archive, compression = io.BytesIO(), zipfile.ZIP_DEFLATED if entry == "loader" else zipfile.ZIP_STORED
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in sorted(sources.items()):
            bundle.writestr(zipfile.ZipInfo(name), content, compression)
    return archive.getvalue()


def build(folder: str) -> str:
    """Return its path. Its name follows its content, since jobs that an earlier release queued still need theirs."""
    content = packed()
    path = Path(folder, f"agent-{hashlib.sha256(content).hexdigest()[:12]}.pyz")
    if not path.exists() or path.read_bytes() != content:
        path.with_suffix(".partial").write_bytes(content)
        os.replace(path.with_suffix(".partial"), path)
    return str(path)
