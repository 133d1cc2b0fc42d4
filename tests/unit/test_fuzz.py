"""Seeded noise for the parsers that we wrote: only our own errors come out, and values round-trip.

xen/test_config.py and xen/test_diskspec.py compare the xl parsers with Xen's own.
"""

import argparse
import random
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from lxml import etree

from tests.unit.hypervisors.xl import xl_random
from vm_iopolicy.cli import app, quantities
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.xen.xl import disk_spec, editing
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.policy import spelling, store
from vm_iopolicy.policy.compile import sources
from vm_iopolicy.policy.compile.file_assignments import translate
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.policy.schema import model, value_forms, values
from vm_iopolicy.policy.schema.pydantic_compat import BadValue
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

EXAMPLES = Path(__file__).parents[2] / "policy/examples"
# Among them digits that int() takes, and letters that lower() turns into ASCII.
ODD = [*" \t\n\0.,-+_/^e'\"\u0663\u00b2\u212a\u0130\u017f\xa0\udcff", "9" * 5000]
NUMBERS = ["0", "1", "2", "4", "64", "100", "2048", "1.5", "0.25", "1.000", "10" * 9]
PREFIXES = ["", "", *"kKmMgGT", "Ki", "mi", "Gi", "u"]
UNITS = ["", "", "b", "B", "B", "bit", "BIT", "bytes", "s", "min", "h"]
PERS = ["", "", "", "/s", "/S", "ps", "PS", "/sec"]
WORDS = ["auto", "Off", "NO", "true", "none", "2-3", "0-7,^4", "::1", "/a", "a*"]
FORMS = {
    key.holds: route
    for root in model.MODELS.values()
    for route, key in model.routes(root)
    if issubclass(key.holds, value_forms.Form)
}


def damage(rng, text, scraps, most=3):
    for _ in range(rng.randint(1, most)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def quantity(rng):
    parts = (NUMBERS, ["", "", " "], PREFIXES, UNITS, PERS)[: rng.choice([1, 3, 4, 5, 5])]
    text = "".join(map(rng.choice, parts))
    return damage(rng, text, ODD) if rng.random() < 0.2 else text


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_a_value_is_refused_with_a_cause_or_reads_back_and_fits_the_schema(form):
    rng, accepted = random.Random(1), 0
    schema = jsonschema.Draft7Validator({"anyOf": form.schemas()})
    words = [*WORDS, *(word.title() for word in getattr(form, "words", ()))]
    others = [*words, True, False, -1, 1, 10**30, [], [1, "2"], [[]], [None], {}]
    for value in [*others, *(quantity(rng) for _ in range(1500))]:
        try:
            parsed = form.parse(value)
        except ValueError as error:
            # Any other ValueError has no hint, and was not meant for the administrator.
            assert isinstance(error, BadValue) and "\n" not in f"{error} {error.hint}", value
            continue
        accepted += 1
        assert schema.is_valid(value), value
        if form not in (value_forms.Match, values.Folders, values.ProfileNames):
            assert form.parse(spelling.setting(FORMS[form], parsed)) == parsed, value
    assert accepted


def test_a_quantity_means_the_same_on_the_command_line_as_in_a_file():
    rng, compared = random.Random(2), 0
    for _ in range(4000):
        text = quantity(rng)
        with suppress(argparse.ArgumentTypeError):
            if 0 < (size := quantities.size(text)) < 1 << 30 and not size % 4096:
                assert size == value_forms.ReadAhead.parse(text)
        with suppress(argparse.ArgumentTypeError):
            rate = quantities.bandwidth(text)
            if rate < 10**11 and not text.startswith("0"):
                assert (
                    rate == value_forms.Bandwidth.parse(text) == value_forms.Rate.parse(text) // 8
                ), text
                compared += 1
    assert compared > 100


def test_cpu_lists():
    rng = random.Random(3)
    for _ in range(1500):
        members = sorted(rng.sample(range(40), rng.randrange(30)))
        text = cpulist.to_text(members)
        assert cpulist.parse(text) == members
        try:
            parsed = cpulist.parse(damage(rng, text, [*ODD, *"0123,,--^"]))
        except ValueError as error:
            assert len(str(error)) < 120 and "int" not in str(error)
        else:
            assert cpulist.parse(cpulist.to_text(parsed)) == parsed


def test_damaged_bytes_of_a_policy():
    rng, valid = random.Random(4), 0
    sample = (EXAMPLES / "domains.d/db1.yaml").read_text()
    scraps = [bytes([byte]) for byte in b"\0\r\n\t #:\x85\xa0\xc2\xd8\xdc\xff"] + [b"\xef\xbb\xbf"]
    for _ in range(1000):
        data = damage(rng, sample.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), scraps)
        try:
            translate("/etc/domains.d/a.yaml", sources.decode("a.yaml", data))
            valid += 1
        except Invalid as error:
            assert all(problem.line for problem in error.problems), data
    assert valid > 50


