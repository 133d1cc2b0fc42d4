"""The kernel and the two initramfs files with which hosts and guests boot."""

import lzma
import stat
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tests.lab.harness import process

INSIDE = Path(__file__).parent / "inside"

HOST_MODULES = {"root": ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4"]}
GUEST_MODULES = {
    "pci": ["virtio_pci"],
    "vd": ["virtio_blk"],
    "sd": ["virtio_scsi", "sd_mod"],
    "eth": ["virtio_net"],
}
XEN_GUEST_MODULES = {"xen": ["xen_blkfront", "xen_netfront"]}


def uncompressed(root: Path) -> bytes:
    """The tree's kernel as an ELF file, which spares every boot an emulated decompression."""
    image = next(root.glob("boot/vmlinuz-*")).read_bytes()
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    payload = image[start : start + length - 4]
    if payload.startswith(b"\xfd7zXZ"):
        return lzma.decompress(payload)
    return process.output(["zstd", "--decompress"], payload)


def compiled(program: str, optimisation: str = "-Os") -> bytes:
    with tempfile.NamedTemporaryFile() as binary:
        options = ["-static", optimisation, "-s", "-Wall"]
        process.run(["gcc", *options, "-o", binary.name, INSIDE / program])
        return Path(binary.name).read_bytes()


def initramfs(root: Path, program: str, module_sets: Mapping[str, list[str]]) -> bytes:
    """An archive of a C program as /init, with sets of modules as inside/modules.h expects."""
    files = {"init": compiled(program)}
    directory = next(root.glob("lib/modules/*"))
    packed: set[Path] = set()
    for name, modules in module_sets.items():
        for path in _load_order(directory, modules):
            if path not in packed:
                packed.add(path)
                files[f"modules/{name}/{len(packed):02}-{path.stem}"] = _module(path)
    directories = ["modules", *(f"modules/{name}" for name in module_sets)]
    return b"".join(
        [
            *(_cpio_entry(name, stat.S_IFDIR, b"") for name in directories),
            *(_cpio_entry(name, stat.S_IFREG, data) for name, data in files.items()),
            _cpio_entry("TRAILER!!!", 0, b""),
        ]
    )


def _load_order(directory: Path, modules: list[str]) -> list[Path]:
    """The files of the modules and their dependencies. A built-in module has none."""
    needs = {}
    for line in (directory / "modules.dep").read_text().splitlines():
        paths = line.replace(":", "").split()
        needs[Path(paths[0]).name.partition(".")[0].replace("-", "_")] = paths[::-1]
    return [directory / path for module in modules for path in needs.get(module, [])]


def _module(path: Path) -> bytes:
    data = path.read_bytes()
    return lzma.decompress(data) if path.suffix == ".xz" else data


def _cpio_entry(name: str, kind: int, data: bytes) -> bytes:
    fields = [0, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0]
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, data))
