"""dom0's network devices, with as much of tc and ovs-vsctl as sets and shows a rate."""

import re
import shutil

from vm_iopolicy.host.commands import CommandFailed

FILTER = "filter parent ffff: protocol all pref 1 matchall chain 0"
POLICE = "\taction order 1:  police 0x1 rate {} burst {}b mtu 1Mb action drop/continue"


def printed(bits):
    """Format a rate as tc does: it truncates to a larger unit once there are enough digits."""
    for unit in ("", "K", "M", "G"):
        if bits < 1000 or (bits % 1000 and bits < 1_000_000):
            return f"{bits}{unit}bit"
        bits //= 1000
    return f"{bits}Tbit"


class Device:
    def __init__(self, folder):
        self.folder = folder
        self.root = "mq 0:"
        self.has_ingress = False
        self.to_guest = self.from_guest = None
        self.bursts = {"qdisc": 128 << 10, "filter": 128 << 10}
        self.on_switch = False
        self.qos = ""


class FakeNetwork:
    def __init__(self, host):
        self.host = host
        self.devices = {}
        self.records = {}  # Each Open vSwitch record's table, mark and rate, by UUID.
        self._last = 900_000

    def add(self, name, backend=None):
        """Add a device. One without a backend is the tap device of an emulated NIC."""
        self._last += 1
        parent = f"sys/bus/xen-backend/devices/{backend}" if backend else "sys/devices/virtual"
        self.devices[name] = Device(f"{parent}/net/{name}")
        self.host.write(f"{parent}/net/{name}/ifindex", self._last)
        if not backend:
            self.host.write(f"{parent}/net/{name}/tun_flags", "0x5002")
        self.host.link(f"sys/class/net/{name}", f"{parent}/net/{name}")

    def remove(self, name):
        shutil.rmtree(self.host.root / self.devices.pop(name).folder)
        (self.host.root / f"sys/class/net/{name}").unlink()

    def join_switch(self, name):
        """Open vSwitch deletes what tc has set."""
        device = self.devices[name] = Device(self.devices[name].folder)
        device.on_switch = True
        self.host.write(f"{device.folder}/upper_ovs-system/ifindex", 2)
        self.host.write("run/openvswitch/db.sock", "")

    def rates(self, name):
        """Return the egress and ingress rates, as the guest sees them."""
        return self.devices[name].from_guest, self.devices[name].to_guest

    def traces(self):
        rated = [f"rate on {name}" for name in self.devices if any(self.rates(name))]
        return rated + [f"{table} record" for table, _, _ in self.records.values()]

    def run(self, argv, feed):
        if argv[0] == "ovs-vsctl":
            return self._vsctl(" ".join(argv[2:]))
        lines = feed.splitlines() if "-batch" in argv else [" ".join(argv[1:])]
        return "".join(map(self._tc, lines))

    def _tc(self, line):
        what, verb, _, name, *rest = line.split()
        if verb != "show":
            self._before("tc", line)
        if name not in self.devices:
            raise CommandFailed(f'tc failed: Cannot find device "{name}"')
        device = self.devices[name]
        if verb == "show":
            return "".join(f"{each}\n" for each in self._show(device, what, rest))
        rate = re.search(r"rate (\d+)bit", line)
        match what, verb, rest[0]:
            case "qdisc", "replace", "root":
                device.root, device.to_guest = f"{rest[3]} {rest[2]}", int(rate[1])
            case "qdisc", "del", "root" if device.root != "mq 0:":
                device.root, device.to_guest = "mq 0:", None
            case "qdisc", "add", "ingress" if not device.has_ingress:
                device.has_ingress = True
            case "qdisc", "del", "ingress" if device.has_ingress:
                device.has_ingress, device.from_guest = False, None
            case "filter", "add", "ingress" if device.has_ingress and not device.from_guest:
                device.from_guest = int(rate[1])
            case "filter", "del", "ingress" if device.from_guest:
                device.from_guest = None
            case _:
                raise CommandFailed(f"tc failed: Invalid argument: {line}")
        if burst := re.search(r"burst (\d+)", line):
            device.bursts[what] = int(burst[1])
        self.host.after_write("tc", line)
        return ""

    def _show(self, device, what, rest):
        burst = device.bursts["qdisc"]
        rate = f" rate {printed(device.to_guest)} burst {burst}b" if device.to_guest else ""
        if what == "qdisc":
            yield f"qdisc {device.root} root refcnt 2{rate}"
            if device.has_ingress and not rest:
                yield "qdisc ingress ffff: parent ffff:fff1 ----------------"
        elif what == "class" and rate:
            yield f"class htb 1:fffe root{rate}"
        elif what == "filter" and device.from_guest:
            handle = "0x1" if device.on_switch else "0x10f0"
            yield from (f"{FILTER} ", f"{FILTER} handle {handle} ", "  not_in_hw")
            yield POLICE.format(printed(device.from_guest), device.bursts["filter"])

    def _vsctl(self, line):
        if found := re.fullmatch(r"--if-exists get port (\S+) qos", line):
            return f"{self.devices[found[1]].qos or '[]'}\n"
        if found := re.fullmatch(r"--bare --columns=(\w+) find (\w+) (\S+)", line):
            return "".join(
                f"{uuid}\n" if found[1] == "_uuid" else f"max-rate={rate}\n"
                for uuid, (table, mark, rate) in self.records.items()
                if (table, mark) == found.groups()[1:]
            )
        self._before("ovs-vsctl", line)
        if found := re.match(r"set interface (\S+) ingress_policing_rate=(\d+)", line):
            self.devices[found[1]].from_guest = int(found[2]) * 1000 or None
        for name, uuid in re.findall(r"remove port (\S+) qos (\S+)", line):
            if name in self.devices and self.devices[name].qos == uuid:
                self.devices[name].qos, self.devices[name].to_guest = "", None
        for uuid in re.findall(r"destroy \w+ (\S+)", line):
            del self.records[uuid]
        for table, rate, mark in re.findall(
            r"create (\w+) .*?max-rate=(\d+).*? (external\S+)", line
        ):
            self._last += 1
            self.records[f"uuid-{self._last}"] = table, mark, int(rate)
            if table == "qos":
                device = self.devices[re.search(r"set port (\S+) qos=@", line)[1]]
                device.qos, device.to_guest = f"uuid-{self._last}", int(rate)
        self.host.after_write("ovs-vsctl", line)
        return ""

    def _before(self, tool, line):
        try:
            self.host.before_write(tool, line)
        except OSError as error:
            raise CommandFailed(f"{tool} failed: {error.strerror}") from None
