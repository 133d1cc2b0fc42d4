"""Keeps built directories between runs, each under a hash of its inputs."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path


def directory() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vm-iopolicy-lab"
    path.mkdir(parents=True, exist_ok=True)
    return path


def cached(name: str, recipe: Iterable[str | bytes], build: Callable[[Path], None]) -> Path:
    """Return the directory that `build` fills, building it once however many processes ask."""
    digest = hashlib.sha256(repr(list(recipe)).encode()).hexdigest()[:12]
    product = directory() / f"{name}-{digest}"
    with open(directory() / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            partial = directory() / f"{name}.partial"
            if partial.exists():
                shutil.rmtree(partial)
            partial.mkdir()
            build(partial)
            partial.rename(product)
    return product
