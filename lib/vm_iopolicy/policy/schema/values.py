"""The numbers, words and names that particular keys accept. They build on `value_forms`."""

from __future__ import annotations

import ipaddress
import os
from typing import Any, ClassVar

from vm_iopolicy.policy.runtime.limit_rates import QEMU_MAXIMUM
from vm_iopolicy.policy.schema import units, value_forms
from vm_iopolicy.policy.schema.pydantic_compat import BadValue
from vm_iopolicy.policy.schema.value_forms import OFF, ON, Choice, Count, Cpus, Form, Name, Whole
from vm_iopolicy.util import datastore_uris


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


class CapacityIops(Count):
    highest = QEMU_MAXIMUM
    hint = "state what the storage can do, or leave the key out"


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


class OnError(Choice):
    words = ("stop", "report", "enospace", "ignore")


class Queues(Whole):
    highest = 1024

    @classmethod
    def expected(cls) -> str:
        return f"auto or {super().expected()}"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return [*super().schemas(), {"type": "string", "pattern": f"^{units.any_case('auto')}$"}]

    @classmethod
    def parse(cls, value: object) -> Any:
        return "auto" if str(value).lower() == "auto" else super().parse(value)


class Backing(Choice):
    words = ("phy", "tap", "loop", "auto")


class Apply(Choice):
    words = ("auto", "manual")


class Unmatched(Choice):
    words = ("warn", "ignore")


class Steering(Choice):
    words = ("auto", "off")
    meanings: ClassVar = dict.fromkeys(OFF, "off")


class Controller(Choice):
    words: ClassVar[tuple[str, ...]] = ("auto", "iocost", "bfq", "dm-band", "throttle", "off")
    meanings: ClassVar = dict.fromkeys(OFF, "off")


class DatastoreController(Controller):
    words = ("auto", "iocost", "throttle", "off")


class IoThreadCpus(Cpus):
    words = ("auto", "emulator")


class GroupName(Name):
    noun, pattern = "a group's name", "[A-Za-z0-9][A-Za-z0-9_-]{0,47}"
    hint = "use up to 48 letters, digits, _ and -, starting with a letter or digit"


class ProfileName(Name):
    noun, pattern = "a profile's name", r"[^/\x00\n]{1,250}"
    hint = "name one file in profiles.d, without its folder or suffix"


class ProfileNames(value_forms.Names):
    member = ProfileName


class Description(Name):
    noun, pattern = "a text", r"[^\x00]{1,1000}"
    hint = "write 1 to 1000 characters, and put them in quotes if they have a colon"


class DiskName(Name):
    noun, pattern = "a guest device name or a glob", r"[a-z0-9*?!\[\]-]{1,32}"
    hint = "use the target that virsh domblklist shows or the xl config's vdev: vda, xvda"


class NicName(Name):
    noun, pattern = "a MAC address, netN, a bridge, a network or a glob", r"[^/\x00\n]{1,64}"
    hint = "virsh domiflist or the xl config's vif shows the addresses, bridges and networks"


class DevicePath(Name):
    noun, pattern = "the path of a disk", r"/[^\x00\n]{1,1024}"
    hint = "use a path that survives a reboot, such as one in /dev/disk/by-id"


class DatastoreName(Name):
    noun, pattern = "a datastore's name", "[A-Za-z0-9][A-Za-z0-9_.+-]{0,127}"
    hint = "choose a name of letters, digits, _, ., + and -, and put paths and URIs under match"


class DatastoreMatch(Form):
    @classmethod
    def expected(cls) -> str:
        return "an absolute path or a URI, or a list of them"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        schemes = units.any_case("|".join((*datastore_uris.SCHEMES, *datastore_uris.SYNONYMS)))
        start = rf"/|(?:{schemes})(?:\+[a-z]+)?:[^\x00\n]"
        one = {"type": "string", "pattern": rf"^(?:{start})[^\x00\n]{{0,1023}}$"}
        return [one, {"type": "array", "items": one, "minItems": 1}]

    @classmethod
    def parse(cls, value: object) -> object:
        if value == []:
            raise BadValue("the list is empty", "name a path or a URI, or remove the entry")
        members = value if isinstance(value, list) else [value]
        return list(dict.fromkeys(map(cls._parse_member, members)))

    @classmethod
    def _parse_member(cls, value: object) -> str:
        """Keep only a URI's server or pool. No message repeats a URI, which may hold a password."""
        if not isinstance(value, str):
            raise cls.mismatch(value, 'write each as in /mnt/vms or "rbd:vms"')
        if len(value) > 1024 or "\0" in value or "\n" in value:
            raise BadValue("expected one line of at most 1024 characters")
        if value.startswith("/"):
            return os.path.normpath(value)
        if not datastore_uris.is_uri(value):
            cause = f"{value_forms.show(value)} is not an absolute path"
            raise BadValue(cause, "start a path with /, or write a URI such as nfs://SERVER")
        if (scheme := datastore_uris.scheme_of(value)) not in datastore_uris.SCHEMES:
            known = (
                f"write nfs://SERVER for NFS; the schemes are {', '.join(datastore_uris.SCHEMES)}"
            )
            hint = value_forms.suggest(scheme, datastore_uris.SCHEMES) or known
            raise BadValue(f"unknown URI scheme {value_forms.show(scheme)}", hint)
        if not (found := datastore_uris.id_of(value)):
            hint = "write it as in nfs://SERVER, iscsi://SERVER, rbd:POOL or gluster:VOLUME"
            raise BadValue(f"the {scheme} URI names no server or pool", hint)
        return found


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
