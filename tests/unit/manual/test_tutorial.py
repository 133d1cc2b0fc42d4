"""The tutorial's commands run in order on a fake libvirt host, and print what the page shows.

Blocks marked `console` are run. Each line of output that the page shows must be printed.
"""

import re
import shlex
import shutil
from xml.etree import ElementTree

import libvirt
import pytest

from tests.fakes.kvm_host import MODEL, kvm  # noqa: F401
from tests.unit.manual import pages
from vm_iopolicy.host.block import cost_models

CONFIG = "/etc/vm-iopolicy/"


def steps():
    blocks = pages.everything()["docs/tutorial.md"].blocks
    return [step for block in blocks for step in steps_in(block)]


def steps_in(block):
    """Yield each command of a `console` block, with the lines of output shown after it."""
    if block.language == "console":
        for step in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            yield command, [line for line in shown if line.strip() != "..."]


def run(host, command):
    """Return what the command prints."""
    match [word for word in shlex.split(command) if word != "sudo"]:
        case ["echo", text, "|", "tee", path]:
            host.file(path.removeprefix(CONFIG), text)
        case ["rm", *paths]:
            for path in paths:
                (host.etc / path.removeprefix(CONFIG)).unlink()
        case ["vm-iopolicy", "calibrate", _]:
            # A fake disk cannot be measured, so the model is saved directly.
            cost_models.save(host.paths, host.sda, MODEL)
        case ["vm-iopolicy", *words]:
            status, out, err = host.run(*words)
            assert status == (3 if words[0] == "status" and "unenforceable" in out else 0), (
                out + err
            )
            return out
        case _:
            raise AssertionError(f"this test cannot run: {command}")
    return ""


@pytest.fixture
def throttles(monkeypatch):
    """Stand in for QEMU's throttles: libvirt's test driver refuses a limit with no burst."""
    limits = {}

    def write(domain, disk, fields, _flags):
        rates = {name: value for name, value in fields.items() if value}
        limits[domain.name(), disk] = rates if rates.keys() - {"group_name"} else {}

    def read(domain, disk, _flags):
        return limits.get((domain.name(), disk), {})

    def describe(domain, flags, real=libvirt.virDomain.XMLDesc):
        root = ElementTree.fromstring(real(domain, flags))
        for disk in [] if flags & libvirt.VIR_DOMAIN_XML_INACTIVE else root.iter("disk"):
            if fields := read(domain, disk.find("target").get("dev"), flags):
                iotune = ElementTree.SubElement(disk, "iotune")
                for name, value in fields.items():
                    ElementTree.SubElement(iotune, name).text = str(value)
        return ElementTree.tostring(root, encoding="unicode")

    monkeypatch.setattr(libvirt.virDomain, "XMLDesc", describe)
    monkeypatch.setattr(libvirt.virDomain, "setBlockIoTune", write)
    monkeypatch.setattr(libvirt.virDomain, "blockIoTune", read)
    return limits


def test_the_tutorial_prints_what_it_shows_and_undoes_everything(kvm, throttles):  # noqa: F811
    shutil.rmtree(kvm.paths.in_state("models"))
    for name in ("db1", "web1"):
        kvm.define(name, "")
        (kvm.etc / f"domains.d/{name}.yaml").unlink()
        assert kvm.start(name) is None
    untouched, states = kvm.host.traces(), set()
    for command, shown in steps():
        printed = run(kvm, command)
        lines = [line.split() for line in printed.splitlines()]
        assert all(line.split() in lines for line in shown), f"$ {command}\n{printed}"
        states |= {(key, state) for key, (state, _) in findings(kvm).items()}
    assert {("io.limit", "enforced"), ("io.weight", "enforced")} <= states
    assert kvm.host.traces() == untouched
    assert throttles == {("web1", "vda"): {}}


def findings(host):
    domains = host.report("status")["domains"]
    return {key: value for each in domains for key, value in host.findings(each["name"]).items()}
