"""What holds for any domain and any policy. A failure's test name gives its seed."""

import random

import pytest

from tests.unit.hypervisors.libvirt import xml_oracle
from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, tree
from tests.unit.hypervisors.libvirt.xml_edits import random_edit
from tests.unit.hypervisors.libvirt.xml_oracle import (
    apart_from,
    meaning,
    objections,
    through_libvirt,
)
from tests.unit.hypervisors.libvirt.xml_random import random_domain, random_policy
from vm_iopolicy.engine.findings import PENDING
from vm_iopolicy.hypervisors.libvirt.settings import render, verification
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

pytestmark = pytest.mark.parametrize("seed", range(25))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.fixture
def rng(seed, request):
    return random.Random(f"{request.function.__name__} {seed}")


def places_named(document):
    """Where a policy may show, worked out from its keys."""
    disk_keys = {key for keys in document["disks"].values() for key in keys}
    nic_keys = {key for keys in document["network"].values() for key in keys}
    places = {
        "//partition": "group" in document,
        "//hugepages | //memoryBacking/source": "hugepages" in document,
        xml_oracle.THREADING: document["iothreads"] or document.keys() & {"io", "group"},
        "//driver/@cache": "cache" in disk_keys,
        "//driver/@io": "aio" in disk_keys,
        "//driver/@discard": "discard" in disk_keys,
        "//iotune": "limit" in disk_keys,
        "//outbound": "egress" in nic_keys,
        "//inbound": "ingress" in nic_keys,
    }
    return " | ".join(path for path, named in places.items() if named)


def assert_stable(bench, xml, policy):
    """As the service does it: write, define, read back, and find nothing more to do."""
    revision = bench.revise(xml, policy)
    rendered = bench.render(xml, policy)
    assert objections(rendered) == []
    dumped = through_libvirt(rendered)
    assert revision.changes(Definition(dumped)) == {}
    again = bench.revise(dumped, policy)
    assert not again.alters(Definition(dumped))
    for setting in again.required.settings:
        found = {slot: Definition(dumped).get(slot) for slot in setting.slots}
        assert not found or verification.verify(setting, found, running=False).state == PENDING
    return dumped


def test_only_what_is_named_changes_and_the_result_is_valid(bench, rng):
    xml, document = random_domain(rng), random_policy(rng)
    assert objections(xml) == []
    assert apart_from(Definition(xml).xml(), None) == apart_from(xml, None)
    rendered = bench.render(xml, bench.policy(document))
    assert objections(rendered) == []
    places = places_named(document)
    assert apart_from(rendered, places) == apart_from(xml, places)


def test_rendering_twice_changes_nothing_more(bench, rng):
    policy = bench.policy(random_policy(rng))
    once = bench.render(random_domain(rng), policy)
    assert not bench.revise(once, policy).alters(Definition(once))
    assert bench.render(once, policy) == once


def test_one_definition_is_enough_and_removal_restores(bench, rng):
    xml = through_libvirt(random_domain(rng))
    dumped = assert_stable(bench, xml, bench.policy(random_policy(rng)))
    restored = assert_stable(bench, dumped, None)
    assert at(restored, xml_oracle.OURS) == []
    assert meaning(restored) == meaning(xml)


def test_originals_from_a_file_read_back_after_libvirt_has_reformatted_it(bench, rng):
    xml, policy = random_domain(rng), bench.policy(random_policy(rng))
    dumped = through_libvirt(bench.render(xml, policy))
    assert bench.revise(dumped, policy).changes(Definition(dumped)) == {}
    restored = assert_stable(bench, dumped, None)
    assert meaning(restored, "//mac") == meaning(xml, "//mac")


def test_an_earlier_policy_leaves_no_trace(bench, rng):
    xml = through_libvirt(random_domain(rng))
    first, second = (bench.policy(random_policy(rng)) for _ in range(2))
    after = assert_stable(bench, assert_stable(bench, xml, first), second)
    alone = bench.render(xml, second)
    # A device keeps the thread that it was given, so only having one is compared.
    assert meaning(after, "//driver/@iothread") == meaning(alone, "//driver/@iothread")
    threaded = "//*[driver/@iothread]/target/@dev | //*[driver/@iothread]/@index"
    assert sorted(at(after, threaded)) == sorted(at(alone, threaded))
    assert meaning(bench.render(after, None)) == meaning(xml)


def test_the_guest_can_start_whatever_is_edited_between_renders(bench, rng):
    xml = through_libvirt(random_domain(rng))
    first, second = (bench.policy(random_policy(rng)) for _ in range(2))
    for policy in (first, rng.choice([first, second]), second):
        xml = random_edit(rng, random_edit(rng, assert_stable(bench, xml, policy)))
        assert objections(bench.render(xml, policy, render.ARRIVING)) == []
        assert objections(bench.render(xml, None, render.ARRIVING)) == []
        assert_stable(bench, xml, None)


def test_an_arriving_guest_keeps_its_abi(bench, rng):
    xml = through_libvirt(bench.render(random_domain(rng), bench.policy(random_policy(rng))))
    for policy in (bench.policy(random_policy(rng)), None):
        arrived = bench.render(xml, policy, render.ARRIVING)
        assert objections(arrived) == []
        free = xml_oracle.BESIDE_THE_ABI
        assert apart_from(arrived, free) == apart_from(xml, free)
        write_through = "//disk[driver[@cache='writethrough' or @cache='directsync']]/target/@dev"
        assert at(arrived, write_through) == at(xml, write_through)
        if at(xml, "//cell"):
            assert at(arrived, "//hugepages | //page") == at(xml, "//hugepages | //page")
        assert not bench.revise(arrived, policy, render.ARRIVING).alters(Definition(arrived))


def test_a_running_guest_has_only_live_slots_changed(bench, rng):
    original = through_libvirt(random_domain(rng))
    xml = through_libvirt(bench.render(original, bench.policy(random_policy(rng))))
    for policy in (bench.policy(random_policy(rng)), None):
        assert all(map(render.is_live, bench.revise(xml, policy, render.RUNNING).targets))
        changed = bench.render(xml, policy, render.RUNNING)
        assert objections(changed) == []
        assert apart_from(changed, xml_oracle.LIVE) == apart_from(xml, xml_oracle.LIVE)
        assert xml_oracle.iothreads(tree(changed)) == xml_oracle.iothreads(tree(xml))
        assert not bench.revise(changed, policy, render.RUNNING).alters(Definition(changed))
        assert meaning(bench.render(changed, None)) == meaning(original)
