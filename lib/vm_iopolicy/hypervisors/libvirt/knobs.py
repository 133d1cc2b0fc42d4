"""The knobs that are changed through libvirt: a stored definition, and a guest's live settings."""

from __future__ import annotations

import json

from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.net import shaping
from vm_iopolicy.hypervisors.libvirt import block_jobs, guest_description, throttle_caps
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.settings import slot_text
from vm_iopolicy.hypervisors.libvirt.settings.devices import BITS_PER_UNIT
from vm_iopolicy.hypervisors.libvirt.settings.iotune import THROTTLE, call_parameters
from vm_iopolicy.hypervisors.libvirt.settings.limits import GROUP, is_in_our_group
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, number, split
from vm_iopolicy.hypervisors.libvirt.xml.originals import Originals, SlotOriginal
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child
from vm_iopolicy.policy import spelling
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Knob, Value

LIVE = api.VIR_DOMAIN_AFFECT_LIVE


def as_value(entries: Originals) -> Value:
    return {slot: list(entry) for slot, entry in entries.items()}


def as_entries(value: Value) -> Originals:
    return {slot: SlotOriginal(*pair) for slot, pair in value.items()}


def run_of(guest: Guest) -> str:
    """Return a name for this run of the guest, so that no undo record applies to a later run."""
    return " ".join([kernel_files.boot_id(), *map(str, guest.process or ())])


class DomainKnob(Knob):
    def __init__(self, domain: DomainHandle, *address: str) -> None:
        super().__init__(*address)
        self.domain = domain


class Stored(DomainKnob):
    """Some slots of the stored definition. The address is the names of the slots.

    The value has only those slots and our metadata, so that no password reaches a journal.
    """

    kind = "definition"

    def describe(self) -> str:
        return "the stored definition"

    def exists(self) -> bool:
        return self.domain.stored_xml() is not None

    def value_in(self, definition: Definition) -> Value:
        slots = {slot: definition.get(slot) for slot in self.address}
        return {"slots": slots, "originals": as_value(originals.stored(definition))}

    def read(self) -> Value:
        return self.value_in(self._fetch())

    def write(self, value: Value) -> None:
        # Defining has no compare-and-swap, so the XML is read at the last moment.
        definition = self._fetch()
        for slot, content in value["slots"].items():
            definition.put(slot, content)
        originals.write(definition, as_entries(value["originals"]))
        self.domain.define(definition)

    def format(self, value: Value) -> str:
        return json.dumps(value["slots"])

    def _fetch(self) -> Definition:
        xml = self.domain.stored_xml()
        if xml is None:
            raise Error("the domain has been undefined")
        return Definition(xml)


class Running(DomainKnob):
    """One slot of a running guest. The address is the name of the run, and then the slot."""

    @property
    def slot(self) -> str:
        return self.address[1]

    def describe(self) -> str:
        return self.slot

    def exists(self) -> bool:
        xml = self.domain.live_xml()
        if xml is None:
            return False
        live = Definition(xml)
        return run_of(guest_description.guest_of(live, True)) == self.address[0] and live.has(
            self.slot
        )

    def read(self) -> Value:
        return self.read_in(self.fetch())

    def read_in(self, live: Definition) -> Value:
        """Return what QEMU or the kernel has. `live` shows only what libvirt last asked for."""
        raise NotImplementedError

    def format(self, value: Value) -> str:
        return slot_text.format_whole_slot(self.slot, value)

    def fetch(self) -> Definition:
        xml = self.domain.live_xml()
        if xml is None:
            raise Error("the guest has stopped")
        return Definition(xml)


class Metadata(Running):
    kind = "metadata"

    def read_in(self, live: Definition) -> Value:
        return as_value(originals.stored(live))

    def write(self, value: Value) -> None:
        element = api.VIR_DOMAIN_METADATA_ELEMENT
        for namespace, fragment in originals.fragments(self.fetch(), as_entries(value)).items():
            prefix = originals.PREFIXES[namespace]
            self.domain.handle.setMetadata(element, fragment, prefix, namespace, LIVE)

    def format(self, value: Value) -> str:
        return json.dumps(value)


