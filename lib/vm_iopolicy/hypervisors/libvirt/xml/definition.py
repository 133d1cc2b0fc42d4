"""Reads and writes the slots of a domain's XML. A slot is a place that a policy can set.

A slot's value is a string, a mapping of strings, or None if the XML has nothing there. Values are
formatted as libvirt prints them, so that they still compare equal after libvirt has stored them.

The table of settings lists the slots. Their names have these forms:

    disk/DEV/ATTRIBUTE (of its <driver>)  disk/DEV/iotune
    disk/DEV/iothreads (the threads that its queues are spread over)
    scsi/INDEX/iothread, and so on      iothreads  iothread/ID/pin  iothread/ID/declaration
    nic/POSITION,MAC/inbound  nic/POSITION,MAC/outbound
    hugepages  memory-source  partition
"""

from __future__ import annotations

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Value

MAX_IOTHREADS = 4096
UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: step**power
    for power, prefix in enumerate("kmgtpe", 1)
    for suffix, step in (("", 1024), ("ib", 1024), ("b", 1000))
}


def split(slot: str) -> tuple[str, str, str]:
    """Split a slot's name into the kind of object, the object's name and the field."""
    kind, _, rest = slot.partition("/")
    name, _, field = rest.rpartition("/")
    return kind, name, field


def number(written: str | None, default: int = 0) -> int:
    """Parse a whole number as libvirt does. Raise Refused for anything else."""
    if written is None:
        return default
    digits = written.strip().removeprefix("+")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 20):
        raise Refused(f"expected a whole number, found {written[:40]!r}")
    return int(digits)


def members(written: str | None) -> list[int]:
    """Parse a list of CPUs, nodes or threads, such as 0-3,8."""
    try:
        return cpulist.parse(written or "")
    except ValueError as error:
        raise Refused(f"expected a list such as 0-3,8: {error}") from None


def in_bytes(amount: str | None, unit: str | None) -> int:
    unit = unit or "KiB"
    if unit.lower() not in UNITS:
        raise Refused(f"expected a unit such as KiB, MiB or GiB, found {unit[:40]!r}")
    return number(amount) * int(UNITS[unit.lower()])


def pci_address(address: Element) -> str | None:
    """Format an <address> as sysfs does, for example 0000:03:00.1."""
    try:
        parts = [int(address.get(name, "0"), 0) for name in ("domain", "bus", "slot", "function")]
    except ValueError:
        return None
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)


