"""Hugepages on a host with one NUMA node."""

import re

from tests.lab.harness import observe
from tests.lab.harness.observe import HOST_WITH_MODEL, POOL, configure
from tests.lab.harness.product import policy_path


def test_too_few_pages_refuse_the_start_with_both_numbers(host):
    guest = host.guest("greedy", memory=8192)
    untouched = observe.host_state(host)
    host.drop_policy("greedy", "hugepages: 2M")
    result = guest.virsh("start", check=False)
    assert result.returncode
    assert re.search(r"2M hugepages on node 0: 4096 needed, \d+ available", result.stderr)
    assert observe.host_state(host) == untouched


def test_a_name_that_libvirt_escapes_gets_its_pages_and_its_weight(host):
    guest = host.guest('Bob\'s "R&D" 数')
    policy = 'match: "Bob*"\nhugepages: 2M\nio: {weight: 300}'
    configure(host, bob=policy, settings=HOST_WITH_MODEL)
    guest.virsh("start", "--paused")
    assert observe.weight(host, guest.cgroup()) == {"default": 300}
    assert (observe.pages(host), observe.pages(host, kind="free")) == (80, 0)


def test_ten_guests_at_once_while_apply_and_edits_loop(host, figures):
    disk = host.disk(extra="<shareable/>")
    guests = [host.guest(f"many{n}", disks=[disk], memory=128) for n in range(10)]
    policy = 'match: "many*"\nhugepages: 2M\nio: {weight: %s}\ndisks: {vda: {limit: {iops: %s}}}'
    configure(host, many=policy % (100, 100), settings=HOST_WITH_MODEL)
    host.write(POOL.format(0, 2048, "nr"), "100")
    host.write("/run/many.yaml", policy % ("N", "N"))
    script = f"""
        touch /run/looping
        while [ -e /run/looping ]; do vm-iopolicy apply >/dev/null || echo apply failed; done &
        n=100
        while [ -e /run/looping ]; do
            n=$((n + 1)); sed "s/N/$n/" /run/many.yaml >/run/next.yaml
            cat /run/next.yaml >{policy_path("many")}.tmp~
            mv {policy_path("many")}.tmp~ {policy_path("many")}; sleep 5
        done &
        for n in 0 1 2 3 4 5 6 7 8 9; do
            virsh -q start --paused many$n & starts="$starts $!"
        done
        for start in $starts; do wait $start || echo start failed; done
        rm /run/looping; wait
    """
    try:
        result = host.run(script, timeout=900)
        assert "start failed" not in result.stdout, result.stderr
        figures("applies that gave up on a starting guest", result.stdout.count("apply failed"))
        assert (observe.pages(host), observe.pages(host, kind="free")) == (640, 0)
        # One by one: ten kernels booting on one emulated CPU starve each other into faults.
        for guest in guests:
            guest.virsh("resume")
            guest.wait_for_progress()
        host.drop_policy("many", policy % (500, 500))
        for guest in guests:
            assert observe.weight(host, guest.cgroup()) == {"default": 500}
            assert observe.drives(guest)["vda"]["iops"] == 500

        host.run("for n in 0 1 2 3 4; do virsh -q destroy many$n & done; wait")
        assert (observe.pages(host), observe.pages(host, kind="free")) == (320, 0)
        host.run("for n in 5 6 7 8 9; do virsh -q destroy many$n & done; wait")
        assert observe.pages(host) == 100
    finally:
        host.write(POOL.format(0, 2048, "nr"), "0")
