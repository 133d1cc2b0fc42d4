"""Backups and block jobs: their bandwidth, changes while they are open, and their row in top."""

import libvirt
import pytest

from tests.unit.monitor.monitor_bench import by_name
from vm_iopolicy.hypervisors.libvirt import qemu_monitor

BACKUP, COPY = libvirt.VIR_DOMAIN_BLOCK_JOB_TYPE_BACKUP, libvirt.VIR_DOMAIN_BLOCK_JOB_TYPE_COPY
MB = 10**6


class Jobs(dict):
    """The open jobs of the guest db, by disk. libvirt's test driver has none."""

    mode = "push"

    def begin(self, disk, kind, bandwidth=0):
        self[disk] = {"type": kind, "bandwidth": bandwidth, "cur": 0}

    def speeds(self):
        return [job["bandwidth"] for job in self.values()]


@pytest.fixture
def jobs(watched, monkeypatch):
    found = Jobs()

    def has_backup():
        return any(job["type"] == BACKUP for job in found.values())

    def set_speed(_, disk, speed, flags):
        assert not has_backup(), "libvirt 11 would wait for the backup to end"
        found[disk].update(bandwidth=speed)

    def ask(_, command, arguments=None):
        if command == "query-block-jobs":
            return [{"device": f"backup-{disk}-libvirt-1-format"} for disk in found]
        found[arguments["device"].split("-")[1]].update(bandwidth=arguments["speed"])
        return {}

    monkeypatch.setattr(qemu_monitor, "ask", ask)
    for name, fake in {
        "blockJobInfo": lambda _, disk, flags: found.get(disk, {}),
        "blockJobSetSpeed": set_speed,
        "backupGetXMLDesc": lambda *_: f"<domainbackup mode='{found.mode}'/>",
        "jobInfo": lambda _: [libvirt.VIR_DOMAIN_JOB_UNBOUNDED * has_backup()],
        "jobStats": lambda _: {"operation": libvirt.VIR_DOMAIN_JOB_OPERATION_BACKUP},
    }.items():
        monkeypatch.setattr(libvirt.virDomain, name, fake, raising=False)
    watched.boot("db", "jobs: {bandwidth: 10MB/s}", on=("sda", "sdb"))
    watched.host.write("run/libvirt/qemu/db.xml", "<blockjobs active='yes'>")
    return found


def test_jobs_share_the_bandwidth_keep_a_lower_one_and_get_their_own_back(kvm, jobs):
    jobs.begin("vda", BACKUP)
    jobs.begin("vdb", BACKUP, MB)
    assert kvm.findings("db")["jobs.bandwidth"] == ("drifted", "the backup of vda has no limit")
    kvm.apply()
    assert (jobs.speeds(), kvm.findings("db")["jobs.bandwidth"][0]) == ([5 * MB, MB], "enforced")
    assert kvm.run("override", "db", "jobs.bandwidth=1MB/s", "io.weight=50", "--for=1h")[0] == 0
    assert (jobs.speeds(), kvm.host.weight(kvm.scopes["db"])) == ([MB // 2] * 2, 50)
    kvm.run("override", "db", "--end")
    (kvm.etc / "domains.d/db.yaml").unlink()
    kvm.apply()
    assert jobs.speeds() == [0, MB]


def test_a_pull_backup_is_left_to_its_client_and_the_minimum_says_what_it_counts(kvm, jobs):
    jobs.mode = "pull"
    jobs.begin("vda", BACKUP)
    kvm.policy("db", "{jobs: {bandwidth: 10MB/s}, io: {minimum: {iops: 40}}}")
    kvm.apply()
    found = kvm.findings("db")
    assert jobs.speeds() == [0] and "does not apply" in found["jobs.bandwidth"][1]
    assert "counts the requests of its pull backup" in found["io.minimum"][1]


def test_the_definition_is_left_alone_until_a_copy_has_ended(kvm, jobs):
    def stored():
        return kvm.libvirt.lookupByName("db").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)

    before = stored()
    jobs.begin("vda", COPY)
    kvm.policy("db", "{io: {weight: 300}, disks: {vda: {discard: unmap}}}")
    kvm.apply()
    assert (stored(), kvm.host.weight(kvm.scopes["db"]), kvm.run("status")[0]) == (before, 300, 0)
    jobs.clear()
    kvm.apply()
    assert "unmap" in stored()


def test_top_shows_what_qemu_reads_beyond_the_guest_as_the_jobs(watched, jobs):
    jobs.begin("vda", BACKUP)
    watched.keep_reading("db", 50)
    watched.each_second.append(lambda: watched.in_cgroup(watched.site.scopes["db"], "sda", 8, MB))
    job = by_name(watched.top())["db"]["job"]
    assert (job["kind"], job["iops"], job["read_bandwidth"]) == ("backup", 8, 8 * MB)
    assert "(backup:db)" in watched.site.run("top", "--once")[1]
