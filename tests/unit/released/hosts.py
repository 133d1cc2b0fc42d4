"""Hosts on which most of what can be reported or stored has happened."""

from types import SimpleNamespace

from tests.fakes.xl import Disk

GROUP = "io: {weight: 300, limit: {iops: 4000, bandwidth: 50MB/s}}"
DATABASE = """
io: {weight: 300, minimum: {iops: 1000}, limit: {read_iops: 3000, write_bandwidth: 9MB/s}}
disks: {vda: {discard: unmap, read_ahead: 256K}}
"""
WEB = "io: {class: idle}\ndisks: {vda: {limit: {iops: 70, bandwidth: 1MB/s}}}"
XEN = """
group: acme
io: {weight: 400}
iothreads: {cpus: 2}
disks: {xvda: {limit: {read_iops: 500}}, xvdb: {cache: none, discard: ignore}}
network: {'*': {egress: 100Mbit/s, ingress: 1Gbit/s}}
"""
REFUSED = "iothreads: {count: 1, cpus: 9}"


def busy_kvm(watched):
    """Three guests and a job run, a start was refused, a file is broken, and an override is on."""
    kvm, host = watched.site, watched.host
    kvm.file("groups.d/acme.yaml", GROUP)
    kvm.disks(sda="{latency: 40ms}")
    watched.in_cgroup(host.unit("backup.service", "acme"), "sda", 7)
    kvm.define("db", DATABASE)
    kvm.define("web", WEB, on=("sdb",))
    kvm.apply()
    for name in ("db", "web"):
        assert kvm.start(name) is None
        host.write(f"sys/fs/cgroup{kvm.scopes[name]}/io.stat", "")
    watched.boot("plain")
    kvm.define("pinned", REFUSED)
    assert kvm.start("pinned")
    watched.keep_reading("db", 25, usage=500_000, wait=250_000)
    watched.keep_reading("plain", 10, usage=200_000, wait=0)
    host.write(f"sys/fs/cgroup{kvm.scopes['db']}/io.pressure", "some avg10=0.00 total=1500000")
    host.governor_saw(kvm.sda, rate=40, unmet={kvm.scopes["db"]: 800})
    assert kvm.run("override", "db", "io.weight=500", "--for", "1h")[0] == 0
    kvm.policy("web", "chache: none")
    assert kvm.report("status")["problems"]
    return kvm


def busy_xen(site):
    """One guest runs with every kind of setting, and its config has been edited."""
    site.file("groups.d/acme.yaml", GROUP)
    config = site.config(f"phy:{site.volume},xvda,w", f"file:{site.image},xvdb,w")
    original = config.read_text()
    site.policy(XEN)
    site.apply()
    guest = site.create(Disk(site.volume), Disk(site.image, vdev="xvdb"), nics=[{}])
    return SimpleNamespace(site=site, guest=guest, config=config, original=original)
