"""The migration driver for guests that xl runs. `MigrationDriver` describes its methods."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING

from vm_iopolicy.host.block import images
from vm_iopolicy.hypervisors.libvirt import disk_paths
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
from vm_iopolicy.hypervisors.xen import enforce, guest_devices, tags
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.migrate import compatibility, handshake, manifest
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.hypervisors.xen.xl import config_files, editing, toolstack
from vm_iopolicy.hypervisors.xen.xl.config import Config, encode
from vm_iopolicy.hypervisors.xen.xl.toolstack import xl
from vm_iopolicy.policy import store as policy_store
from vm_iopolicy.state import domain_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.engine.guest import GuestDisk
    from vm_iopolicy.policy.runtime.resolved import Policy

POLL = 0.02


class XenMigrationDriver:
    hypervisor = manifest.HYPERVISOR

    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def names(self) -> list[str]:
        with xenstore.connect() as store:
            running = {domain.name for domain in identity.running_domains(store)}
        return sorted(running | {config.name for config in self._configs() if config.name})

    def describe_guest(self, name: str) -> Manifest:
        configs, running = self._configs(name), _domains_named(name)
        if not (configs or running):
            raise Gone(f"Xen has no domain {name!r}", "xl list shows those that run")
        with xenstore.connect() as store:
            live = observe.observe(store, running[0]) if running else None
        uuid = running[0].uuid if running else configs[0].uuid
        origins = {config.origin for config in configs}
        autos = (os.path.join(folder, config_files.AUTO) for folder in self._folders())
        entries = (f"{auto}/{e}" for auto in autos if os.path.isdir(auto) for e in os.listdir(auto))
        links = [e for e in entries if os.path.islink(e) and os.path.realpath(e) in origins]
        return manifest.describe_guest(name, uuid, self.state(name), live, configs, links)

    def state(self, name: str) -> str:
        running = _domains_named(name)
        if any(domain.in_transit for domain in running):
            return IN_TRANSIT
        flags = toolstack.flags(running[0].domid) if running else ""
        if not flags:
            return OFF
        return IN_TRANSIT if "ss" in flags else PAUSED if "p" in flags else RUNNING

    def named_disks(self) -> list[tuple[str, str]]:
        configs, broken = config_files.scan(self._folders())
        disks = [(c.name or "", d) for c in configs for d in guest_devices.of_config(c).disks]
        found = [
            (name, path)
            for name, disk in disks
            for path in filter(None, [disk.target, *images.backing_files(disk.target, disk.format)])
        ]
        # Any path in a config that cannot be parsed may be a disk.
        for origin, _ in broken:
            with suppress(OSError), open(origin, errors="replace", encoding="utf-8") as file:
                owner = f"the invalid xl config {origin}"
                found += [(owner, path) for path in re.findall(r"""/[^\s,;'"\]]+""", file.read())]
        # A libvirt domain is another guest, even if an xl config has the same name.
        return found + [
            (f"libvirt's domain {name}", path) for name, path in disk_paths.of_all_domains()
        ]

    def set_disk_device(self, name: str, disk: str, device: str) -> None:
        with domain_files.lock(self._paths, enforce.key_of(name)):
            for config in self._configs(name):
                config_files.rewrite(
                    config.origin, config.text, editing.repoint(config, disk, device)
                )

    def notify_resize(self, name: str, device: str, size: int) -> None:
        """Do nothing, because blkback notices the new size by itself."""

    def obstacles(self, guest: Manifest, suspend: bool, copying: bool) -> list[str]:
        found = list(compatibility.obstacles(guest, suspend))
        if copying:
            found.append(
                "has local disks outside a two-tier volume, which xl cannot copy; stop it, "
                f"and then migrate it or run: vm-iopolicy volume adopt {guest.name} --vg VG"
            )
        return found + (["is being migrated or saved"] if guest.state == IN_TRANSIT else [])

    def names_on_host(self, guest: Manifest) -> set[str]:
        """Return none, because xl sends the config of the running guest as it is."""
        return set()

    def renamed(self, guest: Manifest, renames: Renames) -> Manifest:
        if any(renames):
            raise Refused(
                "under Xen, --map can only choose where a two-tier volume goes",
                "give the destination the same names for everything else",
            )
        return guest

    def trim(self, name: str) -> None:
        raise Refused("Xen has no guest agent", "run fstrim -a in the guest")

    def send(
        self, guest: Manifest, options: SendOptions, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        domid, stopped_at = _domains_named(guest.name)[0].domid, None
        with tempfile.TemporaryFile() as output, xenstore.connect() as store, ExitStack() as stack:
            ssh = SSH
            if options.handover:
                options.handover.before_memory()
                if not options.suspend:
                    ssh = stack.enter_context(handshake.relayed(options.handover))
            store.watch(f"/local/domain/{domid}/control/shutdown")
            store.changes(wait=True)  # A new watch always fires once.
            children = _launch(domid, options, ssh, output)
            while None in [child.poll() for child in children]:
                time.sleep(POLL if stopped_at is None else 0.1)
                if stopped_at is None and store.changes(wait=False):
                    stopped_at = time.monotonic()
                if not watch(None):
                    children[0].terminate()
            if any(child.returncode for child in children):
                output.seek(0)
                lines = output.read().decode(errors="replace").strip().splitlines()
                raise Error("\n".join(["xl could not move the guest:", *lines[-8:]]))
        return SendResult(None, stopped_at)

    def may_have_resumed(self, name: str) -> bool:
        """xl renames the arriving domain only after it has decided never to resume this one."""
        return False

    def has_left(self, name: str) -> bool:
        return self.state(name) in (OFF, IN_TRANSIT)

    def wake(self, guest: Manifest) -> None:
        for domain in _domains_named(guest.name):
            if domain.in_transit:
                xl("rename", str(domain.domid), guest.name)
            if "ss" in toolstack.flags(domain.domid):
                toolstack.cancel_suspend(domain.domid)
            if "p" in toolstack.flags(domain.domid) and guest.state == RUNNING:
                xl("unpause", str(domain.domid))

    def remove(self, guest: Manifest) -> None:
        for path in [*guest.details["links"], *map(_hidden_path, guest.details["configs"])]:
            files.remove_durably(path)

    def spare_memory(self) -> int:
        return compatibility.spare_memory(toolstack.info())

    def incompatibilities(self, guest: Manifest, policy: Policy | None) -> list[str]:
        found = ["a domain of that name is running"] if _domains_named(guest.name) else []
        theirs = {
            path: _without_our_edits(Config(text, path))
            for path, text in guest.details["configs"].items()
        }
        ours = {config.origin: _without_our_edits(config) for config in self._configs(guest.name)}
        for path in {*theirs, *ours}:
            if os.path.lexists(path) and theirs.get(path) != ours.get(path):
                found.append(f"{path} is not the source's config; make them equal, or remove it")
        return found + list(compatibility.incompatibilities(guest, toolstack.info()))

    def expected_findings(self, guest: Manifest, policy: Policy, device: str) -> list[Finding]:
        found = []
        for path, text in guest.details["configs"].items():
            machine = guest_devices.of_config(Config(text, path))
            disks = [d if d.removable else d._replace(target=device) for d in machine.disks]
            host = policy_store.load(self._paths).host
            requirements = Requirements(machine._replace(disks=disks), policy, host, self._paths)
            requirements.check()
            found += [setting.expectation() for setting in requirements.settings]
        return found

    def network_disks(self, guest: Manifest) -> list[GuestDisk]:
        """Return none, because Xen can cap only a disk that a device of dom0 serves."""
        return []

    def pool_folder(self, pool: str) -> str | None:
        return None

    def prepare_to_receive(self, guest: Manifest) -> None:
        """Do nothing, because xl needs no preparation."""

    def stop_receiving(self, guest: Manifest) -> None:
        """Do nothing, because nothing was prepared."""

    def await_change(self, name: str, seconds: float) -> None:
        give_up, before = time.monotonic() + seconds, _domids_and_transit(name)
        while time.monotonic() < give_up and _domids_and_transit(name) == before:
            time.sleep(5 * POLL)

    def resume(self, name: str) -> None:
        (domain,) = _domains_named(name)
        # Apply the policy now. Without a NIC, none of our scripts has run for the guest, and the
        # service may be stopped.
        with suppress(Error, OSError), xenstore.connect() as store:
            enforce.apply_own_policy(store, domain, policy_store.load(self._paths), self._paths)
        xl("unpause", str(domain.domid))

    def start(self, guest: Manifest) -> None:
        if not guest.details["configs"]:
            raise Refused(f"{guest.name} has no config to start it from")
        # xl leaves a process behind that would keep our pipes open.
        argv = ["systemd-run", "--scope", "--quiet", "xl", "create", min(guest.details["configs"])]
        with tempfile.TemporaryFile() as output:
            if subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output):
                output.seek(0)
                raise Error(f"xl create failed: {output.read().decode(errors='replace').strip()}")

    def hide_config(self, guest: Manifest) -> None:
        tags.remember(guest.uuid, guest.id.tags())
        for path in guest.details["configs"]:
            _rename(path, _hidden_path(path))

    def unhide_config(self, guest: Manifest) -> None:
        for path in guest.details["configs"]:
            _rename(_hidden_path(path), path)

    def install(self, guest: Manifest) -> None:
        self.unhide_config(guest)
        for path, text in guest.details["configs"].items():
            if not os.path.lexists(path):
                files.write_atomically(path, encode(text), guest.details["modes"][path])
        for link, path in guest.details["links"].items():
            if not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)
                files.flush_folder(os.path.dirname(link))

    def destroy(self, name: str) -> None:
        for domain in _domains_named(name):
            try:
                xl("destroy", str(domain.domid))
            except Error:
                if domain.domid in (other.domid for other in _domains_named(name)):
                    raise

    def _folders(self) -> list[str]:
        return config_files.folders_of(policy_store.load(self._paths).host)

    def _configs(self, name: str | None = None) -> list[Config]:
        return [
            config
            for config in config_files.scan(self._folders()).configs
            if name in (None, config.name)
        ]


