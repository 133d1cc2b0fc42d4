"""Moving an active inner group from one physical volume to another, on one host.

pvmove makes the mirror, and is never allowed to commit it: it counts failed copies as done, and
its commit is several writes of metadata, with the guest writing unchecked between them.
"""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable

from vm_iopolicy.errors import Error
from vm_iopolicy.storage import lvm, mapper
from vm_iopolicy.storage.layout import Layout

# pvmove sleeps this many seconds before it first looks whether it could commit.
NEVER = "+2000000000"
# In KiB. The kernel copies one region at a time, and a guest's write to that one waits for it.
REGION, THROTTLED_REGION = 32768, 2048


def extend(layout: Layout, old: str, new: str) -> None:
    lvm.Inner(old, new, moving=True).run("vgextend", layout.name, new)


def start(layout: Layout, old: str, new: str, uuid: str, throttled: bool) -> Layout:
    """Returns the group as it will be on `new`, whose label has this UUID."""
    region = f"activation/raid_region_size={THROTTLED_REGION if throttled else REGION}"
    group = lvm.Inner(old, new, moving=True, config=region)
    argv = group.argv("pvmove", "--atomic", f"--interval={NEVER}", old, new)
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as child:
        try:
            while child.poll() is None and not is_live(layout):
                time.sleep(0.1)
        finally:
            # It ignores the signal while it has devices suspended, and can lose one later.
            while child.poll() is None:
                child.send_signal(signal.SIGINT)
                time.sleep(0.1)
        said = child.communicate()[1].decode(errors="replace").strip()
    if not is_live(layout):
        raise Error(f"pvmove made no mirror: {said}")
    return group.layout(layout.name).landed_on(uuid)


def is_live(layout: Layout) -> bool:
    """Whether each of the guest's requests goes through the mirror."""
    mirror = mapper.devices().get(mapper.name_of(layout.name, mapper.MIRROR))
    return (
        mirror is not None
        and all(mapper.beneath(name) == [mirror] for name in _mappings(layout))
        and not any(map(mapper.is_suspended, mapper.of_group(layout.name)))
    )


def progress(layout: Layout) -> float:
    """From 0 to 1. Raises once a leg has failed, which the kernel forgets when the copy ends."""
    mirror = mapper.mirror(layout.name)
    if not mirror:
        raise Error("the mirror has gone")
    if not mirror.is_healthy:
        leg = "the new copy" if mirror.health[0] == "A" else "the original: check that disk"
        raise Error(f"a request has failed on {leg}")
    return mirror.synced / mirror.regions


def switch(layout: Layout, moved: Layout, new: str, commit: Callable[[], None]) -> None:
    """Holds the guest's requests, and calls `commit` if no write has missed the copy.

    Whatever happens, `settle` must follow.
    """
    names = _mappings(layout)
    _load(moved, new)
    mapper.suspend(names)
    if progress(layout) < 1:
        raise Error("a write has not reached the new copy")
    commit()
    mapper.resume(names)


def settle(layout: Layout, device: str) -> None:
    """From any state of a move: the group is on this device alone, as laid out, and active."""
    active = mapper.of_group(layout.name)
    names = [name for name in _mappings(layout) if name in active]
    helpers = [name for name in active if name.startswith(mapper.name_of(layout.name, "pvmove"))]
    for name in filter(mapper.is_suspended, reversed(helpers)):
        mapper.resume([name])
    own = [mapper.kernel_name(device)]
    if any(mapper.is_suspended(name) or mapper.beneath(name) != own for name in names):
        _load(layout, device)
        mapper.resume(names)
    mapper.remove(helpers)
    group = lvm.Inner(device, moving=True)
    group.restore(layout)
    if len(names) < len(layout.names):
        group.activate(layout.name)


def _load(layout: Layout, device: str) -> None:
    number, active = mapper.number_of(device), mapper.devices()
    for volume, name in zip(layout.names, _mappings(layout), strict=True):
        if name in active:
            mapper.load(name, layout.table(volume, number), layout.is_writable(volume))


def _mappings(layout: Layout) -> list[str]:
    return [mapper.name_of(layout.name, name) for name in layout.names]
