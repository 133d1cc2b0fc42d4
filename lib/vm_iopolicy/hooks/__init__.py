"""The entry points that libvirt's hooks and Xen's hotplug scripts call."""

import gc

from vm_iopolicy.util.paths import Paths

HOOKS = ("qemu", "libxl", "xen")


def run_hook(paths: Paths, caller: str, name: str, phase: str) -> int:
    # Garbage collection, during the imports and again at exit, would be an eighth of a hook's time.
    gc.disable()
    try:
        if caller == "qemu":
            from vm_iopolicy.hooks.qemu import main as qemu_hook

            return qemu_hook(paths, name, phase)
        if caller == "libxl":
            from vm_iopolicy.hooks.libxl import main as libxl_hook

            return libxl_hook(paths, name, phase)
        from vm_iopolicy.hooks.xen_script import main as xen_script

        return xen_script(paths, name, phase)
    finally:
        gc.freeze()
        gc.enable()
