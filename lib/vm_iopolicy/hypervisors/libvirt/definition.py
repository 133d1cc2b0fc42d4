"""A domain's XML, seen as slots: the places that a policy can set.

A slot's value is a string, a mapping of strings, or None where the XML has nothing. Values are
spelled as libvirt would print them, so that they still compare equal after it has.

    disk/DEV/cache  disk/DEV/io  disk/DEV/discard  disk/DEV/iothread  disk/DEV/iotune
    scsi/INDEX/iothread      iothreads  iothread/ID/pin  iothread/ID/declaration
    nic/POSITION,MAC/inbound  nic/POSITION,MAC/outbound
    hugepages  memory-source  partition
"""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy import cpulist
from vm_iopolicy.errors import Refused
from vm_iopolicy.hypervisors.libvirt import xmltree
from vm_iopolicy.hypervisors.libvirt.xmltree import attribute, child, children, text
from vm_iopolicy.knob import Value

# The type of each slot's value, by the first and last parts of its name.
SLOTS: dict[tuple[str, str], type] = {
    ("disk", "cache"): str,
    ("disk", "io"): str,
    ("disk", "discard"): str,
    ("disk", "iothread"): str,
    ("disk", "iotune"): dict,
    ("scsi", "iothread"): str,
    ("iothreads", ""): str,
    ("iothread", "pin"): str,
    ("iothread", "declaration"): dict,
    ("nic", "inbound"): dict,
    ("nic", "outbound"): dict,
    ("hugepages", ""): dict,
    ("memory-source", ""): str,
    ("partition", ""): str,
}
MOST_IOTHREADS = 4096


def split(slot: str) -> tuple[str, str, str]:
    """The kind of thing, which one, and which of its properties."""
    kind, _, rest = slot.partition("/")
    name, _, field = rest.rpartition("/")
    return kind, name, field


def number(spelled: str | None, default: int = 0) -> int:
    try:
        return default if spelled is None else int(spelled)
    except ValueError:
        raise Refused(f"the domain's XML has {spelled!r} where a number belongs") from None


def members(spelled: str | None) -> list[int]:
    try:
        return cpulist.parse(spelled or "")
    except ValueError as error:
        raise Refused(f"the domain's XML has a bad list, {spelled!r}: {error}") from None


def in_bytes(amount: str | None, unit: str | None) -> int:
    unit = (unit or "KiB").lower()
    power = "bkmgtpe".find(unit[0])
    if power < 0:
        raise Refused(f"the domain's XML has the unknown unit {unit!r}")
    return number(amount) * int((1000 if unit[1:] == "b" else 1024) ** power)


