"""`render` takes an xl config if xl does, and otherwise names the cause."""

import pytest

from tests.unit.hypervisors.xl import xl_oracle
from vm_iopolicy.cli import app
from vm_iopolicy.hypervisors.xen.xl.config import decode

CLEAN = "# café\nname = 'db1'\ndisk = [\n  'phy:/dev/vg/a,xvda,w',\n]\n"


@pytest.fixture
def render(tmp_path, capsysbinary):
    (tmp_path / "domains.d").mkdir()
    (tmp_path / "domains.d/db1.yaml").write_text("disks: {xvda: {discard: ignore}}")

    def render(content):
        """The disks that xl would attach before and after, if it takes the file, and the errors."""
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "db1.cfg").write_bytes(data)
        folders = ["--config-dir", str(tmp_path), "--state-dir", str(tmp_path / "state")]
        status = app.main([*folders, "render", str(tmp_path / "db1.cfg")])
        out, err = capsysbinary.readouterr()
        return disks(data), None if status else disks(out), err.decode()

    return render


def disks(data):
    settings = xl_oracle.settings(decode(data), ["disk"])
    if settings is None:
        return None
    found = [xl_oracle.disk(spec) for spec in settings["disk"] if len(spec) > 1]
    return None if None in found else found


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("latin-1"),
        CLEAN.replace("'", '"'),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" = ", "="),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("',\n", "', # the root\n"),
        CLEAN.replace("café\n", "café\r\n"),
        CLEAN.replace("'db1'\n", "'db1'; "),
        CLEAN.replace("phy:/dev/vg/a,xvda,w", "/dev/vg/a, raw, xvda, rw"),
        CLEAN.replace("phy:/dev/vg/a,xvda,w", "vdev=xvda, target=/dev/vg/a"),
        CLEAN.rstrip(),
    ],
    ids=range(12),
)
def test_what_xl_takes_gets_the_policy(render, content):
    (before,), (after,), err = render(content)
    assert (before["pdev_path"], before["vdev"], err) == ("/dev/vg/a", "xvda", "")
    assert after == before | {"discard_enable": "False"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-8-sig"), "1:1: xl rejects a byte order mark"),
        (CLEAN.encode("utf-16"), "1:1: xl rejects UTF-16"),
        (CLEAN.replace("\n", "\r\n"), "2:13: xl rejects a carriage return"),
        (CLEAN.replace("name", "Name"), "write keys in lower case"),
        (CLEAN.replace("'db1'", "\u2018db1\u2019"), "left single quotation mark"),
        (CLEAN.replace("name ", "name\xa0"), "no-break space"),
        (CLEAN.replace(",w'", ",W'"), "unknown access 'W'"),
        (CLEAN + "memory = 2G\n", "6:11: unexpected 'G'"),
        (CLEAN + "# the end", "no newline after it"),
    ],
    ids=range(9),
)
def test_what_xl_rejects_is_refused_with_its_cause(render, content, cause):
    before, after, err = render(content)
    assert (before, after) == (None, None)
    assert cause in err


def test_a_disk_outside_a_list_is_pointed_out(render):
    before, after, err = render("name = 'db1'\ndisk = 'phy:/dev/vg/a,xvda,w'\n")
    assert before == after == []
    assert "db1.cfg:2:1: xl ignores disk, which is not a [list]" in err
