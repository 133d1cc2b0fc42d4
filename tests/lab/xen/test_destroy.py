"""The requests that a limit holds back must not outlast their Xen guest.

blkback puts off unbinding a disk's interrupt while requests are in flight. Unbinding writes to the
xenbus device, which Linux frees without waiting for that.
"""

import re
import time

import pytest

from tests.lab.harness.observe import cli, configure
from tests.lab.harness.volumes_probe import rates, series
from tests.lab.harness.xen_guest import SAVED
from tests.lab.harness.xen_observe import wait_for

TRACING = "/sys/kernel/tracing"
PROBES = (
    "p:destroy/freed xenbus_dev_release device=+0(+0($arg1)):string",
    "p:destroy/unbound unbind_from_irqhandler",
)
LIMITS = {
    "disk": {"limited": "disks: {'*': {limit: {iops: 10}}}"},
    "guest": {"limited": "io: {limit: {iops: 10}}"},
    "group": {"limited": "group: acme", "group_acme": "io: {limit: {iops: 10}}"},
}


@pytest.fixture
def traced(xen):
    xen.run(f"mountpoint -q {TRACING} || mount -t tracefs tracefs {TRACING}")
    xen.write(f"{TRACING}/kprobe_events", "\n".join(PROBES) + "\n")
    xen.write(f"{TRACING}/events/destroy/enable", "1")
    yield xen
    xen.write(f"{TRACING}/events/destroy/enable", "0")


def margin_at(host, stop):
    """Call `stop`, and return how many milliseconds before it was freed the disk was unbound."""
    host.run(f": >{TRACING}/trace")
    stop()
    time.sleep(3)
    trace = host.read(f"{TRACING}/trace")
    (freed,) = re.findall(r'([\d.]+): freed: .*"vbd-', trace)
    (unbound,) = re.findall(r"(?:xenwatch|kworker).* ([\d.]+): unbound:", trace)
    return round((float(freed) - float(unbound)) * 1000)


@pytest.mark.release
@pytest.mark.parametrize("level", LIMITS)
def test_a_guest_that_is_at_its_limit_can_be_destroyed(traced, figures, level):
    guest = traced.guest("limited", "randread")
    configure(traced, **LIMITS[level])
    guest.start()
    assert rates(traced, [guest], 4, settle=4).total == pytest.approx(10, rel=0.3)
    margin = margin_at(traced, guest.destroy)
    figures(f"milliseconds from unbinding to freeing, at the {level}'s limit", margin)
    assert margin > 0


@pytest.mark.release
def test_no_write_is_left_once_a_guest_has_been_suspended(xen):
    def completed():
        return series(xen, [guest], 1)[-1][2]

    guest = xen.guest("limited", "randwrite").start()
    # At this rate, the guest's requests would take more than half a minute.
    configure(xen, limited="disks: {'*': {limit: {write_bandwidth: 1kB/s}}}")
    wait_for(guest, limit="wbps=1000")
    xen.run(["mkdir", "-p", SAVED])
    xen.run(["xl", "save", "-p", guest.name, f"{SAVED}/{guest.name}"])
    wait_for(guest, limit="wbps=1000")
    before = completed()
    cli(xen, "revert", guest.name)
    assert completed() == before
