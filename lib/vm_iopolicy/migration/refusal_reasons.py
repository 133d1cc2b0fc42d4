"""The list in which the preflight of either host collects its reasons to refuse a migration."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from vm_iopolicy.util.errors import Error, cause


class Reasons(list[str]):
    """The reasons to refuse a migration."""

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        """Add an error in the block to the reasons, so that the later checks still run."""
        try:
            yield
        except (Error, OSError) as error:
            self.append(cause(error).replace("\nhint: ", "; "))
