"""A command changes running guests first, and a stuck one last."""

import threading

import libvirt


def test_apply_leaves_a_stuck_guest_until_the_end(kvm, monkeypatch):
    kvm.define("a-shut-off", "{}")
    for name in ("b-stuck", "c-running"):
        kvm.boot(name, "{}")
    kvm.policy("all", 'match: "*"\ndisks: {vda: {discard: unmap}}')
    ended = threading.Event()

    def ask(domain, flags):
        return domain.name() == "b-stuck" and ended.wait()

    monkeypatch.setattr(libvirt.virDomain, "ioThreadInfo", ask)
    try:
        changed = [each["name"] for each in kvm.report("apply")["domains"]]
    finally:
        ended.set()
    assert changed == ["c-running", "a-shut-off", "b-stuck"]
