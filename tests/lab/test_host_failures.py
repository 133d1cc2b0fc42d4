"""A host with lost files, a hung disk or a full filesystem, under libvirt and Xen."""

import time
from contextlib import contextmanager

import pytest

from tests.lab.harness import observe, xen_observe
from tests.lab.harness.domain import Disk
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure
from tests.lab.harness.product import CONFIG
from tests.lab.harness.xen_config import XenDisk

STATE = "/var/lib/vm-iopolicy"
QUEUE = "/sys/block/vdb/queue"
LIMIT = 'disks: {"*": {limit: {read_iops: %d}}}\n'
# Nothing can make an LV a loop device, so this refuses every start.
IMPOSSIBLE = 'strict: true\ndisks: {"*": {backing: loop}}\n'
SHUT_OFF = 8

DAMAGE = f"""
import glob
(path,) = glob.glob("{STATE}/policy/*/compiled")
with open(path, "r+b") as file:
    file.seek(file.read().rindex(b"strict: true") - 200)
    file.write(bytes(4096))
"""

# The state directory and the hypervisor's definitions share a filesystem, as they do on most hosts.
SMALL_FILESYSTEM = f"""
systemctl stop vm-iopolicy
truncate -s 8M /var/tmp/small.img; mkfs.ext4 -qF -m 0 /var/tmp/small.img
mkdir -p /mnt/small; mount -o loop /var/tmp/small.img /mnt/small
for folder in {STATE} "$1"; do
    cp -a "$folder" /mnt/small/; mount --bind "/mnt/small/${{folder##*/}}" "$folder"
done
systemctl start vm-iopolicy
"""
USUAL_FILESYSTEM = f"""
rm -rf /mnt/small/filler; systemctl stop vm-iopolicy
for folder in {STATE} "$1"; do
    umount --lazy "$folder"; cp -a "/mnt/small/${{folder##*/}}/." "$folder"
done
umount --lazy /mnt/small; rm /var/tmp/small.img; systemctl start vm-iopolicy
"""
FILL = """
mkdir /mnt/small/filler; cd /mnt/small/filler
cat /dev/zero >large || true; sync
for n in $(seq 5000); do echo x >$n || break; done; sync
"""


class Libvirt:
    """`db` and `late` are on /dev/vdb, and `web` is on the host's root disk."""

    definitions = "/etc/libvirt/qemu"

    def __init__(self, host):
        self.host = host
        host.run("dd if=/dev/zero of=/var/tmp/web.img bs=1M count=8; chmod 666 /var/tmp/web.img")
        self.db, self.late = host.guest("db"), host.guest("late")
        self.web = host.guest("web", disks=[Disk("vda", "/var/tmp/web.img")])

    def start(self, guest):
        return guest.virsh("start", "--paused", check=False, timeout=60)

    def stop(self, guest):
        guest.virsh("destroy", check=False)

    def limit(self, guest):
        return observe.drives(guest)["vda"]["iops_rd"]

    def weight(self, guest):
        return observe.weight(self.host, guest.cgroup())["default"]

    @contextmanager
    def stuck(self, guest):
        pid = guest.pid()
        self.host.run(["kill", "-STOP", pid])
        try:
            yield
        finally:
            self.host.run(["kill", "-CONT", pid])

    def define_many(self, names):
        xml = self.late.xml.replace(f"<uuid>{self.late.uuid}</uuid>", "")
        self.host.write("/tmp/many.xml", xml)
        script = """for name; do sed "s|>late<|>$name<|" /tmp/many.xml >/tmp/$name.xml
            echo define /tmp/$name.xml; done | virsh"""
        self.host.run(["sh", "-ec", script, "sh", *names])


