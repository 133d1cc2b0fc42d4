"""An override that cannot hold together is refused in the words that a file would be."""

import pytest

from tests.fakes import kvm_host

kvm = kvm_host.kvm


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["io.class=idle", "io.priority=3"], "io.priority has no meaning with io.class idle"),
        (["disks.vda.cache=writeback"], "aio native needs direct I/O"),
    ],
)
def test_a_contradiction_is_refused_with_its_cause(kvm, words, cause):
    kvm.boot("db", "disks: {vda: {cache: none, aio: native}}")
    status, _, errors = kvm.run("override", "db", *words, "--for", "2h")
    assert status == 1
    assert errors.startswith("db: ") and cause in errors and errors.count("hint: ") == 1
    assert kvm.run("override")[1] == "no overrides\n"
