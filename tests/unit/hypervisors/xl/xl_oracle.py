"""Xen's own parsers, from libxlutil. They need no hypervisor."""

import ctypes
import functools
import json
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p

from vm_iopolicy.hypervisors.xen.xl.config import decode, encode

# Far more than a libxl_device_disk, whose layout only libxl needs to know.
DISK_SIZE = 4096
SIGNATURES = {
    "libc.so.6": {"fopen": (c_void_p, c_char_p, c_char_p), "free": (None, c_void_p)},
    "libxenlight.so": {
        "libxl_device_disk_init": (None, c_void_p),
        "libxl_device_disk_dispose": (None, c_void_p),
        "libxl_device_disk_to_json": (c_void_p, c_void_p, c_void_p),
    },
    "libxlutil.so": {
        "xlu_cfg_init": (c_void_p, c_void_p, c_char_p),
        "xlu_cfg_destroy": (None, c_void_p),
        "xlu_cfg_readdata": (c_int, c_void_p, c_char_p, c_int),
        "xlu_cfg_get_string": (c_int, c_void_p, c_char_p, POINTER(c_char_p), c_int),
        "xlu_cfg_get_list": (c_int, c_void_p, c_char_p, POINTER(c_void_p), c_void_p, c_int),
        "xlu_cfg_get_listitem2": (c_void_p, c_void_p, c_int),
        "xlu_cfg_value_get_string": (c_int, c_void_p, c_void_p, POINTER(c_char_p), c_int),
        "xlu_cfg_value_get_list": (c_int, c_void_p, c_void_p, POINTER(c_void_p), c_int),
        "xlu_disk_parse": (c_int, c_void_p, c_int, POINTER(c_char_p), c_void_p),
    },
}


class Library:
    def __init__(self):
        for file, functions in SIGNATURES.items():
            try:
                library = ctypes.CDLL(file)
            except OSError as error:
                raise RuntimeError("these tests need the package libxen-dev") from error
            for name, (result, *arguments) in functions.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
                setattr(self, name, function)
        self.report = self.fopen(b"/dev/null", b"w")


library = functools.cache(Library)


def disk(spec):
    """libxl's JSON for the disk, which leaves out defaults. None if it rejects the spec."""
    xl = library()
    context, struct = xl.xlu_cfg_init(xl.report, b"test"), ctypes.create_string_buffer(DISK_SIZE)
    xl.libxl_device_disk_init(struct)
    found = None
    if not xl.xlu_disk_parse(context, 1, byref(c_char_p(encode(spec))), struct):
        text = xl.libxl_device_disk_to_json(None, struct)
        found = json.loads(decode(ctypes.string_at(text)))
        xl.free(text)
    xl.libxl_device_disk_dispose(struct)
    xl.xlu_cfg_destroy(context)
    return found


def settings(text, keys):
    """Those of the keys that are set, as strings and lists. None if it rejects the text."""
    xl, data = library(), encode(text)
    context = xl.xlu_cfg_init(xl.report, b"test")
    found = None
    if not xl.xlu_cfg_readdata(context, data, len(data)):
        found = {}
        for key in keys:
            string, members = c_char_p(), c_void_p()
            if not xl.xlu_cfg_get_string(context, key.encode(), byref(string), 1):
                found[key] = decode(string.value)
            elif not xl.xlu_cfg_get_list(context, key.encode(), byref(members), None, 1):
                found[key] = _members(context, members)
    xl.xlu_cfg_destroy(context)
    return found


def changed(before, wanted):
    """Return what disk() should give after disk_spec.change."""
    after = dict(before)
    for field, value in wanted.items():
        key, shown = {
            "backendtype": ("backend", value),
            "script": ("script", value),
            "direct": ("direct_io_safe", value or None),
            "discard": ("discard_enable", None if value is None else str(value)),
        }[field]
        after[key] = shown
    return {key: value for key, value in after.items() if value is not None}


def _members(context, members):
    xl, found = library(), []
    while value := xl.xlu_cfg_get_listitem2(members, len(found)):
        string, inner = c_char_p(), c_void_p()
        if not xl.xlu_cfg_value_get_string(context, value, byref(string), 1):
            found.append(decode(string.value))
        else:
            xl.xlu_cfg_value_get_list(context, value, byref(inner), 1)
            found.append(_members(context, inner))
    return found
