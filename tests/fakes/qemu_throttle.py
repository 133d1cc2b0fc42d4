"""Gives libvirt's test driver the throttles and the block statistics of QEMU's driver.

It keeps that driver's rules for virDomainSetBlockIoTune, which the test driver has differently.
"""

import re
import threading
from collections import Counter, defaultdict

import libvirt

from vm_iopolicy.hypervisors.libvirt import direct_calls

RATES = {
    unit: [f"{way}_{unit}_sec" for way in ("total", "read", "write")] for unit in ("iops", "bytes")
}
# A call that names one field of a set replaces the whole set.
SETS = [
    [f + form for f in fields] for fields in RATES.values() for form in ("", "_max", "_max_length")
]
SETS += [["size_iops_sec"], ["group_name"]]
DISK = re.compile(r"<disk .*?</disk>", re.DOTALL)
IOTUNE = re.compile(r"<iotune>.*?</iotune>", re.DOTALL)
STATISTICS = [
    f"{way}_{what}" for way in ("rd", "wr") for what in ("operations", "bytes", "total_times")
]


class FakeThrottles:
    def __init__(self, replace):
        """`replace` is `setattr`, or that of pytest's monkeypatch."""
        self.calls = Counter()  # By the method's name and the domain's.
        self.turned_off = []  # The names of the domains in which a throttle was turned off.
        self.on_event = lambda domain, detail: None
        self.counts = defaultdict(Counter)  # By the domain's name and the disk's.
        self._iotunes = {}  # By the domain's name, and then by the disk's name.
        self._frozen, self._waited_for = {}, set()
        self._real_xml = libvirt.virDomain.XMLDesc
        replace(libvirt.virDomain, "XMLDesc", lambda d, *flags: self._xml(d, sum(flags)))
        replace(libvirt.virDomain, "blockIoTune", lambda d, disk, _: dict(self.of(d)[disk]))
        replace(libvirt.virDomain, "setBlockIoTune", lambda d, disk, to, _: self._set(d, disk, to))
        replace(direct_calls, "set_throttle", self._set)
        replace(direct_calls, "_get", self._statistics)
        replace(libvirt.virConnect, "domainListGetStats", lambda _, ds, *__: self._of_many(ds))
        replace(libvirt.virDomain, "controlInfo", lambda d, *_: self._control(d.name()))

    def of(self, domain):
        """Return the running domain's throttles, by the disk's name."""
        if (key := domain.name()) not in self._iotunes:
            disks = DISK.findall(self._real_xml(domain, 0))
            self._iotunes[key] = {_target(disk): _iotune_in(disk) for disk in disks}
        return self._iotunes[key]

    def forget(self, name):
        """The domain has stopped, and its next run begins with the stored throttles."""
        del self._iotunes[name]

    def complete(self, name, disk, reads, seconds_each):
        """Count reads of 4 KiB."""
        amounts = (reads, reads * 4096, round(reads * seconds_each * 1e9))
        self.counts[name, disk].update(dict(zip(STATISTICS, amounts, strict=False)))

    def freeze(self, name):
        """Make every call that needs this domain's QEMU wait, until `thaw`."""
        self._frozen[name] = threading.Event()

    def thaw(self):
        while self._frozen:
            self._frozen.popitem()[1].set()

    def _ask_qemu(self, method, name):
        self.calls[method, name] += 1
        if thawed := self._frozen.get(name):
            self._waited_for.add(name)
            thawed.wait()
            self._waited_for.discard(name)

    def _xml(self, domain, flags):
        xml = self._real_xml(domain, flags)
        if flags & libvirt.VIR_DOMAIN_XML_INACTIVE or not domain.isActive():
            return xml

        def with_iotune(disk):
            fields = self.of(domain)[_target(disk[0])].items()
            inside = "".join(f"<{field}>{value}</{field}>" for field, value in fields)
            iotune = f"<iotune>{inside}</iotune>" if inside else ""
            return IOTUNE.sub("", disk[0]).replace("</disk>", f"{iotune}</disk>")

        return DISK.sub(with_iotune, xml)

    def _set(self, domain, disk, parameters):
        self._ask_qemu("set", domain.name())
        disks = self.of(domain)
        old, new = disks[disk], {}
        for fields in SETS:
            source = parameters if parameters.keys() & set(fields) else old
            new |= {field: source[field] for field in fields if source.get(field)}
        for total, *ways in RATES.values():
            _refuse_if(total in new and new.keys() & set(ways), "a total beside a direction")
            for rate in (total, *ways):
                burst = new.get(f"{rate}_max")
                _refuse_if(burst and not 0 < new.get(rate, 0) <= burst, "a burst below its rate")
                if f"{rate}_max_length" in old and rate in new:
                    new.setdefault(f"{rate}_max_length", 1)
        _refuse_if("size_iops_sec" in new and not new.keys() & set(RATES["iops"]), "only a size")
        if not new.keys() - {"group_name"}:
            new = {}
            self.turned_off += [domain.name()] if old else []
        for name, other in disks.items():
            if name == disk or other.get("group_name", "") == new.get("group_name"):
                disks[name] = dict(new)
        fields = {"disk": disk, **parameters}
        self.on_event(domain, {f"blkdeviotune.{key}": value for key, value in fields.items()})

    def _statistics(self, _function, domain, disk):
        self._ask_qemu("statistics", domain.name())
        return {key: self.counts[domain.name(), disk][key] for key in STATISTICS}

    def _of_many(self, domains):
        """`top` and `metrics` use this call, which has other names for the same counters."""
        names = [f"{way}.{what}" for way in ("rd", "wr") for what in ("reqs", "bytes", "times")]
        answers = []
        for domain in domains:
            found = {}
            for n, disk in enumerate(self.of(domain)):
                counts = zip(names, self._statistics("", domain, disk).values(), strict=True)
                found |= {f"block.{n}.{name}": count for name, count in counts}
                found |= {f"block.{n}.name": disk, "block.count": n + 1}
            answers.append((domain, found))
        return answers

    def _control(self, name):
        is_waiting = name in self._waited_for
        return [libvirt.VIR_DOMAIN_CONTROL_OCCUPIED, 0, 5000] if is_waiting else [0, 0, 0]


def _target(disk):
    return re.search(r"<target dev='(\w+)'", disk)[1]


def _iotune_in(disk):
    fields = re.findall(r"<(\w+)>([^<\s]+)</", "".join(IOTUNE.findall(disk)))
    return {field: value if field == "group_name" else int(value) for field, value in fields}


def _refuse_if(is_wrong, cause):
    if is_wrong:
        raise libvirt.libvirtError(f"invalid argument: {cause}")
