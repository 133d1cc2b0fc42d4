"""render, plan, apply, status and revert on xl's configs, and the service's care of them."""

import os
import signal
from types import SimpleNamespace

import pytest

from tests.fakes.xen_host import IMPOSSIBLE, LIMIT, WEIGHT
from vm_iopolicy.host import log
from vm_iopolicy.service import loop, xen_thread_watcher
from vm_iopolicy.state import domain_files

TAP = "disks: {xvda: {backing: tap}}\n"
SECRET = "vncpasswd = 'hunter2'\n"


@pytest.fixture
def config(site):
    site.policy(TAP)
    return site.config(f"phy:{site.volume},xvda,w", more=SECRET)


@pytest.fixture
def serve(site, monkeypatch):
    """Runs the service, which does each act in place of a wait, until none is left."""

    def serve(*acts):
        left = [*acts, lambda: signal.raise_signal(signal.SIGTERM)]

        def select(sources, *arguments):
            if len(sources) > 2:
                left.pop(0)()
            return real_select(sources, [], [], 0)

        real_select = loop.select.select
        monkeypatch.setattr(loop, "select", SimpleNamespace(select=select))
        return site.run("service")[0]

    monkeypatch.setattr(
        xen_thread_watcher, "ThreadWatcher", lambda *_: SimpleNamespace(stop=lambda: None)
    )
    monkeypatch.setattr(log, "fallback", False)
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield serve
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_configs_life(site, config):
    text = config.read_text()
    status, rendered, errors = site.run("render", str(config))
    assert (status, errors) == (0, "")
    (planned,) = site.report("plan")["domains"]
    (step,) = planned["changes"]
    assert (planned["running"], step["when"], step["what"]) == (
        False,
        "next-start",
        f"xvda in {config}",
    )
    assert (site.run("status")[0], site.states()) == (3, {"disks.xvda.backing": "drifted"})
    assert config.read_text() == text

    assert site.report("apply")["domains"][0]["changes"] == [step]
    assert config.read_text() == rendered == site.run("render", str(config))[1]
    assert f"'{step['after']}',  # a disk\n" in rendered
    assert site.findings() == {
        "disks.xvda.backing": ("pending", "takes effect at the next xl create")
    }
    assert site.run("apply")[:2] == (0, "the policy is already in force\n")

    (undone,) = site.report("revert")["domains"][0]["changes"]
    assert (undone["after"], config.read_text()) == (step["before"], text)
    assert site.report("status")["domains"][0]["reverted"]
    site.apply()
    assert config.read_text() == rendered
    assert "hunter2" not in str(site.host.journal)


def test_removing_the_policy_file_takes_the_edit_back(site, config):
    text = config.read_text()
    site.apply()
    (site.etc / "domains.d/db.yaml").unlink()
    assert site.run("status")[0] == 3
    site.apply()
    assert (config.read_text(), site.report("status")["unmanaged"]) == (text, ["db"])


def test_a_config_is_found_by_its_name_in_the_folders_of_host_yaml(site, config, tmp_path):
    (tmp_path / "guests").mkdir()
    moved = config.rename(tmp_path / "guests/anything")
    assert site.run("apply", "db")[0] == 1
    site.file("host.yaml", f"xen: {{configs: [{moved.parent}]}}\n")
    site.apply()
    assert "qdisk" in moved.read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("memory = 1\n", "no name="), ("name = 'db'\ndisk = [ '/dev/a,xvda,w' ]\n", "guest.cfg:2:")],
)
def test_render_refuses_a_bad_config(site, tmp_path, text, cause):
    (tmp_path / "guest.cfg").write_text(text)
    status, out, errors = site.run("render", str(tmp_path / "guest.cfg"))
    assert (status, out) == (1, "")
    assert cause in errors


def test_render_needs_no_hypervisor_and_no_disk_of_this_host(site):
    config = site.config("phy:/dev/elsewhere/db,xvda,w")
    site.store.trouble = AssertionError("xenstore was opened")
    assert site.run("render", str(config))[1:] == (
        config.read_text(),
        "warning: no policy matches db\n",
    )
    site.policy(TAP)
    assert "backendtype=qdisk" in site.run("render", str(config))[1]


def test_a_broken_config_is_named_and_holds_up_no_other(site, config):
    broken = site.config("nonsense", name="web")
    assert str(broken) in site.run("apply")[2]
    assert "qdisk" in config.read_text()
    assert str(broken) in site.report("status")["warnings"][0]
    assert str(broken) in site.report("plan")["warnings"][0]


