"""Imports one domain: reads its settings, keeps those that change nothing, and saves the file."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from vm_iopolicy.importer import file_names, from_libvirt, from_xen
from vm_iopolicy.importer.current_settings import DISKS, NETWORK, CurrentSettings, ImportedSetting
from vm_iopolicy.importer.draft_effects import Trial, unless_busy
from vm_iopolicy.importer.file_text import compose
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import migrated_files, patterns
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.state import domain_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.hypervisors.libvirt.inspection import Inspection as QemuInspection
    from vm_iopolicy.hypervisors.xen.inspection import Inspection as XenInspection
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

BY_HAND = "write its policy by hand, with a match on its UUID"


class Draft(NamedTuple):
    path: str
    text: str
    settings: list[ImportedSetting]  # Those that have an obstacle appear only as comments.


class Importer:
    def __init__(self, domains: list[Domain], policies: PolicySet, paths: Paths) -> None:
        """`domains` must be all the domains of the host, not only those to import."""
        if policies.problems:
            raise Refused(
                "\n".join(map(str, policies.problems))
                + "\nnothing is imported while a policy file is broken: it may be meant for a guest"
            )
        self._domains = domains
        self._policies = policies
        self._paths = paths
        self._namer = file_names.Namer(paths.config, [domain.name for domain in domains])

    def own_files(self, domain: Domain) -> list[str]:
        """Return the files that name the domain or came with it in a migration.

        A file that matches the domain only by a glob does not count.
        """
        policies = self._policies
        matching = policies.matching(domain.id)
        if not matching and (brought := migrated_files.find(self._paths, domain.name)):
            return [brought.config]
        return [
            path
            for path, rank in matching.items()
            if rank[0] in (patterns.LISTED, patterns.SINGLE)
            or file_names.exactly(domain.name) in dict(policies.file(path)["patterns"])
        ]

    def draft(self, domain: Domain) -> Draft:
        """Return a file that would change nothing. Raise Refused if no such file is possible."""
        if records.read(self._paths, domain.name):
            raise Busy("an override hides the domain's own settings", "import it once that ends")
        path, match = self._namer.place(domain.name)
        with domain.access():
            inherited = self._policies.resolve(domain.id)
            inspection = unless_busy(domain.inspect(inherited, self._policies.host, self._paths))
            inspection.check()
            current = self._read(domain, inspection)
            trial = Trial(domain, inspection, current, self._policies, self._paths)
            text_of = partial(compose, domain.name, match, current)
            self._check_match(domain, trial, path, text_of([], False))

            settings = [_unless_inherited(each, inherited, current) for each in current.settings]
            # A "*" in this file would override an inherited setting for disks that are added later.
            text = text_of(settings, not inherited)
            if trial.objection(path, text):
                settings = _try_one_by_one(
                    settings, lambda some: trial.objection(path, text_of(some, False))
                )
                texts = (text_of(settings, wildcards) for wildcards in (not inherited, False))
                text = next((each for each in texts if not trial.objection(path, each)), "")
                if not text:
                    raise Busy("the domain has changed meanwhile", "import it again")
        try:
            trial.beside_others(path, text, with_rules=True).resolve(domain.id)
        except Invalid as error:
            raise Refused(error.problems[0].cause, error.problems[0].hint) from None
        return Draft(path, text, settings)

    def _read(self, domain: Domain, inspection: Inspection) -> CurrentSettings:
        if domain.key.startswith(domain_files.XEN):
            return from_xen.read(cast("XenInspection", inspection))
        return from_libvirt.read(cast("QemuInspection", inspection), self._policies.host)

    def _check_match(self, domain: Domain, trial: Trial, path: str, text: str) -> None:
        """Raise Refused unless the file matches this domain and no other."""
        try:
            policies = trial.beside_others(path, text, with_rules=False)
            matched = [d for d in self._domains if path in policies.matching(d.id)]
        except Invalid:
            matched = []
        if domain not in matched:
            raise Refused("a policy file cannot hold its name", BY_HAND)
        if others := [each for each in matched if each is not domain]:
            raise Refused(f"a file for its name would match {others[0].name} as well", BY_HAND)


def save(draft: Draft) -> None:
    """Create the file atomically. It is linked and not renamed, so it never replaces another."""
    folder = os.path.dirname(draft.path)
    hidden = os.path.join(folder, f".import.{os.getpid()}")
    try:
        files.write_atomically(hidden, draft.text.encode())
        os.link(hidden, draft.path)
    except FileExistsError:
        raise Refused(f"{draft.path} has appeared meanwhile, and stays as it is") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, draft.path) from None
    finally:
        if os.path.lexists(hidden):
            files.remove_durably(hidden)


def _try_one_by_one(
    settings: list[ImportedSetting], objection: Callable[[list[ImportedSetting]], str | None]
) -> list[ImportedSetting]:
    """Try each setting together with those that have passed, and mark the ones that fail."""
    checked: list[ImportedSetting] = []
    for setting in settings:
        why = setting.obstacle or objection([*checked, setting])
        checked.append(setting.with_obstacle(why or ""))
    return checked


def _unless_inherited(
    setting: ImportedSetting, inherited: Policy | None, current: CurrentSettings
) -> ImportedSetting:
    """Leave out a setting that a file with a glob already sets, so as not to override that file."""
    if not inherited:
        return setting
    section, device, *_ = (*setting.route, "", "")
    named: Mapping[str, object] = inherited.settings
    if section == DISKS:
        named = inherited.disk(device, current.disks[device])
    elif section == NETWORK:
        named = inherited.nic(current.nics[device])
    elif section:
        named = cast("Mapping[str, object]", named.get(section, {}))
    for name in (name for name in setting.values if name in named):
        origin = inherited.origin(".".join((*setting.route, name)))
        return setting.with_obstacle(f"{name} is set by {origin or ', '.join(inherited.files)}")
    return setting
