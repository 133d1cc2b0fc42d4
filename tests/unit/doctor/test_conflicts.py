import pytest

RULES = "etc/udev/rules.d/60-io.rules"
BFQ = 'ATTR{queue/scheduler}="bfq"'
VIRTUAL_HOST = "[main]\ninclude=throughput-performance\n"
THROUGHPUT = "[main]\nsummary=Broadly applicable\n[disk]\n# In KiB.\nreadahead=>4096\n"


@pytest.fixture
def db(kvm):
    """Its policy wants mq-deadline on sda, and no read-ahead on its volume."""
    kvm.guest("db")
    kvm.policy("db", "io: {class: idle}\ndisks: {vda: {read_ahead: 0}}")
    kvm.host.set("sda", "queue/rotational", 0)
    kvm.host.write(f"run/udev/data/b{kvm.sda.number}", "S:disk/by-id/x\nE:ID_BUS=ata")
    return kvm


@pytest.mark.parametrize(
    ("rules", "fights"),
    [
        (f'ACTION=="add|change", KERNEL=="sd[a-z]", {BFQ}', True),
        (f'KERNEL=="sd*", \\\n# A comment.\n  {BFQ}', True),
        (f'KERNEL=="nvme*", {BFQ}', False),
        (f'KERNEL!="sda", {BFQ}', False),
        (f'ACTION=="remove", {BFQ}', False),
        (f'SUBSYSTEM=="net", {BFQ}', False),
        (f"# {BFQ}", False),
        (f'ATTR{{queue/rotational}}=="1", {BFQ}', False),
        (f'ATTR{{queue/rotational}}=="0", ENV{{ID_BUS}}=="ata", {BFQ}', True),
        (f'ENV{{ID_BUS}}=="usb", {BFQ}', False),
        (f'KERNEL=="sda", ATTRS{{model}}=="x", {BFQ}', True),
        ('KERNEL=="sda", ATTR{queue/scheduler}=="bfq", SYMLINK+="x"', False),
        ('KERNEL=="sda", ATTR{queue/scheduler}="mq-deadline"', False),
        (f'{BFQ}\nATTR{{queue/scheduler}}="mq-deadline"', False),
        (f'KERNEL!="nvme*", GOTO="end"\n{BFQ}\nLABEL="end"', False),
        (f'KERNEL!="nvme*", GOTO="end"\nLABEL="end"\n{BFQ}', True),
        ('KERNEL=="dm-*", ATTR{bdi/read_ahead_kb}="4096"', True),
        ('KERNEL=="dm-*", RUN+="/sbin/blockdev --setra 256 /dev/%k"', True),
        ('KERNEL=="sda", RUN+="/bin/sh -c \'echo none >/sys/block/%k/queue/scheduler\'"', True),
    ],
)
def test_udev_rules(db, rules, fights):
    db.host.write(RULES, rules)
    seen = db.doctor()
    assert (seen.status, seen.unchecked) == (0, {})
    assert any(each["severity"] == "warning" for each in seen.report["findings"]) == fights


def test_a_conflict_names_the_rule_and_both_values(db):
    db.host.write(RULES, f'# Ours.\n\nKERNEL=="sda", \\\n {BFQ}')
    said = f"db: /{RULES}:3 sets the scheduler to bfq, and the policy to mq-deadline"
    assert db.doctor().cases == {"udev-rule": [said]}


def test_a_rule_that_no_policy_opposes_is_a_note(kvm):
    kvm.guest("db")
    kvm.host.write(RULES, f'KERNEL=="sd*", {BFQ}')
    finding = kvm.doctor().finding("udev-rule")
    assert finding["severity"] == "note"
    assert finding["cases"][0]["detail"].endswith("to bfq on sda")


def test_a_file_in_etc_hides_the_packages(db):
    db.host.write("usr/lib/udev/rules.d/60-io.rules", f'KERNEL=="sda", {BFQ}')
    assert "udev-rule" in db.doctor().cases
    (db.host.root / RULES).parent.mkdir(parents=True)
    (db.host.root / RULES).symlink_to("/dev/null")
    assert db.doctor().cases == {}


@pytest.fixture(params=["", "/profiles"])
def tuned(db, request):
    """Takes the text of the active profile."""

    def activate(text):
        db.host.write(f"etc/tuned{request.param}/own/tuned.conf", text)
        return db.doctor()

    for name, text in (("virtual-host", VIRTUAL_HOST), ("throughput-performance", THROUGHPUT)):
        db.host.write(f"usr/lib/tuned{request.param}/{name}/tuned.conf", text)
    db.host.write("etc/tuned/active_profile", "own")
    db.units["tuned.service"] = ("active", "enabled")
    return activate


@pytest.mark.parametrize(
    ("more", "fights"),
    [
        ("", True),
        ("[disk]\nenabled=false", False),
        ("[disk]\ndevices=!dm-*", False),
        ("[disk]\nreplace=true", False),
        ("[disk]\ndrop=readahead", False),
        ("[disk]\nreadahead=0 s", False),
        ("[disk]\nenabled=0\n[sas]\ntype=disk\ndevices=sda, sdb\nelevator=none", True),
        ("[disk]\nenabled=0\n[sysfs]\n/sys/block/sd*/queue/scheduler=kyber", True),
    ],
)
def test_tuned_profiles(tuned, more, fights):
    seen = tuned(f"[main]\ninclude=virtual-host\n{more}")
    assert any(each["severity"] == "warning" for each in seen.report["findings"]) == fights


def test_tuned_that_is_off_does_not_count(db, tuned):
    said = "db: the profile own sets the read-ahead to at least 4096 KiB, and the policy to 0 KiB"
    assert said in tuned("[main]\ninclude=virtual-host").cases["tuned"]
    db.units["tuned.service"] = ("inactive", "disabled")
    assert db.doctor().cases == {}


@pytest.mark.parametrize("text", ["[main]\ninclude=absent", "no section"])
def test_a_profile_that_cannot_be_read_does_not_pass(tuned, text):
    assert list(tuned(text).unchecked) == ["tuned"]
