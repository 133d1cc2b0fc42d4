"""The requests that a limit holds back do not outlast their Xen guest.

blkback puts off unbinding a disk's interrupt while requests are in flight. Unbinding writes to the
xenbus device, which Linux frees without waiting for that. These tests report the time between the
two, during which the memory may be reused.
"""

import re
import time

import pytest

from tests.lab.harness.observe import configure
from tests.lab.harness.volumes_probe import rates, series
from tests.lab.harness.xen_guest import SAVED
from tests.lab.harness.xen_observe import wait_for

TRACING = "/sys/kernel/tracing"
PROBES = (
    "p:destroy/freed xenbus_dev_release device=+0(+0($arg1)):string",
    "p:destroy/unbound unbind_from_irqhandler",
)
# At this rate, a busy guest's requests would take more than half a minute.
LIMIT = "{limit: {write_bandwidth: 1kB/s}}"
POLICIES = {
    "disk": {"limited": f"disks: {{'*': {LIMIT}}}"},
    "guest": {"limited": f"io: {LIMIT}"},
    "group": {"group_acme": f"io: {LIMIT}"},
}


@pytest.fixture
def traced(xen):
    xen.run(f"mountpoint -q {TRACING} || mount -t tracefs tracefs {TRACING}")
    xen.write(f"{TRACING}/kprobe_events", "\n".join(PROBES) + "\n")
    xen.write(f"{TRACING}/events/destroy/enable", "1")
    yield xen
    xen.write(f"{TRACING}/events/destroy/enable", "0")


def destroy(guest):
    """Return when the disk's device was freed, and the times at which interrupts were unbound."""
    guest.host.run(f": >{TRACING}/trace")
    guest.destroy()
    time.sleep(3)
    trace = guest.host.read(f"{TRACING}/trace")
    (freed,) = re.findall(r'([\d.]+): freed: .*"vbd-', trace)
    unbound = re.findall(r"(?:xenwatch|kworker).* ([\d.]+): unbound:", trace)
    return float(freed), [float(each) for each in unbound]


@pytest.mark.parametrize(
    "level", ["disk", "guest", pytest.param("group", marks=pytest.mark.release)]
)
def test_no_request_is_left_once_a_guest_has_been_destroyed(traced, figures, level):
    # The other member keeps the group's limit in force.
    configure(traced, members="match: '*'\ngroup: acme", group_acme="{}")
    traced.guest("other").start()
    guest = traced.guest("limited", "randwrite").start()
    configure(traced, **POLICIES[level])
    assert rates(traced, [guest], 4, settle=2).total < 1
    freed, unbound = destroy(guest)
    assert len(unbound) == 1, "blkback is still waiting for requests"
    figures("milliseconds from freeing to unbinding", round((unbound[0] - freed) * 1000))


@pytest.mark.release
def test_no_write_is_left_once_a_guest_has_been_suspended(xen):
    def completed():
        return series(xen, [guest], 1)[-1][2]

    guest = xen.guest("limited", "randwrite").start()
    configure(xen, **POLICIES["disk"])
    wait_for(guest, limit="wbps=1000")
    xen.run(["mkdir", "-p", SAVED])
    xen.run(["xl", "save", "-p", guest.name, f"{SAVED}/{guest.name}"])
    wait_for(guest, limit="wbps=1000")
    before = completed()
    xen.remove_all_policies()
    wait_for(guest, cgroup="/")
    assert completed() == before
