"""What the image of a Xen host has that the image of a libvirt host has not."""

import gzip
from pathlib import Path

from tests.lab.harness import kernel

OVERLAY = Path(__file__).parent / "xen_overlay"
GUEST_KERNEL = "/boot/lab-kernel"
GUEST_INITRD = "/boot/lab-initrd"
# The firmware of an HVM guest cannot start an ELF file.
PACKED_GUEST_KERNEL = "/boot/lab-vmlinuz"

# A plain dom0 runs none of these. A test can start them.
DISABLED = ["libvirt*", "virtlo*", "openvswitch*", "uuidd*"]

# libvirt's Xen driver must recognise the CPU to start. The emulated one matches no model,
# and lacks only one feature of the oldest.
CPU_MODEL = "usr/share/libvirt/cpu_map/x86_486.xml"


def hypervisor(tree: Path) -> bytes:
    return gzip.decompress(next(tree.glob("boot/xen-*.gz")).read_bytes())


def files(tree: Path) -> dict[str, bytes]:
    return {
        GUEST_KERNEL: kernel.uncompressed(tree),
        PACKED_GUEST_KERNEL: next(tree.glob("boot/vmlinuz-*")).read_bytes(),
        GUEST_INITRD: kernel.initramfs(tree, "guest_agent.c", kernel.XEN_GUEST_MODULES),
        CPU_MODEL: (tree / CPU_MODEL).read_bytes().replace(b"<feature name='vme'/>", b""),
        "etc/xen/xl.conf": (tree / "etc/xen/xl.conf").read_bytes() + b'autoballoon="off"\n',
    }


def arrange_services(root: Path) -> None:
    for name in DISABLED:
        for pattern in (f"etc/systemd/system/*.wants/{name}", f"etc/rc?.d/S??{name}"):
            for link in root.glob(pattern):
                link.unlink()
    for directory in ("etc/xen/auto", "var/lib/xen/save", "srv/xen"):
        (root / directory).mkdir(parents=True, exist_ok=True)
