"""Each form gives the clean file's result, or a message that names the cause."""

import json

import pytest

from vm_iopolicy.policy.compile.file_assignments import translate

CLEAN = {
    "host": "# café\napply: auto\nio_cpus: 0\n",
    "groups.d/acme": "io:\n  weight: 200\n",
    "profiles.d/own": "disks:\n  vda:\n    cache: none\n",
    "domains.d/db1": "# café\nprofile: own\ngroup: acme\nio:\n  weight: 400\n",
}
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16, big end first": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no last newline": str.rstrip,
    "blanks at the ends of lines": lambda text: text.replace("\n", "  \n\n"),
    "a tab after the colon": lambda text: text.replace(": ", ":\t"),
}
AS_YAML = {
    "---": lambda text: f"---\n{text}",
    "--- and ...": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "indented": lambda text: "".join(f"    {line}\n" for line in text.splitlines()),
}
RULE = json.dumps({"properties": {"io": {"properties": {"weight": {"maximum": 500}}}}}, indent=2)


def assert_clean_result(site):
    assert site.run("check")[::2] == (0, "")
    policy = site.resolve("db1")
    wanted = {"group": "acme", "io": {"weight": 400}, "disks": {"vda": {"cache": "none"}}}
    assert (policy.document(), policy.group_weight) == (wanted, 200)
    assert site.load().host == {"apply": "auto", "io_cpus": [0]}


@pytest.mark.parametrize("way", SAVED | AS_YAML)
def test_however_a_file_is_saved(site, way):
    for name, text in CLEAN.items():
        site.write(f"{name}.yaml", (SAVED | AS_YAML)[way](text))
    assert_clean_result(site)


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", ["json", "JSON"])
def test_however_json_is_saved(site, way, suffix):
    site.write(f"rules.d/weight.{suffix}", SAVED[way](RULE))
    site.write(f"domains.d/db1.{suffix}", SAVED[way]('{\n\t"io": {"weight": 600}\n}\n'))
    status, _, err = site.run("check")
    assert status == 1 and "600 is greater than the maximum of 500" in err


@pytest.mark.parametrize("suffix", ["yml", "YML", "YAML"])
def test_suffixes(site, suffix):
    for name, text in CLEAN.items():
        site.write("host.yaml" if name == "host" else f"{name}.{suffix}", text)
    assert_clean_result(site)
    candidate = str(site.config / f"domains.d/db1.{suffix}")
    assert site.run("check", candidate, "--as", f"domains.d/db2.{suffix}")[0] == 0


@pytest.mark.parametrize("name", ["host.yml", "domains.d/db1.yaml.txt", "domains.d/db1"])
def test_a_file_that_is_not_read_is_named(site, name):
    site.write(name, "")
    assert site.run("check")[2].startswith(f"warning: {name}: is ignored\nhint: ")


@pytest.mark.parametrize("text", ["", "\n", "---\n", "# later\n", "\ufeff", "{}", b"\xff\xfe"])
def test_an_empty_file_sets_nothing(site, text):
    for name in CLEAN:
        site.write(f"{name}.yaml", text)
    assert site.run("check") == (0, "4 files are valid\n", "")
    assert (site.resolve("db1").document(), site.load().host) == ({}, {})


def nested(key, written):
    steps = key.removeprefix("host.").split(".")
    lines = [f"{'  ' * depth}{step}:" for depth, step in enumerate(steps)]
    name = "host.yaml" if key.startswith("host.") else "domains.d/db1.yaml"
    return name, "\n".join(lines) + f" {written}\n"


