"""Work that needs pydantic, PyYAML or jsonschema, done in a process that only reads.

Hooks and the service stay small, and outlive a crash or a hang of those libraries.
"""

from __future__ import annotations

import marshal
import os
import sys

from vm_iopolicy.policy.compile import worker_main
from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.util.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEADLINE = 60.0
_PROGRAM = (
    f"import sys; sys.path[:0] = sys.argv[1:]; from {worker_main.__name__} import main; main()"
)


class Failed(Refused):
    """The worker gave no answer."""


class TimedOut(Failed):
    """The worker was killed at its deadline."""


def call(job: str, *arguments: Any) -> Any:
    import subprocess

    search_path = [folder for folder in sys.path if os.path.isabs(folder)]
    search_path.append(os.path.dirname(os.path.dirname(layout.CODE)))
    options = ["-IB" if sys.dont_write_bytecode else "-I"]
    # Both processes must read the bytes of a file's name alike.
    options += ["-Xutf8"] if sys.flags.utf8_mode else []
    hint = "vm-iopolicy check shows more"
    try:
        done = subprocess.run(
            [sys.executable, *options, "-c", _PROGRAM, *search_path],
            input=marshal.dumps((job, arguments)),
            capture_output=True,
            timeout=DEADLINE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TimedOut(f"the policy compiler took over {DEADLINE:g} s", hint) from None
    except OSError as error:
        raise Failed(f"the policy compiler did not start: {error}", hint) from error
    if done.returncode == 0:
        try:
            return marshal.loads(done.stdout)
        except (EOFError, ValueError, TypeError):
            raise Failed("the policy compiler's answer was garbled", hint) from None
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise Failed(f"the policy compiler failed: {last_words or f'status {done.returncode}'}", hint)
