import pytest

from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Refused

UUID = "6f1c2a3e-0b4d-4e5f-8a9b-0c1d2e3f4a5b"
MAC = "52:54:00:ab:12:34"


def test_each_kind_of_match_outranks_the_one_before(site):
    ladder = ['"*"', "d*", "db*", "[db1, db2]", UUID.upper()]
    for step, match in enumerate(ladder, 1):
        site.write(f"domains.d/{9 - step}.yaml", f"match: {match}\nio: {{weight: {step}}}")
        assert site.weight("db1", UUID) == step
    assert [site.weight(name) for name in ("web", "dns", "db9", "db2")] == [1, 2, 3, 4]


def test_a_domain_that_no_file_matches_has_no_policy(site):
    site.domains(db1="")
    assert not site.load().concerns(DomainId("db2", UUID))
    assert site.resolve("db2", UUID) is None
    assert site.resolve("db1").settings == {}


@pytest.mark.parametrize("name", ["a b", 'it\'s "x"', "база", "d*", "db[1]", "$(id)", "010", "no"])
def test_a_file_name_is_only_data(site, name):
    site.write(f"domains.d/{name}.yaml", "io: {weight: 7}")
    assert site.weight(name) == 7
    assert not site.load().concerns(DomainId("db1"))


@pytest.mark.parametrize("name", ["101", "010", "1.10", "1:30", "off", "../a/b", "vm [old]", "1e3"])
def test_a_match_is_the_text_as_written(site, name):
    site.domains(x=f"match: {name}\nio: {{weight: 7}}")
    assert site.weight(name) == 7


def test_a_profile_lies_beneath_its_file_and_above_lower_files(site):
    site.write("profiles.d/mine.yaml", "profile: database\nio: {class: realtime}")
    site.domains(all='match: "*"\nio: {weight: 5, priority: 1}', db1="profile: mine\nhugepages: 1G")
    assert site.resolve("db1").settings == {
        "io": {"weight": 400, "io_class": "realtime", "priority": 1},
        "iothreads": {"count": 2},
        "hugepages": 2**30,
    }


def test_a_local_profile_replaces_the_shipped_one(site):
    site.write("profiles.d/database.yml", "io: {weight: 9}")
    site.domains(db1="profile: database")
    assert site.resolve("db1").settings == {"io": {"weight": 9}}


def test_devices_layer_within_a_file_and_then_by_file(site):
    site.domains(
        all='match: "*"\ndisks: {vdb: {cache: unsafe, aio: threads}}',
        db1='disks: {vdc: {cache: writeback}, "vd[cd]": {cache: directsync}, "*": {cache: none}}',
    )
    policy = site.resolve("db1")
    assert policy.disk("vdb", False) == {"cache": "none", "aio": "threads"}
    assert policy.disk("vdc", False) == {"cache": "writeback"}
    assert policy.disk("vdd", False) == {"cache": "directsync"}


def test_a_cdrom_gets_only_what_names_it(site):
    site.domains(db1='disks: {"*": {cache: none}, "sd?": {aio: threads}, sda: {discard: ignore}}')
    assert site.resolve("db1").disk("sda", True) == {"discard": "ignore"}
    assert site.resolve("db1").disk("sdb", True) == {}


@pytest.mark.parametrize(
    ("disks", "wanted"),
    [
        ("{vda: {cache: null}}", {"limit": {"iops": 10}, "burst": {"iops": 20, "for": 1}}),
        ("{vda: {limit: {bandwidth: 1MB/s}}}", {"cache": "none", "limit": {"bandwidth": 10**6}}),
        ("{vda: {limit: {}}}", {"cache": "none", "limit": {}}),
        ("{vda: {limit: null}}", {"cache": "none"}),
        ("{vda: {burst: null}}", {"cache": "none", "limit": {"iops": 10}}),
        (
            "{vda: {cache: null, burst: {iops: 30, for: 1m}}}",
            {"limit": {"iops": 10}, "burst": {"iops": 30, "for": 60}},
        ),
        ("{vda: null}", {}),
        ("null", {}),
    ],
)
def test_null_removes_and_a_limit_replaces(site, disks, wanted):
    site.domains(
        all='match: "*"\nio: {weight: 5}\n'
        'disks: {"*": {cache: none, limit: {iops: 10}, burst: {iops: 20}}}',
        db1=f"io: null\ndisks: {disks}",
    )
    assert site.resolve("db1").disk("vda", False) == wanted
    assert site.resolve("db1").settings == {}


