import os

import pytest

from tests.unit.governor.governed_host import GovernedHost


@pytest.fixture(params=range(int(os.environ.get("GOVERNOR_SEEDS", "1"))))
def seed(request):
    return request.param


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return GovernedHost(tmp_path, monkeypatch)
