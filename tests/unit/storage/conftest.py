import os

import pytest

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util.paths import Paths


def _forbidden(*arguments, **_):
    pytest.fail(f"this would reach the real host: {arguments}")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The folder that replaces the host's /."""
    folder = tmp_path / "root"
    folder.mkdir()
    monkeypatch.setattr(kernel_files, "ROOT", str(folder))
    monkeypatch.setattr(commands, "run", _forbidden)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return folder


@pytest.fixture
def paths(tmp_path):
    return Paths(str(tmp_path / "etc"), str(tmp_path / "state"))
