"""Random domains that libvirt's schema and its QEMU driver accept, and random policies."""

import re
import uuid
from xml.sax.saxutils import escape

from tests.unit.hypervisors.libvirt.xml_bench import iotune

NAMES = ["db1", "two words", 'it\'s "quoted"', "a&b<c>", "数据库", "сервер-1", "$(x) `y` *"]
PREFIXES = {"virtio": "vd", "scsi": "sd", "sata": "sd", "usb": "sd", "sd": "sd", "ide": "hd"}
SOURCES = {
    "file": "<source file='/no/such/a &amp; b.img'/>",
    "block": "<source dev='/dev/no-such/lv'/>",
    "volume": "<source pool='tank' volume='one'/>",
    "network": "<source protocol='rbd' name='a/b'><host name='ceph.example' port='6789'/></source>",
    "nvme": "<source type='pci' managed='yes' namespace='1'>"
    "<address domain='0x0000' bus='0x01' slot='0x00' function='0x0'/></source>",
    "vhostuser": "<source type='unix' path='/no/such/socket'/>",
    "dir": "<source dir='/no/such/folder'/><readonly/>",
}
NICS = {
    "network": "<source network='default'/>",
    "bridge": "<source bridge='br0'/>",
    "direct": "<source dev='eth0' mode='bridge'/>",
    "ethernet": "",
    "user": "",
    "vhostuser": "<source type='unix' path='/no/such/port' mode='server'/><model type='virtio'/>",
    "mcast": "<source address='230.0.0.1' port='5558'/>",
    "server": "<source address='192.0.2.1' port='5558'/>",
    "client": "<source address='192.0.2.1' port='5558'/>",
    "udp": "<source address='192.0.2.1' port='1'><local address='192.0.2.2' port='2'/></source>",
    "vdpa": "<source dev='/dev/vhost-vdpa-9'/>",
    "hostdev": "<source><address type='pci' domain='0' bus='0' slot='7' function='0'/></source>",
}
IOTUNES = [
    {"total_iops_sec": 100},
    {"total_iops_sec": "0100", "read_bytes_sec": 0},
    {"read_iops_sec": 7, "write_iops_sec": 9, "size_iops_sec": 4096},
    {"total_bytes_sec": 1000, "total_bytes_sec_max": 2000, "total_bytes_sec_max_length": 5},
]
CACHES = ["none", "directsync", "writethrough", "writeback", "unsafe"]


def maybe(rng, text, chance=0.3):
    return text if rng.random() < chance else ""


def random_domain(rng):
    threads, thread_sections = _iothreads(rng)
    cells = rng.choice([0, 0, 2])
    parts = [
        f"<name>{escape(rng.choice(NAMES))}</name>",
        f"<uuid>{uuid.UUID(int=rng.getrandbits(128))}</uuid>",
        maybe(rng, "<description>one\n  two &amp; <![CDATA[<three>]]>&#13;</description>"),
        maybe(rng, "<metadata><o:os xmlns:o='urn:other' id='a&#10;b'>x<o:y/> z</o:os></metadata>"),
        rng.choice(["<memory unit='GiB'>4</memory>", "<memory>4194304</memory>"])
        if cells
        else f"<memory unit='MiB'>{rng.choice([4096, 4096, 1000, 513])}</memory>",
        "<vcpu>2</vcpu><os><type arch='x86_64'>hvm</type></os>",
        *thread_sections,
        _backing(rng, cells),
        maybe(rng, "<numatune><memory mode='strict' nodeset='0'/></numatune>"),
        maybe(rng, f"<resource>{rng.choice(RESOURCES)}</resource>"),
        f"<cpu><numa>{CELLS}</numa></cpu>" if cells else "",
        f"<devices>{_devices(rng, threads)}</devices>",
    ]
    if rng.random() < 0.3:
        parts[2:] = rng.sample(parts[2:], len(parts) - 2)
    parts.append(maybe(rng, "<qemu:commandline><qemu:arg value='-S'/></qemu:commandline>"))
    namespace = "xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'"
    xml = f"<domain type='kvm' {namespace}>{''.join(parts)}</domain>"
    return maybe(rng, "<?xml version='1.0'?>\n<!-- ahead -->\n") + _laid_out(rng, xml)


