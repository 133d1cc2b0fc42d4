"""The driver for Xen's domains, whether they run or only have a config. See `hypervisors.base`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import Partial, UpdateJournal
from vm_iopolicy.hypervisors.xen import config_knob, enforce, render_config, tags
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.inspection import Inspection
from vm_iopolicy.hypervisors.xen.update import XenUpdate
from vm_iopolicy.hypervisors.xen.xl import config_files, editing, tags_comment
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Xen:
    title = "Xen"
    listing = "xl list shows those that run; host.yaml's xen.configs says where configs are"

    def __init__(self) -> None:
        self._host_state: object = None

    def domains(self, host: HostSettings) -> list[XenDomain]:
        with xenstore.connect() as store:
            running = identity.running_domains(store)
        instances: dict[str, list[Identity]] = {}
        # In a migration to the same host a domain runs twice. The instance that stays comes first.
        running.sort(key=lambda instance: (instance.in_transit, -instance.domid))
        for instance in running:
            instances.setdefault(instance.name, []).append(instance)
        configs: dict[str, list[Config]] = {}
        for config in config_files.scan(config_files.folders_of(host)).configs:
            configs.setdefault(config.name or "", []).append(config)
        return [
            XenDomain(name, instances.get(name, []), configs.get(name, []))
            for name in sorted({*instances, *configs})
        ]

    def congestion(self) -> None:
        return None

    def warnings(self, policies: PolicySet) -> list[str]:
        found = config_files.scan(config_files.folders_of(policies.host))
        return [error for _, error in found.broken] + [
            f"{config.origin}: {warning}"
            for config in found.configs
            if not policies.concerns(_id_of(config))
            for warning in render_config.Revision(config, None).warnings
        ]

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        domains = self.domains(policies.host)
        for domain in domains:
            with suppress(Error, OSError):
                domain.remember_tags()
        tags.forget_all_but({domain.uuid for domain in domains if domain.is_running()})
        known = [domain.key for domain in domains]
        domain_files.remove_stale_records(paths, known, xen=True, clear_marks=clear_marks)
        with xenstore.connect() as store:
            enforce.release_vanished(store, paths)
            host_state = enforce.host_wide_state(paths)
            earlier, self._host_state = self._host_state, host_state
            if earlier not in (None, host_state):
                for instance in identity.running_domains(store):
                    try:
                        enforce.apply_own_policy(store, instance, policies, paths)
                    except (Error, OSError) as error:
                        log.emit("failed", cause(error), log.ERROR, instance.name)


def _id_of(config: Config) -> DomainId:
    return DomainId(config.name or "", config.uuid, lambda: tags_comment.read(config))


class XenDomain:
    def __init__(self, name: str, instances: list[Identity], configs: list[Config]) -> None:
        self.name = name
        self.key = enforce.key_of(name)
        uuids = [instance.uuid for instance in instances] + [config.uuid for config in configs]
        self.uuid = next(filter(None, uuids), None)
        self._instances = instances
        self._configs = configs
        self.id = DomainId(
            name, self.uuid, lambda: tags.of_guest(self._current_configs(), self.uuid)
        )

    def set_tags(self, tags: Sequence[str]) -> None:
        if not (configs := self._current_configs()):
            hint = "host.yaml's xen.configs says where configs are; under libvirt, edit the XML"
            raise Refused("it has no xl config to keep its tags in", hint)
        for config in configs:
            config_knob.ConfigFile(config).write(tags_comment.with_tags(config.text, tags))
        self.remember_tags()

    def remember_tags(self) -> None:
        for instance in self._instances if self._configs else ():
            tags.remember(instance.uuid, tags.of_guest(self._current_configs(), None))

    def has_edited_definition(self) -> bool:
        return any(map(editing.is_edited, self._current_configs()))

    def access(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_running(self) -> bool:
        return bool(self._instances)

    def answers(self) -> bool:
        """Every call to a Xen guest's QEMU has a short timeout."""
        return True

    def definition_hash(self) -> int | None:
        if self._instances:
            return None
        return hash(tuple((config.origin, config.text) for config in self._configs))

    def is_untouched(self, paths: Paths) -> bool:
        """A running domain never is: beside weighted guests we give it the default weight."""
        return not self._instances and not self.has_edited_definition()

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection:
        configs, live = self._current_configs(), None
        with xenstore.connect() as store:
            if self._instances and identity.identify(store, self._instances[0].domid):
                live = observe.observe(store, self._instances[0])
        return Inspection(live, configs, policy, host, paths)

    def journal(self, paths: Paths) -> UpdateJournal:
        """A config is replaced in one step and stores its own original values, so none is kept."""
        return UpdateJournal()

    def plan_update(
        self, policy: Policy | None, host: HostSettings, paths: Paths, partial: Partial | None
    ) -> XenUpdate:
        return XenUpdate(self.inspect(policy, host, paths), self._instances, host, paths, partial)

    def remove_stray_caps(self, paths: Paths) -> None:
        """There is nothing to do: caps are only in dom0's cgroups, and never in a config."""

    def keep_current_settings(self, host: HostSettings, paths: Paths) -> None:
        with xenstore.connect() as store:
            for instance in self._instances:
                enforce.keep_current_settings(store, instance, host, paths)

    def _current_configs(self) -> list[Config]:
        """Read the configs again: an update or another process may have edited them."""
        self._configs = [fresh for config in self._configs for fresh in self._reread(config)]
        return self._configs

    def _reread(self, config: Config) -> list[Config]:
        """Return the config as it is now, or nothing if it is no longer this domain's."""
        try:
            text = config_knob.ConfigFile(config).read()
        except FileNotFoundError:
            return []
        fresh = config if text == config.text else Config(text, config.origin)
        return [fresh] if fresh.name == self.name else []
