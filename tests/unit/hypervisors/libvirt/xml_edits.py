"""What an administrator may do to a definition between two renders."""

from lxml import etree

from tests.unit.hypervisors.libvirt import xml_oracle
from tests.unit.hypervisors.libvirt.xml_bench import tree
from tests.unit.hypervisors.libvirt.xml_random import CACHES


def random_edit(rng, xml):
    """Make an edit that libvirt accepts, and return the XML as libvirt then prints it."""
    for _ in range(100):
        root = tree(xml)
        rng.choice(EDITS)(rng, root)
        result = etree.tostring(root, encoding="unicode")
        if result != xml.strip() and not xml_oracle.objections(result):
            return xml_oracle.through_libvirt(result)
    raise AssertionError(xml_oracle.objections(xml))


def _any(rng, root, path):
    found = root.xpath(path)
    return [rng.choice(found)] if found else []


def _section(parent, tag):
    return etree.SubElement(parent, tag) if parent.find(tag) is None else parent.find(tag)


def _driver(rng, root):
    name, value = rng.choice([("io", "native"), ("io", "threads"), ("cache", rng.choice(CACHES))])
    for driver in _any(rng, root, "//disk/driver"):
        driver.set(name, value)


def _use_thread(rng, root):
    thread = str(max(xml_oracle.iothreads(root), default=1))
    choice = rng.randrange(4)
    if choice == 0:
        for driver in _any(rng, root, "//disk/driver"):
            driver.set("iothread", thread)
    elif choice == 1 and not root.xpath(f"//iothreadpin[@iothread={thread}]"):
        etree.SubElement(_section(root, "cputune"), "iothreadpin", iothread=thread, cpuset="5")
    elif choice == 2 and not root.xpath(f"//iothreadsched[@iothreads={thread}]"):
        tuning = _section(root, "cputune")
        etree.SubElement(tuning, "iothreadsched", iothreads=thread, scheduler="idle")
    elif not root.xpath(f"//iothread[@id={thread}]"):
        etree.SubElement(_section(root, "iothreadids"), "iothread", id=thread, thread_pool_max="4")


def _count(rng, root):
    _section(root, "iothreads").text = str(rng.randint(1, 5))


def _copy_disk(rng, root):
    """Copy a disk, with its iothread and its throttle group."""
    dev = "vd" + rng.choice("uvwxyz")
    for model in _any(rng, root, f"//disk[target/@bus='virtio'][not(//target[@dev='{dev}'])]"):
        copy = etree.fromstring(etree.tostring(model))
        copy.find("target").set("dev", dev)
        model.addnext(copy)


def _unplug(rng, root):
    for device in _any(rng, root, "//disk | //interface"):
        device.getparent().remove(device)


def _retune(rng, root):
    for field in _any(rng, root, "//iotune/total_iops_sec"):
        field.text = "77"


def _memory(rng, root):
    if rng.random() < 0.5:
        _section(_section(root, "memoryBacking"), "allocation").set("mode", "ondemand")
    else:
        for cpu in root.xpath("cpu"):
            root.remove(cpu)


EDITS = [_driver, _driver, _use_thread, _use_thread, _count, _copy_disk, _unplug, _retune, _memory]
