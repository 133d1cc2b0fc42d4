"""What ships beside the code must describe that code."""

import argparse
import os
import re
import subprocess
from pathlib import Path

import pytest

from vm_iopolicy import __version__
from vm_iopolicy.cli.app import INTERNAL_VERBS, VERBS, build_parser

TOP = Path(__file__).resolve().parents[2]


def commands(parser, *words):
    """The flags of each command, by its words. A usage line may leave some out."""
    found, flags = {}, set()
    for action in parser._actions:
        flags |= {flag for flag in action.option_strings if flag.startswith("--")}
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                found |= commands(child, *words, word)
    return found or {" ".join(words): flags}


FLAGS = commands(build_parser(list(VERBS)))


def complete(folder, *words):
    script = """
        timeout() { printf '%s\\n' "$DOMAINS"; }
        _known_hosts_real() { COMPREPLY=(host2); }
        . "$0"; COMP_WORDS=(vm-iopolicy "$@"); COMP_CWORD=$#
        _vm_iopolicy; printf '%s\\n' "${COMPREPLY[@]}"
    """
    done = subprocess.run(
        ["bash", "-c", script, TOP / "completion/vm-iopolicy.bash", *words],
        cwd=folder,
        env={"PATH": os.defpath, "DOMAINS": "web 1\n$(touch ran)"},
        capture_output=True,
        text=True,
        check=True,
    )
    return set(done.stdout.splitlines()) - {""}


def test_the_changelog_has_the_version_of_the_code():
    assert (TOP / "debian/changelog").read_text().startswith(f"vm-iopolicy ({__version__}) ")


@pytest.mark.parametrize("command", FLAGS)
def test_the_manual_has_every_command_and_flag(command):
    manual = (TOP / "docs/man/vm-iopolicy.8.scd").read_text()
    entries = "".join(re.findall(rf"^\*{command}\b.*\n(?:\t.*\n|\n)*", manual, re.MULTILINE))
    synopses = " ".join(re.findall(r"^(?:\*|\t\*--).*", entries, re.MULTILINE))
    assert synopses
    assert set(re.findall(r"--[a-z-]+", synopses)) == FLAGS[command] - {"--json", "--help"}


@pytest.mark.parametrize("command", FLAGS)
def test_completion_offers_every_flag(tmp_path, command):
    assert complete(tmp_path, *command.split(), "--") == FLAGS[command]


def test_completion_offers_every_command_for_people(tmp_path):
    assert complete(tmp_path, "--state-dir", "check", "") == VERBS.keys() - INTERNAL_VERBS
    actions = {each.split()[1] for each in FLAGS if each.startswith("volume ")}
    assert complete(tmp_path, "volume", "") == actions


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("volume create --vg vg0 we", {r"web\ 1"}),
        ("volume create db1 we", set()),
        ("migrate --bandwidth 1Gbit/s we", {r"web\ 1"}),
        ("migrate --vg we", set()),
        ("migrate db1 h", {"host2"}),
        ("migrate --all h", {"host2"}),
        ("migrate --resume we", {r"web\ 1"}),
        ("migrate --resume db1 h", set()),
        ("override --for 2h we", {r"web\ 1"}),
        ("override db1 we", set()),
        ("hook q", {"qemu"}),
        ("hook qemu we", {r"web\ 1"}),
    ],
)
def test_completion_knows_which_operand_is_next(tmp_path, line, offered):
    assert complete(tmp_path, "--config-dir", ".", *line.split()) == offered


def test_completion_treats_domain_names_as_data(tmp_path):
    (tmp_path / "domains.d").mkdir()
    (tmp_path / "domains.d/db1.yaml").touch()
    offered = complete(tmp_path, "--config-dir", ".", "status", "")
    assert offered == {"db1", r"web\ 1", r"\$\(touch\ ran\)"}
    assert not (tmp_path / "ran").exists()
