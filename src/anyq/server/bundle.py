"""Packs the agent into one file that any Python from 3.9 on can run."""

import hashlib
import io
import os
import zipfile
from pathlib import Path

import anyq.agent


def build(folder: str) -> str:
    """Return its path. Its name follows its content, since jobs that an earlier release queued still need theirs."""
    sources = {f"anyq/agent/{path.name}": path.read_bytes() for path in Path(anyq.agent.__file__).parent.glob("*.py")}
    sources |= {"anyq/__init__.py": b"", "__main__.py": b"from anyq.agent.main import main\nmain()\n"}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in sorted(sources.items()):
            bundle.writestr(zipfile.ZipInfo(name), content)
    path = Path(folder, f"agent-{hashlib.sha256(archive.getvalue()).hexdigest()[:12]}.pyz")
    if not path.exists() or path.read_bytes() != archive.getvalue():
        path.with_suffix(".partial").write_bytes(archive.getvalue())
        os.replace(path.with_suffix(".partial"), path)
    return str(path)
