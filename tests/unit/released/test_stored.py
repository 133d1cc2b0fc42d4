"""What a release has stored is understood in full, and can be taken back.

Today's code sets up a fake host. Its records, and the kernel's values in which releases differ,
are then replaced by what the release left on the same host. The result is checked at once, and
again after `apply`, as in an upgrade.
"""

import json
import shutil
from pathlib import Path

import libvirt

from tests.unit.released.golden import released
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import kernel_files

QOS = "/sys/fs/cgroup/io.cost.qos"
METADATA = "urn:vm-iopolicy:originals"
# Today's code gives these settings other values in the kernel than 0.4.0 did: see `kernel_values`.
# So `status` is right to report them as drifted until `apply` has run.
CHANGED_SINCE = {"io.weight", "group.weight", "io.minimum", "the I/O class of process 1050"}


def records_in(state):
    return {str(path.relative_to(state)): path.read_text() for path in state.rglob("*.json")}


def released_texts(name, texts, top):
    """Return what each release stored. Golden files have placeholders for the folder `top`."""
    path, flat = str(top), str(top).strip("/").replace("/", "-")
    text = json.dumps(texts, indent=1, sort_keys=True) + "\n"
    recorded = released(f"stored/{name}", text.replace(path, "@TOP@").replace(flat, "@FLAT_TOP@"))
    return [json.loads(t.replace("@TOP@", path).replace("@FLAT_TOP@", flat)) for t in recorded]


def replace_state(state, records):
    shutil.rmtree(state)
    for name, text in records.items():
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_text(text)


def kernel_values(host):
    qos = kernel_files.read(QOS).splitlines()
    return {"io.cost.qos": qos, "priorities": sorted(host.priorities.items())}


def replace_kernel_values(host, values):
    for line in values["io.cost.qos"]:
        host.kernel_write(QOS, line)
    host.priorities.update(values["priorities"])


def summary(host, *names):
    """What `status` knows only from stored records."""
    report = host.report("status", *names)
    states = {(d["name"], s["key"]): s["state"] for d in report["domains"] for s in d["settings"]}
    kept = [each["last_valid_in_use"] for each in report["problems"]]
    return states, kept, report["overrides"], report["paused"], len(report["refused"])


def assert_understood(host, records, expected):
    """Check the release's records before `apply` has had a chance to repair them."""
    stored = json.loads(records["host.json"])["holdings"]
    assert {knob.key for knob in ledger.Ledger(host.paths).knobs()} == stored.keys()
    (states, *rest), (expected_states, *expected_rest) = summary(host), expected
    assert rest == expected_rest
    changed = {key for (_, key), _ in states.items() ^ expected_states.items()}
    assert changed <= CHANGED_SINCE


def test_under_libvirt(busy_kvm, tmp_path):
    kvm, state = busy_kvm, Path(busy_kvm.paths.state)
    kvm.run("apply")
    expected = summary(kvm)
    domains = {name: kvm.libvirt.lookupByName(name) for name in ("db", "web")}
    stored = {name: each.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE) for name, each in domains.items()}
    for records, values, definitions in zip(
        released_texts("libvirt-state.json", records_in(state), tmp_path),
        released_texts("libvirt-kernel.json", kernel_values(kvm.host), tmp_path),
        released_texts("libvirt-definitions.json", stored, tmp_path),
        strict=True,
    ):
        replace_state(state, records)
        for xml in definitions.values():
            assert METADATA in xml
            kvm.libvirt.defineXML(xml)
        replace_kernel_values(kvm.host, values)
        assert_understood(kvm, records, expected)
        kvm.run("apply")
        assert summary(kvm) == expected
    assert kvm.run("revert", "--for-removal")[0] == 0
    assert (ledger.Ledger(kvm.paths).knobs(), kvm.host.limits) == ([], {})
    still_running = [f"in {scope}" for scope in kvm.scopes.values()]
    assert [each for each in kvm.host.traces() if not each.endswith(tuple(still_running))] == []
    for domain in domains.values():
        xml = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
        assert not any(word in xml for word in (METADATA, "iotune", "discard"))


def test_under_xen(busy_xen, tmp_path):
    site, config, state = busy_xen.site, busy_xen.config, Path(busy_xen.site.paths.state)
    site.apply()
    expected = summary(site)
    for records, values, text in zip(
        released_texts("xen-state.json", records_in(state), tmp_path),
        released_texts("xen-kernel.json", kernel_values(site.host), tmp_path),
        released_texts("xen-config.json", config.read_text(), tmp_path),
        strict=True,
    ):
        assert "vm-iopolicy-undo" in text
        replace_state(state, records)
        config.write_text(text)
        replace_kernel_values(site.host, values)
        assert_understood(site, records, expected)
        site.apply()
        assert summary(site) == expected
    assert site.run("revert")[0] == 0
    busy_xen.guest.destroy()
    assert (config.read_text(), site.leftovers()) == (busy_xen.original, [])


def test_a_pause_and_a_reverted_guest_stay_so(busy_kvm, tmp_path):
    kvm, state = busy_kvm, Path(busy_kvm.paths.state)
    kvm.run("revert", "db")
    kvm.run("pause", "--reason", "an upgrade")
    expected = summary(kvm, "db")
    for records in released_texts("paused-state.json", records_in(state), tmp_path):
        replace_state(state, records)
        assert summary(kvm, "db") == expected
