"""What cloud-init would do with an agent's boot data, but on this host, and without powering anything off."""

import ast
import base64
import io
import json
import os
import subprocess
import sys
import zipfile

from anyq.server import bundle


def document(user_data):
    heading, _, text = user_data.partition("\n")
    assert heading == "#cloud-config"
    return json.loads(text)


def invitation(user_data):
    (loader,) = document(user_data)["write_files"]
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(loader["content"]))) as archive:
        return json.loads(ast.parse(archive.read("__main__.py")).body[-1].value.args[0].value)


def start_agent(user_data, folder, changes=None, **options):
    invited = invitation(user_data) | (changes or {})
    # The real address of spot notices is for real VMs alone.
    assert invited.get("spot_notices", ["127.0.0.1"])[0] == "127.0.0.1"
    (path := folder / "loader.pyz").write_bytes(bundle.loader(json.dumps(invited)))
    return subprocess.Popen([os.environ.get("ANYQ_OLD_PYTHON", sys.executable), "-I", path], cwd=folder, **options)
