"""`xl destroy` must not make blkback use a device that the kernel has freed.

blkback puts off unbinding a disk's interrupt while requests are in flight. Unbinding writes to the
xenbus device, which is freed without waiting for that. Each test has its own dom0, which may panic.
"""

import time

import pytest

from tests.lab.harness.observe import configure
from tests.lab.harness.xen_observe import wait_for

TRACING = "/sys/kernel/tracing"
RELEASE, UNBIND = "xenbus_dev_release", "unbind_from_irqhandler"


@pytest.fixture
def limited(fresh_xen):
    guest = fresh_xen.guest("limited", "randread")
    configure(fresh_xen, limited="disks: {'*': {limit: {iops: 30}}}")
    wait_for(guest.start(), limit="riops=30 wiops=30")
    return guest


def last_call_at_destroy(guest):
    """Destroy the guest, and return whether a kernel thread called RELEASE or UNBIND last."""
    host = guest.host
    host.run(f"mountpoint -q {TRACING} || mount -t tracefs tracefs {TRACING}")
    for name in (RELEASE, UNBIND):
        host.run(f"echo 'p:destroy/{name} {name}' >>{TRACING}/kprobe_events")
    host.write(f"{TRACING}/events/destroy/enable", "1")
    guest.destroy()
    time.sleep(3)
    lines = host.run(["grep", "-E", "^ *(xenwatch|kworker)", f"{TRACING}/trace"]).stdout
    calls = [name for line in lines.splitlines() for name in (RELEASE, UNBIND) if name in line]
    if set(calls) != {RELEASE, UNBIND}:
        pytest.fail(f"the trace lacks a call:\n{lines}")
    return calls[-1]


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="the limit holds requests until the device is freed"
)
def test_a_guest_that_is_at_its_limit_can_be_destroyed(limited):
    assert last_call_at_destroy(limited) == RELEASE


def test_it_can_be_destroyed_after_a_pause(limited):
    limited.xl("pause")
    time.sleep(5)
    assert last_call_at_destroy(limited) == RELEASE
