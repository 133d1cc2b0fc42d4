"""The units of sizes and rates, and their texts.

Of the texts, only that of `round_size` is rounded. The others parse to the same value.
"""

SECTOR = 512
MIB, GIB = 1 << 20, 1 << 30
_DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def rate(bits_per_second: int) -> str:
    return _scaled(bits_per_second, _DECIMAL) + "bit/s"


def bandwidth(bytes_per_second: int) -> str:
    forms = _scaled(bytes_per_second, _DECIMAL), _scaled(bytes_per_second, {"": 1, **_BINARY})
    return min(forms, key=len) + "B/s"


def size(count: int) -> str:
    for unit, factor in (("G", 2**30), ("M", 2**20), ("K", 2**10), ("B", 1)):
        if count and count % factor == 0:
            return f"{count // factor}{unit}"
    return "0"


def round_size(size: float) -> str:
    """Format a size in bytes for a message, rounded to one decimal."""
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size / 1024:.0f} KiB"


def _scaled(number: int, prefixes: dict[str, int]) -> str:
    """Format the number with the largest prefix that needs no more than two decimals."""
    for prefix, factor in reversed(prefixes.items()):
        if number >= factor and number * 100 % factor == 0:
            whole, hundredths = divmod(number * 100 // factor, 100)
            return f"{whole}.{hundredths:02}".rstrip("0").rstrip(".") + prefix
    return str(number)
