"""An nbdkit plugin that serves a sparse file at the speed of a device model.

With `model=NAME` it uses NAME.img in its working directory. A number in NAME.slowdown makes the
device that many times slower.
"""

import builtins
import os
import threading
import time
from contextlib import suppress

import nbdkit

from tests.devices.clock import Clock, Request
from tests.devices.models import MODELS

API_VERSION = 2
POLL_SECONDS = 0.2


class Server:
    def __init__(self, name):
        self._slowdown_path = os.path.abspath(f"{name}.slowdown")
        self._clock = Clock()
        self._changed = threading.Condition()
        self.device = MODELS[name](self._clock)
        self.descriptor = os.open(f"{name}.img", os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.descriptor, self.device.size)
        # Reading ahead in a sparse file of terabytes would fill the page cache with zeros.
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def wait(self, kind, offset, size):
        """Block for as long as the device needs for the request."""
        pending = threading.Lock()
        pending.acquire()
        with self._changed:
            self._clock.run_until(time.monotonic())
            self.device.submit(Request(kind, offset, size, pending.release))
            self._changed.notify()
        pending.acquire()

    def run(self):
        polled = 0
        with self._changed:
            while True:
                self._clock.run_until(now := time.monotonic())
                if now > polled + POLL_SECONDS:
                    polled = now
                    with suppress(FileNotFoundError), builtins.open(self._slowdown_path) as file:
                        self.device.slowdown = float(file.read())
                due = self._clock.next_event()
                self._changed.wait(POLL_SECONDS if due is None else due - time.monotonic())


servers = {}


def config(key, value):
    servers[key] = Server(value)


def thread_model():
    return nbdkit.THREAD_MODEL_PARALLEL


def open(readonly):
    threading.Thread(target=servers["model"].run, daemon=True).start()
    return servers["model"]


def get_size(server):
    return server.device.size


def pread(server, buffer, offset, flags):
    try:
        is_hole = os.lseek(server.descriptor, offset, os.SEEK_DATA) >= offset + len(buffer)
    except OSError:
        is_hole = True
    if is_hole:
        buffer[:] = bytes(len(buffer))
    else:
        os.preadv(server.descriptor, [buffer], offset)
    server.wait("read", offset, len(buffer))


def pwrite(server, buffer, offset, flags):
    os.pwrite(server.descriptor, buffer, offset)
    server.wait("write", offset, len(buffer))


def flush(server, flags):
    server.wait("flush", 0, 0)


def trim(server, count, offset, flags):
    server.wait("discard", offset, count)
