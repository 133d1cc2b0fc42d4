"""Names that users, stored records or the other host of a migration depend on."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import vm_iopolicy
from tests.unit.released.golden import assert_kept
from vm_iopolicy.cli import app
from vm_iopolicy.doctor.checks import CHECKS
from vm_iopolicy.engine.findings import PENDING, UNENFORCEABLE
from vm_iopolicy.hypervisors.migration_driver import Drive, Manifest
from vm_iopolicy.migration import endpoint, transport
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.migration.options import Options
from vm_iopolicy.monitor import prometheus
from vm_iopolicy.policy.schema import model
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.knob import Knob


def modules():
    found = pkgutil.walk_packages(vm_iopolicy.__path__, "vm_iopolicy.")
    return [importlib.import_module(each.name) for each in found]


def commands_and_flags(parser, command="vm-iopolicy"):
    yield command
    for action in parser._actions:
        yield from (f"{command} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                yield from commands_and_flags(child, f"{command} {word}")


def subclasses(parent):
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)


def logged_events(package):
    """Yield the strings in the first argument of each call of `log.emit`."""
    for path in Path(package).rglob("*.py"):
        text = path.read_text()
        for call in ast.walk(ast.parse(text)) if "log.emit(" in text else ():
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "log.emit":
                parts = ast.walk(call.args[0])
                yield from (part.value for part in parts if isinstance(part, ast.Constant))


def test_the_names_of_journal_events():
    # A setting that is not in effect is logged with its state as the event.
    states = [PENDING, UNENFORCEABLE]
    assert_kept("journal-events", [*logged_events(vm_iopolicy.__path__[0]), *states])


def test_commands_and_flags():
    assert_kept("commands", commands_and_flags(app.build_parser(list(app.VERBS))))


def test_policy_keys():
    roots = model.MODELS.values()
    keys = (f"{root.__name__}: {key}" for root in roots for key, _ in model.routes(root))
    assert_kept("policy-keys", keys)


def test_metric_names():
    kinds = {"gauge": prometheus.GAUGES, "counter": prometheus.COUNTERS}
    kinds["summary"] = prometheus.SUMMARIES
    assert_kept("metric-names", (f"{kind} {name}" for kind in kinds for name in kinds[kind]))


def test_the_ids_of_doctors_checks():
    assert_kept("doctor-checks", (check.id for check in CHECKS))


def test_exported_python_names():
    names = [f"{m.__name__}.{name}" for m in modules() for name in getattr(m, "__all__", ())]
    assert_kept("python-names", names)


def test_the_kinds_of_entry_in_the_ledger_and_in_undo_records():
    ours = {module.__name__ for module in modules()}
    kinds = (each.kind for each in subclasses(Knob) if each.__module__ in ours)
    assert_kept("knob-kinds", filter(None, kinds))


def test_the_peer_protocol():
    """A release sends only the arguments that it knows, so a later one must need no others."""
    lines = [f"protocol {number}" for number in transport.PROTOCOLS]
    for name in endpoint.OPERATIONS:
        _, *arguments = inspect.signature(getattr(Destination, name)).parameters.values()
        needed = sorted(each.name for each in arguments if each.default is each.empty)
        lines.append(f"{name} needs ({', '.join(needed)})")
        lines += [f"{name} takes {each.name}" for each in arguments]
    assert_kept("peer-protocol", lines)


def test_the_fields_of_a_migrations_records():
    """They are in journals and in the peer protocol. A link is stored as a list."""
    named = {"guest": Manifest._fields, "drive": Drive._fields, "options": Options._fields}
    named["journal"] = [field.name for field in dataclasses.fields(Journal)]
    named["link"] = [f"{place} is {name}" for place, name in enumerate(Link._fields)]
    assert_kept("migration-records", (f"{of} {field}" for of in named for field in named[of]))
