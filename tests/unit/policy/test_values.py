import fnmatch
import random
import re

import pytest

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.schema import value_forms, values
from vm_iopolicy.policy.schema.pydantic_compat import BadValue


@pytest.mark.parametrize(
    ("form", "given", "parsed"),
    [
        (value_forms.Bandwidth, "200MB/s", 200_000_000),
        (value_forms.Bandwidth, "1.5 GB/s", 1_500_000_000),
        (value_forms.Bandwidth, "64MiB/s", 64 * 2**20),
        (value_forms.Bandwidth, 4096, 4096),
        (value_forms.Rate, "100Mbit/s", 100_000_000),
        (value_forms.Rate, "2.5Gbps", 2_500_000_000),
        (value_forms.Rate, "10MB/s", 80_000_000),
        (value_forms.Duration, "5min", 300),
        (value_forms.Duration, 30, 30),
        (value_forms.ReadAhead, 0, 0),
        (value_forms.ReadAhead, "128K", 131072),
        (value_forms.Cpus, 3, [3]),
        (value_forms.Cpus, "0-3,^2", [0, 1, 3]),
        (value_forms.Cpus, [5, "1-2"], [1, 2, 5]),
        (values.IoThreadCpus, "auto", "auto"),
        (values.Weight, "400", 400),
        (values.Weight, "400.0", 400),
        (values.Hugepages, "2M", 2**21),
        (values.Hugepages, "off", 0),
        (values.Hugepages, False, 0),
        (values.Controller, False, "off"),
        (values.Flag, "yes", True),
        (values.Flag, False, False),
    ],
)
def test_human_forms(form, given, parsed):
    assert form.parse(given) == parsed


@pytest.mark.parametrize(
    ("form", "given", "cause"),
    [
        (value_forms.Bandwidth, "200M", "powers of 1000 or of 1024"),
        (value_forms.Bandwidth, "200Mb/s", "bits or bytes"),
        (value_forms.Bandwidth, "1,5GB/s", "expected a bandwidth"),
        (value_forms.Bandwidth, 200, "outside the range 1kB/s to"),
        (value_forms.Bandwidth, "1001TB/s", "outside the range"),
        (value_forms.Rate, 100, "outside the range 8kbit/s to"),
        (value_forms.Duration, "1:30", "expected a duration"),
        (value_forms.Duration, "1.5s", "not a multiple of 1s"),
        (value_forms.ReadAhead, 256, "sectors"),
        (value_forms.ReadAhead, "1K", "not a multiple of 4K"),
        (value_forms.Cpus, "3-2", "runs backwards"),
        (value_forms.Cpus, "1,^1", "leaves no CPU"),
        (value_forms.Cpus, "auto", "expected CPUs"),
        (values.Weight, True, "not true"),
        (values.Weight, "010", "leading zero"),
        (values.Weight, 10001, "from 1 to 10000"),
        (values.Iops, 0, "no limit"),
        (values.Cache, "writebak", "did you mean 'writeback'"),
        (values.GroupName, "a" * 49, "up to 48"),
        (value_forms.Match, [], "empty"),
        (value_forms.Match, True, "quotes"),
    ],
)
def test_ambiguous_and_impossible_values_are_rejected(form, given, cause):
    with pytest.raises(BadValue) as refusal:
        form.parse(given)
    assert re.search(cause, f"{refusal.value.cause}\n{refusal.value.hint}")


def test_a_formatted_value_is_short():
    assert spelling.rate(2_500_000_000) == "2.5Gbit/s"
    assert spelling.bandwidth(200_000_000) == "200MB/s"
    assert spelling.bandwidth(64 * 2**20) == "64MiB/s"
    assert [spelling.size(n) for n in (0, 512, 2**17, 2**30)] == ["0", "512B", "128K", "1G"]


def test_a_formatted_value_reads_back_exactly():
    rng = random.Random(1)
    for _ in range(500):
        number = rng.randrange(8, 900) * rng.choice([1000, 1001, 1024, 10**5, 2**20, 2**30])
        assert value_forms.Rate.parse(spelling.rate(number)) == number
        assert value_forms.Bandwidth.parse(spelling.bandwidth(number)) == number


def test_globs_agree_with_fnmatch():
    rng = random.Random(2)
    pieces = ["a", "b", "я", "*", "*", "?", "[ab]", "[!a]", "[a-c]", "[]a]", "[a-]", "]", "\\", "-"]
    for _ in range(1500):
        glob = "".join(rng.choices(pieces, k=rng.randrange(1, 5))) + rng.choice(["", "", "["])
        assert patterns.matches(glob, patterns.sample_name(glob)), glob
        for _ in range(5):
            name = "".join(rng.choices("aabbcя]-[\\", k=rng.randrange(5)))
            wanted = fnmatch.fnmatchcase(name, glob) or name == glob
            assert patterns.matches(glob, name) == wanted, (glob, name)


@pytest.mark.parametrize(
    ("written", "xen"),
    [
        ("[/etc/xen, /srv/my guests]", {"configs": ["/etc/xen", "/srv/my guests"]}),
        ("/srv/xen", {"configs": ["/srv/xen"]}),
        ("[]", {"configs": []}),
        ("null", {}),
    ],
)
def test_the_folders_of_xl_configs(site, written, xen):
    site.write("host.yaml", f"xen: {{configs: {written}}}")
    assert site.load().host == {"xen": xen}
