"""Every key of a policy gets a finding on both hypervisors, whether or not a driver handles it."""

import importlib.util
import json
from typing import Annotated

import pytest

from tests.fakes import kvm_host
from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain, nic
from tests.unit.hypervisors.xen import conftest as xen_fixtures
from vm_iopolicy.hypervisors.libvirt import knobs
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.unhandled_keys import UNSUPPORTED
from vm_iopolicy.hypervisors.xen import guest_devices
from vm_iopolicy.hypervisors.xen.xl import disk_spec, undo_comment
from vm_iopolicy.policy.runtime import config_files, setting_table
from vm_iopolicy.policy.runtime.setting_table import CONTROL_KEYS, ROWS, HandledBy
from vm_iopolicy.policy.schema import model, value_forms, values
from vm_iopolicy.policy.schema.model import Doc
from vm_iopolicy.policy.schema.pydantic_compat import Section

kvm = kvm_host.kvm
site = xen_fixtures.site

# A valid value for each type of key that is not a choice of words.
SAMPLES = {
    values.Weight: 200,
    values.Priority: 3,
    values.ThreadCount: 2,
    values.Iops: 1000,
    values.MinimumIops: 100,
    values.Queues: 2,
    values.GroupName: "acme",
    values.IoThreadCpus: "auto",
    value_forms.Bandwidth: "100MB/s",
    value_forms.Rate: "100Mbit/s",
    value_forms.NetworkBurst: "1M",
    value_forms.ReadAhead: "128K",
    value_forms.RequestSize: "64K",
    value_forms.Duration: "10s",
}


class LibvirtHost:
    name, disk = "libvirt", "vda"

    def __init__(self, request):
        self.fake = request.getfixturevalue("kvm")
        self.fake.define("db", "")
        xml = self.fake.libvirt.lookupByName("db").XMLDesc(0)
        self.fake.libvirt.defineXML(xml.replace("</devices>", nic("01") + "</devices>"))

    def refusal_of_start(self):
        return self.fake.start("db")


class XenHost:
    name, disk = "xen", "xvda"

    def __init__(self, request):
        self.fake = request.getfixturevalue("site")
        spec = f"script=block-iopolicy,phy:{self.fake.volume},xvda,w"
        self.fake.config(spec, more="vif = ['bridge=br0']\n")

    def refusal_of_start(self):
        return self.fake.create(nics=[{}]).error


@pytest.fixture(params=[LibvirtHost, XenHost], ids=["libvirt", "xen"])
def host(request):
    """A host with one shut-off guest, db, which has a disk and a network interface."""
    return request.param(request)


def keys_with_values(root):
    return {
        route: key.holds
        for route, key in model.routes(root)
        if not issubclass(key.holds, Section) and route not in CONTROL_KEYS
    }


# A group's keys are named as in findings: io.weight is group.weight.
KEYS = keys_with_values(model.Domain) | {
    f"group.{route.removeprefix('io.')}": holds
    for route, holds in keys_with_values(model.Group).items()
}


def with_companions(key, value):
    """Return the key's value, and those of the other keys without which it is not valid."""
    assigned = {key: value}
    parent, _, name = key.rpartition(".")
    if name == "request_size":
        assigned[f"{parent}.iops"] = 1000
    elif name == "for":
        assigned |= with_companions(f"{parent}.iops", 1000)
    elif parent.endswith(".burst"):
        assigned[key.replace(".burst.", ".limit.")] = "1MB/s" if "bandwidth" in name else 10
    elif parent.endswith(".floor"):
        assigned[key.replace(".floor.", ".per_gib.")] = value
    return assigned


def on(host, key):
    return key.replace("DISK", host.disk).replace("NIC", "net0")


def write_policy(host, assigned):
    documents = {"domain": {}, "group": {}}
    for key, value in assigned.items():
        place, steps = documents["domain"], on(host, key).split(".")
        if key.startswith("group."):
            place["group"] = "acme"
            place, steps[0] = documents["group"], "io"
        for step in steps[:-1]:
            place = place.setdefault(step, {})
        place[steps[-1]] = value
    host.fake.file("groups.d/acme.yaml", json.dumps(documents["group"]))
    host.fake.file("domains.d/db.yaml", json.dumps(documents["domain"]))


def row_of(key):
    return max((row for row in ROWS if f"{key}.".startswith(f"{row}.")), key=len, default=key)


