"""Describes, creates and relinks qcow2 images with qemu-img."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from vm_iopolicy.host import commands

# What `qemu-img info` reports that a copy should have too.
FEATURES = ("compat", "lazy-refcounts", "refcount-bits", "extended-l2", "compression-type")


class Description(NamedTuple):
    virtual_size: int
    options: str  # For creating an empty image with the same features.
    # What only a copy of the whole file would keep, as phrases such as "internal snapshots".
    extras: list[str]


def describe(path: str) -> Description:
    """QEMU may have the image open."""
    info = json.loads(_run("info", "--force-share", "--output=json", "-f", "qcow2", "--", path))
    details = info["format-specific"]["data"]
    options = {key.replace("-", "_"): details[key] for key in FEATURES if key in details}
    options["cluster_size"] = info["cluster-size"]
    words = {key: ("off", "on")[v] if isinstance(v, bool) else v for key, v in options.items()}
    extras = {
        "internal snapshots": info.get("snapshots"),
        "encryption": info.get("encrypted"),
        "persistent bitmaps": details.get("bitmaps"),
    }
    return Description(
        info["virtual-size"],
        ",".join(f"{key}={value}" for key, value in words.items()),
        [name for name, found in extras.items() if found],
    )


def create(path: str, size: int, options: str, backing: Sequence[str]) -> None:
    """`backing` is empty, or the path and the format of an image that need not exist yet."""
    _run("create", "-q", "-f", "qcow2", "-o", options, *_link(backing), "--", path, str(size))


def relink(path: str, backing: Sequence[str]) -> None:
    """Change only the name of the backing image in the header."""
    _run("rebase", "-f", "qcow2", *_link(backing), "--", path)


def _link(backing: Sequence[str]) -> list[str]:
    return ["-u", "-b", backing[0], "-F", backing[1]] if backing else []


def _run(*arguments: str) -> str:
    return commands.run("qemu-img", *arguments, timeout=None, package="qemu-utils")
