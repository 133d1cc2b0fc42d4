"""The manual's pages, taken apart: blocks, inline code, links and anchors."""

import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

TOP = Path(__file__).resolve().parents[3]
PATTERNS = ("README.md", "README.Debian", "docs/*.md", "docs/man/*.scd", "etc/*/README")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str
    lead: str  # The paragraph before it.


class Page:
    def __init__(self, name, text):
        self.name, self.text = name, text
        self.blocks, self.spans, self.links, self.anchors = [], [], [], set()
        if name.endswith(".scd"):
            self._read_scdoc()
        else:
            self._read_markdown()

    def _read_markdown(self):
        lead, seen = "", Counter()
        tokens = MarkdownIt().enable("table").parse(self.text)
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type in ("fence", "code_block"):
                self.blocks.append(
                    Block(self.name, token.map[0] + 1, token.info.strip(), token.content, lead)
                )
            elif token.type == "inline":
                lead, parts = token.content, token.children
                self.spans += [each.content for each in parts if each.type == "code_inline"]
                targets = (each.attrGet("href") or each.attrGet("src") for each in parts)
                self.links += filter(None, targets)
                if before.type == "heading_open":
                    title = "".join(each.content for each in parts).lower()
                    anchor = re.sub(r"[^\w -]", "", title).replace(" ", "-")
                    self.anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
                    seen[anchor] += 1

    def _read_scdoc(self):
        literal = re.compile(r"^\t*```\n(.*?)^\t*```$", re.MULTILINE | re.DOTALL)
        for found in literal.finditer(self.text):
            before = self.text[: found.start()]
            lead = before.strip().rpartition("\n\n")[2].replace("_", "")
            text = textwrap.dedent(found[1]).replace("\\\\", "\\")
            self.blocks.append(Block(self.name, before.count("\n") + 1, "", text, lead))
        bold = re.findall(r"\*(vm-iopolicy\s[^*]+)\*", literal.sub("", self.text))
        self.spans += [" ".join(each.split()) for each in bold]


def everything():
    paths = [path for pattern in PATTERNS for path in sorted(TOP.glob(pattern))]
    names = [str(path.relative_to(TOP)) for path in paths]
    return {name: Page(name, (TOP / name).read_text(encoding="utf-8")) for name in names}