class Definition:
    """A domain's XML, of a stored definition or of a running guest.

    The service's caps are taken out as the XML is read, so no reader takes one for a limit.
    """

    def __init__(self, source: str | bytes, origin: str = "the domain's XML") -> None:
        self._origin = origin
        self._lines: dict[Element, int] = {}
        self.sizes: dict[str, int] = {}  # Of network disks, in bytes, if libvirt has been asked.
        self.has_jobs = False  # Whether a backup or a block job is open, if libvirt has been asked.
        self.document = tree.parse(source, origin, self._lines)
        self.root = children(self.document)[0]
        if self.root.tag != "domain":
            cause = f"expected a libvirt <domain>, found <{self.root.tag}>"
            raise Refused(f"{self.place(self.root)}: {cause}")
        self.editor = tree.Editor(self.root)
        name = child(self.root, "name")
        self.name = "" if name is None else tree.exact_text(name)
        self.uuid = _canonical_uuid(text(child(self.root, "uuid")) or "")
        self.devices = child(self.root, "devices")
        self.disks = {
            target: disk
            for disk in children(self.devices, "disk")
            if (target := attribute(disk, "target", "dev"))
        }
        controllers = [c for c in children(self.devices, "controller") if c.get("type") == "scsi"]
        taken = {each.get("index") for each in controllers}
        free = (str(index) for index in range(len(controllers)) if str(index) not in taken)
        self.scsi = {each.get("index") or next(free): each for each in controllers}
        self.nics = {
            f"{position},{(attribute(nic, 'mac', 'address') or '').lower()}": nic
            for position, nic in enumerate(children(self.devices, "interface"))
        }
        self.has_cap_record = False
        self.caps: dict[str, dict[str, str]] = {}  # The <iotune> that each capped disk had.
        if any(CAPS_NAMESPACE in e.attrib.values() for e in children(child(self.root, "metadata"))):
            self._take_out_caps()

    def _take_out_caps(self) -> None:
        from vm_iopolicy.hypervisors.libvirt.xml import cap_record

        metadata, element = child(self.root, "metadata"), cap_record.find(self.root)
        if metadata is None or element is None:
            return
        self.has_cap_record, entries = True, cap_record.parse(element)
        self.editor.remove(element)
        self.editor.prune(metadata)
        limits = {}
        for disk in self.disks:
            # A disk that joins a throttle group gets the group's cap.
            recorded = [name for name in (disk, *self.throttle_group(disk)) if name in entries]
            if recorded and (found := self.get(f"disk/{disk}/iotune")):
                if (limit := cap_record.without_cap(found, entries[recorded[0]])) != found:
                    self.caps[disk], limits[disk] = found, limit
        for disk, limit in limits.items():
            self.put(f"disk/{disk}/iotune", limit or None)

    def iotune_in_force(self, disk: str) -> dict[str, str]:
        """Return the disk's <iotune> as libvirt has it, with any cap."""
        return self.caps.get(disk) or self.get(f"disk/{disk}/iotune") or {}

    def place(self, element: Element) -> str:
        """Return the file and line of an element, for messages."""
        line = self._lines.get(element)
        return f"{self._origin}:{line}" if line else self._origin

    def xml(self) -> str:
        return tree.serialise(self.document)

    def copy(self) -> Definition:
        found = Definition(self.xml())
        found.sizes, found.has_jobs = self.sizes, self.has_jobs
        return found

    def iothread_ids(self) -> list[int]:
        """Return the declared ids, then the lowest unused ones up to the count, like libvirt."""
        ids = self.declared_iothreads()
        count = min(number(self.get("iothreads")), MAX_IOTHREADS)
        unused = sorted(set(range(1, count + 1)).difference(ids))
        return ids + unused[: max(0, count - len(ids))]

    def declared_iothreads(self) -> list[int]:
        """Return the ids in <iothreadids>. If it has any, libvirt lists every thread there."""
        declared = children(child(self.root, "iothreadids"), "iothread")
        return [number(each.get("id")) for each in declared]

    def throttle_group(self, disk: str) -> list[str]:
        """Return the other disks that share this disk's limits."""
        groups = (
            (name, text(child(each, "iotune", "group_name"))) for name, each in self.disks.items()
        )
        own = text(child(self.disks[disk], "iotune", "group_name"))
        return [name for name, group in groups if group == own and name != disk] if own else []

    def bus(self, disk: str) -> str | None:
        implied = {"vd": "virtio", "sd": "scsi"}.get(disk[:2])
        return attribute(self.disks[disk], "target", "bus") or implied

    def server(self, disk: str) -> Element | None:
        """Return the device that submits the disk's requests: its SCSI controller, or the disk."""
        element = self.disks[disk]
        if self.bus(disk) != "scsi":
            return element
        return self.scsi.get(attribute(element, "address", "controller") or "0")

    def has_iothread(self, disk: str) -> bool:
        server = self.server(disk)
        is_mapped = child(server, "driver", "iothreads") is not None
        return is_mapped or bool(attribute(server, "driver", "iothread"))

    def nic(self, name: str) -> Element | None:
        """Find an interface by its slot name, or by its MAC address if its position has changed."""
        mac = name.partition(",")[2]
        by_mac = (nic for key, nic in self.nics.items() if mac and key.endswith(f",{mac}"))
        return self.nics[name] if name in self.nics else next(by_mac, None)

    def has(self, slot: str) -> bool:
        """Return whether the domain has the device that the slot belongs to."""
        return self._owner(slot) is not None

    def get(self, slot: str) -> Value:
        kind, name, field = split(slot)
        owner = self._owner(slot)
        if field == "iotune":
            values = {each.tag: text(each) for each in children(child(owner, "iotune"))}
            group = values.pop("group_name", None)
            return _not_zero(values) | ({"group_name": group} if group else {}) or None
        if field == "iothreads":
            mapped = children(child(owner, "driver", field), "iothread")
            return cpulist.to_text(number(each.get("id")) for each in mapped) or None
        if kind in ("disk", "scsi"):
            found = attribute(owner, "driver", field)
            return None if found == "default" else found
        if kind == "nic":
            rate = child(owner, "bandwidth", field)
            return None if rate is None else _not_zero(rate.attrib) or None
        if kind == "iothread":
            element = self._iothread_element(name, field)
            if element is None:
                return None
            pin = cpulist.to_text(members(element.get("cpuset")))
            return pin if field == "pin" else dict(element.attrib)
        backing = child(self.root, "memoryBacking")
        if kind == "hugepages":
            # Page sizes in KiB, by the guest's NUMA nodes. An empty mapping means the default size.
            pages = child(backing, "hugepages")
            sizes = {
                cpulist.to_text(members(page.get("nodeset"))): str(
                    -(-in_bytes(page.get("size"), page.get("unit")) // 1024)
                )
                for page in children(pages, "page")
            }
            return None if pages is None else sizes
        if kind == "memory-source":
            return attribute(backing, "source", "type")
        if kind == "partition":
            return text(child(self.root, "resource", "partition"))
        count = max(number(text(child(self.root, "iothreads"))), len(self.declared_iothreads()))
        return str(count) if count else None

    def put(self, slot: str, value: Value) -> None:
        """Write a slot. None removes its value, and any element that this leaves empty."""
        kind, name, field = split(slot)
        owner = self._owner(slot)
        # The count that `get` gives depends on declarations, which may be about to change too.
        found = text(child(self.root, "iothreads")) if kind == "iothreads" else self.get(slot)
        if owner is None or found == value:
            return
        editor = self.editor
        if field == "iotune":
            element = self._emptied(editor.ensure(owner, "iotune"))
            for tag, content in (value or {}).items():
                editor.add(element, tag).text = content
        elif field == "iothreads":
            driver = editor.ensure(owner, "driver", next(iter(owner), None))
            element = self._emptied(editor.ensure(driver, field))
            for thread in members(value):
                editor.add(element, "iothread").set("id", str(thread))
        elif kind in ("disk", "scsi"):
            element = editor.ensure(owner, "driver", next(iter(owner), None))
            _set(element, field, value)
        elif kind == "nic":
            element = editor.ensure(editor.ensure(owner, "bandwidth"), field)
            element.attrib = dict(value or {})
        elif kind == "iothread":
            element = self._put_iothread(name, field, value)
        elif kind == "hugepages":
            element = self._emptied(editor.ensure(self._section("memoryBacking"), "hugepages"))
            for nodes, size in (value or {}).items():
                page = editor.add(element, "page")
                page.attrib = {"size": size, "unit": "KiB"} | ({"nodeset": nodes} if nodes else {})
        elif kind == "memory-source":
            element = editor.ensure(self._section("memoryBacking"), "source")
            _set(element, "type", value)
        elif kind == "partition":
            resource = self._section("resource")
            element = self._emptied(
                editor.ensure(resource, "partition", next(iter(resource), None))
            )
            element.text = value
        else:
            element = self._emptied(self._section("iothreads"))
            element.text = value
        if value is None and kind in ("disk", "scsi") and field != "iotune":
            editor.prune(element)
        elif value is None:
            element.attrib.clear()
            for each in list(element):
                editor.remove(each)
            editor.prune(self._emptied(element))

    def _owner(self, slot: str) -> Element | None:
        kind, name, _ = split(slot)
        if kind == "nic":
            return self.nic(name)
        return {"disk": self.disks, "scsi": self.scsi}.get(kind, {name: self.root}).get(name)

    def _section(self, tag: str) -> Element:
        return self.editor.ensure(self.root, tag, self.devices)

    def _emptied(self, element: Element) -> Element:
        """Remove the element's text and children, but keep its comments."""
        for each in children(element):
            self.editor.remove(each)
        if text(element) or not len(element):
            element.text = None
            for comment in element:
                comment.tail = None
        return element

    def _iothread_element(self, thread: str, field: str) -> Element | None:
        section, tag, key = _IOTHREAD[field]
        found = children(child(self.root, section), tag)
        return next((each for each in found if str(number(each.get(key))) == thread), None)

    def _put_iothread(self, thread: str, field: str, value: Value) -> Element:
        section, tag, key = _IOTHREAD[field]
        element = self._iothread_element(thread, field)
        if element is None:
            element = self.editor.add(self._section(section), tag)
        if value is not None:
            element.attrib = {key: thread} | ({"cpuset": value} if field == "pin" else value)
        return element


# For each field of an iothread: its section, its element, and the attribute that has the id.
_IOTHREAD = {
    "pin": ("cputune", "iothreadpin", "iothread"),
    "declaration": ("iothreadids", "iothread", "id"),
}


def _not_zero(numbers: Mapping[str, str | None]) -> dict[str, str]:
    return {key: str(value) for key, written in numbers.items() if (value := number(written))}


def _set(element: Element, name: str, value: str | None) -> None:
    if value is None:
        element.attrib.pop(name, None)
    else:
        element.set(name, value)


def _canonical_uuid(written: str) -> str:
    digits = written.lower().replace("-", "").replace(" ", "")
    if len(digits) != 32:
        return written
    return "-".join(digits[a:b] for a, b in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
