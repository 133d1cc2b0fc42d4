"""The preflight and the life of a guest's files, with real images in two folders."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.block import images as headers
from vm_iopolicy.hypervisors.libvirt import disk_paths
from vm_iopolicy.hypervisors.libvirt.migrate import manifest
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.migration_driver import OFF, RUNNING, Drive, Manifest
from vm_iopolicy.migration import PLAIN, preflight_disks
from vm_iopolicy.migration.image import Image
from vm_iopolicy.migration.images import incoming, old_copies, sameness
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.storage import block_io, lvm
from vm_iopolicy.util.errors import Refused

ID = "0123456789"
RUN = commands.run


@pytest.fixture(autouse=True)
def real_files(root, monkeypatch):
    monkeypatch.setattr(kernel_files, "ROOT", "")
    monkeypatch.setattr(
        commands, "run", lambda name, *rest, **more: RUN({"qemu-img": name}[name], *rest, **more)
    )


@pytest.fixture
def here(tmp_path):
    folder = tmp_path / "here"
    folder.mkdir()
    qemu_img("create", "-q", "-f", "qcow2", folder / "base", "8M")
    options = ("-o", "cluster_size=128k,lazy_refcounts=on", "-b", folder / "base", "-F", "qcow2")
    qemu_img("create", "-q", "-f", "qcow2", *options, folder / "top")
    (folder / "seed.iso").write_bytes(b"cloud-init")
    (folder / "vars").write_bytes(b"UEFI")
    return folder


@pytest.fixture
def there(tmp_path):
    (tmp_path / "there").mkdir()
    return tmp_path / "there"


def qemu_img(*arguments):
    return subprocess.run(["qemu-img", *arguments], check=True, capture_output=True).stdout.decode()


def ask(operation, **arguments):
    if operation == "locate":
        return incoming.locate(arguments["images"], lambda pool: None)
    if operation == "sees_mark":
        return sameness.sees_mark(Image.of(arguments["image"]), arguments["mark"])
    return sameness.fingerprint(arguments["path"], arguments["is_overlay"])


def propose(here, there, state=RUNNING):
    is_live, chain = state != OFF, [[f"{here}/base", "qcow2"]]
    drives = [
        Drive("vda", f"{here}/top", "qcow2", is_live=is_live, backing=chain),
        Drive("sda", f"{here}/seed.iso", removable=True, writable=False, is_live=is_live),
    ]
    return inspect(drives, {here: there}, state, {"state_files": [f"{here}/vars"]})


def inspect(drives, mappings, state=OFF, details=None, ask=ask):
    guest = Manifest("qemu", "db", None, state, 1, drives, [], details or {})
    mappings = {str(old): str(new) for old, new in mappings.items()}
    proposal = Proposal(guest, Options("host2", mappings=mappings))
    preflight_disks.inspect(proposal, SimpleNamespace(names_on_host=lambda guest: set()), ask)
    return proposal


def methods(proposal):
    assert not proposal.reasons
    return {os.path.basename(image.source): image.method for image in proposal.images}


def copy(images):
    incoming.create(images, ID)
    for image in (each for each in images if each.method == "copied"):
        shutil.copyfile(image.source, image.incoming_path(ID))
    incoming.publish(images, ID)


def journal_of(proposal):
    return Journal(ID, "source", "host2", PLAIN, {}, {}, {}, images=proposal.image_records)


def test_qemu_copies_only_what_a_running_guest_writes(here, there):
    proposal = propose(here, there)
    assert methods(proposal) == {
        "top": "qemu",
        "base": "copied",
        "seed.iso": "copied",
        "vars": "memory",
    }
    assert proposal.copied == ["vda"]
    assert proposal.renames.paths[f"{here}/base"] == f"{there}/base"
    copy(proposal.images)
    info = qemu_img("info", there / "top")
    for line in ("cluster_size: 131072", "lazy refcounts: true", f"backing file: {there}/base"):
        assert line in info


def test_a_copied_chain_uses_the_destinations_base(here, there):
    proposal = propose(here, there, OFF)
    assert set(methods(proposal).values()) == {"copied"}
    copy(proposal.images)
    assert headers.header(f"{there}/top", "qcow2").backing_file == f"{there}/base"
    targets = [image.target for image in proposal.images]
    assert not incoming.are_complete(targets)
    incoming.keep(proposal.images, ID)
    assert incoming.are_complete(targets)
    assert sorted(os.listdir(there)) == sorted(os.listdir(here))


def test_a_base_with_the_same_content_is_not_sent(here, there):
    shutil.copy(here / "base", there)
    assert methods(propose(here, there))["base"] == "present"


def test_every_file_in_the_way_is_a_reason(here, there):
    for name in ("top", "base", "seed.iso"):
        (there / name).write_bytes(b"other")
    top, base, seed = propose(here, there).reasons
    assert "exists, and is not on storage that both hosts share" in top
    assert "differs from the image" in base and "differs from the image" in seed


def test_shared_files_are_neither_copied_nor_deleted(here, tmp_path):
    before = sorted(os.listdir(here))
    (tmp_path / "mount").symlink_to(here)
    proposal = propose(here, tmp_path / "mount")
    assert set(methods(proposal).values()) == {"shared"}
    copy(proposal.images)
    incoming.discard(proposal.images, ID)
    old_copies.remove_files(journal_of(proposal), keep=False, wipe=True, has_run=True)
    assert sorted(os.listdir(here)) == before


def test_internal_snapshots_move_only_with_the_whole_file(here, there):
    qemu_img("snapshot", "-c", "monday", here / "top")
    (reason,) = propose(here, there).reasons
    assert "internal snapshots" in reason
    assert methods(propose(here, there, OFF))["top"] == "copied"


def test_a_base_that_another_migration_is_copying_is_not_used(here, there):
    copy(propose(here, there).images)
    assert f"another migration is copying {there}/base" in "".join(propose(here, there).reasons)


def test_a_rollback_deletes_only_our_files(here, there):
    images = propose(here, there, OFF).images
    incoming.create(images, ID)
    (there / "seed.iso").write_bytes(b"somebody else's")
    with pytest.raises(FileExistsError):
        copy(images)
    incoming.discard(images, ID)
    assert os.listdir(there) == ["seed.iso"]


def test_a_missing_folder_is_refused(here, there):
    with pytest.raises(Refused, match="there is no folder"):
        list(incoming.space_needed(propose(here, there / "unmounted").images))


def test_the_source_keeps_what_other_guests_may_read(here, there):
    journal = journal_of(propose(here, there))
    with open(here / "top", "rb") as deleted:
        assert old_copies.remove_files(journal, keep=False, wipe=True, has_run=True) == []
        assert not any(deleted.read())
    assert sorted(os.listdir(here)) == ["base", "seed.iso"]


def test_uefi_variables_are_kept_until_the_guest_has_run_there(here, there):
    journal = journal_of(propose(here, there))
    for _ in range(2):
        kept = old_copies.remove_files(journal, keep=False, wipe=False, has_run=False)
        assert kept == [f"{here}/vars.old-01234567"]


def test_a_disk_that_is_another_guests_base_is_left_in_place(here, there):
    overlay = f"<disk><driver type='qcow2'/><source file='{here}/top'/><target dev='vda'/></disk>"
    clone = Definition(f"<domain><name>clone</name><devices>{overlay}</devices></domain>")
    assert list(disk_paths.paths_in(clone)) == [f"{here}/top", f"{here}/base"]
    journal, in_use = journal_of(propose(here, there)), {f"{here}/top"}
    assert old_copies.remove_files(journal, False, True, True, in_use) == [f"{here}/top"]
    assert headers.header(f"{here}/top", "qcow2").backing_file


def test_a_file_that_has_been_replaced_is_not_deleted(here, there):
    journal = journal_of(propose(here, there))
    (here / "base").rename(here / "top")
    old_copies.remove_files(journal, keep=False, wipe=False, has_run=True)
    assert (here / "top").exists()


@pytest.mark.parametrize("second", ["there", "link"])
def test_two_images_cannot_become_one_file(here, there, tmp_path, second):
    (tmp_path / "link").symlink_to(there)
    shutil.copytree(here, hdd := tmp_path / "hdd")
    drives = [Drive(folder.name, f"{folder}/vars", is_live=False) for folder in (here, hdd)]
    (reason,) = inspect(drives, {here: there, hdd: tmp_path / second}).reasons
    assert reason.startswith(f"{here}/vars and {hdd}/vars would both become {there}/vars;")


def test_two_logical_volumes_cannot_become_one(here, there, monkeypatch):
    monkeypatch.setattr(block_io, "sector_size", lambda _: 512)
    proposal = propose(here, there)
    ssd, hdd = (lvm.Volume(group, "db", group, 1, [], "-wi-a-", "", "") for group in ("ssd", "hdd"))
    proposal.add_volume(ssd, "data", None, [])
    with pytest.raises(Refused, match="/dev/ssd/db and /dev/hdd/db would both become /dev/data/db"):
        proposal.add_volume(hdd, "data", None, [])


def test_a_pools_volumes_have_their_new_names_in_the_definition(here, there, monkeypatch):
    def ask_with_pool(operation, **arguments):
        if operation == "locate":
            return incoming.locate(arguments["images"], {"p": str(there)}.get)
        return ask(operation, **arguments)

    monkeypatch.setattr(manifest.volumes, "path_of", lambda s: f"{here}/{s.get('volume')}")
    xml = """<domain><name>db</name><devices><disk type='volume'><driver type='qcow2'/>
        <source pool='p' volume='top'/><target dev='vda'/><backingStore type='volume'>
        <format type='qcow2'/><source pool='p' volume='base'/></backingStore></disk>
        </devices></domain>"""
    drives = list(manifest._drives(Definition(xml), is_live=False))
    (there / "top").write_bytes(b"another guest's")
    (reason,) = inspect(drives, {}, ask=ask_with_pool).reasons
    assert f"--map {here}/top={there}/NAME" in reason
    mappings = {here / "top": there / "top2", here / "base": here / "base2"}
    proposal = inspect(drives, mappings, details={"stored": xml}, ask=ask_with_pool)
    assert [image.target for image in proposal.images] == [f"{there}/top2", f"{there}/base2"]
    root = Definition(manifest.renamed(proposal.guest, proposal.renames).details["stored"]).root
    assert [source.get("volume") for source in root.iter("source")] == ["top2", "base2"]


def clone(here, name, *options):
    """Return the drive of a linked clone, whose two lower layers other clones have too."""
    for path, below in ((here / "middle", "base"), (here / name, "middle")):
        if not path.exists():
            qemu_img("create", "-q", "-f", "qcow2", *options, "-b", here / below, "-Fqcow2", path)
    chain = [[f"{here}/middle", "qcow2"], [f"{here}/base", "qcow2"]]
    return Drive("vda", f"{here}/{name}", "qcow2", is_live=False, backing=chain)


@pytest.mark.parametrize("option", ["compat=0.10", "cluster_size=512", "cluster_size=2M"])
def test_a_second_clone_uses_the_layers_that_the_first_has_brought(here, there, option):
    first = inspect([clone(here, "one", "-o", option)], {here: there})
    copy(first.images)
    incoming.keep(first.images, ID)
    second = [clone(here, "two")]
    found = methods(inspect(second, {here: there}))
    assert found == {"two": "copied", "middle": "present", "base": "present"}
    with open(there / "middle", "r+b") as middle:
        middle.seek(-1, os.SEEK_END)
        middle.write(b"x")
    sameness.fingerprint.cache_clear()
    (reason,) = inspect(second, {here: there}).reasons
    assert f"{there}/middle differs" in reason


@pytest.mark.parametrize(("folder", "base_format"), [("here", "qcow2"), ("there", "raw")])
def test_a_present_layer_must_lead_to_the_mapped_base(here, there, tmp_path, folder, base_format):
    drive, base = clone(here, "one"), tmp_path / folder / "base"
    shutil.copy(here / "middle", there)
    qemu_img("rebase", "-u", "-b", base, "-F", base_format, there / "middle")
    (reason,) = inspect([drive], {here: there}).reasons
    assert f"backing image {base} ({base_format}), and the guest needs {there}/base" in reason


def test_a_shared_layer_must_lead_to_the_mapped_base(here, there):
    (reason,) = inspect([clone(here, "one")], {here / "base": there / "base"}).reasons
    assert f"{here}/middle has the backing image {here}/base" in reason


def test_a_template_with_a_read_only_disk_follows_its_clones(here, there):
    shutil.copy(here / "base", there)
    disk = Drive("vda", f"{here}/base", "qcow2", is_live=False)
    (reason,) = inspect([disk], {here: there}).reasons
    assert reason.endswith("make this disk read-only")
    assert methods(inspect([disk._replace(writable=False)], {here: there})) == {"base": "present"}


@pytest.mark.parametrize("inside", ["<encryption/></source>", "</source><encryption/>"])
def test_an_encrypted_disk_is_copied_only_while_its_guest_is_off(here, there, inside):
    disk = f"<disk type='file'><source file='{here}/vars'>{inside}<target dev='vda'/></disk>"
    definition = Definition(f"<domain><name>db</name><devices>{disk}</devices></domain>")
    live, stored = (list(manifest._drives(definition, is_live)) for is_live in (True, False))
    (reason,) = inspect(live, {here: there}, RUNNING).reasons
    assert "vda is encrypted" in reason and "shut the guest down" in reason
    assert methods(inspect(live, {}, RUNNING)) == {"vars": "shared"}
    assert methods(inspect(stored, {here: there})) == {"vars": "copied"}
