"""Sizes and rates on the command line."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?"


def size(text: str) -> int:
    """Powers of 1024, as LVM has them."""
    found = re.fullmatch(rf"{_AMOUNT}([KMGT])(?:I?B)?", text.upper())
    if not found or not Fraction(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 20G")
    return int(Fraction(found[1]) * 1024 ** (1 + "KMGT".index(found[2])))


def bandwidth(text: str) -> int:
    """In bytes a second, spelled as a policy spells a disk's bandwidth or a network's rate."""
    found = re.fullmatch(rf"{_AMOUNT}([kKMGT])(i?)(B|bit)(?:/s)?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100MB/s or 1Gbit/s")
    unit = (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2].upper()))
    rate = int(Fraction(found[1]) * unit / (8 if found[4] == "bit" else 1))
    if rate < 10**6:
        raise argparse.ArgumentTypeError(f"{text} is less than the lowest rate, 1MB/s")
    return rate
