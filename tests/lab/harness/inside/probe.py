"""Runs inside a host, as `lab-probe`, for what must not pay for a process a step.

It avoids importing json and re, either of which would double its start-up time there.
"""

import _socket
import os
import sys
import time


def read(path):
    with open(path) as file:
        return file.read()


def ask(path, timeout, request):
    """Print a guest agent's answer to a request. Silence is exit status 3."""
    tag = os.urandom(3).hex().encode()
    console = _socket.socket(_socket.AF_UNIX)
    deadline = time.monotonic() + float(timeout)
    console.settimeout(float(timeout))
    received = b""
    try:
        console.connect(path)
        console.sendall(b"\n%s %s\n" % (tag, request.encode()))
        while data := console.recv(4096):
            console.settimeout(max(deadline - time.monotonic(), 0))
            *lines, received = (received + data).split(b"\n")
            for line in lines:
                words = line.split()
                if words[:1] == [b"ready"]:
                    # The agent has only now started, and has discarded what came before.
                    console.sendall(b"\n%s %s\n" % (tag, request.encode()))
                elif words[:1] == [tag] and words[1:2] and words[1].isdigit():
                    print(b" ".join(words[1:]).decode())
                    return
    except OSError as error:
        print(error, file=sys.stderr)
    sys.exit(3)


def scope(name):
    pid = read(f"/run/libvirt/qemu/{name}.pid").strip()
    cgroup = read(f"/proc/{pid}/cgroup").strip().removeprefix("0::")
    return f"/sys/fs/cgroup{cgroup.partition('.scope')[0]}.scope"


def taps(name):
    targets = read(f"/run/libvirt/qemu/{name}.xml").split("<target dev='")[1:]
    return [target.partition("'")[0] for target in targets if target.startswith("vnet")]


def guest_counters(cgroup, interfaces, disk):
    counters = dict.fromkeys(["rios", "wios", "rbytes", "wbytes"], 0)
    for line in read(f"{cgroup}/io.stat").splitlines():
        words = line.split()
        if disk in words:
            pairs = (word.partition("=") for word in words)
            counters.update({key: int(value) for key, _, value in pairs if key in counters})
    for key in ("rx_bytes", "tx_bytes"):
        counters[key] = sum(int(read(f"/sys/class/net/{i}/statistics/{key}")) for i in interfaces)
    return counters


def measure(settle, seconds, *names):
    """Print the share of the time that the CPUs were idle, and each guest's rates."""
    disk = read("/sys/block/vdb/dev").strip()
    sources = {name: (scope(name), taps(name)) for name in names}

    def sample():
        # Idle and iowait come from the clock; the other fields are sampled at ticks.
        idle = sum(map(int, read("/proc/stat").split()[4:6])) / os.sysconf("SC_CLK_TCK")
        guests = {name: guest_counters(*source, disk) for name, source in sources.items()}
        return time.monotonic(), idle, guests

    sample()
    time.sleep(float(settle))
    start, idle_before, before = sample()
    time.sleep(float(seconds))
    end, idle_after, after = sample()
    elapsed = end - start
    rates = {
        name: {key: (after[name][key] - count) / elapsed for key, count in counters.items()}
        for name, counters in before.items()
    }
    print(repr(((idle_after - idle_before) / elapsed / os.cpu_count(), rates)))


if __name__ == "__main__":
    {"ask": ask, "measure": measure, "scope": lambda name: print(scope(name))}[sys.argv[1]](
        *sys.argv[2:]
    )
