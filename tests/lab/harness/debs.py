"""Finds or builds the vm-iopolicy packages that tests install."""

import io
import os
import tarfile
import tempfile
from pathlib import Path

from tests.lab.harness import process
from tests.lab.harness.errors import CommandError, LabError

PROJECT = Path(__file__).resolve().parents[3]
BUILD = PROJECT / "build"
# This environment variable names a package to test instead of the newest one.
PACKAGE_VARIABLE = "VM_IOPOLICY_LAB_PACKAGE"
RELEASE_COMMITS = {"0.4.0": "a3dbf26"}
COMMIT_FILE = "./usr/share/doc/vm-iopolicy/commit"


def built() -> list[Path]:
    return list(BUILD.glob("vm-iopolicy_*_all.deb"))


def under_test() -> Path:
    if chosen := os.environ.get(PACKAGE_VARIABLE):
        return Path(chosen)
    if not (packages := built()):
        raise LabError(f"there is no package in {BUILD}; run: make deb")
    return max(packages, key=lambda path: path.stat().st_mtime)


def build_upgrade(folder: Path) -> Path:
    """Build the working tree's code as version 99.0."""
    process.run(["make", "-C", PROJECT, "deb", "VERSION=99.0", f"OUT={folder}"])
    return next(folder.glob("*.deb"))


def released(version: str) -> Path:
    """Return the package of an earlier release. It is built from git's history once."""
    package = BUILD / "released" / f"vm-iopolicy_{version}_all.deb"
    if package.exists():
        return package
    commit = RELEASE_COMMITS[version]
    try:
        archive = process.output(["git", "-C", PROJECT, "archive", commit])
    except CommandError as error:
        raise LabError(
            f"cannot build release {version}, because git cannot read its commit {commit}. "
            f"In a shallow clone, run: git fetch --unshallow\n{error}"
        ) from None
    with tempfile.TemporaryDirectory() as source:
        process.output(["tar", "--extract", "--directory", source], archive)
        # An outer make would pass its own VERSION on through MAKEFLAGS.
        process.run(["make", "-C", source, "deb", f"VERSION={version}", f"OUT={package.parent}"])
    return package


def commit_of(package: Path) -> str:
    """Return what tools/build-deb recorded: a commit, `COMMIT-dirty` or `unknown`."""
    files = process.output(["dpkg-deb", "--fsys-tarfile", package])
    with tarfile.open(fileobj=io.BytesIO(files)) as archive:
        if COMMIT_FILE not in archive.getnames():
            return "unknown"
        return archive.extractfile(COMMIT_FILE).read().decode().strip()
