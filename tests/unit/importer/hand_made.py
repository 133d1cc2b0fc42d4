"""Guests that have no policy yet, and the proof that importing them changes nothing."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

import libvirt
import yaml

from vm_iopolicy.engine.ledger import Ledger

EVERYTHING = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE


def xml(kvm, *disks, name="db", head="", devices=""):
    """A disk is its driver's attributes, or those and its inner elements."""
    for letter, each in zip("abcd", disks, strict=False):
        driver, inside = (each, "") if isinstance(each, str) else each
        devices += (
            f"<disk type='block'><driver name='qemu' type='raw' {driver}/>"
            f"<source dev='{kvm.host.node('sda' if letter == 'a' else 'sdb')}'/>"
            f"<target dev='vd{letter}' bus='virtio'/>{inside}</disk>"
        )
    return (
        f"<domain type='test'><name>{escape(name)}</name><memory unit='MiB'>8</memory>{head}"
        f"<os><type>hvm</type></os><devices>{devices}</devices></domain>"
    )


def define(kvm, *disks, **parts):
    return kvm.libvirt.defineXML(xml(kvm, *disks, **parts))


def redefine(kvm, domain, old, new):
    stored = domain.XMLDesc(EVERYTHING)
    assert old in stored
    kvm.libvirt.defineXML(stored.replace(old, new))


def files(host):
    folder = host.etc / "domains.d"
    return {each.name: each.read_text() for each in folder.iterdir()} if folder.exists() else {}


def state(host):
    """Return the whole state of the hypervisor and the kernel."""
    domains = host.libvirt.listAllDomains() if hasattr(host, "libvirt") else []
    definitions = {each.name(): (each.XMLDesc(0), each.XMLDesc(EVERYTHING)) for each in domains}
    configs = {each: each.read_bytes() for each in host.host.root.glob("etc/xen/*")}
    return definitions, configs, host.host.snapshot(), host.host.traces()


def imported(host, *names):
    """Return the reports. Assert that applying or deleting the files changes nothing."""
    before, others = state(host), files(host)
    reports = host.report("import", *names)["domains"]
    assert not any(each["error"] for each in reports), reports
    assert host.run("check")[0] == 0
    plan = host.report("plan")
    assert not any(each["changes"] or each["error"] for each in plan["domains"]), plan
    assert (plan["host_effects"], plan["problems"]) == ([], [])
    assert host.run("apply")[:2] == (0, "the policy is already in force\n")
    assert state(host) == before
    written = {name: text for name, text in files(host).items() if name not in others}
    for name in written:
        (host.etc / "domains.d" / name).unlink()
    claims = Ledger(host.paths).claims
    # Domains that were not imported may still have a policy.
    status, output, _ = host.run("apply")
    assert status == 0 and output in (
        "nothing to apply: no policy file matches a domain\n",
        "the policy is already in force\n",
    )
    assert state(host) == before and Ledger(host.paths).claims.keys() <= claims.keys()
    for name, text in written.items():
        host.file(f"domains.d/{name}", text)
    return reports


def outcome(host, name="db"):
    """The file as another parser reads it, and the reason for each key that is left out."""
    (report,) = imported(host, name)
    text = Path(report["path"]).read_text()
    assert text == report["text"]
    comments = re.sub(r"\s+", " ", text.replace("\n#", ""))
    assert all(f"{each['key']}: {each['value']}" in comments for each in report["left_out"])
    document = yaml.safe_load(text)
    assert document.pop("version") == 1
    return document, {each["key"]: each["reason"] for each in report["left_out"]}
