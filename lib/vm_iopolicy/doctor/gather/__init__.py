"""Reads the facts from the host. If a read fails or hangs, only its own facts become unknown."""

from __future__ import annotations

import os
from functools import partial

from vm_iopolicy.doctor.facts import (
    LIBVIRT,
    XEN,
    Facts,
    HypervisorFacts,
    MatchFacts,
    StorageFacts,
    Unknown,
    guests_of,
)
from vm_iopolicy.doctor.failed_reads import attempt, attempt_each
from vm_iopolicy.doctor.gather import (
    cpu_memory_and_network,
    datastores,
    installation,
    libvirtd_hooks,
    policies,
    qemu,
    storage,
    tuned,
    udev,
    xen,
)
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.hypervisors.xen.hotplug_protocol import STOCK_BLOCK_SCRIPT
from vm_iopolicy.policy import store
from vm_iopolicy.policy.store import PolicySet
from vm_iopolicy.state import pause
from vm_iopolicy.util import times
from vm_iopolicy.util.paths import Paths


def facts(paths: Paths) -> Facts:
    is_dom0 = detect.primary() is detect.Hypervisor.XEN
    # `store.load` would save what it compiles, and doctor must write nothing.
    files = store.preview(paths)
    hypervisors = _hypervisors(files, is_dom0)
    guests = guests_of(hypervisors)
    disks = {disk.path for guest in guests for config in guest.configs for disk in config.disks}
    backings = attempt_each({path: partial(storage.backing, path) for path in disks if path})
    seen = [each for each in backings.values() if isinstance(each, StorageFacts)]
    devices = sorted({device for each in seen for device in each.devices})
    by_udev, by_tuned = (
        attempt(partial(each.external_settings, devices)) for each in (udev, tuned)
    )
    has_external = any(isinstance(each, list) and each for each in (by_udev, by_tuned))
    # An idle libvirtd exits, so look for it only after the connection above has started it again.
    uses_libvirt = detect.Hypervisor.LIBVIRT in detect.available()
    drivers = ["libxl"] * is_dom0 + ["qemu"] * (LIBVIRT in hypervisors)
    is_reachable = not any(isinstance(each, Unknown) for each in hypervisors.values())
    paused = pause.current(paths)
    return Facts(
        is_root=os.geteuid() == 0,
        is_dom0=is_dom0,
        has_xen=kernel_files.exists(STOCK_BLOCK_SCRIPT),
        hypervisors=hypervisors,
        hooks=attempt(lambda: installation.hooks(drivers)) if uses_libvirt else None,
        loading=attempt(lambda: libvirtd_hooks.loading(drivers)) if uses_libvirt else None,
        confinement=attempt(lambda: libvirtd_hooks.confinement(drivers)) if uses_libvirt else None,
        xen_scripts=attempt(installation.xen_scripts),
        service=attempt(lambda: installation.unit("vm-iopolicy.service")),
        paused=times.timestamp(paused.since) if paused else None,
        controllers=attempt(installation.controllers),
        problems=attempt(lambda: policies.problems(files, guests)),
        # Without a hypervisor, this would only wait for the same timeout a second time.
        unmet_settings=attempt(lambda: policies.unmet_settings(files, paths))
        if is_reachable
        else [],
        uncalibrated=attempt(lambda: policies.uncalibrated(files, paths)),
        backings=backings,
        datastores=attempt(lambda: datastores.facts(files, guests)),
        volumes=attempt(storage.volumes) if any(each.volumes for each in seen) else {},
        udev=by_udev,
        tuned=by_tuned,
        policy_settings=attempt(lambda: policies.queue_settings(files, paths))
        if has_external
        else [],
        interfaces=attempt(cpu_memory_and_network.interfaces),
        memory=attempt(cpu_memory_and_network.memory),
        matches=attempt(lambda: policies.matches(files, paths)) if is_reachable else MatchFacts(),
        mitigations=attempt(cpu_memory_and_network.mitigations),
    )


def _hypervisors(files: PolicySet, is_dom0: bool) -> dict[str, HypervisorFacts | Unknown]:
    found: dict[str, HypervisorFacts | Unknown] = {}
    if is_dom0:
        found[XEN] = attempt(lambda: xen.hypervisor(files))
    if detect.Hypervisor.LIBVIRT in detect.available():
        seen = attempt(lambda: qemu.hypervisor(files))
        # On a Xen host libvirtd usually serves only Xen, and has no QEMU driver to ask.
        if not (is_dom0 and isinstance(seen, Unknown) and not qemu.has_definitions()):
            found[LIBVIRT] = seen
    return found
