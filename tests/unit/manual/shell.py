"""Checks the manual's command lines. It runs only ours, if they need no root or hypervisor."""

import argparse
import contextlib
import functools
import io
import itertools
import re
import shlex
import subprocess
import tomllib

from tests.lab import __main__ as lab
from tests.unit.manual.pages import TOP
from vm_iopolicy.cli import app
from vm_iopolicy.storage import lvm

SEPARATORS = ("|", "&&", "||", ";", "&")
PLACEHOLDER = re.compile(r"[A-Z][A-Z_=-]*(?:\.\.\.|…)?|.*[][…].*")


class Unchecked(Exception):
    """Nothing here can check it."""


def commands(script):
    """The words of each simple command, without sudo and assignments."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_separator, words in itertools.groupby(lexer, SEPARATORS.__contains__):
            rest = list(itertools.dropwhile(re.compile(r"sudo$|[A-Z_]+=").match, words))
            if not is_separator:
                yield rest or ["an assignment"]


def check_script(script, site):
    program = re.match(r"\s*(?:#.*\s*)*(?:sudo )?(\S*)", script)[1].rpartition("/")[2]
    if program not in CHECKS:
        raise Unchecked(program)
    done = subprocess.run(["bash", "-n"], input=script, text=True, capture_output=True, check=False)
    assert not done.returncode, done.stderr
    found = list(commands(script))
    for words, following in zip(found, [*found[1:], []], strict=True):
        if words[0] == "echo" and following[:1] == ["tee"]:
            words.extend([">", *following[1:]])
            following[:] = ["true"]
        if (program := words[0].rpartition("/")[2]) not in CHECKS:
            raise Unchecked(program)
        CHECKS[program](words[1:], site)


def check_mention(span):
    """In a sentence, a command may lack its operands."""
    if not re.match(r"(sudo )?(vm-iopolicy|make|python3 -m tests\.lab) ", span):
        return
    program, *words = next(commands(span))
    if program == "make":
        _make(words, None)
    elif program == "vm-iopolicy":
        _known_words(_our_parser(), words)
    else:
        _known_words(lab._parser(), words[2:])


@functools.cache
def _our_parser():
    return app.build_parser(list(app.VERBS))


def _known_words(parser, words):
    words = iter(words)
    for word in (each.strip("[]") for each in words):
        verbs = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
        if word == "--" or (verbs and PLACEHOLDER.fullmatch(word)):
            return
        if word.startswith("--"):
            action = parser._option_string_actions.get(word.partition("=")[0])
            assert action, f"{parser.prog} has no {word}"
            if action.nargs is None and "=" not in word:
                next(words, None)
        elif verbs:
            assert word in verbs[0].choices, f"{parser.prog} has no command {word}"
            parser = verbs[0].choices[word]


def _parse(parse, words):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            return parse(words)
        except SystemExit as end:
            assert not end.code, errors.getvalue()
    return None


def _ours(words, site):
    words = list(itertools.takewhile(lambda word: word[:1] not in ("<", ">") or not word, words))
    if any(word.startswith("[") for word in words):
        _known_words(_our_parser(), words)
        return
    args = _parse(app.parse, words)
    is_harmless = args and args.verb in ("check", "explain", "render")
    if is_harmless and not args.config_dir.startswith("/"):
        with contextlib.chdir(TOP):
            assert app.main(["--state-dir", str(site.state), *words]) == 0


def _make(words, _):
    makefile = (TOP / "Makefile").read_text()
    for word in words:
        variable, is_set, _ = word.partition("=")
        wanted = rf"\$\({variable}\)" if is_set else rf"^{re.escape(word)}:"
        assert re.search(wanted, makefile, re.MULTILINE), f"the Makefile has no {word}"


def _python(words, _):
    if words[:2] == ["-m", "tests.lab"]:
        _parse(lab._parser().parse_args, words[2:])
    elif words[:2] == ["-m", "pytest"]:
        conftest = (TOP / "tests/lab/conftest.py").read_text()
        for word in words[2:]:
            assert not word.startswith("tests/") or (TOP / word.partition("::")[0]).exists(), word
            assert not word.startswith("--") or f'"{word}"' in conftest, word
    elif words[:2] != ["-m", "venv"]:
        raise Unchecked("python3")


def _pip(words, _):
    project = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
    assert words == ["install", "."] and "vm-iopolicy" in project["scripts"]


def _echo(words, site):
    if len(words) != 3 or words[1] != ">" or not words[2].startswith("/etc/vm-iopolicy/"):
        raise Unchecked("echo")
    site.check(words[2], words[0])


def _rm(words, _):
    if not all(word.startswith("/etc/vm-iopolicy/") for word in words):
        raise Unchecked("rm")


def _apt(words, _):
    """Accept only the packages that our package names."""
    control = (TOP / "debian/control").read_text()
    assert words[0] in ("install", "remove", "purge", "upgrade")
    for word in words[1:]:
        if word.endswith(".deb"):
            assert re.fullmatch(r"\./(build/)?vm-iopolicy_[^_/]+_all\.deb", word)
        elif word[0] != "-" and not re.search(rf" {re.escape(word)}[,\s]", control):
            raise Unchecked(f"apt {word}")


def _units(words):
    for word in words:
        if word.startswith("vm-iopolicy"):
            unit = word if "." in word else f"{word}.service"
            assert list(TOP.glob(f"debian/*{unit}")), f"the package has no {unit}"


def _journalctl(words, _):
    _units(words)
    code = "".join(path.read_text() for path in (TOP / "lib").rglob("*.py"))
    for field, _, value in (word.partition("=") for word in words if word.startswith("VM_")):
        assert f'"{field}"' in code, f"no entry has {field}"
        assert field != "VM_IOPOLICY_EVENT" or f'"{value}"' in code, f"no event is {value}"


def _systemctl(words, _):
    if not any(word.startswith("vm-iopolicy") for word in words):
        raise Unchecked("systemctl")
    _units(words)


def _virsh(words, _):
    """Accept only what the lab's tests use too."""
    tests = "".join(path.read_text() for path in (TOP / "tests/lab").rglob("*.py"))
    if not re.search(rf'virsh(\("|", "| ){re.escape(words[0])}\b', tests):
        raise Unchecked(f"virsh {words[0]}")


def _lvs(words, _):
    """Accept only the settings that our own commands use on an inner group."""
    assert words[::2] == ["--devices", "--config"]
    assert set(words[3].split()) <= set(lvm.INNER.split())


def _ansible(words, _):
    """test_ansible_role.py runs it."""
    for word in words:
        assert word in ("-i", "--check", "--diff") or (TOP / "examples/ansible" / word).is_file()


CHECKS = {
    "vm-iopolicy": _ours,
    "make": _make,
    "python3": _python,
    "pip": _pip,
    "echo": _echo,
    "rm": _rm,
    "true": lambda *_: None,
    "apt": _apt,
    "apt-get": _apt,
    "journalctl": _journalctl,
    "systemctl": _systemctl,
    "virsh": _virsh,
    "lvs": _lvs,
    "ansible-playbook": _ansible,
}
