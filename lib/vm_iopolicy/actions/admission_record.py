"""Records the policy with which libvirt's `prepare` phase admitted a guest, for `started` to read.

A phase is strict if the policy has `strict: true` and the host is not paused. It then fails unless
every setting takes effect, and libvirt kills the guest when `started` fails.

A pause or an override can end between the two phases, and files can change. That must not kill a
guest that was admitted, so `started` is strict only if `prepare` was strict about the same policy.
"""

from __future__ import annotations

from contextlib import suppress

from vm_iopolicy.host import kernel_files
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.light_typing import TYPE_CHECKING
from vm_iopolicy.util.paths import RUN_DIR, Paths, file_name

if TYPE_CHECKING:
    from vm_iopolicy.policy.store import PolicySet

VERSION = 1


class AdmissionRecord:
    """Its methods never fail. Without a record, `started` kills no guest."""

    def __init__(self, paths: Paths, policies: PolicySet, name: str, key: str) -> None:
        self._path = kernel_files.path(f"{RUN_DIR}/admitted/{file_name(key)}.json")
        self._policy = {
            "generation": policies.generation,
            "reverted": domain_files.is_reverted(paths, key),
            "overrides": [
                [str(override), override.has_ended()] for override in records.read(paths, name)
            ],
        }

    def save(self, is_strict: bool) -> None:
        """Record whether `prepare` is strict about this policy."""
        with suppress(OSError):
            files.remove(self._path)
            if is_strict:
                files.write_record(self._path, VERSION, self._policy)

    def consume(self) -> bool:
        """Remove the record, and return whether `prepare` was strict about this same policy."""
        with suppress(OSError, Refused):
            recorded = files.read_record(self._path, VERSION)
            files.remove(self._path)
            return recorded == self._policy
        return False
