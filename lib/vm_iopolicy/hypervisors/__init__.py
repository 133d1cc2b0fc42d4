"""A domain's description in, a definition out."""

import gc
import sys

from vm_iopolicy.paths import Paths

HOOKS = {
    "qemu": "vm_iopolicy.hypervisors.libvirt.hook",
    "libxl": "vm_iopolicy.hypervisors.xen.libxl",
    "xen": "vm_iopolicy.hypervisors.xen.script",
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
