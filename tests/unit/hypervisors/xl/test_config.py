import random
import re

import pytest

from tests.unit.hypervisors.xl import xl_oracle, xl_random
from vm_iopolicy.hypervisors.xen.xl import syntax
from vm_iopolicy.hypervisors.xen.xl.config import Config, decode, encode
from vm_iopolicy.util.errors import Refused

CASES = 4000


def plain(value):
    return [plain(each) for each in value] if isinstance(value, list) else value.value


def test_configs_are_read_and_rejected_as_by_libxlutil():
    rng, valid = random.Random(3), 0
    for _ in range(CASES):
        text = xl_random.config(rng, [xl_random.spec(rng) for _ in range(rng.randint(0, 2))])
        if rng.random() < 0.7:
            text = xl_random.damage(rng, text, xl_random.CONFIG_SCRAPS)
        if re.search(r"\\[x0-7]", text):
            continue
        try:
            ours = {key: plain(value) for key, value in syntax.parse(text, "a").settings.items()}
            valid += 1
        except Refused:
            ours = None
        assert ours == xl_oracle.settings(text, {"disk", *xl_random.KEYS, *(ours or ())}), text
    assert CASES / 3 < valid < CASES * 2 / 3


def test_a_config_in_the_style_of_xen_tools():
    config = Config(
        "#\n# Made by a tool\n#\nvcpus       = '2'\nmemory = 512\n"
        "disk        = [\n      'phy:/dev/vg/web-disk,xvda2,w',\n"
        "      'file:/srv/web/swap.img,xvda1,w',\n  ]\n"
        "name = 'web'; uuid = \"0A1B2C3D-0000-4000-8000-00000000000F\"\n"
        "vif = [ 'ip=10.0.0.2 ,mac=00:16:3E:00:00:01, bridge=br0,untrusted', '' ]\n",
        "web.cfg",
    )
    assert (config.name, config.uuid) == ("web", "0a1b2c3d-0000-4000-8000-00000000000f")
    assert [(disk.vdev, disk.target) for disk in config.disks] == [
        ("xvda2", "/dev/vg/web-disk"),
        ("xvda1", "/srv/web/swap.img"),
    ]
    assert config.nics == [
        {"ip": "10.0.0.2 ", "mac": "00:16:3E:00:00:01", "bridge": "br0", "untrusted": ""},
        {},
    ]
    strings = [config.string(key) for key in ("vcpus", "memory", "disk", "kernel")]
    assert strings == ["2", "512", None, None]


@pytest.mark.parametrize(
    ("text", "is_hvm"),
    [
        ("", False),
        ("type = 'hvm'", True),
        ("type = 'h'", True),
        ("type = 'pvh'", False),
        ("builder = 'hvm'", True),
        ("builder = 'generic'; type = 'pv'", False),
    ],
)
def test_the_type(text, is_hvm):
    assert Config(text, "a").is_hvm is is_hvm


@pytest.mark.parametrize(
    ("text", "vdevs"),
    [
        ("disk = '/a,,xvda'", []),
        ("disk = ['/a,,xvda', ['/b,,xvdb'], '/c,,xvdc']", ["xvda"]),
        ("disk = ['invalid']\ndisk = ['/a,,xvda']\ndisk += ['/b,,xvdb']", ["xvda", "xvdb"]),
    ],
)
def test_only_the_disks_that_xl_would_attach_count(text, vdevs):
    assert [disk.vdev for disk in Config(text, "a").disks] == vdevs


def test_any_byte_survives():
    data = b"# \xff\xfe\x00\nname = 'caf\xe9'\n"
    config = Config(decode(data), "a")
    assert (encode(config.text), encode(config.name)) == (data, b"caf\xe9")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name = 'a'\r\n", "1:11: xl rejects a carriage return"),
        ("# web\rname = 'a'\r", "1:6: xl rejects a carriage return"),
        ("name\xa0= 'a'", "1:5: unexpected no-break space"),
        ("name = \u201ca\u201d", "1:8: unexpected left double quotation mark"),
        ("\ufeffname = 'a'\n", "1:1: xl rejects a byte order mark"),
        ("name = 'a'\n# end", "2:1: the last line is a comment with no newline"),
        ("name = 'a\n'\n", "1:8: the string does not end"),
        ("name = db1", "1:8: expected a value, not 'db1'"),
        ("Name = 'a'", "1:1: unexpected 'N'"),
        ("import os", "1:8: expected = after import"),
        ("vncpasswd = 'a' 'secret'", "1:17: expected the end of the line, not a string"),
        ("\ndisk = [\n'/a,,xvda',\n", "2:8: the list does not end"),
        ("disk = ['/a,,xvda'\n  '/b,,xvdb']", "2:3: expected a comma or ]"),
        ("disk = [\n  '/a,xvda,w']", "2:3: unknown format 'xvda'"),
        ("a = 1\na += [2]", "2:1: += cannot join a string and a list"),
        ("a = 'b\\101'", "1:7: xl cannot read a backslash before '1'"),
        ("a = 'b\0'", "1:7: a string cannot hold a NUL byte"),
        ("a = " + "[" * 5000, "1:105: lists nest more than 100 deep"),
        ("uuid = 'db1'", "1:1: 'db1' is not a UUID"),
        ("type = 'HVM'", "1:1: unknown type 'HVM'"),
        ("type = 'pvh'\nbuilder = 'hvm'", "2:1: builder contradicts type"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_refusal_gives_the_place_the_cause_and_a_hint(text, message):
    with pytest.raises(Refused) as caught:
        Config(text, "a.cfg")
    assert caught.value.message.startswith(f"a.cfg:{message}")
    assert caught.value.hint
