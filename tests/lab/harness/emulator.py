"""The command line of a host's emulator, which runs in the host's directory."""

from pathlib import Path

from tests.lab.harness import bootstrap
from tests.lab.harness.hardware import Hardware

PROJECT = Path(__file__).resolve().parents[3]
# The emulated cost of a packet hardly depends on its size.
LINK_MTU = 32000
CPU, AES = "qemu64,+svm,+npt,+pdpe1gb,+rdrand", ",+aes,+pclmulqdq,+ssse3,+sse4.1,+sse4.2,+popcnt"

Options = list[tuple[str, object]]


def command(hardware: Hardware, xen: bool) -> list[str]:
    cpus = hardware.cpus + hardware.pvh
    options = [
        ("-accel", "tcg,tb-size=1024"),
        ("-cpu", CPU + AES * hardware.aes),
        ("-smp", f"{cpus},sockets={cpus}"),
        ("-m", hardware.memory),
        ("-uuid", hardware.uuid),
        ("-display", "none"),
        ("-serial", "file:console.log"),
        ("-qmp", "unix:qmp,server=on,wait=off"),
        *_boot(hardware, xen),
        *_disks(hardware),
        *_network(hardware),
        *_numa(hardware),
    ]
    words = [str(word) for option in options for word in option]
    program = _debian_13_qemu() if hardware.pvh or hardware.aes else ["qemu-system-x86_64"]
    return [*program, "-nodefaults", "-no-reboot", *words]


def disk_server(name: str) -> list[str]:
    """The command that serves a modelled disk, and ends when the emulator disconnects."""
    return [
        # nbdkit stops when its parent ends, and a kept host outlives the process that booted it.
        *("sh", "-c", '"$@"; exit', "sh"),
        *("env", f"PYTHONPATH={PROJECT}", "PYTHONDONTWRITEBYTECODE=1", "PATH=/usr/bin"),
        *("nbdkit", "--foreground", "--filter=exitlast", "--unix", f"{name}.nbd"),
        *("--pidfile", f"{name}.pid", "python", f"{PROJECT}/tests/devices/nbdkit_plugin.py"),
        f"model={name}",
    ]


def link_name(peer: int) -> str:
    return f"link{peer}"


def _debian_13_qemu() -> list[str]:
    """Under QEMU 7.2, a PVH guest triple-faults at once, and AES-GCM is computed bit by bit."""
    usr = bootstrap.tree(13) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    return [
        *("env", f"QEMU_MODULE_DIR={libraries}/qemu"),
        *(f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries)),
        *(f"{usr}/bin/qemu-system-x86_64", "-L", f"{usr}/share/qemu", "-L", f"{usr}/share/seabios"),
    ]


def _boot(hardware: Hardware, xen: bool) -> Options:
    kernel_arguments = [
        "quiet panic=-1 oops=panic mitigations=off net.ifnames=0 ipv6.disable=1",
        "cryptomgr.notests init_on_alloc=0 tsc=reliable no_timer_check nowatchdog pci=noearly",
        "kvm.halt_poll_ns=0",
        # The emulator's translated code is only reused at the same virtual address.
        "norandmaps",
        f"systemd.hostname=host{hardware.number}",
        f"systemd.machine_id={hardware.uuid.replace('-', '')}",
    ]
    if not xen:
        return [
            ("-kernel", "image/kernel"),
            ("-initrd", "image/initrd"),
            ("-append", " ".join(["console=ttyS0", *kernel_arguments])),
        ]
    dom0 = hardware.memory // 2
    xen_arguments = [
        f"console=com1 com1=115200,8n1 loglvl=warning dom0_mem={dom0}M,max:{dom0}M",
        "spec-ctrl=no xpti=no pv-l1tf=no bootscrub=no",
        *([f"dom0_max_vcpus={hardware.cpus} dom0_vcpus_pin"] if hardware.pvh else []),
    ]
    # Multiboot: dom0's kernel, with its arguments, and its initramfs are modules.
    return [
        ("-kernel", "image/xen"),
        ("-initrd", f"image/kernel console=hvc0 {' '.join(kernel_arguments)},image/initrd"),
        ("-append", " ".join(xen_arguments)),
    ]


def _disks(hardware: Hardware) -> Options:
    disk = f"file={hardware.disk},format=raw,cache=unsafe,file.locking=off"
    limits = f"throttling.iops-total={hardware.disk_iops},throttling.bps-total={hardware.disk_bps}"
    options: Options = [
        ("-drive", "if=none,id=root,file=root.qcow2,cache=unsafe"),
        ("-device", "virtio-blk-pci,drive=root"),
        ("-drive", f"if=none,id=disk,{disk},{limits}"),
        ("-device", "virtio-blk-pci,drive=disk,serial=lab-disk,request-merging=off,num-queues=1"),
    ]
    for name in hardware.modelled:
        server = f"file=nbd+unix:///?socket={name}.nbd,format=raw,discard=unmap"
        device = f"drive={name},serial={name},request-merging=off,num-queues=1"
        options += [
            ("-drive", f"if=none,id={name},{server}"),
            ("-device", f"virtio-blk-pci,{device}"),
        ]
    return options


def _network(hardware: Hardware) -> Options:
    own = hardware.number
    options: Options = [
        ("-netdev", "user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:22-:22"),
        ("-device", "virtio-net-pci,netdev=ssh,romfile="),
    ]
    for peer in hardware.peers:
        local = f"local.type=unix,local.path=../link{own}{peer}"
        remote = f"remote.type=unix,remote.path=../link{peer}{own}"
        card = f"mac=02:00:00:00:0{peer}:0{own},host_mtu={LINK_MTU},rx_queue_size=1024"
        options += [
            ("-netdev", f"dgram,id={link_name(peer)},{local},{remote}"),
            ("-device", f"virtio-net-pci,netdev={link_name(peer)},romfile=,{card}"),
        ]
    return options


def _numa(hardware: Hardware) -> Options:
    options: Options = []
    for node in range(hardware.numa_nodes if hardware.numa_nodes > 1 else 0):
        size = hardware.memory // hardware.numa_nodes
        cpus = "".join(f",cpus={n}" for n in range(node, hardware.cpus, hardware.numa_nodes))
        options += [
            ("-object", f"memory-backend-ram,id=node{node},size={size}M"),
            ("-numa", f"node,nodeid={node},memdev=node{node}{cpus}"),
        ]
    return options
