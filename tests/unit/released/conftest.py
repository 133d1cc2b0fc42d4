import time

import pytest

from tests.unit.hypervisors.xen.conftest import site  # noqa: F401
from tests.unit.monitor.monitor_bench import kvm, watched  # noqa: F401
from tests.unit.released import hosts

NOW = 1_800_000_000.0


@pytest.fixture(autouse=True)
def _fixed_date(monkeypatch):
    """Recorded overrides, pauses and refusals would otherwise expire.

    The uptime stands still too. If it ran on, the clock would seem to have been set back.
    """
    uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
    monkeypatch.setattr(time, "time", lambda: NOW)
    monkeypatch.setattr(time, "clock_gettime", lambda _: uptime)


@pytest.fixture
def busy_kvm(watched):  # noqa: F811
    return hosts.busy_kvm(watched)


@pytest.fixture
def busy_xen(site):  # noqa: F811
    return hosts.busy_xen(site)
