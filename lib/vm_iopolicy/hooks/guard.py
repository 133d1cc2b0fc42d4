"""Decides whether a failure of a hook stops the guest, and tells the hook's shell stub.

Every start of every guest imports this module, so it imports very little. For a domain that has a
policy, `actions.admit` arms the guard.
"""

from __future__ import annotations

import os
import sys

from vm_iopolicy.state import inhibit
from vm_iopolicy.util.paths import Paths


class Guard:
    """Records whether a failure of the hook must stop the guest. At first it must not.

    The shell stub is told at once, because it has to know even if this process is killed.
    """

    def __init__(self) -> None:
        self.is_armed = False
        descriptor = os.environ.pop("VM_IOPOLICY_GUARD_FD", None)
        self._descriptor = int(descriptor) if descriptor else None
        if self._descriptor is not None:
            # The stub reads until the last copy of the descriptor is closed.
            os.set_inheritable(self._descriptor, False)

    def tell_stub(self, letter: str) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, letter.encode())

    def arm(self) -> None:
        """From now on, a failure stops the guest."""
        if not self.is_armed:
            self.is_armed = True
            self.tell_stub("1")

    def check_inhibit(self, paths: Paths, name: str) -> str | None:
        """If the domain must not start here, whatever its policy, arm the guard and return why."""
        reason = inhibit.reason(paths, name)
        if reason is not None:
            self.arm()
        return reason

    def crashed(self, error: Exception) -> int:
        """Print an error that nothing has handled, and return the hook's exit status."""
        print(f"vm-iopolicy: {type(error).__name__}: {error}", file=sys.stderr)
        return int(self.is_armed)
