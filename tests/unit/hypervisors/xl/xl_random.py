"""Disk specs, configs and edits made from a seeded random.Random, well formed or not."""

TARGETS = [
    *("/dev/vg/db1-root", "/srv/xen/disk.img", "/srv/my disk.img", "/srv/caf\xe9", "/srv/\udce9"),
    *("/srv/it's", '/srv/"a"', "/srv/a\\b", "/srv/#1;[x]", "/dev/disk/by-path/ip-10.0.0.1:3260"),
    *("disk.img", "r0", "/srv/\ttab", "discard.img"),
]
PREFIXES = ["phy:", "file:", "tap:aio:", "tap2:tapdisk:vhd:", "tap:qcow2:", "drbd:", "raw:"]
OPTIONS = [
    *("backendtype=phy", "backendtype=qdisk", "backendtype=tap", "backendtype=standalone"),
    *("direct-io-safe", "discard", "no-discard", "script=block-iscsi", "script=", "backend=store"),
    *("cdrom", "devtype=disk", "devtype=cdrom", "specification=xen"),
    *("specification=virtio", "colo", "no-colo", "colo-host=b", "colo-port=9", "colo-export=e"),
    *("active-disk=/a", "hidden-disk=/h", "access=ro", "access="),
]
SPEC_SCRAPS = [
    *OPTIONS,
    *PREFIXES,
    *(",", ",", ",", ",,", " ", "\t", "\n", "=", ":", "xvda", "hdc:cdrom", "hda:disk", "hda:tape"),
    *("w", "r", "w!", "raw", "qed", "empty", "format=", "format=vhd", "vdev=", "vdev=xvdz"),
    *("target=", "target=/x", "cache=none", "a=b", "lvm:", "nbd:", "enbd:", "iscsi:", "ioemu:"),
    *("colo-port=0", "colo-port= -07x", "backendtype=", "devtype=", "Phy:", "x", "\xe9"),
]
KEYS = ["name", "memory", "kernel", "extra", "vif", "cpus", "a.b_2", "vnuma"]
CONFIG_SCRAPS = [
    *"\n\n;;,,[]]['\"#= \t\\\r(-.",
    *("+=", "# note\n", "True", "1.5", "0x1f", "08", "1g", "name", "Name", "''", "\\n", "\\q"),
    *("\xe9", "\udcff", "\ufeff", "\x0c", "\x85", "\u2028"),
]


def spec(rng, vdev="xvda"):
    """Return a random disk spec, which is usually valid."""
    target, access = rng.choice(TARGETS), rng.choice(["w", "rw", "r", "ro", ""])
    form = rng.choice(["raw", "raw", "", "qcow2", "vhd"])
    words, last = rng.choice(
        [
            ([target, form, vdev, access], []),
            ([target, form, vdev], []),
            ([rng.choice(PREFIXES) + target, vdev, access], []),
            ([rng.choice(PREFIXES) + target, f"{vdev}:{rng.choice(['disk', 'cdrom'])}", "r"], []),
            (["", f"{vdev}:cdrom", "r"], []),
            ([f"vdev={vdev}", target], []),
            ([f"format={form}", f"vdev={vdev}"], [f"target={target}"]),
            ([f"vdev={vdev}", f"access={access}"], [f"target={target},discard,script=x"]),
        ]
    )
    for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
        option = rng.choice(OPTIONS[: rng.choice([8, len(OPTIONS)])])
        words.insert(rng.choice([len(words), rng.randint(0, len(words))]), option)
    text = rng.choice([",", ",", ", ", ",\t "]).join(words + last)
    return rng.choice(["", "", "", " "]) + text + rng.choice(["", "", "", "", ",", ", "])


def damage(rng, text, scraps):
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([0, len(text), *(rng.randint(0, len(text)) for _ in range(4))])
        text = text[:at] + rng.choice(["", *scraps]) + text[at + rng.choice([0, 0, 1, 3]) :]
    return text


def odd_spec(rng):
    if rng.random() < 0.6:
        text = damage(rng, spec(rng), SPEC_SCRAPS)
    else:
        text = "".join(rng.choice(SPEC_SCRAPS) + rng.choice(",, ").strip() for _ in range(5))
    # libxlutil ends the process on this one.
    return text.replace("=\n", "=x\n")


def edit(rng):
    choices = {
        "backendtype": [None, "phy", "qdisk"],
        "direct": [True, False],
        "discard": [None, True, False],
        "script": [None],
    }
    return {field: rng.choice(values) for field, values in choices.items() if rng.random() < 0.5}


def quote(rng, value):
    mark = rng.choice("'\"")
    escapes = {"\\": "\\\\", "\n": "\\n", mark: f"\\{mark}"}
    optional = {"\t": "\\t", "'": "\\'", '"': '\\"', "\a": "\\a", "\r": "\\r"}
    body = ((optional | escapes if rng.random() < 0.5 else escapes).get(c, c) for c in value)
    return mark + "".join(body) + mark


def listing(rng, members):
    def gap():
        return rng.choice(["", "", " ", "\n    ", "\t", " # it's ['a', \n", "\n\n#'old',\n"])

    comma = rng.choice(["", ","]) if members else ""
    return f"[{','.join(gap() + member + gap() for member in members)}{comma}{gap()}]"


def value(rng, depth=0):
    if depth < 3 and rng.random() < 0.3:
        return listing(rng, [value(rng, depth + 1) for _ in range(rng.randint(0, 3))])
    if rng.random() < 0.3:
        return rng.choice(["0", "2048", "0x1f", "007", "1fx"])
    return quote(rng, rng.choice([*TARGETS, "", "a\nb\a\r", "mac=00:16:3e:00:00:01, bridge=br0"]))


def config(rng, specs):
    """A valid config whose disks are `specs`."""
    others = [(key, "=", value(rng)) for key in rng.choices(KEYS, k=rng.randint(0, 5))]
    others += [(key, "+=", text) for key, _, text in others[-1:]]
    cut = rng.choice([len(specs), rng.randint(0, len(specs))])
    disks = [("disk", "=", listing(rng, [quote(rng, each) for each in specs[:cut]]))]
    if rng.random() < 0.2:
        disks.insert(0, ("disk", "=", "['phy:/dev/vg/overridden,xvda,w']"))
    if specs[cut:]:
        disks.append(("disk", "+=", listing(rng, [quote(rng, each) for each in specs[cut:]])))
    text = ""
    while others or disks:
        if text or rng.random() < 0.3:
            text += rng.choice(["\n", "\n", "\n\n", "; ", " # disk = ['x']\n", "\n#\udce9\r\n\t"])
        statement = rng.choice([each for each in (others, disks) if each]).pop(0)
        text += rng.choice([" ", "", "\t"]).join(statement)
    return text + rng.choice(["\n", "\n", "", ";", " ", "\n# end\n"])
