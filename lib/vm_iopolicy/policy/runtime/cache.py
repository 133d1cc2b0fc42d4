"""The compiled policy on disk. It can always be rebuilt, so a damaged one counts as none."""

from __future__ import annotations

import marshal
import zlib

from vm_iopolicy.state import overflow

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.compiled import Compiled
    from vm_iopolicy.util.paths import Paths

# Raise it with any change to shapes.Compiled, or to what that holds.
FORMAT = 4
CHECKSUM = 4  # The length of the CRC that ends the file, in bytes.


class Cached:
    def __init__(self, code: bytes, files: bytes, compiled: Compiled, retry_at: float = 0) -> None:
        """`retry_at` is set when `compiled` only stands in, after the compiler hung."""
        self.code = code
        self.files = files
        self.compiled = compiled
        self.retry_at = retry_at

    def dump(self) -> bytes:
        compiled = {**self.compiled, "bodies": b""}
        head = marshal.dumps((FORMAT, self.code, self.files, compiled, self.retry_at))
        data = len(head).to_bytes(4) + head + self.compiled["bodies"]
        return data + zlib.crc32(data).to_bytes(CHECKSUM)


def state_path(paths: Paths, name: str) -> str:
    """Apart for each config directory, so that trying one out costs /etc no last valid file."""
    return paths.in_state("policy", paths.config.strip("/").replace("/", "-")[-200:], name)


def path(paths: Paths) -> str:
    return state_path(paths, "compiled")


def last_valid_path(paths: Paths) -> str:
    return state_path(paths, "last-valid.json")


def read(paths: Paths) -> Cached | None:
    try:
        whole = memoryview(overflow.read(path(paths)))
        data = whole[:-CHECKSUM]
        if zlib.crc32(data).to_bytes(CHECKSUM) != whole[-CHECKSUM:]:
            return None
        end = 4 + int.from_bytes(data[:4])
        version, *fields = marshal.loads(data[4:end])
        if version != FORMAT:
            return None
        cached = Cached(*fields)
    except (OSError, EOFError, ValueError, TypeError):
        return None
    # A view, since copying what few hooks look at would slow all of them.
    cached.compiled["bodies"] = data[end:]
    return cached
