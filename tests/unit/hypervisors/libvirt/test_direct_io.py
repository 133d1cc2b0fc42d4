"""Cache and AIO modes that would stop a guest's start, or put its data at risk."""

import errno
import os
import struct

import pytest

from tests.fakes.disks import FakeDisks
from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain
from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE
from vm_iopolicy.host.block import direct_io

DIRECT = "disks: {vda: {cache: none, aio: native}}"
MIB = 1 << 20


class Storage:
    """Real files, whose direct I/O behaves as the test says."""

    def __init__(self, bench, monkeypatch):
        self.bench, self.folder = bench, bench.root / "images"
        self.without_direct_io, self.alignment = set(), 512
        real_open = os.open

        def opener(path, flags, *rest, **named):
            if flags & os.O_DIRECT and os.path.basename(path) in self.without_direct_io:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real_open(path, flags & ~os.O_DIRECT, *rest, **named)

        def reader(descriptor, buffers, offset, flags=0):
            if flags & os.RWF_NOWAIT:
                raise BlockingIOError
            if len(buffers[0]) % self.alignment:
                raise OSError(errno.EINVAL, "Invalid argument")
            return len(buffers[0])

        self.folder.mkdir()
        monkeypatch.setattr(os, "open", opener)
        monkeypatch.setattr(os, "preadv", reader)
        monkeypatch.setattr(direct_io, "_flags", lambda path: ("nocow" in path) << 23)

    def raw(self, name, size=MIB):
        with open(self.folder / name, "wb") as file:
            file.truncate(size)
        return str(self.folder / name)

    def qcow2(self, name, backing="", backing_format="raw", data_file=""):
        def extension(kind, text):
            return struct.pack(">II", kind, len(text)) + text.encode() + bytes(-len(text) % 8)

        start = struct.pack(">4sIQI", b"QFI\xfb", 3, 512 if backing else 0, len(backing))
        header = start.ljust(100, b"\0") + struct.pack(">I", 104)
        header += extension(0xE2792ACA, backing_format) + extension(0x44415441, data_file)
        (self.folder / name).write_bytes(header.ljust(512, b"\0") + backing.encode())
        return str(self.folder / name)

    def on_btrfs(self, release):
        self.bench.write("proc/self/mountinfo", f"1 1 0:9 / {self.folder} rw - btrfs /dev/sda rw")
        self.bench.write("proc/sys/kernel/osrelease", release)

    def state_of(self, path, driver="type='raw'", inside=""):
        xml = guest_on(path, driver, inside)
        state, reason = self.bench.state_of(xml, DIRECT, "disks.vda.cache")
        written = at(self.bench.render(xml, DIRECT), "//driver/@cache | //driver/@io")
        assert written == (["none", "native"] if state == ENFORCED else [])
        return state, reason


def guest_on(path, driver="type='raw'", inside=""):
    return domain(disk(driver=driver, inside=f"<source file='{path}'/>{inside}"))


def backing_store(path, image_format="raw", inside=""):
    source = f"<format type='{image_format}'/><source file='{path}'/>"
    return f"<backingStore type='file'>{source}{inside}</backingStore>"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.fixture
def storage(bench, monkeypatch):
    return Storage(bench, monkeypatch)


@pytest.mark.parametrize("alignment", [1, 4096])
def test_a_raw_image_of_an_unaligned_size_is_told_what_to_grow_to(storage, alignment):
    storage.alignment = alignment
    state, reason = storage.state_of(storage.raw("router", MIB + 512))
    assert state == UNENFORCEABLE
    assert reason.endswith(f"a multiple of 4096; grow the image to {MIB + 4096} bytes")


def test_the_size_does_not_matter_where_qemu_accepts_it(storage):
    odd = storage.raw("router", MIB + 512)
    assert storage.state_of(odd) == (ENFORCED, "")
    storage.alignment = 4096
    assert storage.state_of(odd, inside="<readonly/>") == (ENFORCED, "")
    assert storage.state_of(odd, "type='qcow2'") == (ENFORCED, "")
    # QEMU rounds a size up to whole sectors first.
    assert storage.state_of(storage.raw("short", MIB - 100)) == (ENFORCED, "")


def test_every_file_of_the_chain_in_the_xml_needs_direct_io(storage):
    base, top = storage.raw("base"), storage.qcow2("top")
    chain = backing_store(storage.qcow2("middle"), "qcow2", backing_store(base))
    assert storage.state_of(top, "type='qcow2'", chain) == (ENFORCED, "")
    storage.without_direct_io = {"base"}
    found = storage.state_of(top, "type='qcow2'", chain)
    assert found == (UNENFORCEABLE, f"the filesystem of {base} has no direct I/O")


