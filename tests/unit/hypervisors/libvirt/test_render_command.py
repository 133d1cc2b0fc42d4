import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.hypervisors.libvirt.xml_bench import Bench, at, disk, domain, iotune, nic
from vm_iopolicy.cli import app

CHECKOUT = Path(__file__).parents[4]
PLAIN = domain(disk(), "<title>café</title>")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path, monkeypatch)
    bench.policy("{hugepages: 2M, iothreads: {count: 1}, disks: {vda: {cache: none}}}")
    monkeypatch.chdir(tmp_path)
    return bench


@pytest.fixture
def run(bench, capsysbinary):
    def run(content):
        if content is not None:
            Path("in.xml").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = app.main(["--config-dir", "etc", "--state-dir", "state", "render", "in.xml"])
        out, err = capsysbinary.readouterr()
        return status, out.decode(), err.decode()

    return run


def declared(encoding):
    return f"<?xml version='1.0' encoding='{encoding}'?>\n{PLAIN}"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        declared("ISO-8859-1").encode("latin-1"),
        declared("windows-1252").encode("cp1252"),
        PLAIN + "\r\n\r\n",
        PLAIN.replace("><", ">\r\n\t<").replace("'", '"'),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        declared("UTF-8").encode("utf-16"),
        declared("UTF-16"),
        declared("utf8"),
    ],
    ids=range(10),
)
def test_any_encoding_comes_out_as_utf8(run, content):
    status, out, err = run(content)
    assert (status, err) == (0, "")
    assert at(out, "//title/text() | //@cache") == ["café", "none"]


def test_a_domain_without_a_policy_comes_out_byte_for_byte(run):
    xml = '<domain  type="kvm"><name>other</name></domain>'
    assert run(xml) == (0, xml, "warning: no policy matches other\n")


def test_what_cannot_hold_here_is_a_warning(bench, run):
    bench.policy("{iothreads: {cpus: 9}, disks: {vda: {aio: native}}}")
    status, out, err = run(PLAIN)
    assert (status, at(out, "//@cpuset | //@io")) == (0, ["9"])
    assert "disks.vda.aio is unenforceable" in err
    assert "names CPU 9" in err
    assert not (bench.root / "state").exists()


LAUGHS = "".join(f"<!ENTITY e{n + 1} '{f'&e{n};' * 10}'>" for n in range(9))
BAD = {
    "empty": ("", " is empty"),
    "unclosed": ("<domain>\n<name>it</domain>", "2:11: not XML: mismatched tag"),
    "two roots": (PLAIN + "\n" + PLAIN, "2:1: not XML: junk after document element"),
    "bomb": (
        f"\n<!DOCTYPE d [<!ENTITY e0 'a'>{LAUGHS}]><d>&e9;</d>",
        "2: a domain's XML has no DOCTYPE",
    ),
    "entity": (
        "<!DOCTYPE d [<!ENTITY e SYSTEM 'in.xml'>]><d>&e;</d>",
        "1: a domain's XML has no DOCTYPE",
    ),
    "deep": ("<domain>\n" + "<a>" * 100_000, "2: elements are nested more than 200 deep"),
    "wide": ("<domain>\n" + "<a/><!---->" * 60_000, "2: more than 100000 elements"),
    "huge": (" " * (11 << 20), " larger than 10 MiB"),
    "root": ("\n<network/>", "2: expected a libvirt <domain>, found <network>"),
    "nameless": ("<domain/>", "1: the domain has no <name>"),
    "xen": (PLAIN.replace("kvm", "xen"), "1: the domain is for xen"),
    "undeclared": (b"<domain>\n<name>caf\xe9</name></domain>", "2:10: not UTF-8 text"),
    "unknown encoding": (declared("klingon"), "1: not XML: unknown encoding"),
    "multibyte": (declared("Shift_JIS"), "1: not XML: multi-byte encodings are not supported"),
    "no target": (domain("\n<disk/>"), "2: the disk has no <target"),
    "same target": (domain(disk() + "\n" + disk()), "2: a second disk has the target vda"),
    "unit": (
        domain(memory="\n<memory unit='Gigs'>2</memory>"),
        "2: <memory unit>: expected a unit",
    ),
    "list": (domain(head="<cputune>\n<vcpupin cpuset='3-1'/></cputune>"), "2: <vcpupin cpuset>: "),
    "thread": (
        domain("\n" + disk(driver="iothread='x'")),
        "2: <driver iothread>: expected a whole",
    ),
    "limit": (domain(disk(inside="\n" + iotune(total_iops_sec="1,000"))), "2: <total_iops_sec>: "),
    "rate": (
        domain(nic(inside="<bandwidth>\n<inbound average='1M'/></bandwidth>")),
        "2: <inbound average>",
    ),
    **{
        f"count {count[:5]}": (domain(head=f"\n<iothreads>{count}</iothreads>"), "2: <iothreads>: ")
        for count in ("", "-1", "1.5", "1_0", "٣", "9" * 5000)
    },
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_its_place_and_its_cause(run, case):
    content, message = BAD[case]
    status, out, err = run(content)
    assert (status, out) == (1, "")
    assert err.startswith(f"in.xml:{message}")
    assert len(err) < 200


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (PLAIN.replace("'kvm'", "\u2018kvm\u2019"), "U+2018 is out of place"),
        (PLAIN.replace("<disk ", "<disk\xa0").encode("utf-16"), "U+00A0 is out of place"),
        (PLAIN.replace("café", "café & bar"), "write & as &amp;"),
        ("\n" + declared("UTF-8"), "before <?xml"),
        (f"```xml\n{PLAIN}\n```", "before <domain>"),
        (f"# virsh dumpxml it\n{PLAIN}", "before <domain>"),
    ],
    ids=range(6),
)
def test_pasted_xml_gets_a_hint(run, content, hint):
    status, _, err = run(content)
    assert status == 1 and hint in err.partition("\nhint: ")[2], err


def test_blanks_are_part_of_a_name_as_they_are_to_libvirt(run):
    assert run("<domain><name> it</name></domain>")[2] == "warning: no policy matches ' it'\n"


def test_a_missing_file_is_named(run):
    assert run(None) == (1, "", "in.xml: No such file or directory\n")


def test_the_shipped_example_renders_from_standard_input(tmp_path):
    examples = CHECKOUT / "policy/examples"
    folders = ["--config-dir", examples, "--state-dir", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "vm_iopolicy", *folders, "render", "-"],
        input=(examples / "db1.xml").read_text(),
        env=os.environ | {"PYTHONPATH": str(CHECKOUT / "lib")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert at(done.stdout, "//total_iops_sec/text()") == ["5000"]
    assert "\n      <iotune>\n        <write_bytes_sec>" in done.stdout
