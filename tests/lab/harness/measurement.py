"""What the kernel of a host counted for its guests over an interval."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """A guest's rates per second, on the throttled disk and on the network."""

    read_iops: float
    write_iops: float
    read_bps: float
    write_bps: float
    sent_bps: float
    received_bps: float

    @property
    def iops(self) -> float:
        return self.read_iops + self.write_iops

    @property
    def bps(self) -> float:
        return self.read_bps + self.write_bps


@dataclass(frozen=True)
class Measurement:
    """`idle` and the shares are percentages. Lists are in the order of the guests."""

    idle: float
    guests: dict[str, Rates]

    def __getitem__(self, name: str) -> Rates:
        return self.guests[name]

    @property
    def iops(self) -> float:
        return sum(rates.iops for rates in self.guests.values())

    @property
    def bps(self) -> float:
        return sum(rates.bps for rates in self.guests.values())

    @property
    def shares(self) -> list[float]:
        return [100 * rates.iops / (self.iops or 1) for rates in self.guests.values()]

    @property
    def byte_shares(self) -> list[float]:
        return [100 * rates.bps / (self.bps or 1) for rates in self.guests.values()]

    def __str__(self) -> str:
        shares = " / ".join(f"{share:.1f}" for share in self.shares)
        total = f"{self.iops:.1f} IOPS, {self.bps / 1e6:.1f} MB/s"
        return f"{shares} % of {total}, CPU {self.idle:.0f}% idle"