RESOURCES = ["<partition>/machine/own</partition>", "<fibrechannel appid='app'/>"]
CELLS = "".join(f"<cell id='{n}' cpus='{n}' memory='2' unit='GiB'/>" for n in (0, 1))


def _laid_out(rng, xml):
    gaps = rng.choice([[""], ["\n  "], ["", " ", "\n\t", "\r\n\n    ", "\n<!-- a & <b> -->\n"]])
    fixed = r"(<description>.*?</description>|<o:os.*?</o:os>)|(?<=>)(?=<)"
    return re.sub(fixed, lambda found: found[1] or rng.choice(gaps), xml, flags=re.S)


def _iothreads(rng):
    count = rng.choice([0, 0, 1, 2, 4])
    declared = rng.sample(range(1, 13), rng.randint(0, count)) if rng.random() < 0.4 else []
    threads = declared + [n for n in range(1, 5) if n not in declared][: count - len(declared)]
    listed = "".join(f"<iothread id='{n}'{maybe(rng, POOL)}/>" for n in declared)
    tuning = maybe(rng, "<vcpupin vcpu='0' cpuset='0-1'/>")
    for thread in threads:
        cpus = rng.choice(["1", "0-3,^2", "3,2"])
        tuning += maybe(rng, f"<iothreadpin iothread='{thread}' cpuset='{cpus}'/>")
        tuning += maybe(rng, f"<iothreadsched iothreads='{thread}' scheduler='batch'/>", 0.1)
    implied = len(declared) == count and rng.random() < 0.7
    return threads, [
        "" if implied else f"<iothreads>{count}</iothreads>",
        listed and f"<iothreadids>{listed}</iothreadids>",
        tuning and f"<cputune>{tuning}</cputune>",
    ]


POOL = " thread_pool_max='8'"


def _backing(rng, cells):
    pages = ["", "<page size='2' unit='M'/>", "<page size='1048576'/>"]
    if cells:
        pages += ["<page size='1' unit='G' nodeset='1,0'/>", "<page size='2048' nodeset='1'/>"]
    source = rng.choice(["", "", "<source type='memfd'/>", "<source type='file'/>"])
    inside = rng.choice(
        [
            "",
            source,
            f"<hugepages>{rng.choice(pages)}</hugepages>{source}",
            f"<hugepages>{rng.choice(pages)}</hugepages><access mode='shared'/>",
            rng.choice(
                ["<locked/>", "<source type='anonymous'/>", "<allocation mode='ondemand'/>"]
            ),
        ]
    )
    return inside and f"<memoryBacking>{inside}</memoryBacking>"


def _devices(rng, threads):
    controllers = []
    for index in range(rng.randint(0, 2)):
        model = rng.choice(["virtio-scsi", "virtio-scsi", "virtio-transitional", "lsilogic"])
        thread = f" iothread='{rng.choice(threads)}'" if threads else ""
        driver = maybe(rng, f"<driver queues='2'{maybe(rng, thread, 0.6)}/>")
        inside = driver if model != "lsilogic" else ""
        controllers.append(
            f"<controller type='scsi' index='{index}' model='{model}'>{inside}</controller>"
        )
    disks = [
        _disk(rng, letter, threads, len(controllers))
        for letter in rng.sample("abcdefghij", rng.randint(0, 5))
    ]
    floppy = "<disk type='file' device='floppy'><target dev='fda' bus='fdc'/></disk>"
    nics = [_nic(rng, position) for position in range(rng.randint(0, 3))]
    graphics = "<graphics type='vnc' port='-1' passwd='s&apos;&quot;&lt;é'/>"
    return "".join([*disks, maybe(rng, floppy, 0.1), *controllers, *nics, maybe(rng, graphics)])


