"""A domain's QEMU: the images that it has open, and a monitor that can open them again."""

import errno
import json
import os
import re

from tests.fakes.dom0_kernel import failure


class FakeQemu:
    def __init__(self, host, domid, *arguments):
        self.host = host
        self.pid = host.process("qemu-system-i386", "-xen-domid", str(domid), *arguments, threads=2)
        self.socket = f"{host.root}/run/xen/qmp-libxenstat-{domid}"
        self.images = []
        self.direct = {}  # Whether each image is open for direct I/O.
        self.complaint = ""  # The error that a reopen gets. With None, QEMU never answers.

    def open(self, image, direct):
        self.images.append(image)
        self.host.link(f"proc/{self.pid}/fd/{len(self.images) - 1}", image)
        self._set(len(self.images) - 1, direct)

    def answer(self, command, arguments):
        if command == "query-named-block-nodes":
            return [
                {"node-name": f"#{driver}{number}", "drv": driver, "file": image}
                for number, image in enumerate(self.images)
                for driver in ("raw", "file")
            ]
        if command != "human-monitor-command":
            return {}
        if self.complaint == "":
            reopen = r'qemu-io #file(\d+) "reopen -o cache\.direct=(on|off)"'
            number, value = re.fullmatch(reopen, arguments["command-line"]).groups()
            self._set(int(number), value == "on")
        return self.complaint

    def _set(self, number, direct):
        self.direct[self.images[number]] = direct
        flags = os.O_RDWR | os.O_DIRECT * direct
        self.host.write(f"proc/{self.pid}/fdinfo/{number}", f"pos:\t0\nflags:\t0{flags:o}")


class FakeSocket:
    """A socket that can connect only to these fake QEMUs."""

    def __init__(self, qemus):
        self._qemus = {qemu.socket: qemu for qemu in qemus if qemu.pid in qemu.host.cgroup_of}
        self._lines = [{"QMP": {}}]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def makefile(self, _):
        return self

    def settimeout(self, seconds):
        self._timeout = seconds

    def connect(self, path):
        if path not in self._qemus:
            raise failure(errno.ENOENT, path)
        self._qemu = self._qemus[path]

    def sendall(self, data):
        request = json.loads(data)
        answer = self._qemu.answer(request["execute"], request.get("arguments"))
        self._lines += [{"event": "RESUME"}] + ([] if answer is None else [{"return": answer}])

    def readline(self, _=None):
        if not self._lines:
            assert self._timeout, "it would wait for ever"
            raise TimeoutError
        return json.dumps(self._lines.pop(0)).encode() + b"\n"
