"""What every hook needs before it knows whether the domain has a policy.

Every start of every guest imports this module, so it imports very little. For a domain that has a
policy, `actions.admit` makes the further decisions.
"""

from __future__ import annotations

import os
import sys

from vm_iopolicy.state import disk_full_fallback, inhibit
from vm_iopolicy.util.paths import LEDGER, Paths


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


def uuid_in(xml: bytes) -> str:
    """Return the domain's UUID without importing an XML parser, which most domains never need."""
    return xml.partition(b"<uuid>")[2].partition(b"</uuid>")[0].decode().strip().lower()


def may_hold_resources(paths: Paths, claim_prefix: str) -> bool:
    """Whether the ledger has a claim with this prefix, or an unfinished transaction.

    This searches the ledger's text, to avoid importing json.
    """
    try:
        ledger = disk_full_fallback.read(paths.in_state(LEDGER))
    except FileNotFoundError:
        return False
    return f'"{claim_prefix}'.encode() in ledger or b'"journal": []' not in ledger
