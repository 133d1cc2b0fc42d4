"""Software that few tests need. It is not in the host image, and is built when first asked for."""

import os
import shutil
from pathlib import Path

from tests.lab.harness import bootstrap, cache, process
from tests.lab.harness.machine import Machine

# It runs in a copy of a host's tree, and leaves its result in /result.
PREPARE = """
export DEBIAN_FRONTEND=noninteractive INITRD=No
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
apt-get update
mkdir /result
"""
COMPILE_ZFS = """
kernel=$(ls /lib/modules)
mkdir -p /etc/dkms/framework.conf.d
echo "parallel_jobs=$JOBS" >/etc/dkms/framework.conf.d/lab.conf
apt-get install --yes --no-install-recommends "linux-headers-$kernel" zfs-dkms
cp --parents /usr/lib/modules/$kernel/updates/dkms/* /result
"""
# Packages are only unpacked, so that they start no service and cost the emulated CPU little.
UNPACK = """
apt-get install --yes --no-install-recommends --download-only {packages}
for package in /var/cache/apt/archives/*.deb; do dpkg-deb --extract $package /result; done
cd /result
rm -rf usr/share
find usr/bin usr/sbin ! -type d | grep -Ev '/({programs})$' | xargs rm -f
"""


def install_zfs(host: Machine) -> None:
    """The first call compiles the modules, which takes 13 minutes on one core."""
    tools = UNPACK.format(packages="zfsutils-linux", programs="zfs|zpool|mount.zfs")
    _install(host, {"zfs-modules": COMPILE_ZFS, "zfs-tools": tools})
    # modprobe would need depmod, which reads every module of the kernel. ZFS's direct I/O fails
    # a write whose buffer changes in flight, and a guest's workload has one buffer for everything.
    host.run("""
        udevadm control --reload
        cd /usr/lib/modules/*/updates/dkms
        test -d /sys/module/spl || insmod spl.ko*
        test -d /sys/module/zfs || insmod zfs.ko* zfs_dio_enabled=0
    """)


def install_ceph(host: Machine) -> None:
    programs = "ceph|ceph-mon|ceph-osd|monmaptool|rbd"
    _install(host, {"ceph": UNPACK.format(packages="ceph-mon ceph-osd", programs=programs)})


def _install(host: Machine, scripts: dict[str, str]) -> None:
    release = int(host.run(["cut", "-d.", "-f1", "/etc/debian_version"]).stdout)
    for name, script in scripts.items():
        if host.run(["test", "-e", f"/var/lib/lab-{name}"], check=False).returncode:
            files = _made_in_tree(name, release, script)
            archive = process.output(["tar", "--create", "--directory", files, "."])
            unpack = "tar --extract --keep-directory-symlink --no-overwrite-dir --directory /"
            host.run(f"{unpack}; touch /var/lib/lab-{name}", stdin=archive, timeout=900)


def _made_in_tree(name: str, release: int, script: str) -> Path:
    """Return the files that a script leaves in /result, in a copy of the host's tree."""
    tree = bootstrap.tree(release)

    def build(output: Path) -> None:
        process.progress(f"building {name} for Debian {release} (once)")
        root = output / "root"
        process.run(["cp", "--archive", tree, root])
        source = f"deb {bootstrap.mirror()} {bootstrap.SUITES[release]} main contrib\n"
        (root / "etc/apt/sources.list").write_text(source)
        jobs = f"JOBS={len(os.sched_getaffinity(0))}"
        isolated = ["unshare", "--mount", "--pid", "--kill-child", f"--root={root}", "--mount-proc"]
        process.run(["env", jobs, *isolated, "sh", "-ec", PREPARE + script])
        (root / "result").rename(output / "files")
        shutil.rmtree(root)

    return cache.cached(f"{name}-{release}", [tree.parent.name, script], build) / "files"
