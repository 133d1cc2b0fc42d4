"""The crash matrix. Its tests share one guest, which is replaced only after a failure."""

import pytest

from tests.lab.harness import migration
from tests.lab.migration import crashes
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, decision

pytestmark = pytest.mark.matrix

ANSWERS = ("--resume", "--abort")
ROUTES = {
    "two-tier": (*decision.route(DIRECT, uses_copier=True, is_mirrored=True), crashes.STOPPED),
    "files": (*decision.route(PLAIN, uses_copier=True), crashes.STOPPED),
    "via": decision.route(VIA),
}
# The copier sends the base of the overlay, and QEMU sends the overlay and the raw file.
KINDS = {"two-tier": ["two-tier"], "files": ["overlay", "raw"], "via": ["two-tier"]}


def cells(mode, faults=crashes.FAULTS):
    """The answers alternate, so that each step and each fault meets both.

    Late steps come first, and time the earlier ones on their way.
    """
    return [
        pytest.param(mode, step, fault, answer, id=f"{mode}-{step}-{fault}{answer[1:]}")
        for column, fault in enumerate(faults)
        for row, step in reversed([*enumerate(ROUTES[mode])])
        for answer in [ANSWERS[(row + column) % 2]]
    ]


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.mark.parametrize(
    ("mode", "step", "fault", "answer"), [cell for mode in ROUTES for cell in cells(mode)]
)
def test_one_host_has_the_guest_and_every_flushed_write(
    shared_host, kept, figures, mode, step, fault, answer
):
    flags = migration.VIA if mode == "via" else ()
    writer, seconds = kept.pop(mode, (None, {}))
    kept.clear()
    if not writer:
        hosts = shared_host.take_cluster()
        if mode == "via":
            migration.export_lun(shared_host.take_storage_server(), hosts)
        writer = migration.WritingGuest(hosts, kinds=KINDS[mode]).start()
    # The step can be over sooner than it was, and the fault then strikes the next one.
    for known in (seconds, {}):
        cell = crashes.strike(writer, step, known, fault, answer, flags)
        figures("result", cell)
        if cell.step == step:
            break
    assert cell.step == step
    kept[mode] = writer, seconds