def _disk(rng, letter, threads, controllers):
    bus = rng.choice(["virtio"] * 4 + ["scsi"] * 3 + list(PREFIXES))
    kind = rng.choice(["file", "block"] * 2 + list(SOURCES))
    device = rng.choice(["disk", "disk", "cdrom"]) if bus in ("scsi", "sata", "ide") else "disk"
    if kind == "block" and bus == "scsi":
        device = rng.choice([device, "lun"])
    if kind == "vhostuser":
        inside = f"{SOURCES[kind]}<target dev='vd{letter}' bus='virtio'/>"
        return (
            f"<disk type='vhostuser' snapshot='no'><driver name='qemu' type='raw'/>{inside}</disk>"
        )
    cache = rng.choice([None, None, "default", *CACHES])
    modes = ["threads", "io_uring"] + ["native"] * 3 * (cache in CACHES[:2])
    driver = f" cache='{cache}'" if cache else ""
    driver += maybe(rng, f" io='{rng.choice(modes)}'", 0.4)
    driver += maybe(rng, f" discard='{rng.choice(['unmap', 'ignore'])}'")
    if bus == "virtio":
        driver += maybe(rng, " queues='4'")
        driver += maybe(rng, f" iothread='{rng.choice(threads)}'", 0.4) if threads else ""
    tunings = [
        iotune(**rng.choice(IOTUNES)),
        iotune(**rng.choice(IOTUNES), group_name=f"only {letter}"),
        iotune(total_iops_sec=50, group_name="several"),
    ]
    controller = rng.randrange(controllers or 1)
    address = f"<address type='drive' controller='{controller}' bus='{ord(letter) - 96}' unit='0'/>"
    implied = bus in ("virtio", "scsi") and rng.random() < 0.2
    inside = [
        maybe(rng, f"<driver name='qemu' type='raw'{driver}/>", 0.8),
        "" if device == "cdrom" and kind == "file" else SOURCES[kind],
        f"<target dev='{PREFIXES[bus]}{letter}'" + ("/>" if implied else f" bus='{bus}'/>"),
        maybe(rng, rng.choice(tunings), 0.5) if bus != "sd" else "",
        maybe(rng, "<shareable/>", 0.15),
        maybe(rng, f"<serial>serial-{letter}</serial>"),
        maybe(rng, address) if bus == "scsi" else "",
    ]
    return f"<disk type='{kind}' device='{device}'>{''.join(inside)}</disk>"


def _nic(rng, position):
    kind = rng.choice(["network", "bridge"] * 4 + list(NICS))
    mac = maybe(rng, f"<mac address='52:54:00:AB:cd:0{position}'/>", 0.7)
    floor = maybe(rng, " floor='20'") if kind == "network" else ""
    rates = maybe(rng, f"<inbound average='100' peak='200' burst='64'{floor}/>")
    rates += maybe(rng, "<outbound average='0300'/>")
    bandwidth = rates and f"<bandwidth>{rates}</bandwidth>"
    source = NICS[kind].replace("function='0'", f"function='{position}'")
    return f"<interface type='{kind}'>{mac}{source}{bandwidth}</interface>"


def random_policy(rng):
    def some(chance, **choices):
        return {key: rng.choice(among) for key, among in choices.items() if rng.random() < chance}

    def disk():
        keys = some(0.5, cache=CACHES, aio=["native", "threads", "io_uring"])
        if keys.get("aio") == "native" and "cache" in keys:
            keys["cache"] = rng.choice(CACHES[:2])
        keys |= some(0.3, discard=["unmap", "ignore"])
        limits = [
            {"limit": {}},
            {"limit": {"iops": 100}},
            {"limit": {"bandwidth": "5MB/s"}},
            {"limit": {"read_iops": 5, "write_bandwidth": "1MiB/s"}, "burst": {"read_iops": 9}},
            {"limit": {"iops": 500}, "burst": {"iops": 900, "for": "30s"}},
        ]
        return keys | rng.choice([{}, {}, *limits])

    rates = ["8kbit/s", "100Mbit/s"]
    policy = some(0.4, group=["acme"], io=[{"weight": 300}], hugepages=["2M", "1G", "off"])
    selectors = rng.choice([["*"], ["*"], ["vd*", "sd*"], ["vda", "sdb", "hdc", "sdd", "fda"]])
    return policy | {
        "iothreads": some(0.5, count=[1, 2, 3, 6], cpus=["auto", "2-3", "7"]),
        "disks": {selector: disk() for selector in selectors},
        "network": {rng.choice(["*", "net0", "br0"]): some(0.5, egress=rates, ingress=rates)},
    }
