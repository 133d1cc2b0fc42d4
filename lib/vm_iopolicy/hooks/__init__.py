"""The entry points that libvirt's hooks and Xen's hotplug scripts call."""

import gc
import sys

from vm_iopolicy.util.paths import Paths

HOOKS = {
    "qemu": "vm_iopolicy.hooks.qemu",
    "libxl": "vm_iopolicy.hooks.libxl",
    "xen": "vm_iopolicy.hooks.xen_script",
}


def run_hook(paths: Paths, caller: str, name: str, phase: str) -> int:
    # Collecting, during the imports and again at exit, would be an eighth of a hook's time.
    gc.disable()
    try:
        __import__(HOOKS[caller])
        status: int = sys.modules[HOOKS[caller]].main(paths, name, phase)
        return status
    finally:
        gc.freeze()
        gc.enable()
