"""The `datastores` of host.yaml."""

import pytest

from vm_iopolicy.policy.compile import assembly, file_assignments
from vm_iopolicy.policy.runtime.problems import Invalid


def settings(text):
    return assembly.host_settings(file_assignments.translate("host.yaml", text))


def refusal(text):
    with pytest.raises(Invalid) as caught:
        settings(text)
    return caught.value.problems[0]


def test_an_entry_is_read_in_base_units_and_without_passwords():
    text = """
    disks: {/dev/sda: {controller: throttle}}
    datastores:
      san:
        match: [/mnt/vms/, "rbd:vms/db1:key=hunter2", "iscsi://me%hunter2@SAN:3260/iqn.x/1"]
        latency: 30ms
        capacity: {iops: 20k}
        controller: throttle
      md0: {controller: off}
      one: {match: "nfs://filer/vms"}
    """
    assert settings(text) == {
        "disks": {"/dev/sda": {"controller": "throttle"}},
        "datastores": {
            "san": {
                "match": ["/mnt/vms", "rbd:vms", "iscsi://san"],
                "latency": 30_000,
                "capacity": {"iops": 20_000},
                "controller": "throttle",
            },
            "md0": {"controller": "off"},
            "one": {"match": ["nfs://filer"]},
        },
    }


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("b: {match: []}", "the list is empty"),
        ("b: {match: mnt/vms}", "'mnt/vms' is not an absolute path"),
        ("b: {match: [7]}", "expected an absolute path or a URI"),
        ('b: {match: "rdb:vms"}', "unknown URI scheme 'rdb'"),
        ('b: {match: "filer:/vms"}', "unknown URI scheme 'filer'"),
        ('b: {match: "nfs:///vms"}', "names no server"),
        ("b: {match: /mnt/vms/}", "/mnt/vms is already matched by a"),
        ('b: {match: "nfs://filer/other"}', "nfs://filer is already matched by a"),
        ("b: {capacity: {iops: 0}}", "from 1 to"),
        ("b: {capacity: 5000}", "must hold keys and values"),
        ("b: {controller: bfq}", "auto, iocost, throttle or off"),
        ("b: {latency: 30}", "a time such as 20ms"),
        ("/mnt/other: {}", "expected a datastore's name"),
        ("controller: throttle", "not the setting 'controller'"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line_and_cause(entry, cause):
    problem = refusal(f'datastores:\n  a: {{match: [/mnt/vms, "nfs://filer/vms"]}}\n  {entry}\n')
    assert (problem.path, problem.line) == ("host.yaml", 3)
    assert cause in problem.cause


@pytest.mark.parametrize(
    "uri",
    ["iscis://me:hunter2@san/1", "rdb:vms/db1:key=hunter2", "htps://images/base?token=hunter2"],
)
def test_a_refusal_does_not_show_a_password(uri):
    assert "hunter2" not in repr(refusal(f'datastores: {{a: {{match: "{uri}"}}}}').pack())
