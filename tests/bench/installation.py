"""An installation in a temporary folder: compiled code, 1,000 policy files and one disk.

The disk is an imitation under kernel_files.ROOT, with iocost already set as the policy requires.
So a strict `prepare` goes through every step, the ledger included, and changes nothing on this
machine.
"""

import os
import shutil
import subprocess
from pathlib import Path

PYTHON = "/usr/bin/python3"
CHECKOUT = Path(__file__).parents[2]
FILES = 1000
MANAGED = "guest-0500"
MODEL = dict.fromkeys(("rbps", "rseqiops", "rrandiops", "wbps", "wseqiops", "wrandiops"), 900000)
QOS = "enable=1 ctrl=user rpct=90.00 rlat=25000 wpct=90.00 wlat=25000 min=90.00 max=100.00"

POLICY = """\
version: 1
profile: {profile}
group: tenant-{tenant}
strict: true
io:
  weight: {weight}
disks:
  vdb:
    limit: {{iops: {iops}, write_bandwidth: 200MB/s}}
    burst: {{iops: 20000, for: 30s}}
network:
  "*": {{egress: 100Mbit/s, ingress: 1Gbit/s}}
"""
DISK = """\
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw' cache='none'/>
      <source file='{image}'/>
      <target dev='{name}' bus='virtio'/>
    </disk>
"""
DOMAIN = """\
<domain type='kvm'>
  <name>{name}</name>
  <uuid>5b1f0c1e-8a57-4c39-9d0e-3f6a2c7b9e41</uuid>
  <memory unit='GiB'>4</memory>
  <vcpu>2</vcpu>
  <os><type arch='x86_64' machine='q35'>hvm</type></os>
  <devices>
{disks}{ports}    <interface type='bridge'>
      <mac address='52:54:00:12:34:56'/>
      <source bridge='br0'/>
      <model type='virtio'/>
    </interface>
  </devices>
</domain>
"""
PORT = """\
    <controller type='pci' index='{index}' model='pcie-root-port'>
      <model name='pcie-root-port'/>
      <target chassis='{index}' port='{index}'/>
      <address type='pci' domain='0x0000' bus='0x00' slot='{index}' function='0x0'/>
    </controller>
"""


class Installation:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.image = self._write("disk.img", "")
        imitate_disk(self.folder / "root", self.image)
        self._write_policy()
        config, state = str(self.folder / "etc"), str(self.folder / "state")
        folders = ["--config-dir", config, "--state-dir", state]
        self.program = [PYTHON, "-IXutf8", self._install(), *folders]

    def domain(self, name):
        """Return a file that holds the definition as the service would have left it."""
        disks = "".join(DISK.format(image=self.image, name=each) for each in ("vda", "vdb"))
        ports = "".join(PORT.format(index=index) for index in range(1, 15))
        plain = self._write(f"{name}.xml", DOMAIN.format(name=name, disks=disks, ports=ports))
        if name != MANAGED:
            return plain
        done = subprocess.run([*self.program, "render", plain], stdout=subprocess.PIPE, check=True)
        return self._write(f"{name}.xml", done.stdout.decode())

    def _install(self):
        library = self.folder / "lib"
        leftovers = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / "lib/vm_iopolicy", library / "vm_iopolicy", ignore=leftovers)
        subprocess.run([PYTHON, "-m", "compileall", "-q", library], check=True)
        redirection = (
            f"import sys\nsys.path.append({str(library)!r})\n"
            f"from vm_iopolicy.host import kernel_files\n"
            f"kernel_files.ROOT = {str(self.folder / 'root')!r}\n"
        )
        return self._write("vm-iopolicy", redirection + (CHECKOUT / "bin/vm-iopolicy").read_text())

    def _write_policy(self):
        for tenant in range(20):
            self._write(f"etc/groups.d/tenant-{tenant}.yaml", "io: {weight: 200}\n")
        for n in range(FILES):
            profile = "general" if n % 2 else "database"
            text = POLICY.format(profile=profile, tenant=n % 20, weight=100 + n, iops=5000 + n)
            self._write(f"etc/domains.d/guest-{n:04}.yaml", text)
        self._write("etc/host.yaml", f"disks:\n  {self.image}:\n    model: {MODEL}\n")

    def _write(self, name, text):
        return _write(self.folder / name, text)


def imitate_disk(root, image):
    """Write the kernel's files for a disk that holds the image, and has iocost on."""
    device = os.stat(image).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    attributes = {"dev": number, "diskseq": "1", "wwid": "bench", "mq/0/cpu_list": "0"}
    for name, value in {**attributes, "queue/scheduler": "[none]"}.items():
        _write(root / f"sys/class/block/sda/{name}", value)
    link = root / f"sys/dev/block/{number}"
    link.parent.mkdir(parents=True)
    link.symlink_to("../../class/block/sda")
    model = " ".join(f"{key}={value}" for key, value in MODEL.items())
    _write(root / "sys/fs/cgroup/io.cost.model", f"{number} ctrl=user model=linear {model}")
    _write(root / "sys/fs/cgroup/io.cost.qos", f"{number} {QOS}")
    _write(root / "proc/sys/kernel/random/boot_id", "bench")
    mounts = (f"{n} 1 0:{n} / /mnt/{n} rw - tmpfs tmpfs rw\n" for n in range(30, 70))
    _write(root / "proc/self/mountinfo", "".join(mounts))


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)
