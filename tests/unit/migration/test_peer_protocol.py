"""Both ends of the peer protocol, with a shell script in place of ssh."""

import shlex
import sys
from pathlib import Path

import pytest

import vm_iopolicy
from vm_iopolicy.migration import transport
from vm_iopolicy.migration.transport import (
    PROTOCOLS,
    PeerConnection,
    PeerUnreachable,
    RemoteDestination,
)
from vm_iopolicy.util.errors import Error, Refused

LIB = Path(vm_iopolicy.__file__).parents[1]
PEER = Path(__file__).with_name("fake_peer.py")


@pytest.fixture
def dial(root, tmp_path, monkeypatch):
    boot = root / "proc/sys/kernel/random/boot_id"
    boot.parent.mkdir(parents=True)
    boot.write_text("first-boot\n")
    wires = []

    def connect(script="exec {peer}", protocols=PROTOCOLS):
        peer = ["env", f"PYTHONPATH={LIB}", sys.executable, PEER, root, *protocols]
        ssh = tmp_path / f"ssh{len(wires)}"
        ssh.write_text(f"#!/bin/sh\n{script.format(peer=shlex.join(map(str, peer)))}\n")
        ssh.chmod(0o755)
        monkeypatch.setattr(transport, "SSH", str(ssh))
        wires.append(PeerConnection("host2.invalid"))
        return wires[-1]

    yield connect
    for connection in wires:
        connection.close()


def claimed(connection):
    there = RemoteDestination(connection, "db", "1")
    there.claim()
    return there


def test_ssh_is_given_one_fixed_command(dial):
    with pytest.raises(PeerUnreachable, match=r": -- host2\.invalid /usr/sbin/vm-iopolicy peer$"):
        dial('echo "$*" >&2').hello()


def test_the_next_release_is_spoken_to_in_this_ones_protocol(dial):
    greeting = dial(protocols=[max(PROTOCOLS), max(PROTOCOLS) + 1]).hello()
    assert (greeting["protocol"], greeting["boot"]) == (max(PROTOCOLS), "first-boot")


def test_without_a_common_protocol_nothing_is_asked(dial, root):
    with pytest.raises(Refused, match="no protocol in common\nhint: upgrade the older one"):
        claimed(dial(protocols=[999]))
    assert not (root / "run").exists()


def test_arguments_of_a_later_release_are_ignored(dial):
    seen = claimed(dial()).look(volumes=[], thoroughly=True)
    assert (seen["state"], seen["known"]) == ("off", False)


def test_a_refusal_names_the_host_and_leaves_the_connection_usable(dial):
    there = claimed(dial())
    for operation, cause in [
        ("teleport", "cannot teleport"),
        ("note", "cannot note"),
        ("commit", "no record of this migration of db"),
        ("look", "TypeError"),
    ]:
        with pytest.raises(Error, match=rf"^host2\.invalid: .*{cause}"):
            getattr(there, operation)()
    assert there.look(volumes=[])["state"] == "off"


def test_only_the_latest_claim_is_obeyed(dial):
    first, second = claimed(dial()), RemoteDestination(dial(), "db", "1")
    with pytest.raises(Error, match="a newer connection"):
        second.look(volumes=[])
    second.claim()
    with pytest.raises(Error, match="a newer connection"):
        first.discard()
    assert second.look(volumes=[])["state"] == "off"


@pytest.mark.parametrize(
    "noise",
    [
        r"Welcome\n\n \377 you have mail\n",
        r"\033]0;host2\007",
    ],
    ids=["lines", "no newline"],
)
def test_what_a_login_script_prints_is_ignored(dial, noise):
    # With one request only, so that an answer that is missed is not waited for.
    assert dial(f"printf '{noise}'; head -n 1 | {{peer}}").hello()["boot"] == "first-boot"


@pytest.mark.parametrize(
    ("said", "status", "hint"),
    [
        ("sh: /usr/sbin/vm-iopolicy: not found", 127, "install vm-iopolicy there"),
        ("error: invalid choice: peer", 2, "in a release that can migrate"),
        ("Host key verification failed.", 255, "ssh host2.invalid true"),
        ("Permission denied (publickey).", 255, "ssh host2.invalid true"),
    ],
)
def test_a_peer_that_never_starts(dial, said, status, hint):
    with pytest.raises(PeerUnreachable) as caught:
        dial(f"echo banner >&2; echo '{said}' >&2; exit {status}").hello()
    assert caught.value.message == f"cannot reach host2.invalid: {said}"
    assert hint in caught.value.hint


def test_half_an_answer_is_a_lost_connection(dial):
    with pytest.raises(PeerUnreachable, match="the connection has ended"):
        dial("head -n 1 | {peer} | head -c 20").hello()


def test_a_closed_connection_is_a_lost_connection(dial):
    connection = dial()
    there = claimed(connection)
    connection.close()
    with pytest.raises(PeerUnreachable):
        there.look(volumes=[])


def test_a_request_that_is_cut_short_ends_the_peer_with_a_sentence(dial):
    with pytest.raises(
        PeerUnreachable, match=r": peer was sent a line that is not a request from migrate$"
    ):
        dial("head -c 10 | {peer}").hello()
