"""A requirement is what one setting of a policy needs on the host in order to take effect."""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import ENFORCED, Finding, ReasonCode, State
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import NamedTuple


class Requirement(NamedTuple):
    key: str  # The setting's key in the policy, such as io.weight.
    wanted: str  # Its value, as text for messages.
    # The last target is the setting itself. The others are what it needs in order to work.
    targets: Sequence[Target] = ()
    state: State = ENFORCED  # The setting's state once the targets are applied.
    reason: str = ""
    read_at_open: bool = False  # Whether a process keeps the value from when it opened the device.
    code: ReasonCode = ReasonCode.OTHER

    def with_state(
        self, state: State, reason: str, code: ReasonCode = ReasonCode.OTHER
    ) -> Requirement:
        """Return a copy with another state and reason. The old reason's code is not kept."""
        return self._replace(state=state, reason=reason, code=code)

    def expectation(self) -> Finding:
        """Return the finding that is expected once the targets are applied."""
        return Finding(self.key, self.wanted, self.state, self.reason, code=self.code)
