"""Every example in the manual is run or validated, and every link leads somewhere.

A YAML block is a domain's policy, unless its first line is a comment that names another file.
"""

import ast
import json
import os
import re
from urllib.parse import unquote

import pytest

from tests.unit.hypervisors.xl import xl_oracle
from tests.unit.manual import pages, shell
from tests.unit.manual.pages import TOP, Block, Page
from tests.unit.test_packaging import FLAGS
from vm_iopolicy.cli import app
from vm_iopolicy.hypervisors.xen.xl import undo_comment
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.util.errors import Refused

# Blocks that nothing here can check, by page and beginning, each with the test that runs it.
ELSEWHERE = {
    ("docs/top.md", "PHYSICAL "): (
        "tests/unit/monitor/test_top.py::test_the_manual_shows_the_columns_that_are_printed"
    ),
    ("docs/datastores.md", "DATASTORE "): (
        "tests/unit/monitor/test_datastores.py"
        "::test_shares_and_caps_fit_80_columns_as_the_manual_shows"
    ),
    ("docs/monitoring.md", "echo 1 | sudo tee /sys/module/blk_cgroup/"): (
        "tests/lab/libvirt/test_monitor.py::test_the_noisy_guest_is_found_and_seen_to_be_held"
    ),
    ("docs/qos.md", "Slice=machine-"): (
        "tests/lab/libvirt/test_qos.py::test_jobs_of_the_host_have_their_groups_weight_and_limit"
    ),
}
PAGES = pages.everything()
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
FILE_NAME = r"((?:[\w/.-]*/)?[\w.-]+\.(?:yaml|yml|json))"


class Site:
    def __init__(self, root, capsys):
        self.config, self.state, self._capsys = root / "etc", root / "state", capsys

    def run(self, *words):
        self._capsys.readouterr()
        status = app.main(["--config-dir", str(self.config), *words])
        out, err = self._capsys.readouterr()
        return status, out, err.replace(str(self.config), "/etc/vm-iopolicy")

    def write(self, name, text):
        path = self.config / name.removeprefix("/etc/vm-iopolicy/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return str(path)

    def check(self, name, text):
        for group in re.findall(r"^group: *([\w-]+)", text, re.MULTILINE):
            self.write(f"groups.d/{group}.yaml", "")
        status, out, err = self.run(
            "check", self.write("../candidate", text), "--as", name, "--json"
        )
        assert status == 0, out + err
        # The examples' CPUs need not be this machine's.
        assert not [each for each in json.loads(out)["warnings"] if "online" not in each["cause"]]


@pytest.fixture
def site(tmp_path, capsys):
    return Site(tmp_path, capsys)


def file_of(block):
    """Where in the configuration the block says that it belongs."""
    named = re.match(rf"# {FILE_NAME}", block.text) or re.search(rf"{FILE_NAME}:$", block.lead)
    if named and block.page.startswith("etc/"):
        return f"{block.page.split('/')[1]}/{named[1]}"
    if named:
        return named[1]
    if block.language == "json":
        return "rules.d/a.json"
    return "domains.d/a.yaml" if block.language == "yaml" else None


def check_block(block, site):
    if name := file_of(block):
        site.check(name, block.text)
    elif block.language == "python":
        check_lab_code(block.text)
    elif re.match(r"(disk|vif|name) *= *[\['\"]|# vm-iopolicy-undo", block.text):
        config = Config(block.text, block.page)
        assert xl_oracle.settings(block.text, []) is not None
        assert all(xl_oracle.disk(disk.text) for disk in config.disks)
        assert config.disks or undo_comment.read(config).fields
    elif block.text.startswith("$ "):
        typed = re.findall(r"^\$ (.*)", block.text, re.MULTILINE)
        shell.check_script("\n".join(typed), site)
    else:
        shell.check_script(block.text, site)


def check_lab_code(text):
    lab = "".join(path.read_text() for path in (TOP / "tests/lab").rglob("*.py"))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "pytest":
            assert re.search(rf"def {node.attr}\(|^    {node.attr}: ", lab, re.MULTILINE), node.attr


def entry_for(block):
    keys = (key for key in ELSEWHERE if block.page == key[0] and block.text.startswith(key[1]))
    return next(keys, None)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: f"{block.page}:{block.line}")
def test_a_block(block, site):
    try:
        check_block(block, site)
    except shell.Unchecked as what:
        assert entry_for(block), (
            f"nothing checks {what}: add a check, or name its test in ELSEWHERE"
        )


def test_what_is_left_to_other_tests_is_in_the_manual_and_those_tests_exist():
    assert set(ELSEWHERE) <= set(map(entry_for, BLOCKS))
    for path, _, name in (each.partition("::") for each in ELSEWHERE.values()):
        assert f"\ndef {name}(" in (TOP / path).read_text()