class Definition:
    def __init__(self, source: str | bytes, origin: str = "the domain's XML") -> None:
        self.document = xmltree.parse(source, origin)
        self.root = children(self.document)[0]
        if self.root.tag != "domain":
            raise Refused(f"{origin}: expected a libvirt <domain>, found <{self.root.tag}>")
        self.editor = xmltree.Editor(self.root)
        name = child(self.root, "name")
        self.name = "" if name is None else name.text or ""
        self.uuid = _canonical_uuid(text(child(self.root, "uuid")) or "")
        self.devices = child(self.root, "devices")
        self.disks = {
            target: disk
            for disk in children(self.devices, "disk")
            if (target := attribute(disk, "target", "dev"))
        }
        controllers = [c for c in children(self.devices, "controller") if c.get("type") == "scsi"]
        self.scsi = {c.get("index", str(i)): c for i, c in enumerate(controllers)}
        self.nics = {
            f"{position},{(attribute(nic, 'mac', 'address') or '').lower()}": nic
            for position, nic in enumerate(children(self.devices, "interface"))
        }

    def xml(self) -> str:
        return xmltree.serialise(self.document)

    def copy(self) -> Definition:
        return Definition(self.xml())

    def iothread_ids(self) -> list[int]:
        """Those declared, then the lowest unused numbers up to the count, as libvirt has it."""
        declared = children(child(self.root, "iothreadids"), "iothread")
        ids = [number(each.get("id")) for each in declared]
        count = min(number(self.get("iothreads")), MOST_IOTHREADS)
        unused = [each for each in range(1, count + 1) if each not in ids]
        return ids + unused[: max(0, count - len(ids))]

    def nic(self, name: str) -> Element | None:
        """By its address, if unplugging another has moved it."""
        mac = name.partition(",")[2]
        by_mac = (nic for key, nic in self.nics.items() if mac and key.endswith(f",{mac}"))
        return self.nics[name] if name in self.nics else next(by_mac, None)

    def has(self, slot: str) -> bool:
        return self._owner(slot) is not None

    def get(self, slot: str) -> Value:
        kind, name, field = split(slot)
        owner = self._owner(slot)
        if field == "iotune":
            values = {each.tag: text(each) for each in children(child(owner, "iotune"))}
            return {k: v for k, v in values.items() if v != "0" or k == "group_name"} or None
        if kind in ("disk", "scsi"):
            found = attribute(owner, "driver", field)
            return None if found == "default" else found
        if kind == "nic":
            rate = child(owner, "bandwidth", field)
            return None if rate is None else dict(rate.attrib)
        if kind == "iothread":
            element = self._about_iothread(name, field)
            if element is None:
                return None
            pin = cpulist.spell(members(element.get("cpuset")))
            return pin if field == "pin" else dict(element.attrib)
        backing = child(self.root, "memoryBacking")
        if kind == "hugepages":
            # Page size in KiB, by the guest's nodes; no sizes at all means the host's default.
            pages = child(backing, "hugepages")
            sizes = {
                page.get("nodeset", ""): str(in_bytes(page.get("size"), page.get("unit")) >> 10)
                for page in children(pages, "page")
            }
            return None if pages is None else sizes
        if kind == "memory-source":
            return attribute(backing, "source", "type")
        if kind == "partition":
            return text(child(self.root, "resource", "partition"))
        count = text(child(self.root, "iothreads"))
        return None if count == "0" else count

    def put(self, slot: str, value: Value) -> None:
        kind, name, field = split(slot)
        owner = self._owner(slot)
        if owner is None or self.get(slot) == value:
            return
        editor = self.editor
        if field == "iotune":
            element = self._emptied(editor.ensure(owner, "iotune"))
            for tag, content in (value or {}).items():
                editor.add(element, tag).text = content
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
            element = self._emptied(editor.ensure(self._section("resource"), "partition"))
            element.text = value
        else:
            element = self._emptied(self._section("iothreads"))
            element.text = value
        if value is None and kind in ("disk", "scsi") and field != "iotune":
            editor.prune(element)
        elif value is None:
            element.attrib.clear()
            editor.prune(self._emptied(element))

    def _owner(self, slot: str) -> Element | None:
        kind, name, _ = split(slot)
        if kind == "nic":
            return self.nic(name)
        return {"disk": self.disks, "scsi": self.scsi}.get(kind, {name: self.root}).get(name)

    def _section(self, tag: str) -> Element:
        return self.editor.ensure(self.root, tag, self.devices)

    def _emptied(self, element: Element) -> Element:
        for each in list(element):
            self.editor.remove(each)
        element.text = None
        return element

    def _about_iothread(self, thread: str, field: str) -> Element | None:
        section, tag, key = _IOTHREAD[field]
        found = children(child(self.root, section), tag)
        return next((each for each in found if str(number(each.get(key))) == thread), None)

    def _put_iothread(self, thread: str, field: str, value: Value) -> Element:
        section, tag, key = _IOTHREAD[field]
        element = self._about_iothread(thread, field)
        if element is None:
            element = self.editor.add(self._section(section), tag)
        if value is not None:
            element.attrib = {key: thread} | ({"cpuset": value} if field == "pin" else value)
        return element


_IOTHREAD = {
    "pin": ("cputune", "iothreadpin", "iothread"),
    "declaration": ("iothreadids", "iothread", "id"),
}


def _set(element: Element, name: str, value: str | None) -> None:
    if value is None:
        element.attrib.pop(name, None)
    else:
        element.set(name, value)


def _canonical_uuid(spelled: str) -> str:
    digits = spelled.lower().replace("-", "").replace(" ", "")
    if len(digits) != 32:
        return spelled
    return "-".join(digits[a:b] for a, b in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
