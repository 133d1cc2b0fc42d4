"""Makes the installed product fail, or die, at a chosen step. The product has no switch for it."""

from contextlib import contextmanager

SITE = "/usr/lib/python3/dist-packages"
ORDER = "/run/lab-fault"
HIT = "/run/lab-fault.hit"

SABOTEUR = f"""
import errno, os, signal, sys

word, step, mode = open({ORDER!r}).read().split()
if word in sys.orig_argv:
    from vm_iopolicy.engine.transaction import Change

    make, made = Change.make, []

    def sabotaged(change):
        made.append(change)
        if len(made) != int(step):
            return make(change)
        with open({HIT!r}, "w") as file:
            file.write(change.knob.kind)
        write = change.knob.write

        def write_and_stumble(value):
            change.knob.write = write
            write(value)
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "injected fault")

        change.knob.write = write_and_stumble
        return make(change)

    Change.make = sabotaged
"""


@contextmanager
def saboteur(host):
    """Yields `arm(word, step, mode)`, for commands with that argument, and `hit()`."""

    def arm(word, step, mode):
        host.run(f"rm -f {HIT}; echo {word} {step} {mode} >{ORDER}")

    def hit():
        """The kind of knob at which the fault struck, if there was such a step. Disarms."""
        return host.run(f"echo - 0 - >{ORDER}; cat {HIT} 2>/dev/null || true").stdout

    arm("-", 0, "-")
    host.write(f"{SITE}/lab_fault.py", SABOTEUR)
    host.write(f"{SITE}/lab_fault.pth", "import lab_fault\n")
    try:
        yield arm, hit
    finally:
        host.run(["rm", f"{SITE}/lab_fault.pth", f"{SITE}/lab_fault.py"])


@contextmanager
def service_stopped(host):
    host.run(["systemctl", "stop", "vm-iopolicy"])
    try:
        yield
    finally:
        host.run("systemctl reset-failed vm-iopolicy; systemctl start vm-iopolicy")
