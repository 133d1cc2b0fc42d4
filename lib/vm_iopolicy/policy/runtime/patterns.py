"""Matches globs, and recognises UUIDs and MAC addresses.

It does not use fnmatch, because every hook would then have to import the slow module `re`.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.compiled_types import Rank

# How specific a match is, from the least: "*", a glob, a tag, a listed name, a single name.
EVERYTHING, GLOB, TAG, LISTED, SINGLE = range(5)
# No real name contains this character, so only a wildcard matches it.
UNKNOWN = "\0"


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or any(len(token) > 1 for token in tokenize(pattern))


def glob_rank(glob: str) -> Rank:
    """A glob with more literal characters is more specific, and ranks higher."""
    if not glob.strip("*"):
        return EVERYTHING, 0
    return GLOB, sum(len(token) == 1 and token not in "*?" for token in tokenize(glob))


def prefix(glob: str) -> str:
    """Return the text before the first wildcard."""
    for wildcard in "*?[":
        glob = glob.partition(wildcard)[0]
    return glob


def matches(glob: str, name: str) -> bool:
    """Match as the shell does. In addition, a glob such as `db [old]` matches its own text."""
    if glob in ("*", name):
        return True
    if "*" not in glob and "?" not in glob and "[" not in glob:
        return False
    tokens = tokenize(glob)
    token = letter = 0
    star = resume = -1
    while letter < len(name):
        if token < len(tokens) and tokens[token] == "*":
            token += 1
            star, resume = token, letter
        elif token < len(tokens) and accepts(tokens[token], name[letter]):
            token += 1
            letter += 1
        elif star >= 0:
            resume += 1
            token, letter = star, resume
        else:
            return False
    return all(rest == "*" for rest in tokens[token:])


def sample_name(glob: str) -> str:
    """Return a name that `glob` matches, and that narrower globs do not."""
    return "".join(map(_sample, tokenize(glob)))


def is_uuid(text: str) -> bool:
    return len(text) == 36 and _is_hex(text, "-", [8, 4, 4, 4, 12])


def is_mac(text: str) -> bool:
    return _is_hex(text, ":", [2] * 6)


def _is_hex(text: str, separator: str, lengths: list[int]) -> bool:
    parts = text.split(separator)
    return list(map(len, parts)) == lengths and not "".join(parts).strip("0123456789abcdefABCDEF")


def tokenize(glob: str) -> list[str]:
    """Split a glob into single characters and whole sets such as [!a-c]."""
    if "[" not in glob:
        return list(glob)
    tokens = []
    start = 0
    while start < len(glob):
        end = start
        if glob[start] == "[":
            first_member = start + (2 if glob[start + 1 : start + 2] == "!" else 1)
            end = max(start, glob.find("]", first_member + 1))
        tokens.append(glob[start : end + 1])
        start = end + 1
    return tokens


def accepts(token: str, letter: str) -> bool:
    """Return whether a token other than * matches one character."""
    if len(token) == 1:
        return token in ("?", letter)
    negated = token[1] == "!"
    members = token[1 + negated : -1]
    while members:
        width = 3 if len(members) > 2 and members[1] == "-" else 1
        if members[0] <= letter <= members[width - 1]:
            return not negated
        members = members[width:]
    return negated


def _sample(token: str) -> str:
    if token == "*":
        return UNKNOWN * 7
    if token == "?" or token.startswith("[!"):
        return UNKNOWN
    return token[1] if len(token) > 1 else token