def test_a_chain_that_the_xml_does_not_give_is_read_from_the_images(storage):
    base = storage.raw("base")
    middle = storage.qcow2("middle", "base")
    top = storage.qcow2("top", middle, "qcow2")
    storage.without_direct_io = {"base"}
    assert base in storage.state_of(top, "type='qcow2'")[1]
    assert base in storage.state_of(top, "type='qcow2'", backing_store(middle, "qcow2"))[1]
    assert storage.state_of(top, "type='qcow2'", "<backingStore/>") == (ENFORCED, "")


def test_a_header_that_a_guest_wrote_to_its_raw_disk_is_not_followed(storage):
    storage.without_direct_io = {"base"}
    forged = storage.qcow2("forged", storage.raw("base"))
    assert storage.state_of(forged) == (ENFORCED, "")
    assert storage.state_of(storage.qcow2("top", forged, "raw"), "type='qcow2'") == (ENFORCED, "")


def test_an_external_data_file_needs_direct_io(storage):
    storage.without_direct_io = {"data"}
    data = storage.raw("data")
    assert data in storage.state_of(storage.qcow2("top", data_file=data), "type='qcow2'")[1]


@pytest.mark.parametrize("backing", ["top", "nbd://server/base", "missing", "."])
def test_a_loop_or_a_base_that_is_no_local_file_ends_the_chain(storage, backing):
    assert storage.state_of(storage.qcow2("top", backing, "qcow2"), "type='qcow2'") == (
        ENFORCED,
        "",
    )


@pytest.mark.parametrize("release", ["6.1.0-37-amd64", "6.12.76+deb13-amd64", "6.14.2", ""])
def test_direct_writes_are_not_set_where_btrfs_would_store_wrong_checksums(storage, release):
    storage.on_btrfs(release)
    state, reason = storage.state_of(storage.raw("win"))
    assert (state, "wrong checksums" in reason, "chattr +C" in reason) == (
        UNENFORCEABLE,
        True,
        True,
    )
    assert storage.state_of(storage.raw("nocow")) == (ENFORCED, "")
    assert storage.state_of(storage.raw("win"), inside="<readonly/>") == (ENFORCED, "")


@pytest.mark.parametrize("release", ["6.12.77+deb13-amd64", "6.15-amd64", "7.0.1"])
def test_a_kernel_that_caches_those_writes_is_safe_and_that_is_said(storage, release):
    storage.on_btrfs(release)
    assert storage.state_of(storage.raw("win")) == (ENFORCED, direct_io.CACHED_BY_BTRFS)
    assert storage.state_of(storage.raw("nocow")) == (ENFORCED, "")


def test_direct_io_that_the_owner_chose_on_such_a_btrfs_stays_with_a_warning(bench, storage):
    storage.on_btrfs("6.1.0-37-amd64")
    xml = guest_on(storage.raw("win"), "type='raw' cache='none'")
    (warning,) = bench.revise(xml, DIRECT).required.warnings
    assert "wrong checksums" in warning
    assert at(bench.render(xml, DIRECT), "//driver/@cache") == ["none"]


def test_our_earlier_edit_is_taken_back_once_it_is_known_to_be_unsafe(bench, storage):
    edited = bench.render(guest_on(storage.raw("win")), DIRECT)
    storage.on_btrfs("6.1.0-37-amd64")
    assert at(bench.render(edited, DIRECT), "//driver") == [{"name": "qemu", "type": "raw"}]


@pytest.mark.parametrize(
    ("disabled", "group", "written"),
    [("0", "-1", ["io_uring"]), ("1", "64055", ["io_uring"]), ("1", "-1", []), ("2", "64055", [])],
)
def test_io_uring_is_not_set_where_the_kernel_forbids_it(bench, disabled, group, written):
    bench.write("proc/sys/kernel/io_uring_disabled", disabled)
    bench.write("proc/sys/kernel/io_uring_group", group)
    rendered = bench.render(domain(disk()), "disks: {vda: {aio: io_uring}}")
    assert at(rendered, "//driver/@io") == written


def test_native_aio_that_io_uring_cannot_replace_keeps_its_direct_cache(bench):
    bench.write("proc/sys/kernel/io_uring_disabled", "2")
    xml = domain(disk(driver="cache='none' io='native'"))
    assert bench.revise(xml, "disks: {vda: {aio: io_uring, cache: writeback}}").targets == {}


@pytest.mark.parametrize(
    ("zoned", "written"), [("none", ["writeback"]), ("host-managed", ["none"])]
)
def test_a_zoned_device_keeps_its_direct_io(bench, monkeypatch, zoned, written):
    host = FakeDisks(bench.root, monkeypatch)
    host.disk("sda", {"queue/zoned": zoned})
    source = f"<source dev='{host.node('sda')}'/>"
    xml = domain(disk(driver="cache='none'", inside=source, kind="block"))
    assert at(bench.render(xml, "disks: {vda: {cache: writeback}}"), "//driver/@cache") == written
