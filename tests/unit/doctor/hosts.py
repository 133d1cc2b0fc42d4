"""Hosts for doctor to look at, in which nothing is wrong until a test makes it so."""

import json
import os
import time

import libvirt

from tests.fakes.kvm_host import Kvm
from tests.fakes.xen_host import Site
from vm_iopolicy.doctor.gather import libvirtd_hooks
from vm_iopolicy.host import commands

MIB, GIB = 1 << 20, 1 << 30
HOOK = "etc/libvirt/hooks/qemu.d/vm-iopolicy"
XEN_HOOK = "etc/xen/scripts/vif-post.d/vm-iopolicy.hook"
SCRIPTS = (
    *(HOOK, HOOK.replace("qemu", "libxl"), "usr/sbin/vm-iopolicy"),
    *(XEN_HOOK, "etc/xen/scripts/block-iopolicy", "etc/xen/scripts/vif-iopolicy"),
)
DOMAIN = """<domain type='test'><name>{name}</name><memory unit='MiB'>{memory}</memory>
<vcpu>{vcpus}</vcpu><iothreads>1</iothreads>{more}<os><type>hvm</type></os>
<devices>{devices}</devices></domain>"""


def disk(path, name="vda", bus="virtio", driver="cache='none' iothread='1'", form="raw", more=""):
    kind, key = ("block", "dev") if "/dev/" in str(path) else ("file", "file")
    return (
        f"<disk type='{kind}'><driver name='qemu' type='{form}' {driver}/>"
        f"<source {key}='{path}'/><target dev='{name}' bus='{bus}'/>{more}</disk>"
    )


class DoctorHost:
    """Answers the commands that only read. Any other fails the test."""

    def make_healthy(self):
        self.units = {"vm-iopolicy.service": ("active", "enabled")}
        self.rows, self.broken, self.asked = [], {}, []
        self.reloaded, self.journal_begins = None, 0
        self.xl = {"dmesg": "", "list": "Name ID Mem VCPUs State Time(s)\n"}
        for name in SCRIPTS:
            self.host.write(name, "")
            (self.host.root / name).chmod(0o755)
        self.memory(64)
        self.host.write("proc/cmdline", "root=/dev/sda1 ro")
        self.host.write("sys/devices/system/cpu/vulnerabilities/meltdown", "Not affected")
        self.host.write("sys/class/net/br0/bridge/stp_state", 0)
        self.host.write("sys/class/net/eth0/device/vendor", 0)
        self.monkeypatch.setattr(commands, "run", self._answer)
        self.monkeypatch.setattr(os, "geteuid", lambda: 0)

    def memory(self, *nodes, pooled=0):
        """In GiB."""
        whole = f"MemTotal: {sum(nodes) << 20} kB\nHugetlb: {pooled << 20} kB"
        self.host.write("proc/meminfo", whole)
        self.host.write("sys/devices/system/node/has_memory", f"0-{len(nodes) - 1}")
        for n, size in enumerate(nodes):
            line = f"Node {n} MemTotal: {size << 20} kB"
            self.host.write(f"sys/devices/system/node/node{n}/meminfo", line)
        self.host.write("sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", 0)

    def start_libvirtd(self, ago=-5):
        """`ago` is in seconds. The hooks were installed just now."""
        ticks = int((time.clock_gettime(time.CLOCK_BOOTTIME) - ago) * os.sysconf("SC_CLK_TCK"))
        self.host.write("proc/77/stat", f"77 (libvirtd) S {'0 ' * 18}{ticks} 0")
        self.host.write("run/libvirtd.pid", 77)

    def confine(self, label, denied=()):
        self.host.write("proc/77/attr/apparmor/current", label)
        self.monkeypatch.setattr(libvirtd_hooks, "may_execute", lambda _, path: path not in denied)

    def volume_on(self, name, beneath="sda", extent=256 * MIB, pool="", listed=True):
        device = f"dm-{len(self.host.nodes)}"
        uuid = name.ljust(32, "x")
        attributes = {"dm/uuid": f"LVM-{'g' * 32}{uuid}", "dm/name": f"vg0-{name}"}
        self.host.virtual(device, [beneath], {"queue/read_ahead_kb": 128, **attributes})
        if listed:
            self._row(name, "thin" if pool else "linear", extent, pool_lv=pool)
        return self.host.node(device)

    def pool(self, name, chunk, zero):
        self._row(name, "thin-pool", 256 * MIB, chunk_size=str(chunk), zero=str(int(zero)))

    def doctor(self, *names):
        status, output, errors = self.run("doctor", "--json", *names)
        assert not errors
        return DoctorRun(status, json.loads(output))

    def files(self):
        top = self.etc.parent
        return {path: path.lstat().st_mtime_ns for path in (top, *top.rglob("*"))}

    def _row(self, name, kind, extent, **more):
        uuid = name.ljust(32, "x")
        row = {"vg_name": "vg0", "vg_uuid": "g" * 32, "vg_extent_size": str(extent)}
        row |= {"lv_name": name, "lv_uuid": f"{uuid[:6]}-{uuid[6:]}", "segtype": kind}
        self.rows.append(row | {"pool_lv": "", "chunk_size": "0", "zero": "-1"} | more)

    def _answer(self, program, verb, *words, **_):
        self.asked.append((program, verb, *words))
        if program in self.broken:
            raise self.broken[program]
        if (program, verb) == ("systemctl", "show"):
            active, enabled = self.units.get(words[-1], ("inactive", ""))
            return f"ActiveState={active}\nUnitFileState={enabled}\n"
        if (program, verb) == ("lvm", "lvs") and "--readonly" in words:
            return json.dumps({"report": [{"lv": self.rows}]})
        if program == "journalctl":
            at = self.reloaded
            if words[-1].startswith("--until=@"):
                at = self.journal_begins < int(words[-1].partition("@")[2]) and 1
            return json.dumps({"__REALTIME_TIMESTAMP": str(int(at * 1e6))}) if at else ""
        assert program == "xl", (program, verb)
        return self.xl[verb]


