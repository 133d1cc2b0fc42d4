"""Rate limits on a guest's network device, set with tc. They apply to all its queues together."""

from __future__ import annotations

import re

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util import units
from vm_iopolicy.util.knob import Knob, Value

RATE = r"\b(?:htb|tbf|police)\b.*?\brate (\d+)([KMGT]?)bit"
BURST = r"\bburst ([0-9.]+)([KMG]?)b"
BURST_WITHIN = 0.05
HANDLE = "10f0"  # Distinguishes our queueing discipline and our filter from other programs'.
LARGEST_PACKET = 128 << 10
LARGEST_BUCKET = 1 << 28
SHAPING_BURST = 0.02  # In seconds. With less, every late timer costs some of the rate.
PRINTED_WITHIN = 0.002  # tc rounds the rates that it prints by at most this fraction.


def rate(device: str, to_guest: bool) -> int | None:
    """Return the device's limit in bits a second, to the three or more digits that tc prints."""
    if to_guest:
        return _rate_in(commands.run("tc", "class", "show", "dev", device, package="iproute2"))
    shown = commands.run("tc", "filter", "show", "dev", device, "ingress", package="iproute2")
    return _rate_in(shown)


def bucket(bits: int, seconds: float) -> int:
    """Return the size in bytes of a token bucket that holds this many seconds of the rate."""
    return min(max(int(bits / 8 * seconds), LARGEST_PACKET), LARGEST_BUCKET)


def policing_bucket(bits: int) -> int:
    """Return a size that holds what accrues while TCP recovers from a loss.

    With a smaller bucket, the guest would get less than the rate.
    """
    return bucket(bits, 0.5)


class RateKnob(Knob):
    """Address: the device's name and index. Value: bits a second, or those and a burst in bytes."""

    direction = ""
    may_vanish = True
    has_burst = False

    def __init__(self, *address: str) -> None:
        super().__init__(*address)
        self.device = address[0]

    def value_of(self, bits: int, burst: int | None) -> Value:
        return [bits, burst] if burst and self.has_burst else bits

    def describe(self) -> str:
        return f"the rate {self.direction} the guest on {self.device}"

    def exists(self) -> bool:
        return (
            kernel_files.read_optional(f"/sys/class/net/{self.device}/ifindex") == self.address[1]
        )

    def obstacle(self) -> str | None:
        """Return why the rate cannot be set without destroying someone else's setting."""
        return None

    def matches(self, found: Value, wanted: Value) -> bool:
        if found is None or wanted is None:
            return found is wanted
        (bits, burst), (wanted_bits, wanted_burst) = _parts(found), _parts(wanted)
        is_same_rate = abs(bits - wanted_bits) <= max(1000, wanted_bits * PRINTED_WITHIN)
        # Without a burst, the bucket has its usual size. A burst of about that size reads as none.
        usual = self._usual_burst(wanted_bits)
        return is_same_rate and _is_near(burst or usual, wanted_burst or usual)

    def format(self, value: Value) -> str:
        if not value:
            return "no limit"
        bits, burst = _parts(value)
        return units.rate(bits) + (f" with a burst of {units.round_size(burst)}" if burst else "")

    def _usual_burst(self, bits: int) -> int:
        return 0

    def _value_in(self, shown: str) -> Value:
        bits, found = _rate_in(shown), re.search(BURST, shown)
        if not (bits and found):
            return bits
        burst = int(float(found[1]) * 1024 ** " KMG".index(found[2] or " "))
        return bits if _is_near(burst, self._usual_burst(bits)) else [bits, burst]

    def _tc(self, *lines: str) -> str:
        """Run several tc commands in one process. On Xen, each adds to a migration's downtime."""
        if not re.fullmatch(r"[^\s#'\"\\]+", self.device):
            raise commands.CommandFailed(f"tc cannot name the device {self.device!r}")
        feed = "".join(line.format(self.device) + "\n" for line in lines)
        return commands.run("tc", "-batch", "-", package="iproute2", feed=feed)


class ToGuest(RateKnob):
    kind = "rate-to-guest"
    direction = "to"
    has_burst = True
    _SHOW = "qdisc show dev {} root"
    # The output that `obstacle` or `write` got, so that the next `read` need not run tc.
    _seen: str | None = None

    def obstacle(self) -> str | None:
        self._seen = self._root()
        kind, handle = [*self._seen.split()[1:3], "", ""][:2]
        if handle in ("", "0:", f"{HANDLE}:"):
            return None
        return f"{self.device} has a queueing discipline of its own, {kind}"

    def read(self) -> Value:
        shown, self._seen = self._seen or self._root(), None
        return self._value_in(shown) if f" {HANDLE}: " in shown else None

    def write(self, value: Value) -> None:
        if value is None:
            self._tc("qdisc del dev {} root")
            return
        bits, burst = _parts(value)
        usual = self._usual_burst(bits)
        shape = f"rate {bits}bit burst {burst or usual} limit {usual + bucket(bits, 0.05)}"
        self._seen = self._tc(
            f"qdisc replace dev {{}} root handle {HANDLE}: tbf {shape}", self._SHOW
        )

    def _usual_burst(self, bits: int) -> int:
        return bucket(bits, SHAPING_BURST)

    def _root(self) -> str:
        return self._tc(self._SHOW)


class FromGuest(RateKnob):
    """A policing filter. The packets that it lets through still pass any other filters."""

    kind = "rate-from-guest"
    direction = "from"
    has_burst = True
    _SHOW = ("qdisc show dev {}", "filter show dev {} ingress")
    _shown = ""  # The last output of tc.
    _is_fresh = False  # Whether `write` has just set `_shown`, so that `read` need not run tc.

    def read(self) -> Value:
        if not self._is_fresh:
            self._shown = self._tc(*self._SHOW)
        self._is_fresh = False
        return self._value_in(self._ours() or "")

    def write(self, value: Value) -> None:
        if not self._shown:
            self.read()
        steps = ["filter del dev {} ingress pref 1"] if self._ours() is not None else []
        if value is not None:
            if not re.search(r"^qdisc (ingress|clsact) ", self._shown, re.MULTILINE):
                steps.append("qdisc add dev {} ingress")
            bits, burst = _parts(value)
            police = f"police rate {bits}bit burst {burst or self._usual_burst(bits)} mtu 1mb"
            steps.append(
                f"filter add dev {{}} ingress pref 1 handle 0x{HANDLE} matchall "
                f"action {police} conform-exceed drop/continue"
            )
        elif "qdisc ingress " in self._shown and set(re.findall(r"pref \d+", self._shown)) <= {
            "pref 1"
        }:
            steps = ["qdisc del dev {} ingress"] if steps else []
        self._shown = ""
        self._shown, self._is_fresh = self._tc(*steps, *self._SHOW), True

    def _usual_burst(self, bits: int) -> int:
        return policing_bucket(bits)

    def _ours(self) -> str | None:
        filters = self._shown.split("\nfilter ")
        return next(
            (each for each in filters if f"matchall chain 0 handle 0x{HANDLE}" in each), None
        )


def _parts(value: Value) -> tuple[int, int]:
    """Return a knob's rate, and its burst or 0."""
    return (value, 0) if isinstance(value, int) else (value[0], value[1])


def _is_near(size: int, other: int) -> bool:
    """The kernel stores a burst as a time, and tc rounds it for printing."""
    return abs(size - other) <= other * BURST_WITHIN


def _rate_in(shown: str) -> int | None:
    match = re.search(RATE, shown)
    return int(match[1]) * int(1000 ** " KMGT".index(match[2] or " ")) if match else None
