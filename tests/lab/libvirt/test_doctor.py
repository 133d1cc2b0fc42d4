"""doctor finds what is really wrong on a libvirt host, and nothing on a healthy one."""

from contextlib import ExitStack

from tests.lab.harness.doctor import AS_NOBODY, FILES, DoctorRun
from tests.lab.harness.domain import Disk
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import configure

HOOK = "/etc/libvirt/hooks/qemu.d/vm-iopolicy"
RULE = "/etc/udev/rules.d/99-lab.rules"
IMAGES = "/var/tmp/lab-doctor"
STORAGE = f"""
mkdir -p {IMAGES}
qemu-img create -q -f qcow2 {IMAGES}/a.qcow2 8M
truncate --size=8M {IMAGES}/b.img {IMAGES}/c.img
lvcreate -qq --yes --type=thin-pool --size=64m --chunksize=64k --poolmetadataspare=n \
    --name=disk-pool lab
lvcreate -qq --yes --virtualsize=32m --thinpool=disk-pool --name=disk-thin lab
"""
ODD = f"""<domain type='kvm'><name>odd</name><memory unit='GiB'>64</memory><vcpu>16</vcpu>
<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>
<os><type arch='x86_64' machine='pc'>hvm</type></os><devices>
  <disk type='file'><driver name='qemu' type='qcow2' cache='unsafe'/>
    <source file='{IMAGES}/a.qcow2'/><target dev='hda' bus='ide'/></disk>
  <disk type='file'><driver name='qemu' type='raw' cache='none'/>
    <source file='{IMAGES}/b.img'/><target dev='sda' bus='sata'/></disk>
  <disk type='vhostuser'><driver name='qemu' type='raw'/>
    <source type='unix' path='{IMAGES}/spdk.sock'/><target dev='vda' bus='virtio'/></disk>
  <interface type='bridge'><source bridge='br9'/></interface>
</devices></domain>"""


def test_advice(host, figures):
    with host.unthrottled(), ExitStack() as undo:
        good = host.guest("good", nics=1)
        tuning = "iothreads: {count: 1}\ndisks: {vda: {cache: none, read_ahead: 0}}"
        configure(host, good=tuning)
        host.run(["vm-iopolicy", "apply"])
        good.start()
        healthy = DoctorRun(host, figures, "healthy")

        undo.callback(host.run, ["rm", "-r", IMAGES])
        host.run(STORAGE)
        host.run(["virsh", "define", "/dev/stdin"], stdin=ODD)
        thin = Disk("sda", "/dev/lab/disk-thin", "cache='writeback'")
        host.guest("thin", disks=[thin, Disk("vdb", f"{IMAGES}/c.img")])
        host.guest("huge", disks=[Disk("vda", "/dev/lab/typo")], memory=1024)
        configure(host, huge="hugepages: 1G")
        undo.callback(host.run, f"rm {RULE}; udevadm control --reload")
        setting = 'ATTR{queue/read_ahead_kb}="4096"'
        host.write(RULE, f'ACTION=="add|change", ENV{{DM_VG_NAME}}=="lab", {setting}\n')
        with service_stopped(host):
            ahead = ["blockdev", "--getra", good.disks[0].source]
            host.run(f"udevadm control --reload; udevadm trigger --settle {ahead[-1]}")
            sectors = host.run(ahead).stdout.strip()
            before = host.run(FILES).stdout
            sick = DoctorRun(host, figures, "provoked")
            figures("text", "\n" + host.run(["vm-iopolicy", "doctor"], check=False).stdout)
            after = host.run(FILES).stdout
        host.run(["lvchange", "--zero", "n", "lab/disk-pool"])
        pool = host.run(["dmsetup", "table", "--target", "thin-pool"]).stdout
        configure(host, thin="iothreads: {count: 1}\ndisks: {'*': {cache: none}}")
        host.run(["vm-iopolicy", "apply", "thin"])
        remedied = DoctorRun(host, figures, "after the remedies", "thin")
        nobody = DoctorRun(host, figures, "not root", prefix=AS_NOBODY)
        progress = good.progress()
        host.reset()

    assert (healthy.status, healthy.alarms(), healthy.unchecked) == (0, set(), {})
    assert (sick.status, sick.of("error"), sick.unchecked) == (3, {"service"}, {})
    assert before == after
    assert sectors == "8192"
    # The service may or may not have reached huge before it was stopped.
    assert set(sick.cases.pop("not-enforced")) - {"huge"} == {"good"}
    assert {name: set(cases) - {None} for name, cases in sick.cases.items()} == {
        "service": set(),
        "udev-rule": {"good"},
        "disk-missing": {"huge"},
        "qcow2": {"odd"},
        "image-file": {"odd", "thin"},
        "read-ahead": {"thin"},
        "small-extents": {"good", "thin"},
        "thin-chunk": {"thin"},
        "thin-zeroing": {"thin"},
        "cache-unsafe": {"odd"},
        "cache-writeback": {"thin"},
        "vhost-user": {"odd"},
        "emulated-disk": {"odd"},
        "virtio-scsi": {"thin"},
        "no-iothread": {"huge", "thin"},
        "few-vcpus": {"thin"},
        "bridge-missing": {"odd"},
        "memory-overcommit": set(),
        "cpu-overcommit": {"odd"},
        "hugepages-1g": {"huge"},
    }
    assert sick.arguments == "hugepagesz=1G hugepages=1"
    assert "skip_block_zeroing" in pool
    assert remedied.status == 0
    assert remedied.alarms() == {"image-file", "thin-chunk", "virtio-scsi", "few-vcpus"}
    assert (nobody.status, nobody.results["service"]) == (1, "passed")
    assert "qcow2" in nobody.unchecked
    assert progress.errors == 0


