"""The compiler's process reads file names as its parent does, whatever the locale."""

import subprocess
import sys

import pytest

CALLER = """
import sys
sys.path.insert(0, sys.argv[1])
from vm_iopolicy.policy.compile import worker
worker._PROGRAM = "import marshal, sys; marshal.dump(sys.flags.utf8_mode, sys.stdout.buffer)"
print(sys.flags.utf8_mode, worker.call("compile"))
"""


def modes(checkout, options):
    """Of the parent and of the worker. Plain C would turn UTF-8 mode on by itself."""
    command = [sys.executable, "-B", *options, "-c", CALLER, checkout / "lib"]
    return subprocess.check_output(command, env={"LC_ALL": "C.UTF-8"}, text=True).split()


@pytest.mark.parametrize(("options", "mode"), [([], "0"), (["-Xutf8"], "1")])
def test_the_worker_has_utf8_mode_only_if_its_parent_has(checkout, options, mode):
    assert modes(checkout, options) == [mode, mode]


def test_the_installed_program_has_utf8_mode(checkout):
    first_line = (checkout / "bin/vm-iopolicy").read_text().partition("\n")[0]
    # The kernel passes all that follows the interpreter as one argument.
    assert modes(checkout, [first_line.partition(" ")[2]]) == ["1", "1"]
