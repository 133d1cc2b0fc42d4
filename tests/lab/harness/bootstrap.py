"""Installs a lab host's Debian packages into a directory."""

import os
import re
from pathlib import Path

from tests.lab.harness import cache, process
from tests.lab.harness.errors import LabError

SUITES = {13: "trixie", 12: "bookworm"}

MIGRATION_PACKAGES = [
    *("open-iscsi", "python3-rtslib-fb", "thin-provisioning-tools"),
    *("openssh-client", "netcat-openbsd", "python3-libnbd"),
]
STORAGE_PACKAGES = ["mdadm", "cryptsetup-bin", "nfs-common", "nfs-kernel-server"]
# Lab hosts have no package archive, so they come with all that ours depends on.
DEPENDENCIES = [
    *("python3-pydantic", "python3-yaml", "python3-jsonschema", "python3-libvirt"),
    *("python3-rich", "python3-prometheus-client", "python3-pyroute2"),
]

PACKAGES = [
    *("linux-image-amd64", "tiny-initramfs", "kmod", "systemd-sysv", "udev", "dbus", "apparmor"),
    *("openssh-server", "iproute2", "procps", "lvm2", "e2fsprogs", "fio", "util-linux"),
    *("libvirt-daemon-system", "libvirt-clients", "systemd-container", "virtinst"),
    *("qemu-system-x86", "qemu-utils", "qemu-block-extra", "xfsprogs", "fdisk", "autopkgtest"),
    *("ovmf", "swtpm-tools"),
    *DEPENDENCIES,
    *MIGRATION_PACKAGES,
    *STORAGE_PACKAGES,
]

XEN_PACKAGES = [
    *("linux-image-amd64", "tiny-initramfs", "kmod", "systemd-sysv", "udev", "dbus"),
    *("openssh-server", "iproute2", "procps", "lvm2", "e2fsprogs", "fio", "util-linux"),
    *("xen-system-amd64", "xenstore-utils", "qemu-system-xen", "qemu-utils", "seabios"),
    *("ipxe-qemu", "openvswitch-switch", "python3-pyxs"),
    *("libvirt-daemon-system", "libvirt-daemon-driver-xen", "libvirt-clients"),
    *DEPENDENCIES,
    *MIGRATION_PACKAGES,
    *STORAGE_PACKAGES,
]
XEN_PACKAGES_OF_RELEASE = {13: [], 12: ["xen-tools"]}

# dpkg leaves these out of every package, to save time in the build and in udev.
EXCLUDED = [
    *(f"/usr/share/{name}/*" for name in ("doc", "man", "locale")),
    *(
        f"*/lib/modules/*/kernel/{name}/*"
        for name in (
            *("sound", "drivers/gpu", "drivers/media", "drivers/iio", "drivers/staging"),
            *("drivers/net/wireless", "drivers/net/ethernet", "drivers/infiniband"),
            *("drivers/usb", "drivers/hid", "drivers/input", "drivers/comedi", "drivers/hwmon"),
        )
    ),
]


def mirror() -> str:
    """Return the address of the Debian archive that this machine's apt uses."""
    targets = process.run(["apt-get", "indextargets", "--format", "$(LABEL)|$(REPO_URI)"])
    if found := re.search(r"^Debian\|(.+)$", targets, re.MULTILINE):
        return found[1]
    raise LabError("apt knows no Debian archive; run: apt-get update")


def tree(release: int, xen: bool = False) -> Path:
    """Return the root directory of a freshly installed host."""
    packages = XEN_PACKAGES + XEN_PACKAGES_OF_RELEASE[release] if xen else PACKAGES
    options = [
        "--variant=apt",
        "--architectures=amd64",
        f"--include={','.join(packages)}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in EXCLUDED),
        SUITES[release],
    ]

    def build(output: Path) -> None:
        if os.geteuid():
            raise LabError("building a host image needs root")
        process.progress(f"installing Debian {release} for the host image (once, 2 to 3 minutes)")
        # With namespaces of its own, an interrupted build leaves no mount and no process behind.
        isolated = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        # INITRD=No: the lab brings its own initramfs.
        command = ["env", "INITRD=No", "mmdebstrap", *options, output / "root", mirror()]
        process.run([*isolated, *command])

    return cache.cached(f"{'xen-' if xen else ''}tree-{release}", options, build) / "root"
