"""A Xen guest is imported, and nothing about it changes, now or at its next start."""

import json

from tests.lab.harness import observe, xen_observe
from tests.lab.harness.observe import cli

FILE = """\
disks:
  xvda2:
    backing: phy
    discard: ignore
  xvdb:
    backing: loop
    cache: writeback
  xvdc:
    backing: tap
    cache: writeback
"""


def test_importing_and_deleting_the_file_changes_nothing(xen, figures):
    disks = [
        xen.disk("xvda2", spec="no-discard,phy:{path},{vdev},w"),
        xen.disk("xvdb", "file"),
        xen.disk("xvdc", "file", spec="{path},raw,{vdev},w,backendtype=qdisk"),
        xen.disk("xvdd", "file", spec="tap:aio:{path},{vdev},w"),
    ]
    guest = xen.guest("db1", disks=disks, nics=["rate=1MB/s"]).start()

    def state():
        backends = xen_observe.backends(guest)
        return (
            xen.read(guest.config_path),
            {vdev: (each["kind"], each["discard-enable"]) for vdev, each in backends.items()},
            xen_observe.loops(xen),
            xen_observe.opened_direct(guest, disks[2].path),
            xen_observe.workers(guest),
            xen_observe.shaping(guest),
        )

    before, run, cursor = state(), guest.progress(), xen.journal_cursor()
    with xen.policy_change():
        (report,) = json.loads(cli(xen, "import", "--json").stdout)["domains"]
    plan, applied = (cli(xen, *words).stdout for words in (["plan", "--json"], ["apply"]))
    status = xen.run(["vm-iopolicy", "status"], check=False)
    figures("file", report["text"])
    figures("afterwards", applied + status.stdout)
    after_import, is_same_run = state(), observe.is_same_run(guest, run)
    guest.destroy()
    guest.start()
    after_start = state()
    xen.remove_policy("db1")
    after_deletion = state()
    xen.run(["rm", guest.config_path])
    (unconfigured,) = json.loads(cli(xen, "import", "--dry-run", "--json").stdout)["domains"]
    changes = xen.journal("VM_IOPOLICY_EVENT=changed", after=cursor)
    figures("with no config", unconfigured["text"])
    figures("changes logged", len(changes))

    assert FILE in report["text"] and FILE in unconfigured["text"]
    assert {each["key"]: each["value"] for each in report["left_out"]} == {
        "disks.xvdd.backing": "loop, cache: writeback",
        "network.net0.egress": "8Mbit/s",
    }
    assert [each["changes"] for each in json.loads(plan)["domains"]] == [[]]
    assert (applied, status.returncode, changes) == ("the policy is already in force\n", 0, [])
    assert is_same_run and before == after_import == after_start == after_deletion
