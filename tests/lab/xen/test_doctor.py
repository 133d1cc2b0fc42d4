"""doctor finds what is really wrong on a Xen host, and leaves libvirtd stopped."""

from contextlib import ExitStack

from tests.lab.harness.doctor import AS_NOBODY, FILES, DoctorRun
from tests.lab.harness.faults import service_stopped
from tests.lab.harness.observe import configure
from tests.lab.harness.xen_config import XenDisk

HOOK = "/etc/xen/scripts/vif-post.d/vm-iopolicy.hook"
RULE = "/etc/udev/rules.d/99-lab.rules"
IMAGES = "/var/tmp/lab-doctor"
ODD = f"""name = 'odd'
type = 'hvm'
xen_platform_pci = 0
memory = 65536
vcpus = 16
disk = ['{IMAGES}/a.qcow2,qcow2,hda,w']
vif = ['bridge=br9']
"""


def test_doctor(xen, figures):
    with xen.unthrottled(), ExitStack() as undo:
        good = xen.guest("good", nics=1).start()
        healthy = DoctorRun(xen, figures, "healthy")

        undo.callback(xen.run, ["rm", "-r", IMAGES])
        xen.run(f"mkdir -p {IMAGES}; truncate --size=8M {IMAGES}/b.img")
        xen.run(["qemu-img", "create", "-f", "qcow2", f"{IMAGES}/a.qcow2", "8M"])
        xen.write("/etc/xen/odd.cfg", ODD)
        looped = xen.guest("looped", disks=[XenDisk("xvda2", f"{IMAGES}/b.img")]).start()
        xen.guest("strict")
        configure(xen, strict="strict: true\nio: {class: idle}")
        undo.callback(xen.run, f"rm {RULE}; udevadm control --reload")
        xen.write(RULE, 'ACTION=="change", KERNEL=="vdb", ATTR{queue/scheduler}="none"\n')
        # A connection to this socket would start libvirtd.
        undo.callback(xen.run, "systemctl stop 'libvirtd*.socket'")
        xen.run(["systemctl", "start", "libvirtd.socket"])
        with service_stopped(xen), ExitStack() as mend:
            mend.callback(xen.run, ["chmod", "755", HOOK])
            xen.run(["chmod", "644", HOOK])
            before = xen.run(FILES).stdout
            sick = DoctorRun(xen, figures, "provoked")
            figures("text", "\n" + xen.run(["vm-iopolicy", "doctor"], check=False).stdout)
            after = xen.run(FILES).stdout
        configure(xen, looped="disks: {'*': {cache: none}}")
        xen.run(["vm-iopolicy", "apply", "looped"])
        remedied = DoctorRun(xen, figures, "after the remedy", "looped")
        nobody = DoctorRun(xen, figures, "not root", prefix=AS_NOBODY)
        figures("Xen's mitigations", xen.run("xl dmesg | grep -A12 Speculative || true").stdout)
        units = xen.run(["systemctl", "is-active", "libvirtd", "xendomains"], check=False).stdout
        errors = [guest.progress().errors for guest in (good, looped)]
    xen.reset()

    assert (healthy.status, healthy.alarms(), healthy.unchecked) == (0, set(), {})
    assert (sick.status, sick.of("error"), sick.unchecked) == (3, {"service", "xen-scripts"}, {})
    assert before == after
    sick.cases.pop("mitigations", None)
    # The service may or may not have reached this guest before it was stopped.
    assert set(sick.cases.pop("not-enforced", {})) <= {"strict"}
    assert {name: set(cases) - {None} for name, cases in sick.cases.items()} == {
        "service": set(),
        "xen-scripts": set(),
        "xen-unscripted": {"strict"},
        "udev-rule": {"strict"},
        "qcow2": {"odd"},
        "image-file": {"looped"},
        "small-extents": {"good", "strict"},
        "cache-writeback": {"looped", "odd"},
        "emulated-disk": {"odd"},
        "bridge-missing": {"odd"},
        "memory-overcommit": set(),
        "cpu-overcommit": {"odd"},
    }
    assert (remedied.status, remedied.alarms()) == (0, {"image-file"})
    assert (nobody.status, nobody.results["xen-scripts"]) == (1, "passed")
    assert units.split() == ["inactive", "active"]
    assert errors == [0, 0]