SPELLINGS = [
    ("strict", False, "off | no | Off | NO | false | FALSE | 'false'"),
    ("strict", True, 'on | Yes | True | "TRUE"'),
    ("on_failure", "start", "START | Start"),
    ("io.class", "best-effort", "Best-Effort"),
    ("io.weight", 2000, "'2000' | \"2000\" | 2000.0 | 2k"),
    ("io.minimum.iops", 5000, "5k | 5K"),
    ("hugepages", 2 << 20, "2M | 2m | 2MB | 2MiB | 2 MiB | 2mib | 2Mi | 2048K | 2048kB | 2048 KiB"),
    ("hugepages", 1 << 30, "1G | 1g | 1GiB | 1024M | 1048576kB"),
    ("hugepages", 0, "off | OFF | no | No | false"),
    ("iothreads.count", 2, "'2'"),
    ("iothreads.cpus", [2, 3], "2,3 | 2, 3 | [2, 3] | ['2', '3'] | '2,3' | 2-3 | [2-3] | 1-3,^1"),
    ("iothreads.cpus", "auto", "AUTO | Auto"),
    ("disks.vda.cache", "none", "None | NONE | 'none'"),
    ("disks.vda.aio", "io_uring", "IO_URING"),
    ("disks.vda.backing", "phy", "PHY"),
    ("disks.vda.discard", "unmap", "Unmap | on | yes | true"),
    ("disks.vda.discard", "ignore", "off | no"),
    ("disks.vda.read_ahead", 2 << 20, "2M | 2m | 2MiB | 2048K | 2048 kb | 2048KiB"),
    ("disks.vda.read_ahead", 0, "0 | '0' | 0K | off | no"),
    ("disks.vda.limit.iops", 5000, "5k | 5K | 5 k | '5000' | 5.0k | 0.005M"),
    ("disks.vda.limit.bandwidth", 10**8, "100MB/s | 100 MB/s | 100mb/s | 100MB/S | 100MB | 100mb"),
    ("disks.vda.limit.bandwidth", 10**8, "100MBps | 100 MB/sec | 0.1GB/s | 800mbit | '100000000'"),
    ("disks.vda.limit.bandwidth", 100 << 20, "100MiB/s | 100mib/s | 102400KiB"),
    ("disks.vda.limit.bandwidth", 1363148, "1.3MiB/s"),
    ("network.net0.egress", 10**8, "100mbit | 100Mbit | 100MBIT/S | 100 Mbit/s | 100 Mbits/sec"),
    ("network.net0.egress", 10**8, "100Mbps | 100Mb/s | 0.1gbit | 12.5 MB/s | 100000kbps"),
    ("host.apply", "manual", "Manual"),
    ("host.io_cpus", [2, 3], "2,3 | [2, 3]"),
    ("host.disks./dev/a.controller", "off", "off | OFF | no | false"),
    ("host.disks./dev/a.controller", "bfq", "BFQ"),
    ("host.disks./dev/a.adaptive", False, "No"),
    ("host.disks./dev/a.latency", 20_000, "20ms | 20 MS | 0.02s | 20000usec"),
]


@pytest.mark.parametrize(
    ("key", "wanted", "written"),
    [(key, wanted, each) for key, wanted, forms in SPELLINGS for each in forms.split(" | ")],
)
def test_a_way_to_write_a_value(key, wanted, written):
    name, text = nested(key, written)
    value = translate(f"/etc/{name}", text)["assignments"][-1][3]
    while isinstance(value, dict):
        (value,) = value.values()
    assert (value, type(value)) == (wanted, type(wanted))


@pytest.mark.parametrize("written", ["120", "'120'", "120S", "2m", "2 MIN", "2 minutes"])
def test_a_duration(site, written):
    site.domains(db1=f"io: {{limit: {{iops: 1k}}, burst: {{iops: 2k, for: {written}}}}}")
    assert site.resolve("db1").document()["io"]["burst"] == {"iops": 2000, "for": 120}


@pytest.mark.parametrize(
    ("key", "written", "said"),
    [
        ("network.net0.egress", "100M", "100M could be bits or bytes a second"),
        ("network.net0.egress", "100m/s", "write 100Mbit/s for bits, or 100MB/s for bytes"),
        ("network.net0.egress", "100mbps", "bits or bytes"),
        ("network.net0.egress", "100MBPS", "bits or bytes"),
        ("network.net0.egress", "1gb/s", "write 1Gbit/s for bits"),
        ("network.net0.egress", "100", "outside the range 8kbit/s"),
        ("network.net0.egress", "off", "write null, for no limit"),
        ("disks.vda.limit.bandwidth", "100M", "write 100MB/s or 100MiB/s"),
        ("disks.vda.limit.bandwidth", "100Mb/s", "bits or bytes"),
        ("disks.vda.limit.bandwidth", "100mbps", "bits or bytes"),
        ("disks.vda.limit.bandwidth", "1,5GB/s", "a bandwidth such as 200MB/s"),
        ("disks.vda.limit.iops", "5,000", "no separator"),
        ("disks.vda.limit.iops", "5.000", "no separator"),
        ("disks.vda.limit.iops", "1.0005k", "a whole number"),
        ("disks.vda.limit.iops", "unlimited", "leave the key out"),
        ("disks.vda.limit", "off", "{} to enforce no limit, or null"),
        ("disks.vda.limit", "5k", "say what is limited"),
        ("disks.vda.limit", "{iops: 5,000}", "a comma ends a value"),
        ("disks.vda.limit", "{iops:5000}", "space after the colon"),
        ("disks.vda.burst", "no", "write null"),
        ("disks.vda.read_ahead", "256", "sectors or in kilobytes"),
        ("disks.vda.cache", "off", "expected none, directsync"),
        ("hugepages", "yes", "the size of one page"),
        ("hugepages", "2048", "with its unit"),
        ("io.weight", "20k", "from 1 to 10000, not '20k'"),
        ("iothreads", "{cpus: 2,3}", "[2, 3] for 2,3"),
        ("iothreads.cpus", "2 3", "with commas between them"),
        ("profile", "Database", "did you mean 'database'?"),
        ("io", "\n\tweight: 400", "indent with spaces, not tabs"),
        ("io", "\n  weight: 400\n\tclass: idle", "indent with spaces, not tabs"),
        ("io", "{Weight: 400}", "did you mean 'weight'?"),
        ("strict", "no\nio.weight: 400", "write io: {weight: ...}"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(site, key, written, said):
    site.write(*nested(key, written))
    status, _, err = site.run("check")
    assert status == 1 and said in err, err
