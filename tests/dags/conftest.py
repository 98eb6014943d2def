import pytest

from tests.formats.jobs import Folder


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.write("run.sh", "#!/bin/sh\n", 0o755)
    folder.write("n.sub", "executable = run.sh\narguments = $(JOB) $(x:none)\nqueue\n")
    return folder