def _launch(
    domid: int, options: SendOptions, ssh: str, output: IO[bytes]
) -> list[subprocess.Popen[bytes]]:
    """Start the processes that send the guest. They leave it paused on the destination."""
    quiet = subprocess.DEVNULL
    if not options.suspend:
        argv = ["xl", "migrate", "-p", "-s", ssh, str(domid), options.host]
        return [subprocess.Popen(argv, stdin=quiet, stdout=output, stderr=output)]
    # With -p the guest stays here too, until it is known to have arrived.
    save = ["xl", "save", "-p", str(domid), "/dev/stdout"]
    saver = subprocess.Popen(save, stdin=quiet, stdout=subprocess.PIPE, stderr=output)
    assert saver.stdout
    with saver.stdout:
        restore = [SSH, options.host, "xl", "restore", "-p", "/dev/stdin"]
        return [saver, subprocess.Popen(restore, stdin=saver.stdout, stdout=output, stderr=output)]


def _domains_named(name: str) -> list[Identity]:
    """Return the Xen domains of this name. During a migration there can be two."""
    with xenstore.connect() as store:
        return [domain for domain in identity.running_domains(store) if domain.name == name]


def _domids_and_transit(name: str) -> list[tuple[int, bool]]:
    return [(domain.domid, domain.in_transit) for domain in _domains_named(name)]


def _without_our_edits(config: Config) -> str:
    """Return the config's text without our edits, which may differ between the two hosts."""
    try:
        return editing.without_edits(config).text
    except Refused:
        return config.text


def _hidden_path(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.migrating")


def _rename(old: str, new: str) -> None:
    if os.path.lexists(old) and not os.path.lexists(new):
        os.rename(old, new)
        files.flush_folder(os.path.dirname(new))
