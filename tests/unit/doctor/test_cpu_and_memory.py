import pytest

PAGES = "<memoryBacking><hugepages><page size='1' unit='G'/></hugepages></memoryBacking>"
BOUND = "<numatune><memory mode='strict' nodeset='{}'/></numatune>"


def test_memory(kvm):
    kvm.memory(8)
    kvm.guest("a", memory=5120).create()
    second = kvm.guest("b", memory=4096)
    finding = kvm.doctor("a").finding("memory-overcommit")
    assert finding["severity"] == "note"
    assert "they would have 9 GiB, and there is 8 GiB" in finding["cases"][0]["detail"]
    second.setAutostart(1)
    assert kvm.doctor().finding("memory-overcommit")["severity"] == "warning"


def test_unused_hugepages_are_lost_to_other_guests(kvm):
    kvm.memory(8, pooled=4)
    kvm.guest("a", memory=5120).create()
    assert "beside 4 GiB of unused hugepages" in kvm.doctor().cases["memory-overcommit"][0]


def test_cpus(kvm):
    for name in "abcd":
        kvm.guest(name, vcpus=4).create()
    assert kvm.doctor().cases == {}
    kvm.guest("e", vcpus=6).create()
    assert kvm.doctor().cases == {
        "cpu-overcommit": [
            "the guests that run or start at boot have 22 vCPUs on 4 CPUs",
            "e: 6 vCPUs on 4 CPUs",
        ]
    }


@pytest.mark.parametrize(
    ("state", "is_costly"),
    [
        ("Mitigation: PTI", True),
        ("Mitigation: IBRS; IBPB: conditional; STIBP: conditional; RSB filling", True),
        ("Mitigation: PTE Inversion; VMX: conditional cache flushes, SMT vulnerable", True),
        ("Mitigation: Clear CPU buffers; SMT vulnerable", True),
        ("Mitigation: Safe RET", True),
        ("Mitigation: Enhanced / Automatic IBRS; IBPB: conditional; RSB filling", False),
        ("Mitigation: Retpolines; IBPB: conditional; IBRS_FW; STIBP: disabled", False),
        ("Vulnerable: Clear CPU buffers attempted, no microcode", False),
        ("Mitigation: PTE Inversion; VMX: vulnerable", False),
    ],
)
def test_mitigations(kvm, state, is_costly):
    kvm.host.write("sys/devices/system/cpu/vulnerabilities/meltdown", state)
    status, output, _ = kvm.run("doctor")
    assert (status, "Leave them on" in output) == (0, is_costly)
    assert "=off" not in output


def test_pages_are_counted_from_policies_and_definitions(kvm):
    kvm.guest("by-policy", memory=4096)
    kvm.policy("by-policy", "hugepages: 1G")
    kvm.guest("by-hand", memory=2048, more=PAGES)
    kvm.guest("no-longer", memory=8192, more=PAGES)
    kvm.policy("no-longer", "hugepages: 2M")
    cases = kvm.doctor().cases
    assert len(cases.pop("not-enforced")) == 2  # Neither policy has been applied.
    assert cases == {"hugepages-1g": ["by-hand: 2 GiB", "by-policy: 4 GiB"]}
    # The host needs the same, whichever guest was asked about.
    line = "kernel command line for 1 GiB pages: hugepagesz=1G hugepages=6\n"
    assert line in kvm.run("doctor", "by-hand")[1]


@pytest.mark.parametrize(
    ("line", "is_enough"),
    [
        ("hugepagesz=1G hugepages=4", True),
        ("hugepagesz=1G hugepages=3", False),
        ("hugepages=512", False),
        ("hugepagesz=1G hugepages=2 hugepagesz=2M hugepages=512", False),
        ("hugepages=4 default_hugepagesz=1G", True),
        ("hugepagesz=1024M hugepages=0:4", True),
    ],
)
def test_pages_that_are_reserved_already(kvm, line, is_enough):
    kvm.guest("db", memory=4096, more=PAGES)
    kvm.host.write("proc/cmdline", f"ro {line} quiet")
    seen = kvm.doctor()
    assert seen.results["hugepages-1g"] == ("passed" if is_enough else "found")
    assert seen.report["kernel_arguments"] == "hugepagesz=1G hugepages=4"


def test_pages_go_to_the_nodes_that_guests_are_bound_to(kvm):
    kvm.memory(16, 16)
    kvm.guest("bound", memory=8192, more=PAGES + BOUND.format(1))
    kvm.guest("free", memory=2048, more=PAGES)
    kvm.host.write("proc/cmdline", "hugepagesz=1G hugepages=10")
    seen = kvm.doctor()
    assert seen.report["kernel_arguments"] == "hugepagesz=1G hugepages=0:2,1:8"
    assert seen.results["hugepages-1g"] == "found"


@pytest.mark.parametrize(
    ("memory", "more", "why"),
    [(16, BOUND.format(0), "Node 0 cannot spare"), (24, "", "The host cannot spare 24 GiB")],
)
def test_no_command_line_starves_the_host(kvm, memory, more, why):
    kvm.memory(16, 16)
    kvm.guest("other", memory=7168).create()
    kvm.guest("db", memory=memory << 10, more=PAGES + more)
    seen = kvm.doctor()
    assert seen.report["kernel_arguments"] is None
    assert seen.finding("hugepages-1g")["remedy"].startswith(why)
