"""Runs inside a dom0, as `lab-probe`, for what must not pay for a process a step.

It avoids importing json and re, either of which would double its start-up time there.
"""

import _socket
import _struct
import os
import select
import sys
import time

XS_DIRECTORY, XS_READ = 1, 2


def xenstore(operation, path):
    """The reply, or an empty string if there is no such path."""
    store = _socket.socket(_socket.AF_UNIX)
    try:
        store.connect("/run/xenstored/socket")
        store.sendall(_struct.pack("4I", operation, 0, 0, len(path) + 1) + path.encode() + b"\0")
        kind, _, _, length = _struct.unpack("4I", store.recv(16, _socket.MSG_WAITALL))
        reply = store.recv(length, _socket.MSG_WAITALL) if length else b""
    finally:
        store.close()
    return reply.decode() if kind == operation else ""


def console_path(name):
    # Xen's vif scripts leave a renamed device's name among the domids.
    listed = filter(str.isdigit, xenstore(XS_DIRECTORY, "/local/domain").split("\0"))
    for domid in sorted(map(int, listed), reverse=True):
        if xenstore(XS_READ, f"/local/domain/{domid}/name") == name:
            return xenstore(XS_READ, f"/local/domain/{domid}/console/tty")
    return ""


def converse(console, request, deadline):
    """The agent's answer, or None at the deadline or at the end of the domain."""
    tag = os.urandom(3).hex().encode()

    def wait():
        return select.select([console], [], [], max(deadline - time.monotonic(), 0))[0]

    def send(text):
        os.write(console, b"\n%s %s\n" % (tag, text.encode()))

    # What the guest said earlier, its "ready" included, must not make it get an order twice.
    while select.select([console], [], [], 0)[0] and os.read(console, 4096):
        pass
    send(request)
    received = b""
    while wait() and (data := os.read(console, 4096)):
        *lines, received = (received + data).split(b"\n")
        for line in lines:
            words = line.split()
            if words[:1] == [b"ready"]:
                # The agent has only now started, and has discarded what came before.
                send(request)
            elif words[:1] == [tag] and words[1:2] and words[1].isdigit():
                return b" ".join(words[1:]).decode()
    return None


def answer(name, timeout, request):
    """Follows the name to a new domain, as after a reboot. Silence is exit status 3."""
    deadline = time.monotonic() + float(timeout)
    problem = "silence"
    while time.monotonic() < deadline:
        try:
            with open(os.open(console_path(name), os.O_RDWR | os.O_NOCTTY), "rb") as console:
                problem = "silence"
                if said := converse(console.fileno(), request, deadline):
                    return said
        except OSError as error:
            problem = f"no console: {error}"
        time.sleep(0.5)
    print(f"{name}: {problem}", file=sys.stderr)
    sys.exit(3)


def idle_clock():
    """A function that gives the seconds for which the hypervisor's average CPU has been idle."""
    import ctypes

    directory = "/usr/lib/x86_64-linux-gnu"
    library = next(name for name in os.listdir(directory) if name.startswith("libxenctrl.so"))
    xenctrl = ctypes.CDLL(f"{directory}/{library}")
    xenctrl.xc_interface_open.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(xenctrl.xc_interface_open(None, None, 0))

    def read():
        nanoseconds, count = (ctypes.c_uint64 * 64)(), ctypes.c_int()
        if xenctrl.xc_getcpuinfo(handle, len(nanoseconds), nanoseconds, ctypes.byref(count)):
            sys.exit("xc_getcpuinfo failed")
        return sum(nanoseconds) / count.value / 1e9

    return read


def volume_counters(path):
    """Reads, writes, bytes read and bytes written."""
    with open(f"/sys/block/{os.path.basename(os.path.realpath(path))}/stat") as file:
        fields = list(map(int, file.read().split()))
    return fields[0], fields[4], fields[2] * 512, fields[6] * 512


def measure(settle, seconds, *sources):
    """Print two timed readings of the idle clock and of each source: a volume or a guest's name."""
    idle = idle_clock()

    def read(source):
        if source == "":
            return idle()
        return volume_counters(source) if source[0] == "/" else answer(source, 30, "status")

    def sample():
        return {source: (read(source), time.monotonic()) for source in (*sources, "")}

    sample()
    time.sleep(float(settle))
    before = sample()
    time.sleep(float(seconds))
    print(repr((before, sample())))


if __name__ == "__main__":
    {"ask": lambda *words: print(answer(*words)), "measure": measure}[sys.argv[1]](*sys.argv[2:])
