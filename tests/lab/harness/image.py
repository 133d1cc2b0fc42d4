"""The cached image from which hosts boot."""

import os
import shutil
from pathlib import Path

from tests.lab.harness import bootstrap, cache, kernel, process, workspace, xen_image
from tests.lab.harness.hardware import NUMBERS, Hardware
from tests.lab.harness.machine import Machine

OVERLAY = Path(__file__).parent / "overlay"
GUEST_KERNEL = "/var/lib/libvirt/boot/lab-kernel"
GUEST_INITRD = "/var/lib/libvirt/boot/lab-initrd"
INITIATOR_NAME = "etc/iscsi/initiatorname.iscsi"

ENABLED = [
    *("lab-network.service", "lab-initiator.service", "lab-ready.service"),
    *("lab-sink.socket", "lab-source.socket"),
]
MASKED = [
    *("timers.target", "getty.target", "e2scrub_reap.service", "systemd-pstore.service"),
    *("lvm2-monitor.service", "blk-availability.service", "mdadm-shutdown.service"),
    *("systemd-random-seed.service", "systemd-binfmt.service"),
    *("systemd-update-utmp.service", "systemd-update-utmp-runlevel.service"),
    *("systemd-user-sessions.service", "sshd-keygen.service", "ldconfig.service"),
    *(f"modprobe@{name}.service" for name in ("drm", "efi_pstore", "fuse")),
    "sys-kernel-debug.mount",
    *("sys-fs-fuse-connections.mount", "dev-mqueue.mount", "tmp.mount"),
]
REMOVED = [
    *("boot/*", "etc/hostname", "etc/resolv.conf", "etc/apt/sources.list", "etc/ssh/ssh_host_*"),
    *("var/lib/dbus/machine-id", INITIATOR_NAME),
    # It would start Python and load LIO at every boot. A test can enable it.
    *("etc/systemd/system/*.wants/rtslib-fb-*", "etc/rc?.d/S??rtslib-fb-*"),
    # These would slow every boot too. A test that needs NFS starts them.
    *(
        f"etc/{directory}{name}*"
        for directory in ("systemd/system/*.wants/", "rc?.d/S??")
        for name in ("nfs", "rpcbind", "fsidd", "run-qemu")
    ),
    *(f"usr/lib/systemd/system-generators/{name}*" for name in ("nfs", "rpc-pipefs")),
    # libvirt would start each emulator twice to probe it.
    "usr/bin/qemu-system-i386",
    *(f"usr/lib/systemd/system-generators/systemd-{name}-*" for name in ("ssh", "gpt")),
]


def image(release: int, xen: bool = False) -> Path:
    """A directory holding `kernel`, `initrd`, `root.img`, the ssh `key` and, if asked, `xen`."""
    tree = bootstrap.tree(release, xen)
    keys = cache.cached("key", [], _make_key)
    sources = [keys / "key.pub", Path(__file__), Path(kernel.__file__), *kernel.INSIDE.glob("*.*")]
    sources += [Path(xen_image.__file__)] if xen else []
    sources += [path for overlay in _overlays(xen) for path in overlay.rglob("*") if path.is_file()]

    def build(output: Path) -> None:
        kind = "Xen host" if xen else "host"
        process.progress(f"making the Debian {release} {kind} image (once, about a minute)")
        if xen:
            (output / "xen").write_bytes(xen_image.hypervisor(tree))
        (output / "kernel").write_bytes(kernel.uncompressed(tree))
        (output / "initrd").write_bytes(kernel.initramfs(tree, "host_init.c", kernel.HOST_MODULES))
        shutil.copytree(keys, output, dirs_exist_ok=True)
        root = output / "root"
        process.run(["cp", "--archive", "--link", tree, root])
        _customise(root, tree, output, xen)
        process.run(["mke2fs", "-q", "-t", "ext4", "-d", root, output / "root.img", "6G"])
        shutil.rmtree(root)
        if not xen:
            _warm_up(output)

    recipe = [tree.parent.name, *(path.read_bytes() for path in sorted(sources))]
    return cache.cached(f"{'xen-' if xen else ''}image-{release}", recipe, build)


