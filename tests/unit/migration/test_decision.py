"""The plan that each state of the two hosts must lead to."""

import pytest

from vm_iopolicy.hypervisors.migration_driver import IN_TRANSIT, OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA
from vm_iopolicy.migration.decision import (
    AGAIN,
    BACK,
    CONFLICT,
    FORGOTTEN,
    FORWARD,
    HELD,
    HOLD,
    MOVED,
    STAYED,
    STAYED_WITH_LEFTOVERS,
    WAIT,
    Observation,
    decide,
    route,
)

SILENT = None
ANY = (FORWARD, BACK, HOLD)

ROLL_BACK = "restore reinstate discard close"
COPY_BACK = "extend-back copy-back verify-back commit-back"
FETCH = "extend-there copy-there verify-there commit-there"
HAND_OVER = "activate handover detach"
GIVE = "evict take detach repair"
RECONNECT = "recall export attach settle wake"
STOP = "recall evict detach"


def seen(mode, source_state, destination_state, flags=""):
    return Observation(
        mode, source_state, destination_state, **{f.lstrip("!"): f[0] != "!" for f in flags.split()}
    )


BEFORE_THE_COMMIT = {
    "the command was killed before the copy": (
        seen(DIRECT, RUNNING, OFF),
        {FORWARD: (ROLL_BACK, AGAIN), BACK: (ROLL_BACK, STAYED)},
    ),
    "the command was killed, and the mirror runs on": (
        seen(DIRECT, RUNNING, OFF, "mirroring"),
        {FORWARD: (f"copy verify commit {HAND_OVER} own clean", MOVED), BACK: (ROLL_BACK, STAYED)},
    ),
    "the source has rebooted, and the progress is lost": (
        seen(DIRECT, OFF, OFF),
        {FORWARD: (ROLL_BACK, AGAIN), BACK: (ROLL_BACK, STAYED)},
    ),
    "the destination has rebooted beneath a mirror that looks healthy": (
        seen(DIRECT, RUNNING, OFF, "mirroring has_rebooted"),
        {FORWARD: (ROLL_BACK, AGAIN)},
    ),
    "the destination has lost its journal": (
        seen(DIRECT, RUNNING, OFF, "mirroring !has_journal"),
        {FORWARD: (ROLL_BACK, AGAIN)},
    ),
    "the destination is silent, so the source rolls back alone": (
        seen(DIRECT, RUNNING, SILENT, "mirroring"),
        dict.fromkeys(ANY, ("restore reinstate", STAYED_WITH_LEFTOVERS)),
    ),
    "the destination is back after that": (
        seen(DIRECT, RUNNING, OFF, "released"),
        {BACK: ("discard close", STAYED)},
    ),
    "the destination has made the disks its own meanwhile": (
        seen(DIRECT, RUNNING, OFF, "!has_journal owned"),
        dict.fromkeys(ANY, ("", CONFLICT)),
    ),
}
AFTER_THE_COMMIT = {
    "the guest runs over iSCSI": (
        seen(DIRECT, RUNNING, OFF, "committed"),
        {
            FORWARD: (f"{RECONNECT} {HAND_OVER} own clean", MOVED),
            BACK: (f"{RECONNECT} {COPY_BACK} {ROLL_BACK}", STAYED),
            HOLD: (RECONNECT, HELD),
        },
    ),
    "the link is cut": (
        seen(DIRECT, RUNNING, SILENT, "committed"),
        dict.fromkeys(ANY, ("", WAIT)),
    ),
    "the source has rebooted": (
        seen(DIRECT, OFF, OFF, "committed"),
        {FORWARD: (f"{STOP} repair take own clean", MOVED), HOLD: (STOP, HELD)},
    ),
    "the destination has rebooted, and lost writes that the guest takes for done": (
        seen(DIRECT, RUNNING, OFF, "committed has_rebooted"),
        {
            FORWARD: (f"{STOP} repair take own clean", MOVED),
            BACK: (f"{STOP} export attach settle wake {COPY_BACK} {ROLL_BACK}", STAYED),
        },
    ),
    "another machine answers to the destination's name": (
        seen(DIRECT, RUNNING, OFF, "committed !has_journal"),
        dict.fromkeys(ANY, ("", FORGOTTEN)),
    ),
}
DURING_THE_HANDOVER = {
    "half of the memory has arrived": (
        seen(DIRECT, RUNNING, IN_TRANSIT, "committed offered"),
        {FORWARD: (f"{RECONNECT} {HAND_OVER} own clean", MOVED)},
    ),
    "it is paused on both, and may have run on here since": (
        seen(DIRECT, IN_TRANSIT, PAUSED, "committed offered"),
        {HOLD: (RECONNECT, HELD)},
    ),
    "all of it has arrived": (
        seen(DIRECT, OFF, PAUSED, "committed offered sent"),
        {FORWARD: (f"{GIVE} own clean", MOVED), HOLD: (GIVE, HELD)},
    ),
    "it runs there, and the source never heard of that": (
        seen(DIRECT, IN_TRANSIT, RUNNING, "committed offered"),
        dict.fromkeys((FORWARD, BACK), (f"{GIVE} own clean", MOVED)),
    ),
    "the link is cut while it is paused here": (
        seen(DIRECT, IN_TRANSIT, SILENT, "committed offered sent"),
        dict.fromkeys(ANY, ("", WAIT)),
    ),
    "the destination has rebooted after it took the guest": (
        seen(DIRECT, OFF, OFF, "committed offered sent taken has_rebooted"),
        dict.fromkeys((FORWARD, BACK), (f"{GIVE} own clean", MOVED)),
    ),
    "the old copy is kept until the destination answers": (
        seen(DIRECT, OFF, SILENT, "committed offered sent taken"),
        dict.fromkeys(ANY, ("", WAIT)),
    ),
    "only the source is left to clear": (
        seen(DIRECT, OFF, RUNNING, "committed offered sent taken !has_journal owned"),
        dict.fromkeys(ANY, ("evict detach own clean", MOVED)),
    ),
}
THROUGH_A_THIRD_MACHINE = {
    "the guest can rest on the LUN while the destination is silent": (
        seen(VIA, RUNNING, SILENT, "committed"),
        dict.fromkeys(ANY, ("settle", WAIT)),
    ),
    "but the LUN is not touched once the destination may have the guest": (
        seen(VIA, IN_TRANSIT, SILENT, "committed offered"),
        dict.fromkeys(ANY, ("", WAIT)),
    ),
    "a reboot of the destination has cost the LUN no write": (
        seen(VIA, RUNNING, OFF, "committed has_rebooted"),
        {
            FORWARD: (f"recall attach settle wake {HAND_OVER} {FETCH} own clean", MOVED),
            BACK: (f"recall attach settle wake {COPY_BACK} {ROLL_BACK}", STAYED),
        },
    ),
    "the second copy has to start afresh": (
        seen(VIA, OFF, RUNNING, "committed offered sent taken"),
        {FORWARD: (f"{GIVE} {FETCH} own clean", MOVED)},
    ),
    "the second copy runs on": (
        seen(VIA, OFF, RUNNING, "committed offered sent taken mirroring"),
        {FORWARD: ("evict take detach copy-there verify-there commit-there own clean", MOVED)},
    ),
    "the second copy is committed": (
        seen(VIA, OFF, RUNNING, "committed offered sent taken is_on_own_disk"),
        {FORWARD: (f"{GIVE} own clean", MOVED)},
    ),
}
ON_PLAIN_VOLUMES = {
    "QEMU's copy has failed": (
        seen(PLAIN, RUNNING, OFF, "offered"),
        {FORWARD: (f"recall wake {ROLL_BACK}", AGAIN), BACK: (f"recall wake {ROLL_BACK}", STAYED)},
    ),
    "the guest may have arrived": (
        seen(PLAIN, IN_TRANSIT, SILENT, "offered"),
        dict.fromkeys(ANY, ("", WAIT)),
    ),
    "it runs there": (
        seen(PLAIN, OFF, RUNNING, "offered"),
        dict.fromkeys(ANY, ("evict take own clean", MOVED)),
    ),
    "it was taken, and has been shut down there": (
        seen(PLAIN, OFF, OFF, "offered sent taken"),
        dict.fromkeys(ANY, ("evict take own clean", MOVED)),
    ),
    "the destination has rebooted before it took the guest, so the disks here are the true ones": (
        seen(PLAIN, OFF, OFF, "offered sent"),
        {BACK: (f"recall wake {ROLL_BACK}", STAYED)},
    ),
    "only the source is left to clear": (
        seen(PLAIN, OFF, RUNNING, "offered sent taken !has_journal owned"),
        dict.fromkeys(ANY, ("evict own clean", MOVED)),
    ),
    "the destination has made the disks its own, and the guest may have run on here": (
        seen(PLAIN, RUNNING, RUNNING, "offered !has_journal owned"),
        dict.fromkeys(ANY, ("", CONFLICT)),
    ),
}
MATRIX = {
    "before the commit": BEFORE_THE_COMMIT,
    "after the commit": AFTER_THE_COMMIT,
    "during the handover": DURING_THE_HANDOVER,
    "via": THROUGH_A_THIRD_MACHINE,
    "plain": ON_PLAIN_VOLUMES,
}


@pytest.mark.parametrize(
    ("observed", "goal", "steps", "outcome"),
    [
        pytest.param(observed, goal, *plan, id=f"{when}: {situation}: {goal}")
        for when, rows in MATRIX.items()
        for situation, (observed, plans) in rows.items()
        for goal, plan in plans.items()
    ],
)
def test_the_plan(observed, goal, steps, outcome):
    assert decide(observed, goal) == (tuple(steps.split()), outcome)


@pytest.mark.parametrize(
    ("mode", "middle"),
    [
        (DIRECT, f"export attach extend copy verify commit {HAND_OVER}"),
        (VIA, f"attach extend copy verify commit {HAND_OVER} {FETCH}"),
        (PLAIN, "handover"),
    ],
)
def test_the_route_when_nothing_goes_wrong(mode, middle):
    assert route(mode) == ("prepare", "allocate", *middle.split(), "own", "clean")