def test_an_edit_of_a_damaged_xl_config_is_refused_or_comes_back_out():
    rng, edited = random.Random(5), 0
    for _ in range(2500):
        text = xl_random.config(rng, [xl_random.spec(rng) for _ in range(rng.randint(1, 2))])
        text = damage(rng, text, [*ODD, *xl_random.CONFIG_SCRAPS], most=1)
        try:
            config = Config(text, "a")
            revised = editing.apply_edits(
                config, {d.vdev: xl_random.edit(rng) for d in config.disks}
            )
        except Refused:
            continue
        edited += revised != text
        assert editing.without_edits(Config(revised, "a")).text == text
        with suppress(Refused):
            editing.without_edits(
                Config(damage(rng, revised, [*ODD, *"{}[]:", "null", "true"]), "a")
            )
    assert edited > 100


def test_damaged_disk_specs():
    rng, changed = random.Random(6), 0
    for _ in range(2000):
        text = damage(rng, xl_random.spec(rng), [*ODD[:-1], *"=:,,"], most=2)
        with suppress(Refused):
            disk = disk_spec.parse(text)
            disk_spec.contradiction(text)
            after = disk_spec.parse(disk_spec.change(text, {"direct": not disk.direct}))
            assert after == disk._replace(text=after.text, direct=not disk.direct)
            changed += 1
    assert changed > 200


XML_SCRAPS = [*"<>&'\"/= \n\r\t-é\xa0\0", "&#13;", "&#10;", "&lt;", "]]>", "<![CDATA[<]]>"]
XML_SCRAPS += ["<!-- c -->", "<?p i?>", "<a/>", "<iotune/>", "<iothreads>9</iothreads>", "9" * 30]


def canonical(data):
    return etree.tostring(etree.fromstring(data).getroottree(), method="c14n")


def without_blanks(root):
    return "".join(tree.serialise(root).replace("&#13;", "").split())


def test_xml_is_read_and_written_as_by_libxml2_and_an_edit_comes_back_out():
    rng, valid = random.Random(7), 0
    sample = (EXAMPLES / "db1.xml").read_text()
    for _ in range(2000):
        data = damage(rng, sample, XML_SCRAPS).encode()
        try:
            document = tree.parse(data, "a")
        except Refused:
            with pytest.raises(etree.XMLSyntaxError):
                etree.fromstring(data)
            continue
        valid += 1
        assert canonical(tree.serialise(document).encode()) == canonical(data), data
        root = tree.children(document)[0]
        before = without_blanks(root)
        parent = rng.choice([each for each in root.iter() if tree.children(each)])
        editor = tree.Editor(root)
        added = editor.add(parent, "new", rng.choice([None, *parent]))
        added.text = "".join(rng.choices(XML_SCRAPS, k=3)).replace("\0", "")
        added.set("a", added.text)
        read = etree.fromstring(tree.serialise(root)).find(".//new")
        assert (read.text or "") == read.get("a") == added.text
        editor.remove(added)
        assert without_blanks(root) == before
    assert valid > 200


def test_render_gives_xml_or_a_message(tmp_path, capsysbinary):
    rng, statuses = random.Random(8), []
    folders = ["--config-dir", str(EXAMPLES), "--state-dir", str(tmp_path)]
    file = tmp_path / "db1.xml"

    def render(data):
        file.write_bytes(data)
        return app.main([*folders, "render", str(file)]), *capsysbinary.readouterr()

    store.load(Paths(*folders[1::2]))
    # Rendered once, it has our own elements and metadata to damage.
    sample = render((EXAMPLES / "db1.xml").read_bytes())[1].decode()
    for _ in range(400):
        status, out, err = render(damage(rng, sample, XML_SCRAPS, most=1).encode())
        statuses.append(status)
        assert err if status else ElementTree.fromstring(out).tag == "domain"
    assert statuses.count(0) > 50 and statuses.count(1) > 50
