"""Live migration over shared storage."""

from tests.lab.harness import observe
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import HOST_WITH_MODEL, configure

THERE = """
strict: true
io: {weight: 700}
iothreads: {count: 1}
hugepages: 2M
disks: {vda: {aio: native, limit: {iops: 40}}}
"""


def test_a_guest_arrives_with_the_destinations_policy_or_stays(lab):
    source, destination = lab.pair(memory=2048)
    for host in (source, destination):
        host.install()
    guest = source.guest("mover", "randread")
    definition = guest.dumpxml(inactive=True)
    untouched = observe.host_state(source)
    configure(
        source,
        mover="io: {weight: 300}\ndisks: {vda: {discard: unmap, limit: {iops: 20}}}",
        settings=HOST_WITH_MODEL,
    )
    before = guest.start().progress()

    configure(destination, mover=THERE, settings="steering: off")
    refused = guest.migrate(destination, check=False)
    assert refused.returncode and "vm-iopolicy calibrate vdb" in refused.stderr
    assert observe.is_same_run(guest, before)
    assert observe.drives(guest)["vda"]["iops"] == 20
    assert observe.pages(destination) == 0

    configure(destination, settings=HOST_WITH_MODEL)
    # With the service stopped and the guest left paused, only the hooks can have done it.
    with service_stopped(destination):
        guest.migrate(destination, "--suspend", "--persistent", "--undefinesource")
        assert guest.state() == "paused"
        assert observe.drives(guest)["vda"]["iops"] == 40
        opened = observe.argument(guest, filename=guest.disks[0].source)
        assert opened["aio"] == "native" and "discard='unmap'" not in guest.dumpxml()
        assert observe.argument(guest, driver="virtio-blk-pci")["iothread"] == "iothread1"
        assert observe.weight(destination, guest.cgroup()) == {"default": 700}
        assert observe.iocost_is_on(destination)
        assert (observe.pages(destination), observe.pages(destination, kind="free")) == (80, 0)
        guest.virsh("resume")
        assert observe.is_same_run(guest, before)
    assert observe.host_state(source) == untouched
    assert set(observe.states(guest).values()) == {"enforced"}

    # The originals have travelled too, so a host with no policy puts them back.
    source.remove_policy("mover")
    guest.migrate(source, "--persistent", "--undefinesource")
    assert observe.drives(guest)["vda"]["iops"] == 0
    assert observe.is_same_run(guest, before)
    assert [observe.pages(host) for host in (source, destination)] == [0, 0]
    source.wait_until(lambda: guest.dumpxml(inactive=True) == definition, "the old definition")
