"""Reads a Xen domain's settings from its xl configs and the running guest."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from vm_iopolicy.hypervisors.xen import guest_devices
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.guest_devices import (
    ELSEWHERE,
    LOOP,
    PHY,
    TAP,
    GuestDevices,
    XenDisk,
)
from vm_iopolicy.hypervisors.xen.xl import editing
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.hypervisors.xen.xl.disk_spec import DiskSpec
from vm_iopolicy.importer.current_settings import (
    DISKS,
    NETWORK,
    RUNNING,
    CurrentSettings,
    ImportedSetting,
    SourceSettings,
)
from vm_iopolicy.policy.runtime.setting_table import DISK_SPEC_FLAGS
from vm_iopolicy.util.errors import Busy

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.inspection import Inspection

XL_RATE = re.compile(r"([0-9]{1,10})([GMK]?)([Bb])/s(?:@.*)?")
PER_QUEUE = "xl's rate= holds for each queue; this would add a limit on all of them together"


def read(inspection: Inspection) -> CurrentSettings:
    views = [
        _of_config(editing.without_edits(revision.config)) for revision in inspection.revisions
    ]
    return CurrentSettings([*views, *_of_guest(inspection)], lambda _: [])


def _of_config(config: Config) -> SourceSettings:
    described, settings = guest_devices.of_config(config), []
    for spec, disk in zip(config.disks, described.disks, strict=True):
        for setting in _backing(disk, disk.backing == TAP and disk.direct):
            if disk.backing == LOOP and not guest_devices.is_file(disk.target):
                why = "the loop device is set up elsewhere, with or without direct I/O"
            elif disk.backing == LOOP and {"tap", "tap2", "tapdisk"}.intersection(spec.prefixes):
                why = f"the config says {':'.join(spec.prefixes)}:, which xl ignores"
            else:
                why = setting.obstacle
            settings.append(setting.with_obstacle(why))
        settings += _flags(disk, spec)
    rates = [_rate_in_config(nic["rate"]) if "rate" in nic else None for nic in config.nics]
    return _view(config.origin, described, settings, rates)


def _of_guest(inspection: Inspection) -> Iterator[SourceSettings]:
    domid = identity.domid_of(inspection.guest.uuid)
    if domid is None:
        return
    with xenstore.connect() as store:
        if not (who := identity.identify(store, domid)):
            return
        if observe.is_starting(store, domid):
            raise Busy("the domain is starting", "import it when that is over")
        live = observe.observe(store, who)
        live = live._replace(disks=sorted(live.disks, key=lambda disk: disk.name))
        rates = [
            _rate_in_xenstore(store.read(f"backend/vif/{domid}/{nic.devid}/rate"))
            for nic in live.nics
        ]
    direct = {disk.name for disk in inspection.guest.disks if disk.direct}
    settings: list[ImportedSetting] = []
    for disk in live.disks:
        settings += [*_backing(disk, disk.name in direct), *_flags(disk, None)]
    yield _view(RUNNING, live, settings, rates)


def _view(
    title: str,
    described: GuestDevices,
    settings: list[ImportedSetting],
    rates: Sequence[int | str | None],
) -> SourceSettings:
    # xl invents an address at each start unless the config has one, so the position is used.
    nics = {nic.names[0]: nic.names for nic in described.nics}
    limited = [
        ImportedSetting((NETWORK, nic.names[0]), {"egress": rate}, PER_QUEUE)
        for nic, rate in zip(described.nics, rates, strict=True)
        if rate
    ]
    disks = {disk.name: disk.removable for disk in described.disks}
    return SourceSettings(title, disks, nics, settings + limited)


def _backing(disk: XenDisk, direct: bool) -> Iterator[ImportedSetting]:
    """`cache` is always given with loop and tap, because without it they would mean direct I/O."""
    if disk.removable or not disk.target or disk.backing == ELSEWHERE or disk.script:
        return
    cache = {} if disk.backing == PHY else {"cache": "none" if direct else "writeback"}
    yield ImportedSetting((DISKS, disk.name), {"backing": disk.backing, **cache})


def _flags(disk: XenDisk, spec: DiskSpec | None) -> Iterator[ImportedSetting]:
    """A running guest has no `spec`, so there a flag counts as implied if it has xl's default."""
    for key, flag in DISK_SPEC_FLAGS.items():
        if not disk.removable and (disk.writable or not flag.needs_writable_disk):
            is_on = getattr(disk, flag.field)
            implied = getattr(spec, flag.field) is None if spec else is_on == flag.default
            yield ImportedSetting(
                (DISKS, disk.name), {key: flag.on if is_on else flag.off}, implied=implied
            )


def _rate_in_config(text: str) -> int | str:
    """Convert xl's rate= to bits per second. Return the text unchanged if it is not understood."""
    found = XL_RATE.fullmatch(text)
    if not found:
        return text
    unit: int = 1000 ** " KMG".index(found[2] or " ")
    return int(found[1]) * unit * (8 if found[3] == "B" else 1)


def _rate_in_xenstore(text: str | None) -> int | None:
    """Convert BYTES,MICROSECONDS to bits per second. netback takes other text as no limit."""
    found = re.fullmatch(r"([0-9]{1,20}),([1-9][0-9]{0,19})", text or "")
    return int(found[1]) * 8 * 10**6 // int(found[2]) if found else None
