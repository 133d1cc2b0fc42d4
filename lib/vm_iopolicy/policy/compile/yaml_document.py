"""Parses YAML or JSON into plain data, and records the line and column of each key and value.

Only PyYAML's parser is used. Its rules for scalars would make `off` false, `010` eight and `1:30`
ninety, and its composer has no limit on depth or on aliases.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import yaml

from vm_iopolicy.policy.compile.sources import position_after
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.compiled_types import Position
from vm_iopolicy.policy.runtime.problems import Invalid, Problem

MAX_DEPTH = 32
MAX_VALUES = 10_000

# The keys and list indexes that lead from the top of a document to a value.
Route = tuple[str | int, ...]

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_JSON_ESCAPE = re.compile(r"\\(?:u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})|.)", re.IGNORECASE)
_WORDS = {
    form: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for form in (word, word.title(), word.upper())
}
_QUOTE_HINT = 'a glob that starts with * needs quotes, as in "*"'


class _Node(NamedTuple):
    # A scalar, a list of nodes, or a dict from each key to its position and its node.
    value: Any
    position: Position
    blank: bool = False


class Document:
    """A parsed file. An empty file gives an empty mapping. The constructor raises Invalid."""

    def __init__(self, path: str, text: str, from_command_line: bool = False) -> None:
        self.path = path
        self.from_command_line = from_command_line
        self.text = text
        self.keys: dict[Route, Position] = {}
        self.values: dict[Route, Position] = {}
        self.blanks: list[Route] = []  # The keys that have nothing after their colon.
        self._anchors: dict[str, _Node] = {}
        self._count = 0
        root = self._parse()
        self._count = 0
        self.data = {} if root.value is None else self._expand(root, ())

    def problem(self, position: Position, cause: str, hint: str | None = None) -> Problem:
        return Problem.at(self.path, self.text, position, cause, hint)

    def _parse(self) -> _Node:
        if control := _CONTROL.search(self.text):
            cause = f"the control character U+{ord(control[0]):04X} is not allowed"
            position = position_after(self.text[: control.start()])
            raise Invalid(self.problem(position, cause, "save the file as plain UTF-8 text"))
        text = _json_as_yaml(self.text) if self.path.endswith(config_files.JSON) else self.text
        self._parser = _LOADER(text)
        roots = []
        try:
            while not isinstance(event := self._parser.get_event(), yaml.StreamEndEvent):
                if isinstance(event, yaml.NodeEvent):
                    roots.append(self._compose(event, 0))
        except yaml.MarkedYAMLError as error:
            raise Invalid(self._syntax_problem(error)) from None
        except UnicodeDecodeError:
            # libyaml passes on the %-escapes of a tag unchecked.
            raise Invalid(self.problem((1, 1), "YAML tags are not allowed")) from None
        roots = [root for root in roots if not root.blank]
        if len(roots) > 1:
            cause, hint = "a second document starts here", "give each policy a file of its own"
            raise Invalid(self.problem(roots[1].position, cause, hint))
        return roots[0] if roots else _Node(None, (1, 1))

    def _syntax_problem(self, error: yaml.MarkedYAMLError) -> Problem:
        position = _position(error.problem_mark)
        rest = "".join(self.text.split("\n")[position[0] - 1 : position[0]])
        hint = "check the indentation, and that each bracket and quote is closed"
        if "alias" in (error.context or ""):
            hint = _QUOTE_HINT
        elif self.from_command_line:
            hint = "check that each bracket and quote is closed"
        elif "\t" in rest:
            hint = "indent with spaces, not tabs"
        elif "\xa0" in self.text:
            line = position_after(self.text.partition("\xa0")[0])[0]
            hint = f"line {line} has a no-break space: type a plain one in its place"
        elif "```" in rest:
            hint = "remove the Markdown fence"
        elif re.search(r"^ *//", self.text, re.MULTILINE):
            hint = "// does not start a comment here"
        cause = f"syntax error: {error.problem}"
        if error.context and error.context_mark:
            cause += f", {error.context} from line {error.context_mark.line + 1}"
        return self.problem(position, cause, hint)

    def _check_size(self, position: Position, depth: int, values: int = 1) -> None:
        self._count += values
        if depth > MAX_DEPTH:
            cause = f"nested more than {MAX_DEPTH} levels deep"
            raise Invalid(self.problem(position, cause, "no setting is nested so deeply"))
        if self._count > MAX_VALUES:
            cause = f"more than {MAX_VALUES} values, counting what aliases repeat"
            raise Invalid(self.problem(position, cause, "use globs and profiles for what repeats"))

    def _compose(self, event: Any, depth: int) -> _Node:
        position = _position(event.start_mark)
        self._check_size(position, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                cause = f"the alias *{event.anchor!s:.60} has no complete anchor before it"
                raise Invalid(self.problem(position, cause, _QUOTE_HINT))
            return _Node(self._anchors[event.anchor].value, position)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise Invalid(self.problem(position, "YAML tags are not allowed", "remove the tag"))
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, position)
        elif isinstance(event, yaml.MappingStartEvent):
            node = _Node(self._mapping(depth + 1), position)
        else:
            node = _Node([], position)
            while not isinstance(item := self._parser.get_event(), yaml.SequenceEndEvent):
                node.value.append(self._compose(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, depth: int) -> dict[str, tuple[Position, _Node]]:
        members: dict[str, tuple[Position, _Node]] = {}
        while not isinstance(key := self._parser.get_event(), yaml.MappingEndEvent):
            position = _position(key.start_mark)
            if not isinstance(key, yaml.ScalarEvent):
                hint = "quote a glob that starts with * or [, and fill in any {{ template }}"
                raise Invalid(self.problem(position, "a key must be plain text", hint))
            if key.value in members:
                cause = (
                    f"duplicate key {key.value[:60]!r}, first on line {members[key.value][0][0]}"
                )
                raise Invalid(self.problem(position, cause, "keep one of them"))
            members[key.value] = position, self._compose(self._parser.get_event(), depth)
        if "<<" in members:
            position, merged = members.pop("<<")
            for base in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(base.value, dict):
                    raise Invalid(self.problem(position, "<< merges only mappings"))
                self._check_size(position, depth, len(base.value))
                for name, member in base.value.items():
                    members.setdefault(name, member)
        return members

    def _expand(self, node: _Node, route: Route) -> Any:
        self._check_size(node.position, len(route))
        self.values[route] = node.position
        if node.blank:
            self.blanks.append(route)
        if isinstance(node.value, list):
            return [self._expand(item, (*route, n)) for n, item in enumerate(node.value)]
        if not isinstance(node.value, dict):
            return node.value
        data = {}
        for key, (position, member) in node.value.items():
            self.keys[*route, key] = position
            data[key] = self._expand(member, (*route, key))
        return data


def _position(mark: Any) -> Position:
    return (mark.line + 1, mark.column + 1) if mark else (1, 1)


def _scalar(event: yaml.ScalarEvent, position: Position) -> _Node:
    text = event.value
    if event.style or event.tag:
        return _Node(text, position)
    if text in _WORDS:
        return _Node(_WORDS[text], position, blank=not text)
    return _Node(int(text) if _INTEGER.fullmatch(text) else text, position)


def _json_as_yaml(text: str) -> str:
    """Replace what JSON allows and YAML 1.1 does not: tabs anywhere, and surrogate pairs."""

    def join(escape: re.Match[str]) -> str:
        if not escape[1]:
            return escape[0]
        return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be")

    return _JSON_ESCAPE.sub(join, text.replace("\t", " "))
