import pytest

from vm_iopolicy.host.cgroup import io_max, io_weight

GROUP = r"/machine.slice/machine-big\x2dcorp.slice"


@pytest.mark.parametrize(
    ("cgroup", "title"),
    [
        (r"/machine.slice/machine-qemu\x2d6\x2ddb1.scope", "machine qemu-6-db1"),
        (GROUP + r"/machine-qemu\x2d6\x2ddb1.scope", "machine qemu-6-db1"),
        (GROUP, "group big-corp"),
        (GROUP + "/xen-7", "xen-7"),
        (GROUP + "/xen-7/xvda", "xen-7/xvda"),
    ],
)
def test_messages_name_a_cgroup_without_systemds_escapes(cgroup, title):
    assert io_weight.of(cgroup).describe() == f"the weight of {title}"
    assert io_max.IoMax(cgroup, "sda", "8:0", "1").describe() == f"the limit of {title} on sda"
