"""What libvirt and QEMU make of a definition, worked out without the product's code."""

import functools

import libvirt
from lxml import etree

from tests.unit.hypervisors.libvirt.xml_bench import tree

OURS = "//*[namespace-uri()='urn:vm-iopolicy:originals' and local-name()='originals']"
DIRECT = ("none", "directsync")
THREADING = "/*/iothreads | //iothreadids | //iothreadpin | //driver/@iothread"
LIVE = "//iotune | //iothreadpin | //bandwidth"
# Everything that libvirt's ABI check leaves out and a policy may set.
BESIDE_THE_ABI = (
    f"{LIVE} | {THREADING} | //driver/@cache | //driver/@io | //driver/@discard"
    " | //hugepages | //partition"
)
HOLLOW = ("driver", "metadata", "cputune", "memoryBacking", "resource", "bandwidth", "iothreadids")


@functools.cache
def schema():
    return etree.RelaxNG(etree.parse("/usr/share/libvirt/schemas/domain.rng"))


def through_libvirt(xml):
    """Define the domain in libvirt, and return the XML that libvirt then prints."""
    connection = libvirt.open("test:///default")
    try:
        handle = connection.defineXML(xml)
        try:
            return handle.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE)
        finally:
            handle.undefine()
    finally:
        connection.close()


def apart_from(xml, paths):
    """The content in order, comments included, less our metadata and whatever `paths` find."""
    root = tree(xml)
    for found in root.xpath(f"{OURS} | {paths}" if paths else OURS):
        if isinstance(found, str):
            del found.getparent().attrib[found.attrname]
        else:
            found.getparent().remove(found)
    return _content(root), [each.text for each in root.itersiblings(preceding=True)]


def _content(element):
    inside = [content for each in element if (content := _content(each))]
    words = [text for text in (element.text, *(e.tail for e in element)) if text and text.strip()]
    if element.tag in HOLLOW and not (inside or element.attrib):
        return None
    return element.tag, element.prefix, dict(element.attrib), words, inside


def meaning(xml, ignored=None):
    """Return a value that is equal for definitions that libvirt treats as equal."""
    root = tree(through_libvirt(xml))
    for section in root.xpath("//iothreadids | //cputune"):
        section[:] = sorted(section, key=lambda each: (each.tag, each.items()))
    # libvirt moves a disk whose bus was implied when it reads its own output.
    for devices in root.iter("devices"):
        devices[:] = sorted(devices, key=lambda each: each.xpath("self::disk/target/@dev"))
    return apart_from(etree.tostring(root, encoding="unicode"), ignored)


def iothreads(root):
    ids = {int(each) for each in root.xpath("//iothreadids/iothread/@id")}
    candidate = 1
    while len(ids) < int(root.findtext("iothreads") or 0):
        ids.add(candidate)
        candidate += 1
    return ids


def objections(xml):
    """Why the QEMU driver would refuse the definition, or QEMU the start."""
    root = tree(xml)
    found = [] if schema().validate(root) else [str(schema().error_log)]
    used = root.xpath("//@iothread | //iothreadsched/@iothreads")
    found += [f"no iothread {each}" for each in used if int(each) not in iothreads(root)]
    for controller in root.xpath("//controller[driver/@iothread]"):
        if not controller.get("model").startswith("virtio"):
            found.append("an iothread on a controller that is not virtio")
    groups = {}
    for disk in root.iter("disk"):
        tuning = {each.tag: each.text for each in disk.xpath("iotune/*")}
        group = tuning.pop("group_name", None)
        rates = {tag: int(text) for tag, text in tuning.items() if int(text)}
        if group and (not rates or groups.setdefault(group, rates) != rates):
            found.append(f"the throttle group {group} is empty or disagrees")
        found += [*_about_driver(disk, rates), *_about_rates(rates)]
    if root.xpath("memoryBacking[hugepages][source/@type='anonymous' or allocation/@mode]"):
        found.append("hugepages with anonymous memory, or memory on demand")
    if root.xpath("//page/@nodeset") and not root.xpath("//cell"):
        found.append("hugepages for a node that the guest lacks")
    return found


def _about_driver(disk, rates):
    driver = dict(*(each.attrib for each in disk.iter("driver")))
    target = disk.find("target")
    if driver.get("io") == "native" and driver.get("cache") not in DIRECT:
        yield "native AIO with a host cache"
    if "iothread" in driver and not target.get("dev").startswith("vd"):
        yield "an iothread on a disk that is not virtio"
    if disk.get("type") == "vhostuser" and (rates or driver.keys() - {"name", "type"}):
        yield "tuning on a vhostuser disk"
    if target.get("bus") == "sd" and rates:
        yield "limits on an SD card"


def _about_rates(rates):
    for field, value in rates.items():
        if field.startswith(("read_", "write_")) and "total_" + field.partition("_")[2] in rates:
            yield f"{field} beside a total"
        if field.endswith("_max") and not 0 < rates.get(field.removesuffix("_max"), 0) <= value:
            yield f"{field} without a lower limit"
        if field.endswith("_length") and field.removesuffix("_length") not in rates:
            yield f"{field} without a burst"
    if [field for field in rates if "iops" in field] == ["size_iops_sec"]:
        yield "a request size without a limit on requests"
