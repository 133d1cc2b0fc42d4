"""The host and the LUN that a migration is given."""

import pytest

from vm_iopolicy.migration import options
from vm_iopolicy.util.errors import Refused

TARGET = "iqn.2026-12.invalid.san:scratch"
LUN = f"iscsi://san.invalid/{TARGET}/1"
SECRET = "s3cret=#word"
CHAP = f"node.session.auth.username = mover\nnode.session.auth.password = {SECRET}\n"


@pytest.fixture
def secrets(tmp_path):
    def write(text):
        (tmp_path / "chap").write_text(text)
        return str(tmp_path / "chap")

    return write


@pytest.mark.parametrize("host", ["host2", "root@a-b.example", "192.0.2.10", "2001:db8::1"])
def test_a_host(host):
    assert options.host_of(host) == host


@pytest.mark.parametrize(
    "host", ["", "-v", "root@-v", "me@host2", "host2:22", "a b", "a;b", "$(a)", "a/b?c", "a\n"]
)
def test_what_ssh_a_shell_or_a_uri_would_read_as_more(host):
    with pytest.raises(Refused, match="is not a host's name or address"):
        options.host_of(host)


@pytest.mark.parametrize(
    ("where", "portal"),
    [
        ("san.invalid", "san.invalid:3260"),
        ("192.0.2.10:3261", "192.0.2.10:3261"),
        ("[2001:db8::1]", "[2001:db8::1]:3260"),
    ],
)
def test_a_lun(where, portal):
    link = options.lun_of(f"iscsi://{where}/{TARGET}/12", None)
    assert (link.portal, link.target, link.lun, link.secrets) == (portal, TARGET, 12, {})


@pytest.mark.parametrize(
    "text",
    [
        f"iscsi://mover:{SECRET}@san.invalid/{TARGET}/1",
        f"iscsi://mover%{SECRET}@san.invalid/{TARGET}/1",
        f"{LUN}?password={SECRET}",
        f"iscsi://san.invalid:0/{TARGET}/1",
        f"iscsi://san.invalid:65536/{TARGET}/1",
        f"iscsi://san.invalid/{TARGET}",
        "iscsi://san.invalid/../1",
        "/dev/sdb",
    ],
)
def test_what_is_not_a_lun_is_not_repeated(text):
    with pytest.raises(Refused, match="--via takes") as caught:
        options.lun_of(text, None)
    assert "s3cret" not in f"{caught.value} {caught.value!r}"


def test_secrets_are_read_as_iscsid_has_them_and_never_shown(secrets):
    others = "#node.session.auth.password_in = x\ndiscovery.sendtargets.auth.password = y\n"
    link = options.lun_of(LUN, secrets("\ufeff" + (CHAP + others).replace("\n", "\r\n")))
    assert link.secrets == {"username": "mover", "password": SECRET}
    assert "s3cret" not in f"{link} {link!r} {[link]}"


@pytest.mark.parametrize(
    "text",
    [SECRET, CHAP.partition("\n")[2], f"{CHAP}node.session.auth.password_in = {SECRET}\n"],
    ids=["bare", "no name", "half of mutual"],
)
def test_incomplete_secrets_are_not_repeated_either(secrets, text):
    with pytest.raises(Refused, match="must set") as caught:
        options.lun_of(LUN, secrets(text))
    assert "s3cret" not in f"{caught.value} {caught.value!r}"


def test_options_of_a_later_release_are_ignored():
    assert options.Options.of({"host": "host2", "later": 1}) == options.Options("host2")
