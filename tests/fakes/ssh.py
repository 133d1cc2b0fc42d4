"""A shell script in place of ssh, which runs the real `vm-iopolicy peer --channel` here."""

import shlex
import sys
from pathlib import Path

import vm_iopolicy
from vm_iopolicy.host import kernel_files
from vm_iopolicy.migration import locks, transport
from vm_iopolicy.migration.channel import Route

LIB = Path(vm_iopolicy.__file__).parents[1]
# Only the claims are beneath the host's fake root. Disks are real files.
SERVER = """
import sys
from vm_iopolicy.cli import app
from vm_iopolicy.host import kernel_files
kernel_files.path = lambda name: sys.argv[1] + name if name.startswith("/run/") else name
sys.exit(app.main(["peer", "--channel"]))
"""


def route_to_here(folder, monkeypatch, address=None):
    monkeypatch.setattr(
        kernel_files, "path", lambda name: f"{folder}{name}" if name.startswith("/run/") else name
    )
    server = shlex.join(["env", f"PYTHONPATH={LIB}", sys.executable, "-c", SERVER, str(folder)])
    ssh = folder / "ssh"
    ssh.write_text(f"#!/bin/sh\nprintf 'Welcome'\nexec {server}\n")
    ssh.chmod(0o755)
    monkeypatch.setattr(transport, "SSH", str(ssh))
    return Route("host2.invalid", "db", locks.claim("db"), address)
