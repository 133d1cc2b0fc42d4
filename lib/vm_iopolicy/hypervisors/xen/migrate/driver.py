"""The migration driver for guests that xl runs. `MigrationDriver` describes its methods."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from vm_iopolicy.hypervisors.libvirt import stored_disks
from vm_iopolicy.hypervisors.migration_driver import (
    IN_TRANSIT,
    OFF,
    PAUSED,
    RUNNING,
    SSH,
    Manifest,
    SendOptions,
    SendResult,
    Traffic,
)
from vm_iopolicy.hypervisors.xen import enforce, guest_devices
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.driver import config_folders
from vm_iopolicy.hypervisors.xen.migrate import compatibility, manifest
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.hypervisors.xen.xl import config_files, editing, toolstack
from vm_iopolicy.hypervisors.xen.xl.config import Config, encode
from vm_iopolicy.hypervisors.xen.xl.toolstack import xl
from vm_iopolicy.policy import store as policy_store
from vm_iopolicy.state import domain_state
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.policy.runtime.resolved import Policy

POLL = 0.02


class XenMover:
    hypervisor = manifest.HYPERVISOR

    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def names(self) -> list[str]:
        with xenstore.connect() as store:
            running = {who.name for who in identity.everyone(store)}
        return sorted(running | {config.name for config in self._configs() if config.name})

    def portray(self, name: str) -> Manifest:
        configs, runs = self._configs(name), _runs(name)
        if not (configs or runs):
            raise Gone(f"Xen has no domain {name!r}", "xl list shows those that run")
        with xenstore.connect() as store:
            live = observe.observe(store, runs[0]) if runs else None
        uuid = runs[0].uuid if runs else configs[0].uuid
        origins = {config.origin for config in configs}
        autos = (os.path.join(folder, config_files.AUTO) for folder in self._folders())
        entries = (f"{auto}/{e}" for auto in autos if os.path.isdir(auto) for e in os.listdir(auto))
        links = [e for e in entries if os.path.islink(e) and os.path.realpath(e) in origins]
        return manifest.portray(name, uuid, self.state(name), live, configs, links)

    def state(self, name: str) -> str:
        runs = _runs(name)
        if any(who.in_transit for who in runs):
            return IN_TRANSIT
        flags = toolstack.flags(runs[0].domid) if runs else ""
        if not flags:
            return OFF
        return IN_TRANSIT if "ss" in flags else PAUSED if "p" in flags else RUNNING

    def named_disks(self) -> list[tuple[str, str]]:
        found = [(c.name or "", d.target) for c in self._configs() for d in c.disks if d.target]
        # A libvirt domain is another guest, even if an xl config has the same name.
        return found + [
            (f"libvirt's domain {name}", path) for name, path in stored_disks.of_all_domains()
        ]

    def repoint(self, name: str, disk: str, device: str) -> None:
        with domain_state.lock(self._paths, enforce.key_of(name)):
            for config in self._configs(name):
                config_files.rewrite(
                    config.origin, config.text, editing.repoint(config, disk, device)
                )

    def resized(self, name: str, device: str, size: int) -> None:
        """Do nothing, because blkback notices the new size by itself."""

    def obstacles(self, guest: Manifest, suspend: bool, copying: bool) -> list[str]:
        found = list(manifest.obstacles(guest, suspend))
        if copying:
            found.append(
                "has no two-tier volume, and xl cannot copy disks; "
                f"stop it, and run: vm-iopolicy volume adopt {guest.name} --vg VG"
            )
        return found + (["is being migrated or saved"] if guest.state == IN_TRANSIT else [])

    def send(
        self, guest: Manifest, passage: SendOptions, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        domid, stopped_at = _runs(guest.name)[0].domid, None
        with tempfile.TemporaryFile() as said, xenstore.connect() as store:
            store.watch(f"/local/domain/{domid}/control/shutdown")
            store.changes(wait=True)  # A new watch always fires once.
            children = _launch(domid, passage, said)
            while None in [child.poll() for child in children]:
                time.sleep(POLL if stopped_at is None else 0.1)
                if stopped_at is None and store.changes(wait=False):
                    stopped_at = time.monotonic()
                if not watch(None):
                    children[0].terminate()
            if any(child.returncode for child in children):
                said.seek(0)
                lines = said.read().decode(errors="replace").strip().splitlines()
                raise Error("\n".join(["xl could not move the guest:", *lines[-8:]]))
        return SendResult(None, stopped_at)

    def may_run_on(self, name: str) -> bool:
        """xl renames the arriving domain only after it has decided never to resume this one."""
        return False

    def has_left(self, name: str) -> bool:
        return self.state(name) in (OFF, IN_TRANSIT)

    def wake(self, guest: Manifest) -> None:
        for who in _runs(guest.name):
            if who.in_transit:
                xl("rename", str(who.domid), guest.name)
            if "ss" in toolstack.flags(who.domid):
                toolstack.cancel_suspend(who.domid)
            if "p" in toolstack.flags(who.domid) and guest.state == RUNNING:
                xl("unpause", str(who.domid))

    def remove(self, guest: Manifest) -> None:
        for path in [*guest.details["links"], *map(_concealed, guest.details["configs"])]:
            files.remove_durably(path)

    def spare_memory(self) -> int:
        return compatibility.spare_memory(toolstack.info())

    def objections(self, guest: Manifest, policy: Policy | None) -> list[str]:
        found = ["a domain of that name is running"] if _runs(guest.name) else []
        theirs = {path: _own(Config(text, path)) for path, text in guest.details["configs"].items()}
        ours = {config.origin: _own(config) for config in self._configs(guest.name)}
        for path in {*theirs, *ours}:
            if os.path.lexists(path) and theirs.get(path) != ours.get(path):
                found.append(f"{path} is not the source's config; make them equal, or remove it")
        return found + list(compatibility.objections(guest, toolstack.info()))

    def expectations(self, guest: Manifest, policy: Policy, device: str) -> list[Finding]:
        found = []
        for path, text in guest.details["configs"].items():
            seen = guest_devices.of_config(Config(text, path))
            disks = [d if d.removable else d._replace(target=device) for d in seen.disks]
            host = policy_store.load(self._paths).host
            demands = Requirements(seen._replace(disks=disks), policy, host, self._paths, False)
            demands.check()
            found += [setting.expectation() for setting in demands.settings]
        return found

    def make_ready(self, guest: Manifest) -> None:
        """Do nothing, because xl needs no preparation."""

    def await_change(self, name: str, seconds: float) -> None:
        give_up, before = time.monotonic() + seconds, _full_names(name)
        while time.monotonic() < give_up and _full_names(name) == before:
            time.sleep(5 * POLL)

    def resume(self, name: str) -> None:
        (who,) = _runs(name)
        # Apply the policy now. Without a NIC, none of our scripts has run for the guest, and the
        # service may be stopped.
        with suppress(Error, OSError), xenstore.connect() as store:
            enforce.follow(store, who, policy_store.load(self._paths), self._paths)
        xl("unpause", str(who.domid))

    def start(self, guest: Manifest) -> None:
        if not guest.details["configs"]:
            raise Refused(f"{guest.name} has no config to start it from")
        # xl leaves a process behind that would keep our pipes open.
        argv = ["systemd-run", "--scope", "--quiet", "xl", "create", min(guest.details["configs"])]
        with tempfile.TemporaryFile() as said:
            if subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=said, stderr=said):
                said.seek(0)
                raise Error(f"xl create failed: {said.read().decode(errors='replace').strip()}")

    def conceal(self, guest: Manifest) -> None:
        for path in guest.details["configs"]:
            _rename(path, _concealed(path))

    def reveal(self, guest: Manifest) -> None:
        for path in guest.details["configs"]:
            _rename(_concealed(path), path)

    def install(self, guest: Manifest) -> None:
        self.reveal(guest)
        for path, text in guest.details["configs"].items():
            if not os.path.lexists(path):
                files.write_atomically(path, encode(text), guest.details["modes"][path])
        for link, path in guest.details["links"].items():
            if not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)
                files.flush_folder(os.path.dirname(link))

    def destroy(self, name: str) -> None:
        for who in _runs(name):
            try:
                xl("destroy", str(who.domid))
            except Error:
                if who.domid in (each.domid for each in _runs(name)):
                    raise

    def _folders(self) -> list[str]:
        return config_folders(policy_store.load(self._paths).host)

    def _configs(self, name: str | None = None) -> list[Config]:
        return [
            each for each in config_files.scan(self._folders()).configs if name in (None, each.name)
        ]


def _launch(domid: int, passage: SendOptions, said: IO[bytes]) -> list[subprocess.Popen[bytes]]:
    """Start the processes that send the guest. They leave it paused on the destination."""
    quiet = subprocess.DEVNULL
    if not passage.suspend:
        argv = ["xl", "migrate", "-p", "-s", SSH, str(domid), passage.host]
        return [subprocess.Popen(argv, stdin=quiet, stdout=said, stderr=said)]
    # With -p the guest stays here too, until it is known to have arrived.
    save = ["xl", "save", "-p", str(domid), "/dev/stdout"]
    saver = subprocess.Popen(save, stdin=quiet, stdout=subprocess.PIPE, stderr=said)
    assert saver.stdout
    with saver.stdout:
        restore = [SSH, passage.host, "xl", "restore", "-p", "/dev/stdin"]
        return [saver, subprocess.Popen(restore, stdin=saver.stdout, stdout=said, stderr=said)]


def _runs(name: str) -> list[Identity]:
    """Return the Xen domains of this name. During a migration there can be two."""
    with xenstore.connect() as store:
        return [who for who in identity.everyone(store) if who.name == name]


def _full_names(name: str) -> list[tuple[int, bool]]:
    return [(who.domid, who.in_transit) for who in _runs(name)]


def _own(config: Config) -> str:
    """Return the config's text without our edits, which may differ between the two hosts."""
    try:
        return editing.own(config).text
    except Refused:
        return config.text


def _concealed(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.migrating")


def _rename(old: str, new: str) -> None:
    if os.path.lexists(old) and not os.path.lexists(new):
        os.rename(old, new)
        files.flush_folder(os.path.dirname(new))
