"""Parses, edits and prints XML while keeping its comments, prefixes and layout.

Hooks must not import a third-party module, and ElementTree's own parser renames namespace prefixes.
So ElementTree's elements are built directly from expat, and a prefix stays part of the name.
"""

from __future__ import annotations

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from vm_iopolicy.util.errors import Refused

MAX_DEPTH = 200
MAX_ELEMENTS = 100_000
INDENT = "  "
# The tag of an element that stands for a comment or a processing instruction.
VERBATIM = "!"
UTF16_MARKS = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
IN_TEXT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"})
IN_ATTRIBUTE = IN_TEXT | str.maketrans({"'": "&apos;", "\n": "&#10;", "\t": "&#9;"})


def parse(source: str | bytes, origin: str, lines: dict[Element, int] | None = None) -> Element:
    """Return an element without a tag that holds the root element and the comments around it.

    If `lines` is given, it is filled with the line on which each element starts.
    """
    builder = TreeBuilder()
    parser = expat.ParserCreate(_encoding(source))
    parser.buffer_text = True
    starts = {} if lines is None else lines
    depth = 0

    def refuse(cause: str) -> None:
        raise Refused(f"{origin}:{parser.CurrentLineNumber}: {cause}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_DEPTH:
            refuse(f"elements are nested more than {MAX_DEPTH} deep")
        if len(starts) >= MAX_ELEMENTS:
            refuse(f"more than {MAX_ELEMENTS} elements")
        starts[builder.start(tag, attributes)] = parser.CurrentLineNumber

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def verbatim(text: str) -> None:
        start(VERBATIM, {"text": text})
        end(VERBATIM)

    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    parser.CommentHandler = lambda text: verbatim(f"<!--{text}-->")
    parser.ProcessingInstructionHandler = lambda name, text: verbatim(f"<?{name} {text}?>")
    parser.StartDoctypeDeclHandler = lambda *_: refuse("a domain's XML has no DOCTYPE")
    builder.start("", {})
    try:
        parser.Parse(source, True)
    except expat.ExpatError as error:
        place = f"{origin}:{error.lineno}:{error.offset + 1}"
        if isinstance(source, bytes) and _is_not_utf8_at(source, parser.ErrorByteIndex):
            hint = "save it as UTF-8, or name its encoding in the XML declaration"
            raise Refused(f"{place}: not UTF-8 text", hint) from None
        cause = expat.errors.messages[error.code]
        raise Refused(f"{place}: not XML: {cause}", _hint(source, error)) from None
    except (LookupError, ValueError) as error:
        raise Refused(f"{origin}:1: not XML: {error}") from None
    builder.end("")
    return builder.close()


def _encoding(source: str | bytes) -> str | None:
    """Return the encoding to use instead of the declared one, if any.

    An editor that saves a file in another encoding does not change the declaration.
    """
    if isinstance(source, str):
        return None
    if source[:2] in UTF16_MARKS:
        return "UTF-16"
    declaration = source[:100].partition(b"?>")[0].lower()
    return "UTF-8" if b"<?xml" in declaration and b"utf" in declaration else None


def _hint(source: str | bytes, error: expat.ExpatError) -> str | None:
    """Suggest a correction for the mistakes that are common in pasted XML."""
    if isinstance(source, bytes):
        # These codecs keep a byte order mark, which expat counts as a column.
        source = source.decode(UTF16_MARKS.get(source[:2], "utf-8"), "replace")
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    line = "".join(lines[error.lineno - 1 : error.lineno])
    before, rest = line[: error.offset], line[error.offset :]
    if rest.startswith("<?xml"):
        return "remove what stands before <?xml, even blank lines"
    if "<" not in "".join([*lines[: error.lineno - 1], before, rest[:1]]):
        return "remove what stands before <domain>"
    if not rest[:1].isascii():
        return f"U+{ord(rest[0]):04X} is out of place: retype the line with plain spaces and quotes"
    if "&" in before.rpartition(";")[2]:
        return "write & as &amp;"
    return None


def _is_not_utf8_at(source: bytes, position: int) -> bool:
    try:
        source.decode()
    except UnicodeDecodeError as error:
        return error.start == position
    return False


def serialise(element: Element) -> str:
    if element.tag == VERBATIM:
        return element.attrib["text"]
    if not element.tag:
        return "".join(serialise(child) + "\n" for child in element)
    attributes = "".join(f" {k}='{v.translate(IN_ATTRIBUTE)}'" for k, v in element.items())
    inside = (element.text or "").translate(IN_TEXT) + "".join(
        serialise(child) + (child.tail or "").translate(IN_TEXT) for child in element
    )
    opening = f"<{element.tag}{attributes}"
    return f"{opening}>{inside}</{element.tag}>" if inside else f"{opening}/>"


def children(parent: Element | None, tag: str | None = None) -> list[Element]:
    found = () if parent is None else parent
    return [child for child in found if (child.tag == tag if tag else child.tag != VERBATIM)]


def child(parent: Element | None, *tags: str) -> Element | None:
    """Follow a path of tags, taking the first match at each step."""
    for tag in tags:
        parent = next(iter(children(parent, tag)), None)
    return parent


def attribute(parent: Element | None, tag: str, name: str) -> str | None:
    element = child(parent, tag)
    return None if element is None else element.get(name)


def text(element: Element | None) -> str | None:
    return None if element is None else exact_text(element).strip()


def exact_text(element: Element) -> str:
    return (element.text or "") + "".join(inner.tail or "" for inner in element)


class Editor:
    """Adds and removes elements so that the result is indented like its surroundings."""

    def __init__(self, root: Element) -> None:
        self._parents = {child: parent for parent in root.iter() for child in parent}

    def add(self, parent: Element, tag: str, before: Element | None = None) -> Element:
        element = Element(tag)
        self._parents[element] = parent
        outer = self._indentation(parent)
        inner = _blank(parent.text) if len(parent) else outer and outer + INDENT
        position = len(parent) if before is None else list(parent).index(before)
        if before is not None:
            element.tail = inner
        elif len(parent):
            last = parent[-1]
            element.tail = _blank(last.tail)
            last.tail = last.tail if (last.tail or "").strip() else inner
        else:
            element.tail = outer
            parent.text = parent.text if (parent.text or "").strip() else inner
        parent.insert(position, element)
        return element

    def ensure(self, parent: Element, tag: str, before: Element | None = None) -> Element:
        """Return the parent's first child with this tag. Add one if there is none."""
        found = child(parent, tag)
        return self.add(parent, tag, before) if found is None else found

    def remove(self, element: Element) -> None:
        parent = self._parents.pop(element)
        position = list(parent).index(element)
        parent.remove(element)
        if position:
            previous = parent[position - 1]
            previous.tail = (previous.tail or "").rstrip() + (element.tail or "")
        else:
            parent.text = (parent.text or "").rstrip() + (element.tail or "")

    def prune(self, element: Element) -> None:
        """Remove the element if it is empty, and then each ancestor that becomes empty."""
        while element in self._parents and not (len(element) or element.attrib or text(element)):
            parent = self._parents[element]
            self.remove(element)
            element = parent

    def _indentation(self, element: Element) -> str:
        parent = self._parents.get(element)
        return "\n" if parent is None else _blank(parent.text)


def _blank(space: str | None) -> str:
    """Return the line break and the indentation at the end of `space`."""
    _, newline, indent = (space or "").rpartition("\n")
    return newline + indent if newline and not indent.strip() else ""


def in_metadata(domain: Element | None, namespace: str) -> Element | None:
    """Return the element of a domain's <metadata> that is in this namespace."""
    metadata = child(domain, "metadata")
    if domain is None or metadata is None:
        return None
    for each in children(metadata):
        prefix, colon, _ = each.tag.partition(":")
        declared = domain.attrib | metadata.attrib | each.attrib
        if declared.get(f"xmlns:{prefix}" if colon else "xmlns") == namespace:
            return each
    return None
