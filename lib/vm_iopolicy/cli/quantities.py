"""Parses sizes and rates on the command line."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from vm_iopolicy.policy.schema import units

_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]{1,6})?) *"


def size(text: str) -> int:
    """Return bytes. The units are powers of 1024, as in LVM."""
    found = re.fullmatch(f"{_AMOUNT}({units.any_case(units.SIZE)})", text)
    if not found or not Fraction(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 20G")
    return int(Fraction(found[1]) * units.size(found[2]))


def bandwidth(text: str) -> int:
    """Return bytes a second. A unit is refused if it means different things to disks and NICs."""
    found = re.fullmatch(f"{_AMOUNT}(.*)", text)
    bits = found and units.bits(found[2])
    if not found or not bits or bits != units.bits(found[2], of_disk=True):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 100MB/s or 1Gbit/s")
    rate = Fraction(found[1]) * bits // 8
    if rate < 10**6:
        raise argparse.ArgumentTypeError(f"{text} is less than the lowest rate, 1MB/s")
    return rate
