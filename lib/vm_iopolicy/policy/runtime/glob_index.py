"""Finds the globs that match a name, without trying every glob.

The globs are stored in a trie: a tree with one edge for each character or wildcard, in which globs
that start alike share their first edges. A search follows all the edges that fit the name at the
same time, so it never visits the part of a glob that comes after a mismatch.
"""

from __future__ import annotations

from vm_iopolicy.policy.runtime import patterns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class _Node:
    __slots__ = ("after_star", "children", "globs", "wildcards")

    def __init__(self, after_star: bool = False) -> None:
        self.after_star = after_star
        self.children: dict[str, _Node] = {}
        # The keys of `children` that stand for any one of several characters: ? and [sets].
        self.wildcards: list[str] = []
        self.globs: list[str] = []  # The globs that end at this node.

    def add_child(self, token: str) -> _Node:
        if token == "*" and self.after_star:
            return self
        if token not in self.children:
            self.children[token] = _Node(after_star=token == "*")
            if token == "?" or len(token) > 1:
                self.wildcards.append(token)
        return self.children[token]

    def follow(self, character: str) -> list[_Node]:
        """Return the nodes that a name can reach from here with one more character."""
        nodes = [self] if self.after_star else []
        if character in self.children:
            nodes.append(self.children[character])
        for token in self.wildcards:
            if patterns.accepts(token, character):
                nodes.append(self.children[token])
        return nodes


class GlobIndex:
    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = set(globs)
        self._root = _Node()
        for glob in self._globs:
            node = self._root
            for token in patterns.tokenize(glob):
                node = node.add_child(token)
            node.globs.append(glob)

    def matching(self, name: str) -> set[str]:
        """Return the globs for which `patterns.matches(glob, name)` is true."""
        nodes = _with_stars([self._root])
        for character in name:
            nodes = _with_stars([child for node in nodes for child in node.follow(character)])
        return {glob for node in nodes for glob in node.globs} | ({name} & self._globs)


def _with_stars(nodes: list[_Node]) -> set[_Node]:
    """A * can match no characters, so a name that reaches a node also reaches the * after it."""
    return {*nodes, *(node.children["*"] for node in nodes if "*" in node.children)}
