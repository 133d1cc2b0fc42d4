"""The migration driver for libvirt's QEMU domains. `MigrationDriver` describes its methods."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.host import hugepages
from vm_iopolicy.hypervisors.libvirt import disk_paths, guest_description, throttle_caps
from vm_iopolicy.hypervisors.libvirt.connection import (
    Connection,
    DomainHandle,
    api,
    pump_events,
    translated,
)
from vm_iopolicy.hypervisors.libvirt.host_requirements import requirements_on_host
from vm_iopolicy.hypervisors.libvirt.migrate import compatibility, manifest, sockets
from vm_iopolicy.hypervisors.libvirt.migrate.write_throttle import WriteThrottle
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.hypervisors.migration_driver import (
    IN_TRANSIT,
    OFF,
    PAUSED,
    RUNNING,
    SSH,
    Manifest,
    Renames,
    SendOptions,
    SendResult,
    Traffic,
)
from vm_iopolicy.policy import store
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Error, Gone
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

if TYPE_CHECKING:
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.engine.guest import GuestDisk
    from vm_iopolicy.policy.runtime.resolved import Policy

MIGRATING = (api.VIR_DOMAIN_PAUSED_MIGRATION, api.VIR_DOMAIN_PAUSED_STARTING_UP)
MIGRATED = api.VIR_DOMAIN_SHUTOFF, api.VIR_DOMAIN_SHUTOFF_MIGRATED
JOB_TIMEOUT = 60.0
KEEPALIVE_INTERVAL, FEWEST_KEEPALIVES = 5, 5


class QemuMigrationDriver:
    hypervisor = manifest.HYPERVISOR

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._changed = threading.Event()
        self._stopped_at: dict[str, float] = {}
        self._sending = threading.Lock()
        self._remote_handle: Any = None
        self._has_sent = False
        pump_events()
        self._connection = self._connect()

    def names(self) -> list[str]:
        return [domain.name for domain in self._local().domains()]

    def describe_guest(self, name: str) -> Manifest:
        with self._domain(name) as domain:
            return manifest.describe_guest(domain, _state(domain))

    def state(self, name: str) -> str:
        with suppress(Gone), self._domain(name) as domain:
            return _state(domain)
        return OFF

    def named_disks(self) -> list[tuple[str, str]]:
        found = []
        for domain in self._local().domains():
            with suppress(Gone), translated():
                for xml in filter(None, [domain.stored_xml(), domain.live_xml()]):
                    found += [(domain.name, p) for p in disk_paths.paths_in(Definition(xml))]
        return list(dict.fromkeys(found))

    def set_disk_device(self, name: str, disk: str, device: str) -> None:
        with self._domain(name) as domain, domain_files.lock(self._paths, domain.uuid):
            definition = Definition(domain.stored_xml() or "")
            element, editor = definition.disks[disk], definition.editor
            element.set("type", "block")
            editor.ensure(element, "driver").set("type", "raw")
            for backing in children(element, "backingStore"):
                editor.remove(backing)
            editor.ensure(element, "source").attrib = {"dev": device}
            domain.define(definition)

    def notify_resize(self, name: str, device: str, size: int) -> None:
        with suppress(Gone), self._domain(name) as domain:
            if xml := domain.live_xml():
                definition = Definition(xml)
                for disk in guest_description.disks_of(definition):
                    driver = child(definition.disks[disk.name], "driver")
                    is_raw = driver is not None and driver.get("type") == "raw"
                    if is_raw and os.path.realpath(disk.path or "/") == os.path.realpath(device):
                        domain.handle.blockResize(
                            disk.name, size, api.VIR_DOMAIN_BLOCK_RESIZE_BYTES
                        )

    def obstacles(self, guest: Manifest, suspend: bool, copying: bool) -> list[str]:
        found = list(manifest.obstacles(guest))
        if suspend:
            found.append("can move live; --suspend is for Xen")
        with self._domain(guest.name) as domain:
            if guest.state != OFF:
                disks = (drive.name for drive in guest.drives if drive.is_live)
                busy = filter(domain.handle.blockJobInfo, disks)
                found += [f"has a block job on {disk}; virsh blockjob shows it" for disk in busy]
                found += sockets.obstacles(guest)
            return found + list(filter(None, [domain.why_busy()]))

    def names_on_host(self, guest: Manifest) -> set[str]:
        return manifest.names_on_host(guest)

    def renamed(self, guest: Manifest, renames: Renames) -> Manifest:
        return manifest.renamed(guest, renames)

    def trim(self, name: str) -> None:
        with self._domain(name) as domain:
            domain.handle.fSTrim(None, 0)

    def send(
        self, guest: Manifest, options: SendOptions, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        self._stopped_at.pop(guest.name, None)
        relay = sockets.Relay(guest, options.handover) if options.handover else None
        relaying: AbstractContextManager[object] = relay or nullcontext()
        uri = relay.uri if relay else _ssh_uri(options.host)
        connecting = self._connect_to(uri, options.link_timeout)
        with relaying, self._domain(guest.name) as domain, connecting as remote:
            parameters, flags = _parameters(guest, options)
            if options.max_downtime:
                domain.handle.migrateSetMaxDowntime(round(1000 * options.max_downtime))
            start = partial(in_background, domain.handle.migrate3, remote, parameters, flags)
            job: Future[Any] = throttle_caps.start_without_caps(domain, self._paths, start)
            is_divided = len(options.copied) > 1
            with WriteThrottle(domain, options.copied) as throttle:
                while not job.done():
                    with suppress(api.libvirtError, TimeoutError):
                        job.exception(0.5)
                    if options.bandwidth and is_divided:
                        is_divided = not _give_memory_all_of(options.bandwidth, domain)
                    throttle.adjust()
                    if not job.done() and not watch(_traffic(domain, throttle.is_first_pass)):
                        with suppress(api.libvirtError):
                            domain.handle.abortJob()
            arrived, self._has_sent = job.result(), True
            done: dict[str, int] = {}
            with suppress(api.libvirtError):
                done = arrived.jobStats(api.VIR_DOMAIN_JOB_STATS_COMPLETED)
        return SendResult(done.get("memory_processed"), self._stopped_at.get(guest.name))

    def may_have_resumed(self, name: str) -> bool:
        """If the connection fails, libvirt resumes the guest even if it has already arrived."""
        with self._sending:
            return not self._has_sent and not (
                self._remote_handle and self._remote_handle.isAlive()
            )

    def has_left(self, name: str) -> bool:
        with suppress(Gone), self._domain(name) as domain:
            return tuple(domain.handle.state()) == MIGRATED
        return False

    def wake(self, guest: Manifest) -> None:
        sockets.remove_folder(guest)  # A worker that was killed has left it.
        give_up = time.monotonic() + JOB_TIMEOUT
        with suppress(Gone), self._domain(guest.name) as domain:
            while domain.handle.isActive() and domain.why_busy():
                if time.monotonic() > give_up:
                    raise Error(f"{guest.name} {domain.why_busy()}")
                with suppress(api.libvirtError):
                    domain.handle.abortJob()
                time.sleep(0.5)
            if _state(domain) == IN_TRANSIT and guest.state == RUNNING:
                domain.handle.resume()

    def remove(self, guest: Manifest) -> None:
        sockets.remove_folder(guest)
        keep = api.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | api.VIR_DOMAIN_UNDEFINE_KEEP_TPM
        with suppress(Gone), self._domain(guest.name) as domain:
            if domain.handle.isPersistent() and domain.uuid == guest.uuid:
                domain.handle.undefineFlags(keep)

    def spare_memory(self) -> int:
        size = hugepages.default_size()
        return hugepages.spare_memory() + size * hugepages.available(size)

    def incompatibilities(self, guest: Manifest, policy: Policy | None) -> list[str]:
        with translated():
            host = store.load(self._paths).host
            return list(compatibility.incompatibilities(self._local().handle, guest, policy, host))

    def expected_findings(self, guest: Manifest, policy: Policy, device: str) -> list[Finding]:
        host = store.load(self._paths).host
        definition = manifest.definitions(guest)[0]
        seen = guest_description.guest_of(definition, running=False)
        disks = [d._replace(path=device) if d.path and not d.removable else d for d in seen.disks]
        settings = requirements_on_host(
            definition,
            seen._replace(disks=disks),
            policy,
            disk_controllers.HostDisks(host, self._paths),
        )
        return [setting.expectation() for setting in settings]

    def network_disks(self, guest: Manifest) -> list[GuestDisk]:
        found = guest_description.disks_of(manifest.definitions(guest)[0])
        return [disk for disk in found if disk.uri]

    def pool_folder(self, pool: str) -> str | None:
        with translated():
            if pool not in (handle := self._local().handle).listStoragePools():
                return None
            xml = handle.storagePoolLookupByName(pool).XMLDesc()
        return text(child(tree.parse(xml, f"the pool {pool}"), "pool", "target", "path"))

    def prepare_to_receive(self, guest: Manifest) -> None:
        self._refresh_pools(guest)
        with translated():
            sockets.create_folder_for_qemu(guest, self._local().handle.getCapabilities())

    def stop_receiving(self, guest: Manifest) -> None:
        sockets.remove_folder(guest)

    def await_change(self, name: str, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def resume(self, name: str) -> None:
        with self._domain(name) as domain:
            domain.handle.resume()

    def start(self, guest: Manifest) -> None:
        if guest.details["stored"]:
            with self._domain(guest.name) as domain:
                domain.handle.create()
        else:
            with translated():
                self._local().handle.createXML(guest.details["live"])

    def hide_config(self, guest: Manifest) -> None:
        """Do nothing, because the hook sees every start and can refuse it."""

    def unhide_config(self, guest: Manifest) -> None:
        """Do nothing, because nothing was hidden."""

    def install(self, guest: Manifest) -> None:
        if stored := guest.details["stored"]:
            if self.state(guest.name) == OFF:
                self._refresh_pools(guest)
            with translated(), domain_files.lock(self._paths, guest.uuid or ""):
                self._local().handle.defineXML(stored).setAutostart(guest.details["autostart"])
            # libvirt does not flush the folder, and the source is about to delete its definition.
            os.sync()

    def destroy(self, name: str) -> None:
        try:
            with self._domain(name) as domain:
                if domain.handle.isActive():
                    domain.handle.destroy()
        except Error:
            if self.state(name) != OFF:
                raise

    def _refresh_pools(self, guest: Manifest) -> None:
        """A storage pool does not notice a volume that was created outside libvirt."""
        pools = {p for each in manifest.definitions(guest) for p in compatibility.pools(each)}
        with translated():
            for pool in pools:
                self._local().handle.storagePoolLookupByName(pool).refresh()

    def _connect(self) -> Connection:
        connection = Connection()
        lifecycle = api.VIR_DOMAIN_EVENT_ID_LIFECYCLE
        connection.handle.domainEventRegisterAny(None, lifecycle, self._on_event, None)
        return connection

    def _local(self) -> Connection:
        if not self._connection.handle.isAlive():
            self._connection = self._connect()
        return self._connection

    def _on_event(self, _: Any, handle: Any, event: int, *_more: Any) -> None:
        if event == api.VIR_DOMAIN_EVENT_SUSPENDED:
            self._stopped_at.setdefault(handle.name(), time.monotonic())
        self._changed.set()

    @contextmanager
    def _connect_to(self, uri: str, timeout: int) -> Iterator[Any]:
        remote = api.open(uri)
        self._remote_handle, self._has_sent = remote, False
        try:
            count = max(FEWEST_KEEPALIVES, math.ceil(timeout / KEEPALIVE_INTERVAL))
            remote.setKeepAlive(KEEPALIVE_INTERVAL, count)
            yield remote
        finally:
            with self._sending:
                self._remote_handle = None
            with suppress(api.libvirtError):
                remote.close()

    @contextmanager
    def _domain(self, name: str) -> Iterator[DomainHandle]:
        connection = self._local()
        with translated():
            yield DomainHandle(connection, connection.handle.lookupByName(name))


def _state(domain: DomainHandle) -> str:
    state, reason = domain.handle.state()
    if state == api.VIR_DOMAIN_PAUSED:
        return IN_TRANSIT if reason in MIGRATING else PAUSED
    return OFF if state == api.VIR_DOMAIN_SHUTOFF else RUNNING


def _bracketed(host: str) -> str:
    user, at, name = host.rpartition("@")
    return f"{user}{at}[{name}]" if ":" in name else host


def _ssh_uri(host: str) -> str:
    return f"qemu+ssh://{_bracketed(host)}/system?no_tty=1&command={quote(SSH)}"


def _parameters(guest: Manifest, options: SendOptions) -> tuple[dict[str, Any], int]:
    parameters: dict[str, Any] = {}
    if options.handover:
        parameters["migrate_uri"] = sockets.uri(guest, sockets.MEMORY)
        if options.copied:
            parameters["disks_uri"] = sockets.uri(guest, sockets.DISKS)
    else:
        parameters["migrate_uri"] = f"tcp://{_bracketed(options.address)}"
        # QEMU would otherwise accept the memory and the disks from anybody, on every address.
        parameters["listen_address"] = options.address
    if any(options.renames):
        parameters["destination_xml"] = manifest.renamed(guest, options.renames).details["live"]
    if options.bandwidth:
        # libvirt allows this many MiB a second to each disk, and then to the memory.
        parameters["bandwidth"] = max(1, options.bandwidth // max(1, len(options.copied)) >> 20)
    flags = api.VIR_MIGRATE_LIVE | api.VIR_MIGRATE_AUTO_CONVERGE | api.VIR_MIGRATE_ABORT_ON_ERROR
    flags |= api.VIR_MIGRATE_PAUSED
    if options.copied:
        parameters["migrate_disks"] = options.copied
        # Only the top image of a disk is copied. The destination already has those beneath it.
        has_backing = any(drive.backing for drive in guest.drives if drive.name in options.copied)
        flags |= api.VIR_MIGRATE_NON_SHARED_INC if has_backing else api.VIR_MIGRATE_NON_SHARED_DISK
        # Never add VIR_MIGRATE_NON_SHARED_SYNCHRONOUS_WRITES. When such a mirror fails or is
        # cancelled, QEMU frees a bitmap that the guest's writes in flight still use, and can crash.
    return parameters, flags


def _give_memory_all_of(bandwidth: int, domain: DomainHandle) -> bool:
    """Return whether that was done. It must wait until the disks are copied."""
    with suppress(api.libvirtError):
        if domain.handle.jobStats().get("memory_total"):
            domain.handle.migrateSetMaxSpeed(max(1, bandwidth >> 20))
            return True
    return False


def _traffic(domain: DomainHandle, is_first_pass: bool) -> Traffic | None:
    with suppress(api.libvirtError, KeyError):
        job = domain.handle.jobStats()
        return Traffic(job["data_processed"], job["data_total"], is_first_pass)
    return None
