"""A start that fails after our edits is reported with them."""

import pytest

from tests.fakes.kvm_host import kvm  # noqa: F401
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt import start_monitor

DISCARD, CACHE = "disks: {vda: {discard: unmap}}", "disks: {vda: {discard: unmap, cache: unsafe}}"
DISCARD_EDIT, CACHE_EDIT = "disk/vda/discard: unset -> unmap", "disk/vda/cache: none -> unsafe"
REMEDY = ". To take our edits back, remove their settings from the policy, or run: "


@pytest.fixture
def site(kvm, monkeypatch):  # noqa: F811
    def fail(name="db"):
        kvm.hook(name, "prepare")
        assert kvm.hook(name, "release") == 0

    def emit(event, message, *_, **__):
        kvm.logged += [message] * (event == "failed")

    kvm.fail, kvm.logged = fail, []
    kvm.failures = lambda: [each["message"] for each in kvm.report("status")["failures"]]
    monkeypatch.setattr(log, "emit", emit)
    kvm.define("db", DISCARD)
    kvm.apply()
    return kvm


def test_the_log_and_status_name_the_edit_and_the_way_back(site):
    site.fail()
    what = f"the start failed after these edits of ours: {DISCARD_EDIT}"
    assert site.failures() == site.logged == [f"{what}{REMEDY}vm-iopolicy revert db"]
    assert what in site.run("status")[1]
    status, output, _ = site.run("status", "--check")
    assert (status, what in output) == (1, True)


def test_a_cancelled_incoming_migration_is_no_failed_start(site):
    site.hook("db", "migrate")
    site.fail()
    assert site.failures() == site.logged == []
    site.fail()
    assert DISCARD_EDIT in site.failures()[0]


def test_only_the_edits_since_the_last_good_start_are_named(site):
    site.start("db")
    site.stop("db")
    assert site.failures() == []
    site.fail()
    assert f"it worked before with our edits: {DISCARD_EDIT}. " in site.failures()[0]
    site.policy("db", CACHE)
    site.apply()
    site.fail()
    assert f"edits of ours: {CACHE_EDIT}. " in site.failures()[0]
    site.start("db")
    site.stop("db")
    site.fail()
    assert f"it worked before with our edits: {CACHE_EDIT}; {DISCARD_EDIT}. " in site.failures()[0]


@pytest.mark.parametrize(
    "remedy",
    [
        lambda site: site.run("revert", "db"),
        lambda site: (site.policy("db", "io: {weight: 50}"), site.apply()),
        lambda site: site.start("db"),
        lambda site: site.libvirt.lookupByName("db").undefine(),
    ],
    ids=["revert", "another policy", "a good start", "undefine"],
)
def test_the_report_outlasts_an_apply_that_changes_nothing_but_not_a_remedy(site, remedy):
    site.fail()
    site.apply()
    assert len(site.failures()) == 1
    remedy(site)
    assert site.failures() == []


def test_a_domain_that_we_have_not_edited_is_not_reported(site):
    site.define("plain", "io: {weight: 50}")
    site.apply()
    site.fail("plain")
    assert site.failures() == site.logged == []


def test_our_own_refusal_keeps_its_cause(site):
    site.policy("db", f"strict: true\n{CACHE}")
    assert "strict" in site.start("db")
    report = site.report("status")
    assert (len(report["refused"]), report["failures"], site.logged) == (1, [], [])


def test_an_earlier_refusal_does_not_hide_a_failure(site):
    site.policy("db", f"strict: true\n{CACHE}")
    assert site.start("db")
    site.apply()
    site.fail()
    assert CACHE_EDIT in site.failures()[0]


def test_the_command_is_quoted_for_the_shell(site):
    site.define("-my db", DISCARD)
    site.apply()
    site.fail("-my db")
    assert site.failures()[0].endswith("vm-iopolicy revert -- '-my db'")


def test_a_guest_starts_when_its_start_cannot_be_noted(site):
    open(site.paths.in_state(start_monitor.STARTING), "w").close()
    assert site.start("db") is None
