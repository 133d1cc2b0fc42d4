"""Runs the jobs that need pydantic, PyYAML or jsonschema in a child process, which only reads.

This keeps the hooks and the service small, and they survive if one of those libraries crashes or
hangs. The child's side is in `worker_main`.
"""

from __future__ import annotations

import marshal
import os
import sys

from vm_iopolicy.policy.compile import worker_main
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.util.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEADLINE = 60.0
_PROGRAM = (
    f"import sys; sys.path[:0] = sys.argv[1:]; from {worker_main.__name__} import main; main()"
)


class WorkerFailed(Refused):
    """The worker gave no answer."""


class WorkerTimedOut(WorkerFailed):
    """The worker was killed at its deadline."""


def call(job: str, *arguments: Any) -> Any:
    """Run one of the jobs that `worker_main` names, and return its result."""
    import subprocess

    search_path = [folder for folder in sys.path if os.path.isabs(folder)]
    search_path.append(os.path.dirname(os.path.dirname(config_files.CODE)))
    options = ["-IB" if sys.dont_write_bytecode else "-I"]
    # Both processes must decode file names in the same way.
    options += ["-Xutf8"] if sys.flags.utf8_mode else []
    hint = "run vm-iopolicy check for details"
    try:
        done = subprocess.run(
            [sys.executable, *options, "-c", _PROGRAM, *search_path],
            input=marshal.dumps((job, arguments)),
            capture_output=True,
            timeout=DEADLINE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise WorkerTimedOut(f"the policy compiler took over {DEADLINE:g} s", hint) from None
    except OSError as error:
        raise WorkerFailed(f"the policy compiler did not start: {error}", hint) from error
    if done.returncode == 0:
        try:
            return marshal.loads(done.stdout)
        except (EOFError, ValueError, TypeError):
            raise WorkerFailed("the policy compiler's answer could not be read", hint) from None
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise WorkerFailed(
        f"the policy compiler failed: {last_line or f'status {done.returncode}'}", hint
    )
