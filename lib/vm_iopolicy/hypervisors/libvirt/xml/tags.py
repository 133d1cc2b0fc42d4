"""Reads and formats a domain's tags in its <metadata>, where they follow renames and clones.

<iotags:tags xmlns:iotags="urn:vm-iopolicy:tags" version="1">
  <iotags:tag>gold</iotags:tag>
</iotags:tags>
"""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt import TAGS_NAMESPACE
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.util.errors import Refused

VERSION = "1"
PREFIX = "iotags"


def in_domain(xml: str | bytes) -> list[str]:
    root = child(tree.parse(xml, "the domain's XML"), "domain")
    return _in_element(tree.in_metadata(root, TAGS_NAMESPACE))


def in_fragment(xml: str) -> list[str]:
    """Read what virDomainGetMetadata returns."""
    return _in_element(children(tree.parse(xml, "the domain's tags"))[0])


def fragment(tags: Sequence[str]) -> str | None:
    """Return what virDomainSetMetadata takes. It adds the namespace, and None removes the tags."""
    element = Element("tags", version=VERSION)
    editor = tree.Editor(element)
    for tag in tags:
        editor.add(element, "tag").text = tag
    return tree.serialise(element) if tags else None


def _in_element(element: Element | None) -> list[str]:
    if element is not None and (version := element.get("version", VERSION)) != VERSION:
        raise Refused(
            f"its tags have format version {version}, and this release reads version {VERSION}",
            "upgrade vm-iopolicy here, or replace them with: vm-iopolicy tag set",
        )
    found = (text(each) for each in children(element) if each.tag.rpartition(":")[2] == "tag")
    return list(dict.fromkeys(filter(None, found)))
