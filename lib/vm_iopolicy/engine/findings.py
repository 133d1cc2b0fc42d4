"""How a setting stands."""

from __future__ import annotations

from typing import NamedTuple

ENFORCED = "enforced"
PENDING = "pending"
DRIFTED = "drifted"
UNENFORCEABLE = "unenforceable"
NOT_APPLICABLE = "not-applicable"

AT_NEXT_START = "takes effect at the next start"


class Finding(NamedTuple):
    key: str
    wanted: str
    state: str
    reason: str = ""
    found: str | None = None

    def describe(self) -> str:
        return f"{self.key} is {self.state}" + (f" ({self.reason})" if self.reason else "")
