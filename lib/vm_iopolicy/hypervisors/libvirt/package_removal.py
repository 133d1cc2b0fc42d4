"""Removes our settings from libvirt's domains when the package is removed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, NAMESPACE, throttle_caps
from vm_iopolicy.hypervisors.libvirt.connection import Connection, DomainHandle, api, translated
from vm_iopolicy.hypervisors.libvirt.driver import QemuDomain
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.errors import Error, cause


def revert_all(revert: Callable[[QemuDomain], None]) -> Iterator[str]:
    """Yield a description of each thing that remains. `revert` undoes one domain's policy."""
    try:
        domains = Connection().domains()
    except Error as error:
        domains = []
        yield f"any settings in libvirt's definitions ({error.message})"
    for domain in domains:
        for step in (
            _revert_domain(domain, revert),
            _revert_saved_image(domain),
            _snapshots(domain),
        ):
            try:
                with translated():
                    yield from (f"{domain.name}: {remainder}" for remainder in step)
            except (Error, OSError) as error:
                yield f"{domain.name}: {cause(error)}"


def _revert_domain(domain: DomainHandle, revert: Callable[[QemuDomain], None]) -> Iterator[str]:
    domain.refuse_if_stalled()
    throttle_caps.remove(domain)
    throttle_caps.remove_from_stored(domain)
    revert(QemuDomain(domain))
    xml = domain.live_xml()
    if xml and (left := originals.read(Definition(xml))):
        yield f"until it stops: {', '.join(sorted(left))}"


def _revert_saved_image(domain: DomainHandle) -> Iterator[str]:
    if not domain.handle.hasManagedSaveImage():
        return
    saved = Definition(domain.handle.managedSaveGetXMLDesc(api.VIR_DOMAIN_XML_SECURE))
    revision = render.revise(saved, None, {}, render.ARRIVING)
    if revision.alters(saved) or saved.has_cap_record:
        revision.write_to(saved)
        domain.handle.managedSaveDefineXML(saved.xml())
    if revision.originals:
        yield f"in its saved image: {', '.join(sorted(revision.originals))}"


def _snapshots(domain: DomainHandle) -> Iterator[str]:
    for snapshot in domain.handle.listAllSnapshots():
        xml = snapshot.getXMLDesc()
        if NAMESPACE in xml or CAPS_NAMESPACE in xml:
            yield f"the settings in its snapshot {snapshot.getName()}"
