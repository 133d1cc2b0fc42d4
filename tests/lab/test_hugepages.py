"""Hugepages, and what needs two CPUs and two NUMA nodes."""

import re

from tests.lab import observe
from tests.lab.observe import HOST_WITH_MODEL, POOL, configure
from tests.lab.product import policy_path

ON_NODE_1 = "<numatune><memory mode='strict' nodeset='1'/></numatune>"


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


def test_pages_and_iothreads_land_on_the_right_node_and_cpu(lab):
    host = lab.host(cpus=2, numa_nodes=2, memory=6144)
    # Early, while a whole gigabyte is still in one piece. The product must use it as it is.
    host.write(POOL.format(1, 1048576, "nr"), "1")
    host.install()
    vcpu = "<vcpu>1</vcpu><cputune><vcpupin vcpu='0' cpuset='0'/></cputune>"
    guest = host.guest("placed", extra=ON_NODE_1 + vcpu)
    giant = host.guest("giant", memory=1024, extra=ON_NODE_1)
    configure(
        host, placed="hugepages: 2M\niothreads: {count: 1, cpus: auto}", giant="hugepages: 1G"
    )

    guest.start()
    assert [observe.pages(host, node) for node in (0, 1)] == [0, 80]
    assert observe.pages(host, 1, "free") == 0
    assert observe.iothread_cpus(guest) == ["1"]
    host.drop_policy("placed", "hugepages: 2M\niothreads: {count: 1, cpus: 0}")
    assert observe.iothread_cpus(guest) == ["0"]
    assert "share CPU 0 with pinned vCPUs" in observe.cli(host, "status").stdout
    host.drop_policy("placed", "hugepages: 2M\niothreads: {count: 1}")
    assert observe.iothread_cpus(guest) == ["0-1"]
    assert set(observe.states(guest).values()) == {"enforced"}
    guest.destroy()
    assert [observe.pages(host, node) for node in (0, 1)] == [0, 0]

    giant.start()
    assert [observe.pages(host, 1, kind, 1048576) for kind in ("nr", "free")] == [1, 0]
    giant.destroy()
    assert observe.pages(host, 1, size=1048576) == 1
