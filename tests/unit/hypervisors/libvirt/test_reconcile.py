"""The commands that change and report on stored definitions, against libvirt's test driver."""

import json
import os

import libvirt
import pytest

from vm_iopolicy.cli import app
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.hypervisors.libvirt import connection, knobs

UUID = "0d5c1a52-7b1e-4c8a-9e3f-5a6b7c8d9e0f"
XML = f"""
<domain type='test'>
  <name>db 1</name><uuid>{UUID}</uuid><memory unit='MiB'>64</memory>
  <os><type>hvm</type></os>
  <devices>
    <disk type='file'>
      <driver cache='writeback'/><source file='/none'/><target dev='vda' bus='virtio'/>
    </disk>
    <graphics type='vnc' passwd='s3cret'/>
  </devices>
</domain>
"""
POLICY = "disks: {vda: {cache: none, limit: {iops: 100}}}"
EVERYTHING = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE


class Killed(BaseException):
    pass


class Site:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.connection = connection.Connection("test:///default")
        self.domain = self.connection.handle.defineXML(XML)
        self.original = self.xml()
        self.file = folder / "etc/domains.d/db 1.yaml"
        self.file.parent.mkdir(parents=True)
        self.file.write_text(POLICY)

    def xml(self):
        return self.domain.XMLDesc(EVERYTHING)

    def run(self, *words, expect=0):
        folders = ["--config-dir", self.folder / "etc", "--state-dir", self.folder / "state"]
        status = app.main([*map(str, folders), *words])
        output = self.capsys.readouterr()
        assert status == expect, output
        return json.loads(output.out) if "--json" in words else output.out + output.err

    def states(self, expect=0):
        settings = self.run("status", "--json", expect=expect)["domains"][0]["settings"]
        return {each["key"]: each["state"] for each in settings}


@pytest.fixture
def site(tmp_path, capsys, monkeypatch):
    boot = tmp_path / "proc/sys/kernel/random/boot_id"
    boot.parent.mkdir(parents=True)
    boot.write_text("one")
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    monkeypatch.setattr(connection.Connection.__init__, "__defaults__", ("test:///default",))
    site = Site(tmp_path, capsys)
    yield site
    site.domain.undefine()


def test_plan_changes_nothing_and_apply_does_what_it_said(site):
    planned = site.run("plan", "--json")["domains"][0]["changes"]
    assert {each["what"] for each in planned} == {"disk/vda/cache", "disk/vda/iotune"}
    assert site.xml() == site.original and not (site.folder / "state").exists()
    assert set(site.states(expect=3).values()) == {"drifted"}
    assert site.run("apply", "--json")["domains"][0]["changes"] == planned
    assert "cache='none'" in site.xml() and "s3cret" in site.xml()
    assert set(site.states().values()) == {"pending"}
    assert site.run("apply") == "the policy is already in force\n"


def test_deleting_the_file_is_drift_until_the_original_is_back(site):
    site.run("apply")
    site.file.unlink()
    assert set(site.states(expect=3).values()) == {"drifted"}
    site.run("apply")
    assert site.xml() == site.original
    assert "db 1" in site.run("status", "--json")["unmanaged"]


def test_a_value_that_someone_has_changed_since_is_not_put_back(site):
    site.run("apply")
    site.connection.handle.defineXML(site.xml().replace("cache='none'", "cache='unsafe'"))
    site.file.unlink()
    site.run("apply")
    assert site.xml() == site.original.replace("writeback", "unsafe")


def test_revert_lasts_until_the_next_apply(site):
    site.run("apply")
    site.run("revert", UUID.upper())
    assert site.xml() == site.original
    assert "reverted until the next apply" in site.run("status")
    site.run("apply", "db 1")
    assert "cache='none'" in site.xml()
    assert not site.run("status", "--json")["domains"][0]["reverted"]


def test_an_unknown_domain_changes_nothing(site):
    assert "no domain 'db2'" in site.run("apply", "db 1", "db2", expect=1)
    assert site.xml() == site.original


def test_an_offline_cpu_is_refused_before_any_change(site):
    site.file.write_text(POLICY + "\niothreads: {cpus: 4000}")
    assert "CPU 4000" in site.run("apply", expect=1)
    assert "CPU 4000" in site.run("plan", expect=1)
    assert site.xml() == site.original


def test_a_definition_that_does_not_take_is_rolled_back(site, monkeypatch):
    define = connection.DomainHandle.define

    def forgetful(domain, definition):
        definition.put("disk/vda/iotune", None)
        define(domain, definition)

    monkeypatch.setattr(connection.DomainHandle, "define", forgetful)
    assert "did not take" in site.run("apply", expect=4)
    assert site.xml() == site.original


def test_the_next_run_undoes_what_a_killed_one_left(site, monkeypatch):
    write, journals = knobs.Stored.write, site.folder / "state/journals"
    left = {}

    def write_and_die(knob, value):
        write(knob, value)
        left.setdefault("journal", (journals / f"{UUID}.json").read_text())
        left.setdefault("xml", site.xml())
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(knobs.Stored, "write", write_and_die)
        patch.setattr("vm_iopolicy.engine.transaction.undo", lambda begun: [])
        site.run("apply")
    (journals / f"{UUID}.json").write_text(left["journal"])
    assert site.xml() == left["xml"] != site.original and "s3cret" not in left["journal"]
    site.file.unlink()
    assert site.run("apply") == "nothing to apply: no policy file matches a domain\n"
    assert site.xml() == site.original and not os.listdir(journals)


def test_removal_ignores_the_files_and_leaves_no_mark(site):
    site.run("apply")
    site.file.write_text("disks: [")
    assert site.run("revert", "--for-removal", "--json")["remaining"] == []
    assert site.xml() == site.original
    assert not (site.folder / "state/reverted").exists()


def test_removal_succeeds_without_libvirt(site, monkeypatch):
    monkeypatch.setattr(connection.Connection.__init__, "__defaults__", ("test:///no/such/file",))
    assert "cannot connect" in site.run("revert", "--for-removal")


def test_libvirtd_is_never_started_on_a_xen_host(site):
    (site.folder / "proc/xen").mkdir()
    (site.folder / "proc/xen/capabilities").write_text("control_d\n")
    (site.folder / "etc/libvirt/qemu").mkdir(parents=True)
    (site.folder / "etc/libvirt/qemu/db 1.xml").touch()
    assert [driver.title for driver in Inventory.connect().drivers] == ["Xen"]
    assert "could stop Xen's guests" in site.run("revert", "--for-removal")
    assert site.xml() == site.original


def test_plan_names_what_matches_nothing(site):
    site.file.write_text("disks: {vdz: {cache: none}}")
    site.file.with_name("web.yaml").write_text("{}")
    device, domain = site.run("plan", "--json")["unmatched"]
    assert device == "db 1 has no disks.vdz" and domain.endswith("no domain is web")