def test_a_nic_by_address_beats_position_which_beats_bridge(site):
    site.domains(
        db1=f"network:\n  {MAC.upper()}: {{egress: 4Mbit/s}}\n  net0: {{egress: 3Mbit/s}}\n"
        '  br0.5: {egress: 2Mbit/s}\n  "*": {egress: 1Mbit/s}'
    )
    policy = site.resolve("db1")
    nics = [["other"], ["net1", "br0.5"], ["net0", "br0.5"], [MAC, "net0", "br0.5"]]
    assert [policy.nic(names)["egress"] // 10**6 for names in nics] == [1, 2, 3, 4]
    assert policy.origin("network.br0.5.egress").endswith("db1.yaml:4")


def test_origins_and_the_group(site):
    group = site.write("groups.d/acme.yaml", "\nio: {weight: 200}")
    path = site.write(
        "domains.d/db1.yaml",
        'group: acme\nio:\n  class: idle\ndisks:\n  "*":\n    limit: {iops: 5}',
    )
    policy = site.resolve("db1")
    assert (policy.settings["group"], policy.group_weight) == ("acme", 200)
    assert policy.origin("group.weight") == f"{group}:2"
    assert policy.origin("io.class") == f"{path}:3"
    assert policy.origin("disks.vda.limit") == policy.origin("disks.vda.limit.iops") == f"{path}:6"
    assert policy.origin("io.weight") is None


def test_what_matches_nothing_is_listed(site):
    listed = site.write("domains.d/x.yaml", f'match: [db1, db9, "web*", "d*", {UUID}]')
    site.domains(
        db1='disks: {"*": {cache: none}, vda: {aio: threads}, vdz: {aio: threads}}\n'
        "network: {net0: {egress: 1Mbit/s}, br9: {egress: 1Mbit/s}}"
    )
    assert site.load().unmatched([DomainId("db1", UUID)]) == [(listed, "db9"), (listed, "web*")]
    found = site.resolve("db1").unmatched_devices(["vda"], [[MAC, "net0", "br0"]])
    assert found == ["disks.vdz", "network.br9"]


def test_equally_specific_files_may_agree_and_add_to_each_other(site):
    site.domains(a="match: db1\nio: {weight: 5}", b="match: db1\nio: {weight: 5}\nstrict: true")
    assert site.resolve("db1").settings == {"io": {"weight": 5}, "strict": True}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("io: {weight: 5}", "io: {weight: 6}"),
        ("io: {weight: 5}", "io: null"),
        ("profile: batch", "profile: general"),
        ('disks: {"*": {cache: none}}', "disks: {vda: {cache: unsafe}}"),
    ],
)
def test_equally_specific_files_that_disagree_are_both_named(site, first, second):
    site.domains(a=f"match: db1\n{first}", b=f"match: db1\n{second}")
    with pytest.raises(Refused, match=r"b\.yaml and .*a\.yaml match equally well"):
        site.resolve("db1")
    assert site.run("check")[0] == 1


def test_a_contradiction_between_files_is_caught_when_resolving(site):
    site.domains(
        name='match: db1\ndisks: {"*": {aio: native}}',
        uuid=f"match: [{UUID}]\ndisks: {{vda: {{cache: writeback}}}}",
    )
    with pytest.raises(Refused, match=r"name\.yaml:2:.*aio native.*uuid\.yaml:2"):
        site.resolve("db1", UUID)


def test_a_contradiction_between_device_globs_is_caught_on_the_disk(site):
    site.domains(db1='disks: {"vd*": {aio: native}, "*b": {cache: unsafe}}')
    assert site.resolve("db1").disk("vda", False) == {"aio": "native"}
    with pytest.raises(Refused, match="aio native"):
        site.resolve("db1").disk("vdb", False)


def test_changing_a_result_does_not_change_the_next(site):
    site.domains(db1="disks: {vda: {limit: {iops: 5}}}")
    policies = site.load()
    policies.resolve(DomainId("db1")).disk("vda", False)["limit"].clear()
    assert policies.resolve(DomainId("db1")).disk("vda", False) == {"limit": {"iops": 5}}


def test_host_settings(site):
    figures = dict.fromkeys(["rbps", "rseqiops", "rrandiops", "wbps", "wseqiops", "wrandiops"], 9)
    site.write(
        "host.yaml",
        f"io_cpus: 0-1\ndisks:\n  /dev/a: {{controller: off}}\n  /dev/b: {{model: {figures}}}\n"
        "  /dev/c: null\napply: null",
    )
    assert site.load().host == {
        "io_cpus": [0, 1],
        "disks": {"/dev/a": {"controller": "off"}, "/dev/b": {"model": figures}},
    }
