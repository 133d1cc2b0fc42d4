import argparse
import os
import re
import subprocess
import sys

import pytest

from vm_iopolicy.cli import app


def test_help_lists_only_the_commands_that_people_run():
    listed = set(re.findall(r"^    (\w+)", app.build_parser([]).format_help(), re.MULTILINE))
    assert {"status", "calibrate", "migrate"} <= listed
    assert not {"hook", "worker", "peer", "service"} & listed


def test_a_mistyped_command_is_answered_without_the_internal_ones(capsys):
    with pytest.raises(SystemExit) as stop:
        app.parse(["stauts"])
    errors = capsys.readouterr().err
    assert stop.value.code == 2
    assert "status" in errors
    assert not re.search("hook|worker|peer", errors)


def test_the_internal_commands_still_parse():
    for line in ("hook qemu db prepare begin -", "worker request.json", "peer", "service"):
        assert app.parse(line.split()).run.__module__.endswith(line.split()[0])


def test_every_argument_of_a_listed_command_has_a_help_text():
    def undescribed(parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for verb, child in action.choices.items():
                    if verb not in {*app.INTERNAL_VERBS, "volume", "migrate"}:
                        yield from undescribed(child)
            elif not action.help:
                yield f"{parser.prog} {action.dest}"

    assert not list(undescribed(app.build_parser(list(app.VERBS))))


def test_a_command_imports_no_other_command():
    code = "import sys; from vm_iopolicy.cli import app; app.parse(['pause']); print(*sys.modules)"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert re.findall(r"cli\.commands\.(\w+)", modules) == ["pause"]