@pytest.mark.parametrize("key", KEYS)
def test_every_key_of_the_model_gets_a_finding(host, key):
    holds = KEYS[key]
    value = holds.words[0] if issubclass(holds, value_forms.Choice) else SAMPLES[holds]
    write_policy(host, with_companions(key, value))
    findings = host.fake.findings("db")
    row = row_of(key)
    state, reason = findings[on(host, row)]
    support = ROWS[row].on(host.name)
    assert (UNSUPPORTED[host.name] in [why for _, why in findings.values()]) == (support is None)
    if support is None:
        assert (state, reason) == ("unenforceable", UNSUPPORTED[host.name])
    elif support.takes_effect == setting_table.NOT_APPLICABLE:
        assert state == "not-applicable"


def test_keys_that_set_nothing_do_not_block_a_strict_start(host):
    host.fake.file("groups.d/acme.yaml", "version: 1\nio: {weight: null, limit: {}}")
    host.fake.file("profiles.d/bare.yaml", "version: 1\niothreads: null\nnetwork: null")
    host.fake.file(
        "domains.d/db.yaml",
        "{version: 1, match: db, profile: bare, strict: true, on_failure: start, group: acme,"
        " io: {limit: {}, minimum: null}, disks: {'*': null}}",
    )
    findings = host.fake.findings("db")
    assert "group" in findings
    assert [key for key, (state, _) in findings.items() if state == "unenforceable"] == []


NEW_KEY = Annotated[values.Weight | None, Doc("No driver knows this key.")]


class NewLimit(model.Limit):
    novel: NEW_KEY = None


class NewIo(model.Io):
    novel: NEW_KEY = None


class NewDisk(model.Disk):
    novel: NEW_KEY = None
    limit: Annotated[NewLimit | None, model.keys(model.Disk)["limit"].doc] = None


class NewNic(model.Nic):
    novel: NEW_KEY = None


class NewDomain(model.Domain):
    novel: NEW_KEY = None
    io: Annotated[NewIo | None, model.keys(model.Domain)["io"].doc] = None
    disks: Annotated[dict[str, NewDisk | None] | None, model.keys(model.Domain)["disks"].doc] = None
    network: Annotated[dict[str, NewNic | None] | None, model.keys(model.Domain)["network"].doc] = (
        None
    )


class NewGroupIo(model.GroupIo):
    novel: NEW_KEY = None


class NewGroup(model.Group):
    io: Annotated[NewGroupIo | None, model.keys(model.Group)["io"].doc] = None


@pytest.mark.parametrize(
    "place", ["", "io.", "group.", "disks.DISK.", "disks.DISK.limit.", "network.NIC."]
)
def test_a_key_that_is_only_in_the_model_is_unenforceable(host, place, monkeypatch):
    monkeypatch.setitem(model.MODELS, config_files.DOMAINS, NewDomain)
    monkeypatch.setitem(model.MODELS, config_files.GROUPS, NewGroup)
    write_policy(host, {f"{place}novel": 5, "strict": True})
    key, reason = on(host, f"{place}novel"), UNSUPPORTED[host.name]
    assert host.fake.findings("db")[key] == ("unenforceable", reason)
    plan = "".join(host.fake.run("plan", "db")[1:])
    assert key in plan and reason in plan
    assert f"{key} is unenforceable ({reason})" in host.refusal_of_start()


def test_every_row_is_a_key_of_the_model():
    listed = {
        f"{key}.{member}" if member else key
        for key, row in ROWS.items()
        for member in row.members or [""]
    }
    assert listed == set(KEYS)


def test_the_modules_that_the_rows_name_exist():
    for row in ROWS.values():
        for support in (row.libvirt, row.xen):
            if isinstance(support, HandledBy):
                assert importlib.util.find_spec(f"vm_iopolicy.{support.module}"), support.module


def test_every_live_slot_has_a_knob():
    assert {slot.field for slot in setting_table.SLOTS.values() if slot.live} == set(knobs.BY_FIELD)


def test_every_disk_spec_flag_can_be_read_edited_and_undone():
    for flag in setting_table.DISK_SPEC_FLAGS.values():
        assert flag.field in guest_devices.XenDisk._fields
        assert flag.field in disk_spec.EDITABLE
        assert flag.field in undo_comment.FIELDS


def test_a_slot_changes_on_arrival_only_if_its_row_says_so(tmp_path, monkeypatch):
    bench, policy = Bench(tmp_path, monkeypatch), "disks: {vda: {discard: unmap}}"
    assert at(bench.render(domain(disk()), policy, render.ARRIVING), "//@discard") == ["unmap"]
    (by_default,) = setting_table.DriverAttribute("discard").slots
    monkeypatch.setitem(setting_table.SLOTS, ("disk", "discard"), by_default)
    assert at(bench.render(domain(disk()), policy, render.ARRIVING), "//@discard") == []
