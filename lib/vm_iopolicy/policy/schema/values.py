"""The numbers, words and names that particular keys accept. Their base classes are in `forms`."""

from __future__ import annotations

import ipaddress
from typing import Any, ClassVar

from vm_iopolicy.policy.runtime.limit_rates import QEMU_MAXIMUM
from vm_iopolicy.policy.schema import units
from vm_iopolicy.policy.schema.forms import OFF, ON, Choice, Count, Cpus, Form, Name, Whole


class Version(Whole):
    highest = 1


class Weight(Count):
    highest = 10000


class Priority(Whole):
    lowest, highest = 0, 7


class ThreadCount(Whole):
    highest = 64


class Iops(Count):
    highest = QEMU_MAXIMUM
    hint = "leave the key out for no limit on it; limit: {} removes all limits"


class MinimumIops(Count):
    highest = QEMU_MAXIMUM
    hint = "leave the key out, or write null, for no minimum"


class ModelRate(Whole):
    highest = QEMU_MAXIMUM


class Flag(Choice):
    words = ("true", "false")
    meanings: ClassVar = dict.fromkeys(ON, True) | dict.fromkeys(OFF, False)


class OnFailure(Choice):
    words = ("refuse", "start")


class IoClass(Choice):
    words = ("realtime", "best-effort", "idle")


class Hugepages(Choice):
    words = ("2M", "1G", "off")
    meanings: ClassVar = dict.fromkeys(OFF, 0) | {
        f"{number}{space}{prefix}{end}": number * units.size(prefix)
        for number, prefix in ((2, "m"), (2048, "k"), (1, "g"), (1024, "m"), (1048576, "k"))
        for space in ("", " ")
        for end in ("", "b", "i", "ib")
    }
    hint = "name the size of one page, with its unit; how many follows from the guest's memory"


class Cache(Choice):
    words = ("none", "directsync", "writethrough", "writeback", "unsafe")


class Aio(Choice):
    words = ("native", "threads", "io_uring")


class Discard(Choice):
    words = ("unmap", "ignore")
    # QEMU accepts on and off with these meanings.
    meanings: ClassVar = dict.fromkeys(ON, "unmap") | dict.fromkeys(OFF, "ignore")


class DetectZeroes(Choice):
    words = ("off", "on", "unmap")
    meanings: ClassVar = dict.fromkeys(ON, "on") | dict.fromkeys(OFF, "off")


class Backing(Choice):
    words = ("phy", "tap", "loop", "auto")


class Apply(Choice):
    words = ("auto", "manual")


class Controller(Choice):
    words = ("auto", "iocost", "bfq", "dm-band", "off")
    meanings: ClassVar = dict.fromkeys(OFF, "off")


class CpusOrAuto(Cpus):
    words = ("auto",)


class GroupName(Name):
    noun, pattern = "a group's name", "[A-Za-z0-9][A-Za-z0-9_-]{0,47}"
    hint = "use up to 48 letters, digits, _ and -, starting with a letter or digit"


class ProfileName(Name):
    noun, pattern = "a profile's name", r"[^/\x00\n]{1,250}"
    hint = "name one file in profiles.d, without its folder or suffix"


class DiskName(Name):
    noun, pattern = "a guest device name or a glob", r"[a-z0-9*?!\[\]-]{1,32}"
    hint = "use the target that virsh domblklist shows or the xl config's vdev: vda, xvda"


class NicName(Name):
    noun, pattern = "a MAC address, netN, a bridge, a network or a glob", r"[^/\x00\n]{1,64}"
    hint = "virsh domiflist or the xl config's vif shows the addresses, bridges and networks"


class DevicePath(Name):
    noun, pattern = "the path of a disk", r"/[^\x00\n]{1,1024}"
    hint = "use a path that survives a reboot, such as one in /dev/disk/by-id"


class FolderPath(Name):
    noun, pattern = "the absolute path of a folder", r"/[^\x00\n]{0,1024}"
    hint = "start the path with /, as in /etc/xen"


class Address(Name):
    noun, pattern = "an IP address", "[0-9A-Fa-f]{0,4}[:.][0-9A-Fa-f:.]{1,44}"
    hint = "use one of this host's own, as `ip address` shows them, without a port or a prefix"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return super().schemas()[:1]

    @classmethod
    def parse(cls, value: object) -> str:
        try:
            address = ipaddress.ip_address(str(super().parse(value)))
        except ValueError:
            raise cls.mismatch(value, cls.hint) from None
        if address.is_unspecified:
            raise cls.mismatch(value, cls.hint)
        return str(address)


class Folders(Form):
    @classmethod
    def expected(cls) -> str:
        return "a list of absolute paths"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        path = FolderPath.schemas()[0]
        return [path, {"type": "array", "items": path}]

    @classmethod
    def parse(cls, value: object) -> object:
        """Accept a list of paths, or a single path."""
        return [FolderPath.parse(path) for path in (value if isinstance(value, list) else [value])]
