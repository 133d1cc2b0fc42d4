"""Guests that are shut off, sparse disks, and the files that a guest has beside its disks."""

import pytest

from tests.lab.harness import bootstrap, guest_storage
from tests.lab.harness.domain import Disk
from tests.lab.harness.guest_storage import IMAGES, THIN_POOL
from tests.lab.harness.image import GUEST_KERNEL
from tests.lab.harness.migration import WritingGuest
from tests.lab.harness.observe import cli
from tests.lab.migration.crashes import finish, freeze_at

KINDS = ["two-tier", "qcow2", "raw", "overlay", "pool", "lv", "thin"]
SEED, VARIABLES = f"{IMAGES}/seed.iso", "/var/lib/libvirt/qemu/nvram/mover.fd"
CD = f"""
    <disk type='file' device='cdrom'>
      <driver name='qemu' type='raw'/><source file='{SEED}'/><target dev='hdc' bus='ide'/>
    </disk>"""
TPM = "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm>"
FIRMWARE = f"""
    <loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE_4M.fd</loader>
    <nvram template='/usr/share/OVMF/OVMF_VARS_4M.fd'>{VARIABLES}</nvram>"""


def checksums(host, *paths):
    return host.run(f"cksum {' '.join(paths)}").stdout


def test_a_guest_that_is_shut_off_moves_with_every_kind_of_disk(cluster):
    writer = WritingGuest(cluster, kinds=KINDS, size=8).start()
    writer.check()
    writer.guest.destroy()
    before = [writer.audit(target) for target in writer.paths]
    for _ in ("there", "back"):
        assert writer.migrate()["state"] == "off"
        assert [writer.audit(target) for target in writer.paths] == before
        writer.check_tidy()
    writer.start().check()


@pytest.mark.parametrize("kind", ["raw", "lv"])
def test_a_guest_that_is_shut_off_stays_if_its_disk_is_written_to(cluster, kind):
    writer = WritingGuest(cluster, kinds=[kind], size=8)
    cgroup = freeze_at(writer, "activate")
    writer.host.stamp(writer.paths["vda"])
    result = finish(writer, cgroup)
    assert result["outcome"] == "stayed" and "has written to" in result["message"]
    writer.check_tidy()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "off"])
def test_sparse_stays_sparse_and_thin_stays_thin(cluster, figures, is_running):
    source, destination = cluster
    for host in cluster:
        host.run(guest_storage.MAKE_THIN_POOL + f"mkdir -p {IMAGES}")
    raw, qcow2, thin = f"{IMAGES}/mover-raw", f"{IMAGES}/mover-qcow2", "/dev/lab/mover-thin"
    source.run(f"""
        truncate --size=512M {raw}
        lvcreate --yes --virtualsize=512m --name=mover-thin {THIN_POOL}
        for path in {raw} {thin}; do
            dd if=/dev/urandom of=$path bs=1M count=8 seek=300 conv=notrunc,fsync
        done
        qemu-img convert -f raw -O qcow2 {raw} {qcow2}
    """)
    before = checksums(source, raw, thin)
    others = [Disk("vdx", raw), Disk("vdy", qcow2, format="qcow2"), Disk("vdz", thin)]
    writer = WritingGuest(cluster, kinds=["raw"], size=8, others=others)
    if is_running:
        writer.start()
    figures("bytes sent", sent := writer.migrate()["sent_bytes"])
    assert checksums(destination, raw, thin) == before
    destination.run(["qemu-img", "compare", "--force-share", raw, qcow2])
    used = destination.run(["du", "--block-size=1M", raw, qcow2]).stdout.split()[::2]
    percent = destination.run(["lvs", "--noheadings", "--options=data_percent", thin]).stdout
    assert max(*map(int, used), float(percent) * 5.12) <= 10 and sent < 64 << 20


def test_a_base_that_the_destination_has_is_compared_and_not_sent(cluster):
    source, destination = cluster
    writer = WritingGuest(cluster, kinds=["overlay"], size=64).start()
    base = f"{IMAGES}/base-mover-vda"
    source.run(["scp", "-O", base, f"host2:{base}"])
    destination.run(f"printf other | dd of={base} bs=1M seek=40 conv=notrunc,fsync")
    assert "differs" in cli(source, "migrate", "mover", "host2", expect=1).stderr
    source.run(["scp", "-O", base, f"host2:{base}"])
    # The guest's scattered writes soon fill its overlay, so its size says what must be sent.
    sent = writer.migrate()["sent_bytes"]
    overlay = int(destination.run(["stat", "--format=%s", writer.paths["vda"]]).stdout)
    assert sent < overlay + (32 << 20)
    writer.check()


def test_uefi_variables_a_tpm_and_a_seed_image_move(cluster, release):
    home = cluster[0]
    # The firmware cannot boot the unpacked kernel that other guests use.
    kernel = next(bootstrap.tree(release).glob("boot/vmlinuz-*"))
    for host in cluster:
        host.copy(kernel, f"{GUEST_KERNEL}.efi")
    writer = WritingGuest(cluster, kinds=["qcow2"], memory=384, devices=CD + TPM, define=False)
    guest = writer.guest
    guest.xml = guest.xml.replace("</kernel>", f".efi</kernel>{FIRMWARE}")
    home.run(f"head --bytes=374784 /dev/urandom >{SEED}")
    guest.define()
    writer.start()
    before = checksums(home, SEED, VARIABLES)

    writer.migrate()
    writer.check()
    writer.check_tidy()
    assert checksums(writer.host, SEED, VARIABLES) == before

    guest.destroy()
    state = (SEED, VARIABLES, f"/var/lib/libvirt/swtpm/{guest.uuid}/tpm2/*")
    before = checksums(writer.host, *state)
    writer.migrate()
    writer.check_tidy()
    assert checksums(home, *state) == before
    writer.start().check()


def test_disks_go_to_mapped_places_and_the_old_copies_are_wiped(cluster):
    source, destination = cluster
    writer = WritingGuest(cluster, kinds=["overlay", "lv"], size=8).start()
    destination.run(guest_storage.MAKE_THIN_POOL + f"mkdir -p {IMAGES}/new")
    _, sectors, _, _, start = source.run("dmsetup table lab-mover--vdb").stdout.split()
    maps = (f"--map={IMAGES}={IMAGES}/new", f"--map=lab={THIN_POOL}")
    writer.migrate(*maps, "--wipe-source")
    overlay = f"{IMAGES}/new/mover-vda.qcow2"
    writer.disks["vda"] = Disk("vda", overlay, format="qcow2")
    writer.check()
    writer.check_tidy()
    assert overlay in writer.guest.virsh("dumpxml", "--inactive").stdout
    pool = destination.run("lvs --noheadings --options=pool_lv lab/mover-vdb").stdout
    assert pool.split() == ["files-thin"]
    old = f"dd if=/dev/vdb iflag=direct skip={start} count={sectors} status=none"
    assert source.run(f"{old} | tr -d '\\0' | wc --bytes").stdout.strip() == "0"
    writer.guest.destroy()
    writer.start().check()
