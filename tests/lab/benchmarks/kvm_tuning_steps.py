"""The published KVM tuning, one setting at a time, on the libvirt of the machine that runs this.

It needs root and the installed package. It makes two scratch LVs and one transient guest, with a
random name, and removes them. Its policies are rendered from a folder of its own.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

NAME = f"vm-iopolicy-bench-{os.urandom(4).hex()}"
CONSOLE = f"/var/lib/libvirt/qemu/{NAME}.sock"
DIRECT = 'disks: {"*": {cache: none}}'
# Each has the settings of those before it. The flag says whether the disk is the LV.
STEPS = (
    ("qcow2 file, defaults", False, "{}"),
    ("raw LV", True, "{}"),
    ("cache: none", True, DIRECT),
    ("an iothread", True, f"{DIRECT}\niothreads: {{count: 1}}"),
    ("the windows profile", True, "profile: windows"),
    ("read-ahead off", True, "profile: windows"),
    ("2M hugepages", True, "profile: windows\nhugepages: 2M"),
)
WORKLOADS = {"randread": 32, "randwrite": 32, "read": 4, "write": 4}
XML = """<domain type='kvm'><name>{name}</name><memory unit='MiB'>256</memory>
  <os><type machine='pc'>hvm</type><kernel>{kernel}</kernel><initrd>{initrd}</initrd>
    <cmdline>{arguments}</cmdline></os>
  <features><acpi/></features><seclabel type='none'/>
  <devices>
    <controller type='usb' model='none'/><memballoon model='none'/>
    <serial type='unix'><source mode='bind' path='{console}'/></serial>
    <disk type='{kind}'><driver name='qemu' type='{format}'/><source {key}={path}/>
      <target dev='vda' bus='virtio'/><serial>vda</serial></disk>
  </devices>
</domain>"""


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def ask(request):
    """Return the guest's uptime in seconds, and the number of requests that it has completed."""
    tag = os.urandom(3).hex()
    with socket.socket(socket.AF_UNIX) as console:
        console.settimeout(180)
        console.connect(CONSOLE)
        console.sendall(f"\n{tag} {request}\n".encode())
        for words in map(str.split, console.makefile(errors="replace")):
            if words[:1] == ["ready"]:
                console.sendall(f"\n{tag} {request}\n".encode())
            elif words[:1] == [tag] and words[1].isdigit():
                return int(words[2]) / 1000, int(words[3].split(":")[1]) if words[3:] else 0
    raise SystemExit("the guest has ended")


def measure(seconds):
    for workload, depth in WORKLOADS.items():
        _, begun = ask(f"work vda {workload} {depth} 1")
        while (first := ask("status"))[1] <= begun + depth:
            time.sleep(1)
        time.sleep(seconds)
        last = ask("status")
        yield (last[1] - first[1]) / (last[0] - first[0])


def make_disks(options, folder, undo):
    """Write both disks once, since a read of a block that was never written costs nothing."""

    def volume(name, size):
        run("lvcreate", "--yes", f"--size={size}m", f"--name={NAME}-{name}", options.group)
        undo.callback(run, "lvremove", "--yes", f"{options.group}/{NAME}-{name}")
        return f"/dev/{options.group}/{NAME}-{name}"

    raw, files, mount = volume("raw", options.size), volume("files", 2 * options.size), folder / "m"
    run("dd", "if=/dev/urandom", f"of={raw}", "bs=1M", f"count={options.size}", "status=none")
    run("mkfs.ext4", "-qF", "-E", "lazy_itable_init=0,lazy_journal_init=0", files)
    mount.mkdir()
    run("mount", files, mount)
    undo.callback(run, "umount", mount)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", "-t", "none", raw, mount / "disk")
    return raw, str(mount / "disk")


@contextlib.contextmanager
def guest(options, folder, path, policy):
    (folder / "domains.d" / f"{NAME}.yaml").write_text(policy)
    forms = ("block", "raw", "dev") if path.startswith("/dev/") else ("file", "qcow2", "file")
    texts = {key: escape(vars(options)[key]) for key in ("kernel", "initrd", "arguments")}
    texts |= dict(zip(("kind", "format", "key"), forms, strict=True))
    xml = XML.format(name=NAME, console=CONSOLE, path=quoteattr(path), **texts)
    own = ("--config-dir", folder, "--state-dir", folder / "state")
    xml = run("vm-iopolicy", *own, "render", "-", input=xml)
    # Without our metadata, the service has no settings of its own to take back.
    head, _, rest = xml.partition("<metadata>")
    virsh = ("virsh", "--connect=qemu:///system")
    run(*virsh, "create", "/dev/stdin", input=head + rest.partition("</metadata>")[2])
    try:
        yield
    finally:
        run(*virsh, "destroy", NAME)


def reserve_pages(undo, count=128):
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")
    pool.write_text(str(int(pool.read_text()) + count))
    undo.callback(lambda: pool.write_text(str(max(0, int(pool.read_text()) - count))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("group", "kernel", "initrd", "arguments"):
        parser.add_argument(name)
    parser.add_argument("--size", type=int, default=4096, help="of the guest's disk, in MiB")
    parser.add_argument("--seconds", type=int, default=20)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as undo:
        folder = Path(tempfile.mkdtemp(prefix=NAME, dir="/var/lib/libvirt/images"))
        # Not past a mount that could not be undone.
        undo.callback(run, "rm", "--recursive", "--one-file-system", folder)
        folder.chmod(0o755)
        (folder / "domains.d").mkdir()
        raw, image = make_disks(options, folder, undo)
        print("requests a second, and against the first step:", *WORKLOADS)
        first = None
        for title, is_raw, policy in STEPS:
            if title.startswith("read-ahead"):
                run("blockdev", "--setra", "0", raw)
            if "hugepages" in policy:
                reserve_pages(undo)
            with guest(options, folder, raw if is_raw else image, policy):
                found = list(measure(options.seconds))
            first = first or found
            cells = (
                f"{now:.0f} ({now / then:.2f})" for now, then in zip(found, first, strict=True)
            )
            print(f"{title}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
