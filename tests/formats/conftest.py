import pytest

from tests.formats.jobs import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
