"""Xen's domains, running or in a config, as the commands and the service see them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from vm_iopolicy.engine import ledger, transaction
from vm_iopolicy.engine.change_text import Step
from vm_iopolicy.engine.transaction import Change, cause
from vm_iopolicy.host import kernel, log
from vm_iopolicy.hypervisors.base import Narrow, Outcome
from vm_iopolicy.hypervisors.xen import enforce
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.inspection import Inspection
from vm_iopolicy.hypervisors.xen.xl import config_files, editing, render_config
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.state import domain_state
from vm_iopolicy.util.errors import Error, NeedsAdministrator
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet


def config_folders(host: HostSettings) -> list[str]:
    return host.get("xen", {}).get("configs", [*map(kernel.path, config_files.DEFAULT)])


class Xen:
    title = "Xen"
    listing = "xl list shows those that run; host.yaml's xen.configs says where configs are"

    def __init__(self) -> None:
        self._regime: object = None

    def domains(self, host: HostSettings) -> list[XenDomain]:
        with xenstore.connect() as store:
            running = identity.everyone(store)
        runs: dict[str, list[Identity]] = {}
        # The one that stays comes first.
        for who in sorted(running, key=lambda who: (who.in_transit, -who.domid)):
            runs.setdefault(who.name, []).append(who)
        configs: dict[str, list[Config]] = {}
        for config in config_files.scan(config_folders(host)).configs:
            configs.setdefault(config.name or "", []).append(config)
        return [
            XenDomain(name, runs.get(name, []), configs.get(name, []))
            for name in sorted({*runs, *configs})
        ]

    def congestion(self) -> None:
        return None

    def warnings(self, policies: PolicySet) -> list[str]:
        found = config_files.scan(config_folders(policies.host))
        return [error for _, error in found.broken] + [
            f"{config.origin}: {warning}"
            for config in found.configs
            if not policies.concerns(config.name or "", config.uuid)
            for warning in render_config.Revision(config, None).warnings
        ]

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        known = [domain.key for domain in self.domains(policies.host)]
        domain_state.forget_others(paths, known, xen=True, clear_marks=clear_marks)
        with xenstore.connect() as store:
            enforce.release_vanished(store, paths)
            regime = enforce.regime(paths)
            earlier, self._regime = self._regime, regime
            if earlier not in (None, regime):
                for who in identity.everyone(store):
                    try:
                        enforce.follow(store, who, policies, paths)
                    except (Error, OSError) as error:
                        log.emit("failed", cause(error), log.ERROR, who.name)


class XenDomain:
    def __init__(self, name: str, runs: list[Identity], configs: list[Config]) -> None:
        self.name = name
        self.key = enforce.key_of(name)
        uuids = [each.uuid for each in runs] + [each.uuid for each in configs]
        self.uuid = next(filter(None, uuids), None)
        self._runs = runs
        self._configs = configs

    def access(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_running(self) -> bool:
        return bool(self._runs)

    def answers(self) -> bool:
        """Every call to a Xen guest's QEMU has a short timeout."""
        return True

    def stamp(self) -> int | None:
        return None if self._runs else hash(tuple((c.origin, c.text) for c in self._configs))

    def is_untouched(self, paths: Paths) -> bool:
        """Never a running one: whether it counts as 100 is ours to see to."""
        return not self._runs and not any(map(editing.is_edited, self._configs))

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection:
        live = None
        with xenstore.connect() as store:
            if self._runs and identity.identify(store, self._runs[0].domid):
                live = observe.observe(store, self._runs[0])
        return Inspection(live, self._configs, policy, host, paths)

    def reconcile(self, policies: PolicySet, paths: Paths, reverted: bool | None = None) -> Outcome:
        concerned = policies.concerns(self.name, self.uuid)
        if not concerned and self.is_untouched(paths):
            if reverted is False:
                domain_state.set_reverted(paths, self.key, False)
            return Outcome([])
        with domain_state.lock(paths, self.key):
            wanted = domain_state.is_reverted(paths, self.key) if reverted is None else reverted
            # Marking a domain that has no policy would silently keep a later one from it.
            wanted = wanted and (policies.has_files(self.name, self.uuid) or reverted is None)
            try:
                policy = policies.resolve(self.name, self.uuid, wanted)
                with domain_state.marking(paths, self.key, wanted):
                    return self.transact(policy, policies.host, paths)
            except Error:
                with xenstore.connect() as store:
                    for who in self._runs:
                        enforce.keep_as_it_is(store, who, policies.host, paths)
                raise

    def transact(
        self, policy: Policy | None, host: HostSettings, paths: Paths, narrow: Narrow | None = None
    ) -> Outcome:
        # Another process may have edited them while we waited for the lock.
        self._configs = [fresh for each in self._configs for fresh in self._reread(each)]
        inspection = self.inspect(policy, host, paths)
        # An override must come and go even beside a file that asks for the impossible.
        if not narrow:
            inspection.check()
        if not policy and (
            stuck := [each.obstacle for each in inspection.revisions if each.obstacle]
        ):
            self._settle(None, host, paths, narrow)
            raise NeedsAdministrator(f"our edits stay: {stuck[0].message}", stuck[0].hint)
        edits = [each for each in inspection.revisions if each.alters() and _is_due(each, narrow)]
        changes = [
            Change(render_config.File(each.config), each.config.text, each.text) for each in edits
        ]
        on_host: list[Change] = []

        def finish() -> None:
            if not self._runs:
                return
            book = ledger.Ledger(paths)
            planned = inspection.plan(book)
            for change in planned.changes:
                with suppress(OSError):
                    change.knob.prepare()
            if len(self._runs) > 1 or not book.changes_nothing(planned) or book.is_open():
                on_host.extend(self._settle(policy, host, paths, narrow))

        transaction.run_transaction(changes, lambda _: None, finish, lambda _: None)
        if edits:
            domain_state.clear_failed_start(paths, self.key)
        steps = [step for each in edits for step in each.steps()]
        for step in steps:
            log.emit("changed", step.describe(), domain=self.name)
        self._configs = [
            Config(each.text, each.config.origin) if each in edits else each.config
            for each in inspection.revisions
        ]
        return Outcome(steps + list(map(Step.of, on_host)), inspection)

    def _settle(
        self, policy: Policy | None, host: HostSettings, paths: Paths, narrow: Narrow | None
    ) -> list[Change]:
        repaired = narrow.repaired if narrow else None
        with xenstore.connect() as store:
            runs = [
                enforce.apply(store, who, policy, host, paths, lambda _: None, repaired=repaired)
                for who in self._runs
            ]
        return [change for run in runs for change in run.changes]

    def _reread(self, config: Config) -> list[Config]:
        try:
            text = render_config.File(config).read()
        except FileNotFoundError:
            return []
        fresh = config if text == config.text else Config(text, config.origin)
        return [fresh] if fresh.name == self.name else []


def _is_due(revision: render_config.Revision, narrow: Narrow | None) -> bool:
    if narrow and narrow.live_only:
        return False
    if not narrow or not narrow.repaired.isdisjoint(revision.shortfalls):
        return True
    return render_config.Revision(revision.config, narrow.earlier).text != revision.text
