"""Domain XML for lab guests."""

import uuid
from dataclasses import dataclass
from urllib.parse import urlsplit
from xml.sax.saxutils import escape, quoteattr

from tests.lab.harness.image import GUEST_INITRD, GUEST_KERNEL

# A nested guest pays about a millisecond for each access to a port, so it probes for little.
# It does without cmpxchg16b (feature 141), after which QEMU 7.2 can corrupt its flags register.
KERNEL_ARGUMENTS = (
    "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 "
    "clearcpuid=141 "
    "tsc=reliable no_timer_check nowatchdog ipv6.disable=1 audit=0 lsm=capability hugepages=1 "
    "pci=noearly,lastbus=0 8250.nr_uarts=1 initcall_blacklist=i8042_init,cmos_init,jent_mod_init,"
    "init_acpi_pm_clocksource,trace_eval_init,tracer_init_tracefs"
)


@dataclass(frozen=True)
class Disk:
    """`target` chooses the bus: vdX is virtio-blk and sdX is virtio-scsi.

    `source` is a path, or an address such as nbd://host3:10809 or rbd://host3:6789/POOL/IMAGE.
    """

    target: str
    source: str
    driver: str = "cache='none'"
    extra: str = ""
    format: str = "raw"
    pool: str = ""  # With a storage pool, the XML names the file as a volume of that pool.

    @property
    def xml(self) -> str:
        kind, key = ("block", "dev") if self.source.startswith("/dev/") else ("file", "file")
        source = f"<source {key}={quoteattr(self.source)}/>"
        if (address := urlsplit(self.source)).scheme:
            server = f"<host name='{address.hostname}' port='{address.port}'/>"
            name = f" name={quoteattr(address.path[1:])}" if address.path else ""
            kind, source = "network", f"<source protocol='{address.scheme}'{name}>{server}</source>"
        if self.pool:
            volume = quoteattr(self.source.rpartition("/")[2])
            kind, source = "volume", f"<source pool='{self.pool}' volume={volume}/>"
        bus = "scsi" if self.target.startswith("sd") else "virtio"
        return f"""
            <disk type='{kind}' device='disk'>
              <driver name='qemu' type='{self.format}' {self.driver}/>
              {source}
              <target dev='{self.target}' bus='{bus}'/>
              <serial>{self.target}</serial>{self.extra}
            </disk>"""


def interface_xml(mac: str, extra: str = "") -> str:
    return f"""
        <interface type='bridge'>
          <mac address='{mac}'/><source bridge='br0'/><model type='virtio'/>
          <rom enabled='no'/>{extra}
        </interface>"""


def identity(name: str) -> uuid.UUID:
    """Derive a UUID from the name, so that any process can find a guest on any host."""
    return uuid.uuid5(uuid.NAMESPACE_URL, f"vm-iopolicy-lab:{name}")


def mac(name: str, index: int) -> str:
    high, low = divmod((identity(name).int + index) % 65000 + 2, 256)
    return f"52:54:00:00:{high:02x}:{low:02x}"


def console_socket(name: str) -> str:
    return f"/var/lib/libvirt/qemu/lab-{identity(name)}.sock"


def domain_xml(name: str, memory: int, workloads: list[str], devices: str, extra: str) -> str:
    return f"""<domain type='kvm'>
          <name>{escape(name)}</name>
          <uuid>{identity(name)}</uuid>
          <memory unit='MiB'>{memory}</memory>
          <os>
            <type arch='x86_64' machine='pc'>hvm</type>
            <kernel>{GUEST_KERNEL}</kernel>
            <initrd>{GUEST_INITRD}</initrd>
            <cmdline>{KERNEL_ARGUMENTS} -- {" ".join(workloads)}</cmdline>
          </os>
          <features><acpi/></features>
          <on_reboot>destroy</on_reboot>
          {extra}
          <devices>
            <controller type='usb' model='none'/>
            <memballoon model='none'/>
            <serial type='unix'>
              <source mode='bind' path='{console_socket(name)}'/>
              <log file='/var/log/libvirt/qemu/console-{identity(name)}.log' append='on'/>
            </serial>{devices}
          </devices>
        </domain>
    """
