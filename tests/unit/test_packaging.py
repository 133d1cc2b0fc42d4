"""What ships beside the code must describe that code."""

import argparse
import importlib
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest

from vm_iopolicy import __version__, cli
from vm_iopolicy.cli.app import VERBS

TOP = Path(__file__).resolve().parents[2]
COMMANDS = [module.name for module in pkgutil.iter_modules(cli.__path__) if module.name in VERBS]


def flags(verb):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"vm_iopolicy.cli.{verb}").configure(parser)
    return set(re.findall(r"--[a-z-]+", parser.format_usage()))


def complete(folder, *words):
    script = """
        timeout() { printf '%s\\n' "$DOMAINS"; }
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
    return set(done.stdout.splitlines())


def test_the_changelog_has_the_version_of_the_code():
    assert (TOP / "debian/changelog").read_text().startswith(f"vm-iopolicy ({__version__}) ")


@pytest.mark.parametrize("verb", COMMANDS)
def test_the_manual_has_every_command_and_flag(verb):
    manual = (TOP / "docs/man/vm-iopolicy.8.scd").read_text()
    synopses = " ".join(re.findall(rf"^\*{verb}\b.*", manual, re.MULTILINE))
    assert synopses
    assert flags(verb) - {"--json"} <= set(re.findall(r"--[a-z-]+", synopses))


@pytest.mark.parametrize("verb", COMMANDS)
def test_completion_offers_every_flag(tmp_path, verb):
    assert complete(tmp_path, verb, "--") >= flags(verb)


def test_completion_offers_every_command_for_people(tmp_path):
    assert complete(tmp_path, "--state-dir", "check", "") == VERBS.keys() - {"service"}


def test_completion_treats_domain_names_as_data(tmp_path):
    (tmp_path / "domains.d").mkdir()
    (tmp_path / "domains.d/db1.yaml").touch()
    offered = complete(tmp_path, "--config-dir", ".", "status", "")
    assert offered == {"db1", r"web\ 1", r"\$\(touch\ ran\)"}
    assert not (tmp_path / "ran").exists()
