"""Stores the compiled policy on disk. It can always be rebuilt, so a damaged copy is ignored."""

from __future__ import annotations

import marshal
import zlib

from vm_iopolicy.state import disk_full_fallback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.compiled_types import Compiled
    from vm_iopolicy.util.paths import Paths

# Increase this with any change to `compiled_types.Compiled`, or to the types that it contains.
FORMAT = 5
CHECKSUM = 4  # The length of the CRC that ends the file, in bytes.


class Cached:
    def __init__(self, code: bytes, files: bytes, compiled: Compiled, retry_at: float = 0) -> None:
        """`code` and `files` are the fingerprints of what the policy was compiled from.

        If the compiler timed out, `compiled` is the previous policy, and `retry_at` is the time at
        which to compile again.
        """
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
    """Return the path of a state file of this config directory.

    Each config directory has its own, so that trying out another one does not overwrite the last
    valid files of /etc/vm-iopolicy.
    """
    return paths.in_state("policy", paths.config.strip("/").replace("/", "-")[-200:], name)


def path(paths: Paths) -> str:
    return state_path(paths, "compiled")


def last_valid_path(paths: Paths) -> str:
    return state_path(paths, "last-valid.json")


def read(paths: Paths) -> Cached | None:
    try:
        whole = memoryview(disk_full_fallback.read(path(paths)))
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
    # This is a view and not a copy, because few hooks read it and a copy would slow all of them.
    cached.compiled["bodies"] = data[end:]
    return cached
