"""The how-to pages for a hosting company run on a fake libvirt host, and print what they show.

A YAML block is saved under the name in its first line, and a `console` block is run.
"""

import pytest

from tests.unit.history.conftest import kvm, recorded, watched  # noqa: F401
from tests.unit.manual import pages
from tests.unit.manual.test_tutorial import CONFIG, run, steps_in, throttles  # noqa: F401


@pytest.mark.parametrize("name", ["tiers", "backups", "qcow2", "complaint"])
def test_a_page(recorded, throttles, name):  # noqa: F811
    site = recorded.site
    recorded.spend(6, db1=(50, 4), web1=(5, 4))
    recorded.spend(2, db1=(20, 90), web1=(400, 30))
    for block in pages.everything()[f"docs/{name}.md"].blocks:
        if block.language == "yaml":
            site.file(block.text.partition("\n")[0].removeprefix(f"# {CONFIG}"), block.text)
            assert site.report("check")["warnings"] == []
        for command, shown in steps_in(block):
            printed = run(site, command).replace(f"{site.etc}/", CONFIG)
            lines = [line.split() for line in printed.splitlines()]
            assert all(line.split() in lines for line in shown), f"$ {command}\n{printed}"