@pytest.mark.parametrize("name", PAGES)
def test_commands_and_files_in_sentences(name):
    for span in PAGES[name].spans:
        shell.check_mention(span)
        if re.fullmatch(r"(tests|lib|docs|examples|tools|debian)/[\w/.-]+", span):
            assert (TOP / span).exists(), span
    for page in re.findall(r"/usr/share/doc/vm-iopolicy/([\w-]+\.md)", PAGES[name].text):
        assert page in PAGES or f"docs/{page}" in PAGES, page


def broken_links(page):
    for link in page.links:
        path, _, anchor = unquote(link).partition("#")
        if re.match("[a-z]+:", path):
            continue
        target = os.path.normpath(os.path.join(os.path.dirname(page.name), path))
        target = target if path else page.name
        if not (TOP / target).exists() or (anchor and anchor not in PAGES[target].anchors):
            yield link


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    assert not list(broken_links(PAGES[name]))


def test_the_index_leads_to_every_page():
    linked = {*PAGES["docs/README.md"].links, *PAGES["docs/architecture.md"].links, "README.md"}
    assert not {path.name for path in TOP.glob("docs/*.md")} - linked


def test_the_readme_lists_the_pages_in_the_order_of_the_index():
    table = Page("README.md", PAGES["README.md"].text.partition("| Part | Pages |")[2])
    listed = [link.removeprefix("docs/") for link in table.links if link.startswith("docs/")]
    assert listed == PAGES["docs/README.md"].links


def test_the_package_ships_every_page_and_what_the_pages_link_to():
    """The package has them all in one directory, so names must differ and links must be flat."""
    patterns = (TOP / "debian/docs").read_text().split()
    shipped = [path.name for pattern in patterns for path in TOP.glob(pattern)]
    assert len(shipped) == len(set(shipped))
    for path in TOP.glob("docs/*.md"):
        targets = {link.partition("#")[0] for link in PAGES[f"docs/{path.name}"].links}
        documents = {each for each in targets if re.fullmatch(r"[^:]*\.(md|svg|Debian)", each)}
        assert {path.name, *documents} <= set(shipped), path.name


def test_the_json_reference_has_a_section_for_every_command_with_json():
    headings = re.findall(r"^## .*", PAGES["docs/json.md"].text, re.MULTILINE)
    commands = {words.split()[0] for words, flags in FLAGS.items() if "--json" in flags}
    assert set(re.findall(r"`(\w+)`", " ".join(headings))) == commands


def test_the_shipped_host_file_with_its_examples_turned_on(site):
    text = (TOP / "etc/host.yaml").read_text()
    site.check("host.yaml", re.sub(r"^#(?! [A-Z])", "", text, flags=re.MULTILINE))


def test_the_reference_shows_an_error_as_it_is_printed(site):
    site.write("domains.d/db1.yaml", "\n" * 4 + "disks:\n  vda:\n    chache: none\n")
    shown = f"$ vm-iopolicy check\n{site.run('check')[2]}"
    assert shown in [block.text for block in PAGES["docs/policy.md"].blocks]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("yaml", "io: {wieght: 1}"),
        ("yaml", "# groups.d/a.yaml\nstrict: true"),
        ("json", '{"type": 5}'),
        ("python", "host.no_such_method()"),
        ("", "disk = ['/dev/a,xvda,w']"),
        ("", "sudo vm-iopolicy status --jsno"),
        ("", "vm-iopolicy calibrate DISK [--fast]"),
        ("", "vm-iopolicy --config-dir policy/examples render missing.xml"),
        ("", "make test && make tests"),
        ("", "echo 'io: 5' | sudo tee /etc/vm-iopolicy/domains.d/a.yaml"),
        ("", "vm-iopolicy status | frobnicate"),
        ("ini", "[Service]"),
    ],
)
def test_a_faulty_example_is_caught(site, language, text):
    with pytest.raises((AssertionError, shell.Unchecked, Refused)):
        check_block(Block("docs/a.md", 1, language, text, ""), site)


def test_a_faulty_link_is_caught():
    page = Page("docs/a.md", "[a](policy.md#rules) [b](policy.md#rulez) ![c](gone.svg)")
    assert list(broken_links(page)) == ["policy.md#rulez", "gone.svg"]


def test_the_modules_that_the_architecture_names_exist():
    named = re.findall(r"`(?!tests/)([\w/]+\.py)`", (TOP / "docs/architecture.md").read_text())
    assert named
    assert [path for path in named if not (TOP / "lib/vm_iopolicy" / path).exists()] == []
