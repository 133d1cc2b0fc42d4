"""Runs `top` on made-up samples of many guests. Start it in a terminal with `python3 -m`."""

import sys
import time

from vm_iopolicy.cli import app
from vm_iopolicy.engine.expected_shares import Competitor
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import MaxRate, Reading, Served
from vm_iopolicy.monitor import sampler
from vm_iopolicy.monitor.sample import GUEST, Consumer, DiskCounters, GuestDiskCounters, Sample

DISK = Disk("nvme0n1", "259:0", "", None)
RATES = {"noisy": 30000, "customer-production-frontend-" * 3 + "17": 3000}
RATES |= {"\x1b[2J\x1b]0;x\a\nevil": 900, "[bold]:smile:[/x]": 800, "数据库服务器第一号主机": 700}
RATES |= {f"guest{number:02}": 60 - number for number in range(1, 61)}


def reading(now, rate):
    counts = {"reads": rate, "timed_reads": rate, "read_bytes": 4096 * rate, "busy": 1}
    counts |= {"read_time": rate / 400, "writes": 0, "write_bytes": 0}
    return Reading(now, {key: value * now for key, value in counts.items()})


class ManyGuests:
    def __init__(self, _):
        pass

    def take(self):
        now = time.monotonic()
        users = [
            Consumer(
                GUEST,
                name,
                name,
                weighted=True,
                drives=[
                    GuestDiskCounters(
                        "vda", [DISK], False, Served(reading(now, rate), {}, {}), None
                    )
                ],
                uses={DISK: reading(now, rate)},
                competitors={DISK: [Competitor(name, 100)]},
                max_rates={("vda", "iops"): MaxRate(now, rate * now, 3000)} if rate == 3000 else {},
            )
            for name, rate in RATES.items()
        ]
        total = DiskCounters(reading(now, sum(RATES.values()) - 1), None)
        return Sample(now, {DISK: total}, users, {}, [], {}, {})

    def take_max_rates(self):
        return {}


if __name__ == "__main__":
    sampler.Sampler = ManyGuests
    sys.exit(app.main(["top", "--interval=0.5", *sys.argv[1:]]))
