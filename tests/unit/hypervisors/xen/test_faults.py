"""A failure, or a thread's end, at each step of a transaction."""

import errno
import itertools

import pytest

from tests.fakes.dom0_kernel import SESSION, failure
from tests.fakes.host import refuse
from tests.fakes.xen_host import LIMIT, WEIGHT
from tests.fakes.xl import STOCK, Disk, Domain
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.cgroup import hierarchy

EVERYTHING = """
group: acme
io: {weight: 400, class: idle}
iothreads: {cpus: 1}
disks: {xvda: {cache: none, limit: {iops: 500}}}
network: {'*': {egress: 1Mbit/s, ingress: 2Mbit/s}}
"""


class AtWrite:
    """Acts once, at the write with this number."""

    def __init__(self, number, act):
        self.left, self.act, self.hit = number, act, None

    def __call__(self, name, text):
        self.left -= 1
        if self.left == -1:
            self.hit = name, text
            self.act()


def fail():
    raise failure(errno.EIO, "a file")


def each_write(site, act):
    """Until a run has had fewer writes."""
    for number in itertools.count():
        trap = site.host.before_write = AtWrite(number, act)
        yield trap
        if not trap.hit:
            assert number > 3
            return


@pytest.fixture
def everything(site):
    site.file("groups.d/acme.yaml", "io: {weight: 200}\n")
    site.policy(EVERYTHING)
    return site


def test_a_failure_at_each_step_of_a_script_leaves_nothing(everything):
    site = everything
    for domid, trap in enumerate(each_write(site, fail), 1):
        domain = Domain(site, "db", domid)
        assert domain.plug(Disk(site.image)) != bool(trap.hit)
        if trap.hit:
            assert "Input/output error" in domain.error
            assert site.leftovers() == [], trap.hit
            site.store.remove(f"/local/domain/{domid}")


def test_a_failure_at_each_step_of_apply_changes_nothing(site):
    config = site.config(f"file:{site.image},xvda,w")
    text = config.read_text()
    db = site.create(Disk(site.image, script=STOCK), nics=[{}])
    site.file("groups.d/acme.yaml", "io: {weight: 200}\n")
    site.policy(EVERYTHING.replace("cache: none", "cache: none, discard: ignore"))
    for trap in each_write(site, fail):
        status, _, errors = site.run("apply")
        if trap.hit:
            assert (status, site.host.traces(), config.read_text()) == (4, [], text), trap.hit
            assert "rolled back" in errors
    assert (status, db.weight()) == (0, 400)
    assert "no-discard" in config.read_text()


def test_a_thread_that_ends_at_any_step_is_no_failure(site):
    site.policy("io: {weight: 400, class: idle}\niothreads: {cpus: 1}\n" + LIMIT)
    db = site.create()
    for _ in each_write(site, lambda: site.host.exit(db.rings["xvda"].pop(0))):
        db.reconnect(rings=2)
        site.apply()
        assert (db.weight(), db.limit("dm-0")) == (400, {"riops": 500})
        assert {site.host.cpus[pid] for pid in db.threads} == {frozenset([1])}


def test_a_thread_that_has_not_run_yet_is_moved_once_it_has(site):
    site.policy(WEIGHT)
    db = site.create()
    site.host.refused_moves[db.threads[0]] = 2
    site.apply()
    assert db.weight() == 400


def test_a_write_that_does_not_take_is_a_failure(site):
    db = site.create()
    site.policy(WEIGHT)
    site.host.after_write = lambda *_: site.host.put(db.threads[0], "")
    status, _, errors = site.run("apply")
    assert (status, site.host.traces()) == (4, [])
    assert "did not take" in errors


def test_the_next_run_undoes_what_a_killed_script_left(site):
    def die(name, _):
        if name.endswith("xen-7/io.weight"):
            remains.append(ledger.read_bytes())
            site.host.before_write = refuse(lambda *_: True)
            raise KeyboardInterrupt

    remains, ledger = [], site.etc.with_name("state") / "host.json"
    site.policy(WEIGHT)
    site.host.after_write = die
    db = Domain(site, "db", 7)
    db.plug(Disk(site.volume))
    ledger.write_bytes(remains[0])
    assert site.host.traces()
    site.host.before_write = site.host.after_write = lambda *_: None
    db.destroy()
    assert site.leftovers() == []


def test_a_cgroup_that_stays_busy_is_listed_and_removed_later(site, monkeypatch):
    def busy(name, text):
        if text == "rmdir":
            raise failure(errno.EBUSY, name)

    monkeypatch.setattr(hierarchy, "TRIES", 1)
    site.policy(WEIGHT)
    db = site.create()
    site.host.before_write = busy
    db.destroy()
    assert "the cgroup /machine.slice/xen-7" in site.report("status")["leftovers"]
    site.host.before_write = lambda *_: None
    site.apply()
    assert site.leftovers() == []


def test_a_stranger_in_our_cgroup_lives_on_when_it_goes(site):
    site.policy(WEIGHT)
    db = site.create()
    site.apply()
    stranger = site.host.process("helper", cgroup=db.cgroups().pop())
    db.destroy()
    assert (site.host.cgroup_of[stranger], site.leftovers()) == ("", [])


@pytest.mark.parametrize("logged_out", [False, True])
def test_qemu_goes_back_to_its_session_if_that_is_still_there(site, logged_out):
    site.policy(WEIGHT)
    db = site.create(Disk(site.image, qdisk="raw"))
    site.apply()
    assert db.weight() == 400
    if logged_out:
        kernel_files.remove_folder(hierarchy.TOP + SESSION)
    assert site.run("revert")[0] == 0
    assert (site.host.cgroup_of[db.qemu], site.host.traces()) == ("" if logged_out else SESSION, [])
