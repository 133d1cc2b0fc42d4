"""What a policy file can match a domain by: its name, its UUID and its tags.

Every hook imports this module.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class DomainId:
    def __init__(
        self, name: str, uuid: str | None = None, tags: Callable[[], Sequence[str]] = tuple
    ) -> None:
        """Reading the tags takes time, so `tags` is called only if some file matches by tag."""
        self.name = name
        self.uuid = uuid
        self.tags = tags
