"""Hosts whose guests do I/O at set rates, on a clock that moves only while `top` sleeps."""

import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.fakes.kvm_host import kvm  # noqa: F401
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.hypervisors.libvirt import direct_calls
from vm_iopolicy.monitor import sampler, top_reports

TOP = Path(__file__).resolve().parents[3]


def promtool(*arguments, feed=None):
    program = shutil.which("promtool", path=TOP / "build") or shutil.which("promtool")
    if not program:
        pytest.skip("promtool is missing; run: make build/promtool")
    done = subprocess.run(
        [program, *arguments], input=feed, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Traffic:
    """`each_second` holds what is done in each second, and `at` what happens at a time."""

    def __init__(self, host, monkeypatch):
        self.host, self.now = host, 0
        self.each_second, self.at = [], {}
        self._stats, self._cgroups = defaultdict(Counter), defaultdict(lambda: defaultdict(Counter))
        clock = SimpleNamespace(**{**vars(top_reports.time), "monotonic": lambda: self.now})
        clock.sleep = self.sleep
        for module in (top_reports, sampler, io_counters):
            monkeypatch.setattr(module, "time", clock)

    def sleep(self, seconds):
        for _ in range(int(seconds)):
            self.now += 1
            for step in self.each_second:
                step()
            self.at.get(self.now, lambda: None)()

    def on_device(self, name, reads, size=4096, milliseconds=5, busy=1000):
        stat = self._stats[name]
        stat.update({0: reads, 2: reads * size // 512, 3: reads * milliseconds, 9: busy})
        self.host.set(name, "stat", " ".join(str(stat[field]) for field in range(17)))

    def in_cgroup(self, cgroup, name, reads, size=4096, **costs):
        lines = self._cgroups[cgroup]
        lines[self.host.number(name)].update(rios=reads, rbytes=reads * size, wios=0, wbytes=0)
        lines[self.host.number(name)].update({f"cost.{key}": n for key, n in costs.items()})
        text = (
            f"{n} " + " ".join(f"{k}={v}" for k, v in each.items()) for n, each in lines.items()
        )
        self.host.write(f"sys/fs/cgroup{cgroup}/io.stat", "\n".join(text))


class Watched(Traffic):
    """A KVM host whose QEMU processes report I/O counters."""

    def __init__(self, site, monkeypatch):
        super().__init__(site.host, monkeypatch)
        self.site = site
        self.host.write("run/libvirtd.pid", self.host.process("libvirtd"))
        self.reads = defaultdict(Counter)
        self.asked = Counter()
        self.before_answer = lambda name: None
        monkeypatch.setattr(site.libvirt, "domainListGetStats", self._answer)
        monkeypatch.setattr(direct_calls, "_get", self._answer_for_disk)

    def boot(self, name, policy=None, on=("sda",), group=None):
        if policy is None:
            self.site.define(name, "", on=on)
            (self.site.etc / f"domains.d/{name}.yaml").unlink()
            assert self.site.start(name) is None
        else:
            self.site.boot(name, policy, group, on=on)
        self.host.write(f"sys/fs/cgroup{self.site.scopes[name]}/io.stat", "")

    def limit(self, name, iotune):
        """Put a limit in the definition of a guest that has not started yet."""
        xml = self.site.libvirt.lookupByName(name).XMLDesc(0)
        self.site.libvirt.defineXML(xml.replace("</disk>", f"<iotune>{iotune}</iotune></disk>"))

    def read(self, name, count, size=4096, disk="vda", on="sda", **costs):
        self.reads[name, disk].update(reqs=count, bytes=count * size, times=count * 8_000_000)
        self.in_cgroup(self.site.scopes[name], on, count, size, **costs)
        self.on_device(on, count, size)

    def keep_reading(self, *arguments, **options):
        self.read(arguments[0], 0, *arguments[2:], **options)
        self.each_second.append(lambda: self.read(*arguments, **options))

    def top(self, *words):
        return self.site.report("top", "--once", *words)

    def _answer_for_disk(self, _function, domain, disk):
        fields = {"operations": "reqs", "bytes": "bytes", "total_times": "times"}
        counts = self.reads[domain.name(), disk]
        reads = {f"rd_{field}": counts[name] for field, name in fields.items()}
        return reads | {f"wr_{field}": 0 for field in fields}

    def _answer(self, domains, *_):
        (name,) = (each.name() for each in domains)
        self.asked[name] += 1
        self.before_answer(name)
        stats = {"block.count": 2}
        for position, disk in enumerate(("vda", "vdb")):
            stats[f"block.{position}.name"] = disk
            for field in ("reqs", "bytes", "times"):
                stats[f"block.{position}.rd.{field}"] = self.reads[name, disk][field]
                stats[f"block.{position}.wr.{field}"] = 0
        return [(domains[0], stats)]


@pytest.fixture
def watched(kvm, monkeypatch):  # noqa: F811
    return Watched(kvm, monkeypatch)


def by_name(report):
    return {each["name"]: each for each in report["guests"] + report["others"]}


def shares(report, key="percent"):
    return {name: each["shares"][0][key] for name, each in by_name(report).items()}
