import os

import pytest

from tests.fakes.disks import FakeDisks
from vm_iopolicy.host.block import image_sizes

HEADER = b"QFI\xfb\0\0\0\3" + bytes(16) + (40 << 30).to_bytes(8, "big") + bytes(480)


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image"


def test_a_raw_file_has_its_length_holes_included(image):
    image.touch()
    os.truncate(image, 3 << 30)
    assert image_sizes.of(str(image), "raw") == 3 << 30


def test_only_the_definition_says_whether_a_header_counts(image):
    image.write_bytes(HEADER)
    found = {form: image_sizes.of(str(image), form) for form in ("qcow2", "raw", "vmdk")}
    assert found == {"qcow2": 40 << 30, "raw": 512, "vmdk": None}


def test_a_device_has_the_kernels_size_whatever_its_guest_wrote(tmp_path, monkeypatch):
    host = FakeDisks(tmp_path, monkeypatch)
    host.disk("sda", {"size": 4096})
    (host.root / "dev/sda").write_bytes(HEADER)
    assert image_sizes.of(host.node("sda"), "raw") == 2 << 20
    assert image_sizes.of(host.node("sda"), "qcow2") == 40 << 30


@pytest.mark.parametrize("content", [b"", bytes(512), b"QFI\xfb"])
def test_a_file_that_is_no_qcow2_has_no_size(image, content):
    image.write_bytes(content)
    assert not image_sizes.of(str(image), "qcow2")


@pytest.mark.parametrize("form", ["raw", "qcow2"])
def test_what_is_no_disk_has_no_size_and_blocks_nothing(tmp_path, form):
    os.mkfifo(tmp_path / "pipe")
    paths = None, str(tmp_path), str(tmp_path / "missing"), str(tmp_path / "pipe")
    assert [image_sizes.of(path, form) for path in paths] == [None] * 4