def test_installation(host, figures):
    """The guest cannot start either way, and libvirt's message tells whether the hook has run."""
    probe = host.guest("probe", disks=[Disk("vda", "/dev/lab/typo")])
    configure(host, probe="io: {wieght: 1}")
    visits, errors = {}, {}

    def visit(label):
        visits[label] = DoctorRun(host, figures, label)
        errors[label] = probe.virsh("start", check=False).stderr
        figures(f"{label}: virsh start", errors[label])

    restore = f"[ ! -e /opt/hook ] || mv /opt/hook {HOOK}; chmod 755 {HOOK}"
    with ExitStack() as undo:
        undo.callback(host.run, f"{restore}; systemctl reload libvirtd")
        host.run(f"chmod 644 {HOOK}; systemctl restart libvirtd; virsh list")
        visit("not executable")
        host.run(["chmod", "755", HOOK])
        visit("not loaded")
        host.run(["systemctl", "reload", "libvirtd"])
        visit("reloaded")
        host.run(f"mv {HOOK} /opt/hook; ln -s /opt/hook {HOOK}; systemctl reload libvirtd")
        visit("linked")
    with service_stopped(host), ExitStack() as undo:
        units = "libvirtd.socket libvirtd-ro.socket libvirtd-admin.socket libvirtd.service"
        undo.callback(host.run, f"systemctl reset-failed {units}; systemctl start {units}")
        host.run(f"systemctl stop {units}")
        down = DoctorRun(host, figures, "libvirt down")
    host.reset()

    assert {label: (each.status, each.of("error")) for label, each in visits.items()} == {
        "not executable": (3, {"hook-installed"}),
        "not loaded": (3, {"hook-loaded"}),
        "reloaded": (0, set()),
        "linked": (3, {"apparmor"}),
    }
    assert [label for label, error in errors.items() if "wieght" in error] == ["reloaded"]
    assert "Permission denied" in errors["linked"]
    assert visits["reloaded"].results["apparmor"] == "passed"
    assert "policy-files" in visits["reloaded"].cases
    assert (down.status, down.of("error")) == (3, {"hypervisor", "service"})
    assert down.results["cgroup-v2"] == "passed"
    assert {"hook-loaded", "qcow2", "memory-overcommit"} <= set(down.unchecked)
