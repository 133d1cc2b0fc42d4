"""One domain's import: read it, keep what changes nothing, and write that down."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from vm_iopolicy.importer import file_names, from_libvirt, from_xen
from vm_iopolicy.importer.current_settings import DISKS, NETWORK, Reading, Setting
from vm_iopolicy.importer.effects import Trial, at_rest
from vm_iopolicy.importer.file_text import compose
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import migrated, patterns
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.state import domain_state
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.hypervisors.libvirt.inspection import Inspection as QemuSurvey
    from vm_iopolicy.hypervisors.xen.inspection import Inspection as XenSurvey
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

BY_HAND = "write its policy by hand, with a match on its UUID"


class Draft(NamedTuple):
    path: str
    text: str
    settings: list[Setting]  # Those with an obstacle are only comments.


class Importer:
    def __init__(self, domains: list[Domain], policies: PolicySet, paths: Paths) -> None:
        """`domains` are all of the host's."""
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
        """Those that name the domain, or came with it from another host. A glob names none."""
        policies = self._policies
        matching = policies.matching(domain.name, domain.uuid)
        if not matching and (brought := migrated.find(self._paths, domain.name)):
            return [brought.config]
        return [
            path
            for path, rank in matching.items()
            if rank[0] in (patterns.LISTED, patterns.SINGLE)
            or file_names.exactly(domain.name) in dict(policies.file(path)["patterns"])
        ]

    def draft(self, domain: Domain) -> Draft:
        """A file that would change nothing. Raises Refused if there can be none."""
        if records.of(self._paths, domain.name):
            raise Busy("an override hides the domain's own settings", "import it once that ends")
        path, match = self._namer.place(domain.name)
        with domain.access():
            inherited = self._policies.resolve(domain.name, domain.uuid)
            inspection = at_rest(domain.inspect(inherited, self._policies.host, self._paths))
            inspection.check()
            reading = self._read(domain, inspection)
            trial = Trial(domain, inspection, reading, self._policies, self._paths)
            text_of = partial(compose, domain.name, match, reading)
            self._check_aim(domain, trial, path, text_of([], False))

            settings = [_unless_inherited(each, inherited, reading) for each in reading.settings]
            # A "*" here would outrank what a lower file says of a disk that is plugged in later.
            text = text_of(settings, not inherited)
            if trial.objection(path, text):
                settings = _sift(settings, lambda some: trial.objection(path, text_of(some, False)))
                texts = (text_of(settings, wildcards) for wildcards in (not inherited, False))
                text = next((each for each in texts if not trial.objection(path, each)), "")
                if not text:
                    raise Busy("the domain has changed meanwhile", "import it again")
        try:
            trial.beside_others(path, text, with_rules=True).resolve(domain.name, domain.uuid)
        except Invalid as error:
            raise Refused(error.problems[0].cause, error.problems[0].hint) from None
        return Draft(path, text, settings)

    def _read(self, domain: Domain, inspection: Inspection) -> Reading:
        if domain.key.startswith(domain_state.XEN):
            return from_xen.read(cast("XenSurvey", inspection))
        return from_libvirt.read(cast("QemuSurvey", inspection), self._policies.host)

    def _check_aim(self, domain: Domain, trial: Trial, path: str, text: str) -> None:
        try:
            policies = trial.beside_others(path, text, with_rules=False)
            hit = [d for d in self._domains if path in policies.matching(d.name, d.uuid)]
        except Invalid:
            hit = []
        if domain not in hit:
            raise Refused("a policy file cannot hold its name", BY_HAND)
        if others := [each for each in hit if each is not domain]:
            raise Refused(f"a file for its name would match {others[0].name} as well", BY_HAND)


def save(draft: Draft) -> None:
    """The file appears whole or not at all, and a link, unlike a rename, replaces nothing."""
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


def _sift(
    settings: list[Setting], objection: Callable[[list[Setting]], str | None]
) -> list[Setting]:
    """Each is tried together with those that have passed."""
    judged: list[Setting] = []
    for setting in settings:
        why = setting.obstacle or objection([*judged, setting])
        judged.append(setting.but(why or ""))
    return judged


def _unless_inherited(setting: Setting, inherited: Policy | None, reading: Reading) -> Setting:
    """The new file would outrank the glob that sets it."""
    if not inherited:
        return setting
    section, device, *_ = (*setting.route, "", "")
    named: Mapping[str, object] = inherited.settings
    if section == DISKS:
        named = inherited.disk(device, reading.disks[device])
    elif section == NETWORK:
        named = inherited.nic(reading.nics[device])
    elif section:
        named = cast("Mapping[str, object]", named.get(section, {}))
    for name in (name for name in setting.values if name in named):
        origin = inherited.origin(".".join((*setting.route, name)))
        return setting.but(f"{name} is set by {origin or ', '.join(inherited.files)}")
    return setting