@pytest.mark.parametrize(
    ("protect", "cause"),
    [
        (lambda path: path.chmod(0o444), "read-only"),
        (lambda path: os.link(path, f"{path}~"), "hard links"),
    ],
)
def test_a_protected_config_stays_and_the_guest_gets_the_rest(site, config, protect, cause):
    text = config.read_text()
    protect(config)
    db = site.create()
    site.policy(TAP + WEIGHT)
    assert cause in site.run("apply")[2]
    assert (config.read_text(), db.weight()) == (text, 400)
    assert site.states() == {"io.weight": "enforced", "disks.xvda.backing": "unenforceable"}


def test_revert_says_when_our_edits_have_to_stay(site, config):
    site.apply()
    config.chmod(0o444)
    status, _, errors = site.run("revert")
    assert status
    assert f"{config} is read-only" in errors


def test_an_edit_by_the_administrator_survives_our_rollback(site, config):
    def edit_and_fail(*_):
        config.write_text("name = 'db'  # mine\n")
        raise OSError("no")

    site.policy(TAP + WEIGHT)
    site.create()
    site.host.before_write = edit_and_fail
    assert site.run("apply")[0] == 4
    assert config.read_text() == "name = 'db'  # mine\n"


def test_a_refused_policy_changes_nothing_of_a_running_guest(site):
    site.policy(WEIGHT + LIMIT)
    db = site.create()
    site.apply()
    site.policy(IMPOSSIBLE)
    assert [site.run(verb)[0] for verb in ("plan", "apply", "status")] == [1, 1, 3]
    assert (db.weight(), db.limit("dm-0")) == (400, {"riops": 500})


def test_a_refusal_is_listed_until_a_later_start_succeeds(site):
    site.policy(IMPOSSIBLE)
    site.create()
    assert "db: start refused" in site.run("status")[1]
    os.utime(site.paths.record(domain_files.INCIDENTS, "xen:db"), (0, 0))
    site.policy(WEIGHT)
    site.create(domid=8)
    assert site.report("status")["refused"] == []


def test_strict_warns_when_the_guest_runs_no_script_of_ours(site, config):
    site.policy("strict: true\n")
    assert "nothing can refuse its start" in site.run("plan")[1]


def test_the_service_follows_configs_and_policy_files(site, config, serve):
    db, seen = site.create(), []

    def add_config():
        seen.append(config.read_text())
        site.config(f"phy:{site.volume},xvda,w")

    def change_policy():
        seen.append(config.read_text())
        site.policy(WEIGHT)

    assert serve(add_config, change_policy) == 0
    assert ["qdisk" in text for text in (*seen, config.read_text())] == [True, True, False]
    assert db.weight() == 400


def test_no_command_on_dom0_starts_libvirtd(site, config, serve, monkeypatch):
    """Its unit conflicts with xendomains, which stops the guests when it is stopped."""
    opened = []
    monkeypatch.setattr(pytest.importorskip("libvirt"), "open", opened.append)
    site.host.write("run/libvirt/libvirt-sock", "")
    assert [site.run(verb)[0] for verb in ("plan", "apply", "status", "revert")] == [0] * 4
    assert (serve(), opened) == (0, [])


def test_removal_takes_everything_back_without_xenstore(site, config):
    text = config.read_text()
    site.policy(TAP + WEIGHT + "iothreads: {cpus: 1}\nnetwork: {'*': {egress: 1Mbit/s}}\n")
    site.create(nics=[{}])
    site.create(name="plain", domid=8)
    site.apply()
    site.store.trouble = AssertionError("xenstore was opened")
    assert site.report("revert", "--for-removal")["remaining"] == []
    assert (config.read_text(), site.host.traces()) == (text, [])


@pytest.mark.parametrize(
    "spoil",
    [lambda path: path.chmod(0o444), lambda path: path.write_text(path.read_text() + "x = [\n")],
    ids=["read-only", "broken"],
)
def test_removal_lists_the_edits_that_remain(site, config, spoil):
    site.apply()
    spoil(config)
    status, out, _ = site.run("revert", "--for-removal")
    assert status == 0
    assert f"the edits in {config}" in out


@pytest.mark.parametrize("command", ["status", "plan"])
def test_tap_aio_is_reported_for_a_guest_without_a_policy(site, command):
    site.config(f"tap:aio:{site.image},xvda,w")
    (warning,) = site.report(command)["warnings"]
    assert "db.cfg: xvda: xl ignores tap:aio:" in warning and warning in site.run(command)[1]