class Throttle(Running):
    kind = "iotune"

    def read_in(self, live: Definition) -> Value:
        name = split(self.slot)[1]
        asked = live.get(self.slot)
        source = child(live.disks.get(name), "source")
        if source is None or not source.attrib.keys() - {"index", "startupPolicy"}:
            return asked  # An empty drive; libvirt applies the limit when a medium goes in.
        found = self._held(name)
        # QEMU shows a cap instead of the limit, and the service may set or remove one at any time.
        if self.matches(found, asked) or name in live.caps or name in self.fetch().caps:
            return asked
        found = self._held(name)
        return asked if self.matches(found, asked) else found or None

    def _held(self, name: str) -> dict[str, str]:
        held = self.domain.handle.blockIoTune(name, LIVE)
        found = {field: str(held[field]) for field in THROTTLE if held.get(field)}
        if found and is_in_our_group(held):
            found["group_name"] = GROUP
        return found

    def write(self, value: Value) -> None:
        name = split(self.slot)[1]
        throttle_caps.remove(self.domain)
        # A disk leaves a throttle group only when it gets no limit at all. Any other limit would
        # be set for the whole group.
        if value and not is_in_our_group(value) and is_in_our_group(self.fetch().get(self.slot)):
            self.write(None)
        self.domain.handle.setBlockIoTune(name, call_parameters(value or {}), LIVE)

    def matches(self, found: Value, wanted: Value) -> bool:
        return _significant(found) == _significant(wanted)


def _significant(iotune: Value) -> dict[str, str]:
    """Leave out what QEMU fills in by itself: a group's name, and a burst of one second."""
    return {
        field: value
        for field, value in (iotune or {}).items()
        if (field in THROTTLE and not (field.endswith("_length") and value == "1"))
        or (field, value) == ("group_name", GROUP)
    }


class Pin(Running):
    kind = "pin"

    def read_in(self, live: Definition) -> Value:
        for thread, allowed in self.domain.handle.ioThreadInfo(LIVE):
            if str(thread) == split(self.slot)[1]:
                return cpulist.to_text(cpu for cpu, used in enumerate(allowed) if used)
        return None

    def write(self, value: Value) -> None:
        chosen = set(cpulist.parse(value))
        allowed = tuple(cpu in chosen for cpu in range(max(chosen) + 1))
        self.domain.handle.pinIOThread(int(split(self.slot)[1]), allowed, LIVE)


class Bandwidth(Running):
    kind = "bandwidth"

    def read_in(self, live: Definition) -> Value:
        _, name, direction = split(self.slot)
        asked = live.get(self.slot)
        nic = live.nic(name)
        tap = attribute(nic, "target", "dev")
        # The other kinds are shaped by Open vSwitch, or with the directions swapped.
        plain = nic is not None and nic.get("type") in ("network", "bridge")
        if not (tap and plain) or child(nic, "virtualport") is not None:
            return asked
        bits = shaping.rate(tap, to_guest=direction == "inbound") or 0
        expected = number((asked or {}).get("average")) * BITS_PER_UNIT
        if abs(bits - expected) <= expected // 200:
            return asked
        return {"average": str(bits // BITS_PER_UNIT)} if bits else None

    def write(self, value: Value) -> None:
        _, name, direction = split(self.slot)
        fields = ["average", "peak", "burst", *(["floor"] if "floor" in (value or {}) else [])]
        parameters = {f"{direction}.{key}": number((value or {}).get(key)) for key in fields}
        self.domain.handle.setInterfaceParameters(name.partition(",")[2], parameters, LIVE)


class JobBandwidth(Running):
    """The slot is disk/DEV/job. The value is in bytes a second, or None if the job has ended."""

    kind = "job-bandwidth"

    def describe(self) -> str:
        return f"the bandwidth of the job on {split(self.slot)[1]}"

    def read(self) -> Value:
        job = block_jobs.of_disk(self.domain, split(self.slot)[1])
        return job and job.bandwidth

    def write(self, value: Value) -> None:
        block_jobs.set_bandwidth(self.domain, split(self.slot)[1], value)

    def matches(self, found: Value, wanted: Value) -> bool:
        return found in (None, wanted)

    def format(self, value: Value) -> str:
        return spelling.bandwidth(value) if value else "no limit"


BY_FIELD: dict[str, type[Running]] = {
    "iotune": Throttle,
    "pin": Pin,
    "inbound": Bandwidth,
    "outbound": Bandwidth,
}
KNOBS: dict[str, type[DomainKnob]] = {
    knob.kind: knob for knob in (Stored, Metadata, Throttle, Pin, Bandwidth, JobBandwidth)
}


def for_slot(domain: DomainHandle, run: str, slot: str) -> Running:
    return BY_FIELD[split(slot)[2]](domain, run, slot)
