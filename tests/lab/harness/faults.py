"""Makes the installed product fail or die at a chosen step, by patching it from outside."""

from contextlib import contextmanager

SITE = "/usr/lib/python3/dist-packages"
ORDER = "/run/lab-fault"
HIT = "/run/lab-fault.hit"

INJECTOR = f"""
import errno, os, signal, sys

word, step, mode = open({ORDER!r}).read().split()
if word in sys.orig_argv:
    from vm_iopolicy.engine.transaction import Change

    make, made = Change.make, []

    def make_with_fault(change):
        made.append(change)
        if len(made) != int(step):
            return make(change)
        with open({HIT!r}, "w") as file:
            file.write(change.knob.kind)
        write = change.knob.write

        def write_and_fail(value):
            change.knob.write = write
            write(value)
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "injected fault")

        change.knob.write = write_and_fail
        return make(change)

    Change.make = make_with_fault
"""


@contextmanager
def fault_injection(host):
    """Yield `arm(word, step, mode)` and `hit()`. `word` is an argument of the command to fail."""

    def arm(word, step, mode):
        host.run(f"rm -f {HIT}; echo {word} {step} {mode} >{ORDER}")

    def hit():
        """Stop injecting. Return the kind of knob that failed, or "" if there was no such step."""
        return host.run(f"echo - 0 - >{ORDER}; cat {HIT} 2>/dev/null || true").stdout

    arm("-", 0, "-")
    host.write(f"{SITE}/lab_fault.py", INJECTOR)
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
