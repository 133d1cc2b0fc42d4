"""Taking all back from libvirt's domains before the package goes, and saying what cannot be."""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.hypervisors.libvirt import NAMESPACE, update
from vm_iopolicy.hypervisors.libvirt.connection import Connection, Domain, api, translated
from vm_iopolicy.hypervisors.libvirt.xml import originals, render
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths


def revert_all(paths: Paths) -> Iterator[str]:
    """Yields what remains."""
    try:
        domains = Connection().domains()
    except Error as error:
        domains = []
        yield f"any settings in libvirt's definitions ({error.message})"
    for domain in domains:
        for step in (_withdraw, _withdraw_from_saved_image, _snapshots):
            try:
                with translated():
                    yield from (f"{domain.name}: {what}" for what in step(domain, paths))
            except (Error, OSError) as error:
                yield f"{domain.name}: {cause(error)}"


def _withdraw(domain: Domain, paths: Paths) -> Iterator[str]:
    update.withdraw(domain, paths)
    xml = domain.live_xml()
    if xml and (left := originals.read(Definition(xml))):
        yield f"until it stops: {', '.join(sorted(left))}"


def _withdraw_from_saved_image(domain: Domain, _paths: Paths) -> Iterator[str]:
    if not domain.handle.hasManagedSaveImage():
        return
    saved = Definition(domain.handle.managedSaveGetXMLDesc(api.VIR_DOMAIN_XML_SECURE))
    revision = render.revise(saved, None, {}, render.ARRIVING)
    if revision.alters(saved):
        revision.write_to(saved)
        domain.handle.managedSaveDefineXML(saved.xml())
    if revision.originals:
        yield f"in its saved image: {', '.join(sorted(revision.originals))}"


def _snapshots(domain: Domain, _paths: Paths) -> Iterator[str]:
    for snapshot in domain.handle.listAllSnapshots():
        if NAMESPACE in snapshot.getXMLDesc():
            yield f"the settings in its snapshot {snapshot.getName()}"
