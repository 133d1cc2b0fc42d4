"""Runs the package's own tests, in debian/tests, through autopkgtest on a lab host."""

import pytest

from tests.lab.harness.debs import PROJECT

SOURCE = "/tmp/source"


@pytest.mark.release
@pytest.mark.debian12
def test_the_autopkgtest_passes(host):
    host.copy(PROJECT / "debian", f"{SOURCE}/debian")
    # This file marks the source as built. Otherwise autopkgtest would want to install dpkg-dev.
    host.write(f"{SOURCE}/debian/files", "")
    # The null backend tests the installed package. As in Debian's own CI, the tests are not root.
    options = ["--no-built-binaries", "--user=nobody", "--summary-file=/tmp/summary"]
    host.run(["autopkgtest", *options, SOURCE, "--", "null"], timeout=600)
    assert host.read("/tmp/summary").split() == ["installed", "PASS"]
