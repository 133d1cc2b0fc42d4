"""Names the fields of libvirt's <iotune>, and compares and combines two sets of limits."""

from __future__ import annotations

from vm_iopolicy.hypervisors.libvirt.settings.burst_length import MIN_LIMITED_LENGTH, QemuBurst
from vm_iopolicy.hypervisors.libvirt.xml.definition import number

Iotune = dict[str, str]

IOTUNE = {
    "bandwidth": "total_bytes_sec",
    "read_bandwidth": "read_bytes_sec",
    "write_bandwidth": "write_bytes_sec",
    "iops": "total_iops_sec",
    "read_iops": "read_iops_sec",
    "write_iops": "write_iops_sec",
}
REQUEST_SIZE = "size_iops_sec"
FORMS = ("", "_max", "_max_length")
THROTTLE = [*(field + form for field in IOTUNE.values() for form in FORMS), REQUEST_SIZE]


def call_parameters(iotune: Iotune) -> dict[str, int | str]:
    """Return the parameters of virDomainSetBlockIoTune.

    A field that the call leaves out keeps its value, so every field is given.
    """
    group = {"group_name": iotune["group_name"]} if "group_name" in iotune else {}
    return {**{field: number(iotune.get(field)) for field in THROTTLE}, **group}


def rates_in(iotune: Iotune, form: str = "") -> dict[str, int]:
    """Return the rates by the policy's keys.

    `form` is "" for the limits, "_max" for the bursts, and "_max_length" for the bursts' lengths.
    """
    return {key: n for key, field in IOTUNE.items() if (n := number(iotune.get(field + form)))}


def bursts_in(iotune: Iotune) -> dict[str, QemuBurst]:
    limits, rates, lengths = (rates_in(iotune, form) for form in FORMS)
    return {key: QemuBurst(limits.get(key, 0), n, lengths.get(key, 1)) for key, n in rates.items()}


def implies(ours: Iotune, theirs: Iotune) -> bool:
    """Return whether a disk that stays within `ours` always stays within `theirs` too."""
    return all(_covers(ours, theirs, key) for key in rates_in(theirs))


def both(ours: Iotune, theirs: Iotune) -> Iotune | None:
    """Return one <iotune> that enforces exactly these two limits, or None if QEMU has none."""
    kept = [(theirs, key) for key in rates_in(theirs) if not _covers(ours, theirs, key)]
    left = _with_only(kept)
    kept += [(ours, key) for key in rates_in(ours) if not _covers(left, ours, key)]
    keys = [key for _, key in kept]
    is_mixed = any(key.partition("_")[2] in keys for key in keys)
    sizes = {source.get(REQUEST_SIZE) for source, key in kept if "iops" in key}
    return None if is_mixed or len(set(keys)) < len(keys) or len(sizes) > 1 else _with_only(kept)


def with_bursts_within(ours: Iotune, others: list[Iotune]) -> Iotune:
    """Slow each burst of `ours` down to the others' limits. It keeps its allowance."""
    found = dict(ours)
    for key, burst in bursts_in(ours).items():
        rate = min(rates_in(each).get(key, burst.rate) for each in others)
        if burst.limit < rate < burst.rate:
            length = max(MIN_LIMITED_LENGTH, burst.length * burst.rate // rate)
            found |= {f"{IOTUNE[key]}_max": str(rate), f"{IOTUNE[key]}_max_length": str(length)}
    return found


def _with_only(rates: list[tuple[Iotune, str]]) -> Iotune:
    """Build an <iotune> from these rates, each with the burst and request size of its source."""
    found: Iotune = {}
    for source, key in rates:
        fields = [IOTUNE[key] + form for form in FORMS] + [REQUEST_SIZE] * ("iops" in key)
        found |= {field: source[field] for field in fields if field in source}
    return found


def _covers(ours: Iotune, theirs: Iotune, key: str) -> bool:
    """Return whether `ours` implies one rate of `theirs`.

    A limit on reads and writes together also limits each direction.
    """
    limits, limit = rates_in(ours), rates_in(theirs)[key]
    own_key = key if key in limits else key.rpartition("_")[2]
    if limits.get(own_key, limit + 1) > limit:
        return False
    own_size, size = (number(each.get(REQUEST_SIZE)) for each in (ours, theirs))
    if "iops" in key and size and not 0 < own_size <= size:
        return False
    own_burst, burst = bursts_in(ours).get(own_key), bursts_in(theirs).get(key)
    if not own_burst or own_burst.rate <= limit:
        return True
    return bool(burst and own_burst.rate <= burst.rate and own_burst.length <= burst.length)