class KvmDoctorHost(DoctorHost, Kvm):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.make_healthy()
        self.start_libvirtd()
        self.host.partition("sda1", "sda")
        self.images = self.host.mount("srv", "ext4", "sda1")

    def guest(self, name, devices=None, memory=1024, vcpus=1, more=""):
        devices = disk(self.volume_on(name)) if devices is None else devices
        xml = DOMAIN.format(name=name, devices=devices, memory=memory, vcpus=vcpus, more=more)
        try:
            uuid = self.libvirt.lookupByName(name).UUIDString()
            xml = xml.replace("</name>", f"</name><uuid>{uuid}</uuid>")
        except libvirt.libvirtError:
            pass
        return self.libvirt.defineXML(xml)

    def image(self, name):
        (self.images / name).touch()
        return self.images / name


class XenDoctorHost(DoctorHost, Site):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.make_healthy()
        self.host.write("etc/xen/scripts/block", "")
        self.xl["info"] = "nr_cpus : 4\ntotal_memory : 8192\nxen_commandline : dom0_mem=2G\n"
        self.runs("Domain-0", 0, 2048)

    def runs(self, name, domid, memory=512, vcpus=1):
        self.xl["list"] += f"{name} {domid} {memory} {vcpus} -b---- 1.0\n"


class DoctorRun:
    def __init__(self, status, report):
        self.status, self.report = status, report
        self.results = {each["id"]: each["result"] for each in report["checks"]}
        self.unchecked = {
            each["id"]: "; ".join(why["reason"] for why in each["reasons"])
            for each in report["checks"]
            if each["result"] == "not-checked"
        }
        self.cases = {}
        for finding in report["findings"]:
            self.cases.setdefault(finding["id"], []).extend(
                ": ".join(filter(None, case.values())) for case in finding["cases"]
            )

    def finding(self, name):
        (found,) = (each for each in self.report["findings"] if each["id"] == name)
        return found
