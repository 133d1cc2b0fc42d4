"""Tags, network bursts and the history, on a real guest under Xen."""

import json

from tests.lab.harness import xen_observe
from tests.lab.harness.observe import cli, configure, states

GOLD = """
match: {tag: gold}
disks: {xvda2: {limit: {read_iops: 30}}}
network: {"*": {egress: 8Mbit/s, ingress: %s}}
"""


def test_a_tier_follows_a_rename_and_the_history_has_it(xen, figures):
    db = xen.guest("db", "randread", nics=1)
    configure(xen, gold=GOLD % "8Mbit/s, burst: 1M")
    cli(xen, "tag", "add", "db", "gold")
    db.start()
    xen_observe.wait_for(db, limit="riops=30")
    assert xen_observe.shaping(db).count("burst 1Mb") == 2
    # The kernel stores a burst as a time, so the usual one must read back at any rate.
    for rate in ("64kbit/s", "10Gbit/s"):
        configure(xen, gold=GOLD % rate)
        assert set(states(db).values()) == {"enforced"}

    def steps():
        found = xen.run(["vm-iopolicy", "history", "db", "--since=10m", "--json"], check=False)
        return [] if found.returncode else json.loads(found.stdout)["series"][0]["steps"]

    xen.wait_until(lambda: any(20 < step["iops"] < 35 for step in steps()), "the history", 200)
    figures("history", "\n" + cli(xen, "history", "db", "--since=10m").stdout)
    db.xl("rename", "other")
    try:
        cli(xen, "apply", "other")
        assert "gold" in cli(xen, "tag", "list", "other").stdout
        assert "read_iops=30" in cli(xen, "status", "other").stdout
    finally:
        xen.run(["xl", "rename", "other", "db"])
