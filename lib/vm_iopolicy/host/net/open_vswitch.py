"""Rate limits on a port of Open vSwitch, which deletes any tc setting that it did not make."""

from __future__ import annotations

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.net import shaping
from vm_iopolicy.util.knob import Value

DATABASE = "/run/openvswitch/db.sock"


def has_port(device: str) -> bool:
    return kernel_files.exists(f"/sys/class/net/{device}/upper_ovs-system")


class PortFromGuest(shaping.RateKnob):
    kind = "switch-rate-from-guest"
    direction = "from"

    def read(self) -> int | None:
        return shaping.rate(self.device, to_guest=False)

    def write(self, value: Value) -> None:
        rate = max(1, value // 1000) if value else 0
        burst = shaping.policing_bucket(value) * 8 // 1000 if value else 0
        fields = f"ingress_policing_rate={rate}", f"ingress_policing_burst={burst}"
        _vsctl("set", "interface", self.device, *fields)


class PortToGuest(shaping.RateKnob):
    """The port's QoS and queue records outlive it, so the knob exists while the database does."""

    kind = "switch-rate-to-guest"
    direction = "to"

    def exists(self) -> bool:
        return super().exists() or kernel_files.exists(DATABASE)

    def obstacle(self) -> str | None:
        used = _vsctl("--if-exists", "get", "port", self.device, "qos").strip("[]\n")
        if used and used not in self._find("qos", "_uuid"):
            return f"the port {self.device} has a QoS record of its own"
        return None

    def read(self) -> int | None:
        stored = self._find("qos", "other_config")
        if not stored:
            return None
        if super().exists():
            return shaping.rate(self.device, to_guest=True) or 0
        return int(stored[0].partition("=")[2])

    def write(self, value: Value) -> None:
        steps: list[str] = []
        for record in self._find("qos", "_uuid"):
            steps += ["--", "--if-exists", "remove", "port", self.device, "qos", record]
            steps += ["--", "destroy", "qos", record]
        for record in self._find("queue", "_uuid"):
            steps += ["--", "destroy", "queue", record]
        if value and super().exists():
            ceiling = f"other-config:max-rate={value}"
            steps += ["--", "set", "port", self.device, "qos=@qos"]
            steps += ["--", "--id=@qos", "create", "qos", "type=linux-htb", ceiling, self._mark]
            # Without a queue 0, the port's traffic bypasses the maximum rate.
            steps += ["queues:0=@queue", "--", "--id=@queue", "create", "queue", ceiling]
            burst = f"other-config:burst={shaping.bucket(value, shaping.SHAPING_BURST) * 8}"
            steps += [f"other-config:min-rate={value}", burst, self._mark]
        if steps:
            _vsctl(*steps)

    @property
    def _mark(self) -> str:
        return f"external-ids:vm-iopolicy={kernel_files.boot_id()}-{self.address[1]}"

    def _find(self, table: str, column: str) -> list[str]:
        return _vsctl("--bare", f"--columns={column}", "find", table, self._mark).split()


def _vsctl(*words: str) -> str:
    return commands.run("ovs-vsctl", "--timeout=10", *words, package="openvswitch-switch")