class Xen:
    definitions = "/etc/xen"

    def __init__(self, host):
        self.host = host
        host.run("dd if=/dev/zero of=/var/tmp/web.img bs=1M count=8")
        # It is the script of a NIC that can refuse a start.
        self.db, self.late = host.guest("db"), host.guest("late", nics=1)
        self.web = host.guest("web", disks=[XenDisk("xvda2", "/var/tmp/web.img", "")])

    def start(self, guest):
        result = self.host.run(["xl", "create", guest.config_path], check=False, timeout=60)
        if not result.returncode:
            self.host.wait_until(guest.ring_threads, f"{guest.name} to connect its disk", 60)
        return result

    def stop(self, guest):
        guest.xl("destroy", check=False)

    def limit(self, guest):
        words = xen_observe.workers(guest)["xvda2-0"].limit.split()
        return next((int(word[6:]) for word in words if word.startswith("riops=")), 0)

    def weight(self, guest):
        return xen_observe.workers(guest)["xvda2-0"].weight

    @contextmanager
    def stuck(self, guest):
        """These guests have no QEMU. A command that hangs keeps the domain's lock instead."""
        lock = f"{STATE}/locks/domains/xen%3a{guest.name}"
        self.host.run(["systemd-run", "--unit=lab-stuck", "flock", lock, "sleep", "600"])
        try:
            self.host.wait_until(f"! flock -n {lock} true")
            yield
        finally:
            self.host.run(["systemctl", "stop", "lab-stuck"])


@pytest.fixture(scope="module", params=[Libvirt, Xen], ids=["libvirt", "xen"])
def running(request, shared_host):
    site = request.param(shared_host.take(xen=request.param is Xen))
    site.lab = shared_host.lab
    for guest in (site.db, site.web):
        assert site.start(guest).returncode == 0
    return site


@pytest.fixture
def site(running):
    """`db` and `web` run, and there is no policy."""
    yield running
    running.stop(running.late)
    with running.host.policy_change():
        running.host.run(f"cd {CONFIG}; rm -f domains.d/*.yaml; echo {{}} >host.yaml")


def wait_for(site, condition, what, timeout=40):
    """Returns the seconds that it took."""
    began = time.monotonic()
    site.host.wait_until(condition, what, timeout)
    return time.monotonic() - began


def check(host):
    return host.run(["vm-iopolicy", "status", "--check"], check=False, timeout=60).stdout


def test_a_damaged_cache_and_an_earlier_boots_damaged_ledger_are_rebuilt(site):
    host = site.host
    configure(host, late=IMPOSSIBLE + "# padding\n" * 800, settings=HOST_WITH_MODEL)
    host.run(["python3", "-c", DAMAGE])
    assert site.start(site.late).returncode
    assert "the policy is strict" in check(host)

    host.run(f"head -c 4096 /dev/zero >{STATE}/host.json; touch -d yesterday {STATE}/host.json")
    configure(host, db="io: {weight: 400}")
    assert site.weight(site.db) == 400


def test_a_missing_directory_takes_nothing_off(site):
    host = site.host
    policy = LIMIT % 30 + "io: {weight: 400}"
    configure(host, db=policy, settings=f"apply: manual{HOST_WITH_MODEL}")
    cli(host, "apply", "db")
    cursor = host.journal_cursor()
    with host.policy_change():
        host.run(["mv", CONFIG, f"{CONFIG}.old"])
    try:
        assert (site.limit(site.db), site.weight(site.db)) == (30, 400)
        assert f"{CONFIG}: is missing" in check(host)
    finally:
        with host.policy_change():
            host.run(["mv", f"{CONFIG}.old", CONFIG])
    assert not host.journal("VM_IOPOLICY_EVENT=changed", after=cursor)
    assert "is missing" not in check(host)


def test_a_full_filesystem_stops_no_start_no_pause_and_no_end_of_an_override(site, figures):
    host = site.host
    configure(host, late="io: {weight: 400}", settings=HOST_WITH_MODEL)
    host.run(["sh", "-ec", SMALL_FILESYSTEM, "sh", site.definitions])
    try:
        cli(host, "override", "db", "disks.*.limit.read_iops=20", "--for", "30s")
        host.run(FILL)
        assert site.limit(site.db) == 20
        started = site.start(site.late)
        assert started.returncode == 0, started.stderr
        wait_for(site, lambda: site.weight(site.late) == 400, "the weight")
        wait_for(site, lambda: not site.limit(site.db), "the cap to be removed", 60)
        cli(host, "pause")
        figures("check", (said := check(host)).partition("|")[0])
        assert f"the filesystem at {STATE} is full" in said and "paused" in said

        host.run(f"rm -r /mnt/small/filler; sync; touch {CONFIG}/host.yaml")
        host.wait_until(f"grep -q since {STATE}/paused/host.json", timeout=30)
        cli(host, "resume")
        assert "is full" not in check(host)
        assert not host.run(["ls", f"{STATE}/overrides"]).stdout
    finally:
        host.run(["sh", "-ec", USUAL_FILESYSTEM, "sh", site.definitions])


