"""What a release has stored is understood in full, and can be taken back.

Today's code sets up a fake host. Its records, and the kernel's values in which releases differ,
are then replaced by what the release left on the same host. `apply` follows, as in an upgrade.
"""

import json
import shutil
from pathlib import Path

import libvirt

from tests.unit.released.golden import released
from vm_iopolicy.engine import ledger
from vm_iopolicy.host import kernel

QOS = "/sys/fs/cgroup/io.cost.qos"
METADATA = "urn:vm-iopolicy:originals"


def records_in(state):
    return {str(path.relative_to(state)): path.read_text() for path in state.rglob("*.json")}


def spellings(top):
    """The test's temporary folder, as a path and as part of a folder's name."""
    return {"@TOP@": str(top), "@FLAT_TOP@": str(top).strip("/").replace("/", "-")}


def with_placeholders(text, top):
    for placeholder, spelling in spellings(top).items():
        text = text.replace(spelling, placeholder)
    return text


def without_placeholders(text, top):
    for placeholder, spelling in spellings(top).items():
        text = text.replace(placeholder, spelling)
    return text


def released_texts(name, texts, top):
    saved = with_placeholders(json.dumps(texts, indent=1, sort_keys=True), top) + "\n"
    return [json.loads(without_placeholders(t, top)) for t in released(f"stored/{name}", saved)]


def replace_state(state, records):
    shutil.rmtree(state)
    for name, text in records.items():
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_text(text)


def kernel_values(host):
    qos = kernel.read(QOS).splitlines()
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
        replace_kernel_values(kvm.host, values)
        for xml in definitions.values():
            assert METADATA in xml
            kvm.libvirt.defineXML(xml)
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
        replace_kernel_values(site.host, values)
        config.write_text(text)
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