def _make_key(output: Path) -> None:
    """Every host's key, as a client and as a server, since a cluster can mix images."""
    process.run(["ssh-keygen", "-t", "ed25519", "-N", "", "-C", "lab", "-f", output / "key"])


def _overlays(xen: bool) -> list[Path]:
    return [OVERLAY, xen_image.OVERLAY] if xen else [OVERLAY]


def _customise(root: Path, tree: Path, output: Path, xen: bool) -> None:
    def put(name: str, data: bytes, mode: int = 0o644) -> None:
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        # An existing file is a hard link into the cached tree.
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        path.chmod(mode)

    for overlay in _overlays(xen):
        for path in filter(Path.is_file, overlay.rglob("*")):
            mode = 0o755 if os.access(path, os.X_OK) else 0o644
            put(str(path.relative_to(overlay)), path.read_bytes(), mode)
    source = kernel.INSIDE / ("xen_probe.py" if xen else "probe.py")
    probe = b"#!/usr/bin/python3 -IS\n" + source.read_bytes()
    put("usr/local/bin/lab-probe", probe, 0o755)
    put("usr/local/bin/lab-journal", kernel.compiled("journal_tool.c", "-O2"), 0o755)
    put("root/.ssh/id_ed25519", (output / "key").read_bytes(), 0o600)
    put("root/.ssh/authorized_keys", (output / "key.pub").read_bytes())
    names = ",".join(f"host{number},192.0.2.{number}" for number in NUMBERS)
    put("etc/ssh/ssh_known_hosts", f"{names} {(output / 'key.pub').read_text()}".encode())
    # Left empty, it takes the value on the kernel's command line.
    put("etc/machine-id", b"")
    put("etc/fstab", b"")
    for pattern in REMOVED:
        for path in root.glob(pattern):
            path.unlink()
    if xen:
        for name, data in xen_image.files(tree).items():
            put(name, data)
        xen_image.arrange_services(root)
    else:
        put(GUEST_KERNEL, (output / "kernel").read_bytes())
        put(GUEST_INITRD, kernel.initramfs(root, "guest_agent.c", kernel.GUEST_MODULES))
        # It costs time at every boot, and only Debian 12's Xen has init scripts without units.
        (root / "usr/lib/systemd/system-generators/systemd-sysv-generator").unlink()
    # Debian 13 names a hundred desktop programs in profiles, which each boot would load.
    for path in root.glob("etc/apparmor.d/*"):
        if path.is_file() and "libvirt" not in path.name:
            path.unlink()
    units = root / "etc/systemd/system"
    for name in MASKED:
        (units / name).symlink_to("/dev/null")
    for name in [*ENABLED, "lab-volumes.service" if xen else "lab-kvm.service"]:
        (units / "multi-user.target.wants" / name).symlink_to(f"../{name}")
    # sshd starts the login shell for every command, and dash starts sooner than bash.
    passwd = (root / "etc/passwd").read_bytes()
    put("etc/passwd", passwd.replace(b"/root:/bin/bash", b"/root:/bin/sh"))


def _warm_up(output: Path) -> None:
    """Boot once, so that AppArmor's and libvirt's caches are part of the image."""
    with workspace.temporary() as directory:
        machine = Machine.create(directory / "host1", output, Hardware())
        try:
            machine.start()
            machine.connect()
            machine.run(["virsh", "domcapabilities", "--virttype", "kvm"])
            machine.run("journalctl --relinquish-var; rm -rf /var/log/journal/*")
            # systemd has stored the id from the command line, which each host has its own of.
            machine.run("umount /etc/machine-id || true; : >/etc/machine-id")
            machine.run(["rm", f"/{INITIATOR_NAME}"])
            machine.power_off()
        finally:
            machine.stop()
        process.run(["qemu-img", "commit", machine.directory / "root.qcow2"])
