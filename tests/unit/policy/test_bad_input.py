import json
import os
import random

import pytest

from vm_iopolicy.policy.compile import file_assignments, sources
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.policy.runtime.problems import Invalid

DB1 = "domains.d/db1.yaml"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


def test_an_error_has_a_place_a_caret_and_a_hint(site):
    site.write(DB1, "disks:\n  vda:\n    chache: none\n")
    assert site.run("check") == (
        1,
        "",
        "domains.d/db1.yaml:3:5: unknown key 'chache'\n"
        "    chache: none\n"
        "    ^\n"
        "hint: did you mean 'cache'?\n",
    )


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("io:\n  weight: 010", "2:11", "leading zero"),
        ("io:\nweight: 5", "2:1", "it belongs at io.weight"),
        ("io: {class_: idle}", "1:6", "unknown key 'class_'"),
        ("__pydantic_self__: 1", "1:1", "unknown key"),
        ("io: {weight: 1}\nio: {weight: 2}", "2:1", "duplicate key 'io', first on line 1"),
        ("io: []", "1:5", "io must hold keys and values, not a list"),
        ("io: ''", "1:5", "must hold keys and values"),
        ("disks: [[vda, {}]]", "1:8", "must hold keys and values"),
        ("disks: {vda: []}", "1:14", "must hold keys and values"),
        ("disks: {vda: {limit: 500}}", "1:22", "disks.vda.limit must hold keys"),
        ("disks: {cache: none}", "1:9", "beneath a device's name"),
        ("disks: {/dev/vda: {}}", "1:9", "virsh domblklist"),
        ("disks:\n  *: {cache: none}", "2:4", "needs quotes"),
        ("match: *-eu", "1:8", "needs quotes"),
        ("io:\n\tweight: 5", "2:1", "not tabs"),
        ("io: {weight: {{ weight }}}", "1:15", "template"),
        ("version:\xa01\nio: {}", "2:3", "line 1 has a no-break space"),
        ("```yaml\nio: {}\n```", "1:1", "Markdown fence"),
        ("// note\n{\n  io: {}}", "3:5", "// does not start a comment"),
        ("io: {weight: 1.000}", "1:14", "no separator"),
        ("iothreads: {cpus: '" + "1 , " * 400 + "x'}", "1:19", "expected auto, emulator or CPUs"),
        (f"match: {[f'{n}*' for n in range(33)]}", "1:8", "more than 32 globs"),
        (f"disks: { {f'{n}*': {} for n in range(33)} }", "1:1", "32 globs"),
        ("- io", "1:1", "the file must hold keys"),
        ("strict: true\n---\nstrict: false", "3:1", "second document"),
        ("io: !!python/object:os.system x", "1:5", "tags are not allowed"),
        ("io: !%ed%a0%80 x", "1:", "tag"),
        ("io: &a {weight: *a}", "1:17", "no complete anchor"),
        ("io: {<<: 5}", "1:6", "merges only mappings"),
        ("version: 2", "1:10", "expected 1"),
        ("io: {weight: " + "9" * 5000 + "}", "1:14", "from 1 to 10000"),
        ("profile: databse", "1:10", "did you mean 'database'?"),
        ("group: acme", "1:1", "create groups.d/acme.yaml"),
        ("io: {class: idle, priority: 1}", "1:19", "no meaning"),
        ("disks: {vda: {aio: native, cache: writethrough}}", "1:15", "needs direct I/O"),
        ("profile: general\ndisks: {vda: {cache: unsafe}}", "2:15", "general.yaml:"),
        ("disks: {vda: {limit: {iops: 5, read_iops: 1}}}", "1:15", "both iops and read_iops"),
        ("disks: {vda: {limit: {iops: 5}, burst: {iops: 4}}}", "1:33", "under its limit of 5"),
        ("disks: {vda: {limit: {iops: 5}, burst: {read_iops: 9}}}", "1:33", "no limit on read_"),
        ("disks: {vda: {burst: {iops: 4}}}", "1:15", "no limit on iops"),
        ("disks: {vda: {burst: {for: 3s}}}", "1:15", "names no rate"),
        ("disks: {vda: {burst: {bandwidth: 9TB/s, for: 1h}}}", "1:15", "QEMU's maximum"),
        (b"# \xd0\xb1\n# caf\xe9", "2:6", "0xe9 is not valid UTF-8"),
        ("\r\nstrict: true".encode("utf-16")[:-1], "2:12", "not valid UTF-16"),
        ("strict: true\n\x1b[31m", "2:1", "U+001B"),
        ("io: " + "[" * 500, "1:37", "levels deep"),
        (TOWER, "2:10", "levels deep"),
        (BOMB, "2:10", "counting what aliases repeat"),
        ("#" * (sources.MAX_BYTES + 1), "", "larger than 256 KiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_domain_file(site, text, place, cause):
    site.write(DB1, text)
    status, _, err = site.run("check")
    assert status == 1
    assert err.startswith(f"{DB1}:{place}")
    assert cause in err
    assert len(err) < 600


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("groups.d/a.yaml", "io: {limit: {iops: 5, read_iops: 5}}", "cannot have both"),
        ("host.yaml", "xen: {configs: [etc/xen]}", "the absolute path of a folder"),
        ("host.yaml", "xen: {configs: [[/etc/xen]]}", "the absolute path of a folder"),
        ("host.yaml", "xen: [/etc/xen]", "xen must hold keys and values"),
        ("host.yaml", "migration: {address: host2}", "an IP address"),
        ("host.yaml", "migration: {address: 192.0.2.10/24}", "an IP address"),
        ("host.yaml", "migration: {address: 0.0.0.0}", "an IP address"),
        ("host.yaml", "disks: {/dev/a: {latency: 20}}", "a time such as 20ms"),
        ("host.yaml", "disks: {/dev/a: {model: {rbps: 1}}}", "model.wbps is missing"),
        ("host.yaml", "disks: {sda: {}}", "the path of a disk"),
        ("groups.d/a b.yaml", "", "cannot be a group's name"),
        ("profiles.d/a.yaml", "match: db1", "only a file in domains.d"),
        ("profiles.d/a.yaml", "profile: a", "includes itself: a -> a"),
        ("profiles.d/a.yaml", "io: {class: idle, priority: 1}", "no meaning"),
    ],
)
def test_other_files(site, name, text, cause):
    site.write(name, text)
    status, _, err = site.run("check")
    assert (status, err.startswith(name), cause in err) == (1, True, True), err


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "is not a regular file"),
        (os.mkdir, "is not a regular file"),
        (lambda path: os.symlink("gone", path), "is a link to gone, which does not exist"),
        (lambda path: os.symlink(path, path), "cannot be read"),
    ],
)
def test_what_is_not_a_file(site, make, cause):
    (site.config / "domains.d").mkdir()
    make(site.config / DB1)
    status, _, err = site.run("check")
    assert status == 1
    assert err.startswith(f"{DB1}: {cause}")
    assert site.load().concerns(DomainId("db1"))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", b"\xef\xbb\xbfmatch: \xf0\x9f\x90\x98\r\nio:\r\n  weight: 7\r\n"),
        ("yml", "---\nmatch: 🐘\nio: {<<: [&a {weight: 7}, {weight: 8}]}\n...\n---\n"),
        ("json", json.dumps({"match": "🐘", "io": {"weight": 7}}, indent="\t")),
        ("json", '{"match":"🐘","io":{"weight":"7"}}'),
    ],
)
def test_files_as_editors_and_tools_save_them(site, suffix, text):
    site.write(f"domains.d/x.{suffix}", text)
    assert site.weight("🐘") == 7


def test_a_damaged_file_is_valid_or_invalid_and_never_a_crash(checkout):
    rng = random.Random(3)
    sample = (checkout / "policy/examples" / DB1).read_text()
    noise = [*"{}[]:,-*&!|>'\"#%?\n\t ", "null", "<<: ", "&a ", "*a ", "\\u", "я", "[]", "- "]
    outcomes = set()
    for _ in range(1500):
        text = sample
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(noise) + text[at + rng.randrange(8) :]
        try:
            file_assignments.translate(f"/etc/{DB1}", text)
            outcomes.add("valid")
        except Invalid as error:
            assert all(problem.line for problem in error.problems), text
            outcomes.add("invalid")
    assert outcomes == {"valid", "invalid"}