@contextmanager
def hung_disk(host):
    with host.throttled(bps=1):
        host.run("dd if=/dev/vdb of=/dev/null count=3 bs=4k iflag=direct >/dev/null 2>&1 &")
        host.wait_until("grep -q '[1-9]' /sys/block/vdb/inflight", timeout=20)
        yield


def test_a_hung_disk_affects_only_its_own_guests(site, figures):
    host = site.host

    def has_deadline():
        return "[mq-deadline]" in host.read(f"{QUEUE}/scheduler")

    site.stop(site.web)
    host.write(f"{QUEUE}/scheduler", "none")
    web = LIMIT % 30 + "io: {class: idle}"
    configure(host, web=web, settings="disks: {/dev/vdb: {controller: auto}}")
    with hung_disk(host):
        configure(host, db="io: {class: idle}")
        # Another program freezes the queue, and now the disk's serial number cannot be read.
        host.run(f"(echo kyber >{QUEUE}/scheduler) >/dev/null 2>&1 &")
        began = time.monotonic()
        started = site.start(site.web)
        figures("the start of a guest on another disk, in seconds", time.monotonic() - began)
        assert started.returncode == 0, started.stderr
        wait_for(site, lambda: site.limit(site.web) == 30, "the other guest's limit")
        # The command has to find the hung disk by itself, and still has to exit.
        host.run("rm /run/vm-iopolicy/hung/*")
        figures("check", (said := check(host)).partition("|")[0])
        assert "vdb does not answer" in said
    wait_for(site, has_deadline, "the class to be applied once the disk answers", 60)


def test_a_pause_that_ends_during_a_start_kills_no_guest(site):
    if not isinstance(site, Libvirt):
        pytest.skip("xl has no phase that can kill a running guest")
    host, hook = site.host, "/etc/libvirt/hooks/qemu.d/zz-end-pause"
    configure(host, late=IMPOSSIBLE)
    cli(host, "pause")
    host.write(hook, f'#!/bin/sh\n[ "$2" != start ] || rm {STATE}/paused/host.json\n', 0o755)
    try:
        started = site.start(site.late)
        assert not host.run(["ls", f"{STATE}/paused"]).stdout
    finally:
        host.run(["rm", "-f", hook, f"{STATE}/paused/host.json"])
    assert started.returncode == 0, started.stderr


def test_a_stuck_guest_delays_no_other(site, figures):
    host = site.host
    configure(host, db=LIMIT % 30, web=LIMIT % 30)
    with site.stuck(site.db):
        configure(host, wait=False, db=LIMIT % 40, web=LIMIT % 40)
        lag = wait_for(site, lambda: site.limit(site.web) == 40, "the other guest's limit", 19)
        figures("the other guest's limit landed after", lag)
    wait_for(site, lambda: site.limit(site.db) == 40, "the stuck guest's own limit")


def test_running_guests_come_before_shut_off_ones(site, figures):
    if not isinstance(site, Libvirt):
        pytest.skip("a limit changes no xl config, so a shut-off guest has nothing to wait for")
    host = site.host
    site.define_many([f"a{number}" for number in range(SHUT_OFF)])
    cursor = host.journal_cursor()
    configure(host, all='match: "*"\n' + LIMIT % 50)
    changes = host.journal("VM_IOPOLICY_EVENT=changed", after=cursor)
    order = list(dict.fromkeys(each["VM_IOPOLICY_DOMAIN"] for each in changes))
    figures("the places of the running guests", [order.index(name) + 1 for name in ("db", "web")])
    assert len(order) == SHUT_OFF + 3
    # Four domains can be under way at once, so they need not end in the order of their turns.
    assert {"db", "web"} <= set(order[:4])
