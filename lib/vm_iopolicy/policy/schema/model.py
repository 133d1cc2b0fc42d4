"""Every key of every file: the one source of validation, the JSON Schemas and the reference."""

import functools
import typing
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.policy.schema import forms, values
from vm_iopolicy.policy.schema.forms import Bandwidth, Cpus, Duration, Match, Name, Rate
from vm_iopolicy.policy.schema.pydantic_compat import Section, public_name

LIVE = "live"
NEXT_START = "next start"
CHECKED = "checked only"


class Doc(NamedTuple):
    text: str
    lands: str = ""
    # For a mapping whose keys the administrator chooses: their form, and their name in the manual.
    selector: tuple[type[Name], str] | None = None


class Rates(Section):
    iops: Annotated[
        values.Iops | None, Doc("Requests a second, reads and writes together.", LIVE)
    ] = None
    read_iops: Annotated[values.Iops | None, Doc("Read requests a second.", LIVE)] = None
    write_iops: Annotated[values.Iops | None, Doc("Write requests a second.", LIVE)] = None
    bandwidth: Annotated[Bandwidth | None, Doc("Reads and writes together.", LIVE)] = None
    read_bandwidth: Annotated[Bandwidth | None, Doc("Reads alone.", LIVE)] = None
    write_bandwidth: Annotated[Bandwidth | None, Doc("Writes alone.", LIVE)] = None


class FixedLimit(Rates):
    request_size: Annotated[
        forms.RequestSize | None,
        Doc("A larger request counts as several of this size. Needs a limit on requests.", LIVE),
    ] = None


class Limit(FixedLimit):
    per_gib: Annotated[
        Rates | None,
        Doc("Rates for each GiB of disk. The limit's own rates are then their ceilings.", LIVE),
    ] = None
    floor: Annotated[Rates | None, Doc("The least that per_gib gives a small disk.", LIVE)] = None


class Burst(Rates):
    for_: Annotated[Duration | None, Doc("How long a burst may last. Default: 1s.", LIVE)] = None


class Minimum(Section):
    iops: Annotated[values.Promised | None, Doc("Random requests of 4 KiB a second.", LIVE)] = None


class Io(Section):
    weight: Annotated[
        values.Weight | None,
        Doc("The domain's share of a busy disk, relative to others. Unset counts as 100.", LIVE),
    ] = None
    class_: Annotated[
        values.IoClass | None,
        Doc(
            "The I/O class of every thread, as ionice has it. "
            "It ranks guests only on mq-deadline without iocost.",
            LIVE,
        ),
    ] = None
    priority: Annotated[
        values.Priority | None,
        Doc("The level within the class; 0 is highest. It ranks nothing between guests.", LIVE),
    ] = None
    minimum: Annotated[
        Minimum | None,
        Doc(
            "What the domain gets of each physical disk beneath it, however busy that is. "
            "A start that would promise more than the disk has is refused.",
            LIVE,
        ),
    ] = None
    limit: Annotated[
        Limit | None,
        Doc("Ceilings for all of its disks together. Replaces an inherited limit and burst.", LIVE),
    ] = None
    burst: Annotated[
        Burst | None,
        Doc("As a disk's burst. Not on Xen, nor where the kernel holds io.limit.", LIVE),
    ] = None


class IoThreads(Section):
    count: Annotated[
        values.ThreadCount | None,
        Doc(
            "How many iothreads serve the virtio-blk and virtio-scsi disks. Not on Xen.", NEXT_START
        ),
    ] = None
    cpus: Annotated[
        values.CpusOrAuto | None,
        Doc(
            "Where they run. auto is the disk's NUMA node, away from pinned vCPUs. "
            "On Xen it pins blkback's threads and the domain's QEMU.",
            LIVE,
        ),
    ] = None


class Disk(Section):
    weight: Annotated[
        values.Weight | None,
        Doc("In place of io.weight, on the physical disks beneath this one.", LIVE),
    ] = None
    cache: Annotated[
        values.Cache | None,
        Doc(
            "QEMU's cache mode. none and directsync bypass the host's page cache. "
            "On Xen they mean direct I/O, and writeback means dom0's page cache.",
            f"{NEXT_START} under libvirt, {LIVE} on Xen",
        ),
    ] = None
    aio: Annotated[
        values.Aio | None,
        Doc(
            "How QEMU submits requests. native needs cache none or directsync. Not on Xen.",
            NEXT_START,
        ),
    ] = None
    discard: Annotated[
        values.Discard | None, Doc("Whether the guest's discards reach the storage.", NEXT_START)
    ] = None
    read_ahead: Annotated[
        forms.ReadAhead | None, Doc("The host's read-ahead on the disk's block device.", LIVE)
    ] = None
    backing: Annotated[
        values.Backing | None,
        Doc(
            "Under libvirt, what the disk must be: phy a block device, loop a loop device, "
            "tap an image file served by QEMU, auto any of them. "
            "On Xen, what serves it: phy is blkback on a block device; "
            "loop is blkback on a loop device, tap is QEMU's qdisk "
            "and auto is xl's own choice, all three with direct I/O.",
            f"{NEXT_START} on Xen, {CHECKED} under libvirt",
        ),
    ] = None
    limit: Annotated[
        Limit | None,
        Doc("Ceilings for this disk. Replaces an inherited limit and burst; {} is no limit.", LIVE),
    ] = None
    burst: Annotated[
        Burst | None,
        Doc(
            "Higher rates, allowed for a while. Each needs the same key in the limit. Not on Xen.",
            LIVE,
        ),
    ] = None


class Nic(Section):
    egress: Annotated[Rate | None, Doc("What the guest may send.", LIVE)] = None
    ingress: Annotated[Rate | None, Doc("What the guest may receive.", LIVE)] = None


class Versioned(Section):
    version: Annotated[values.Version | None, Doc("The version of the file format.")] = None


class Profile(Versioned):
    """Reusable settings, in profiles.d."""

    profile: Annotated[
        values.ProfileName | None, Doc("A profile whose settings lie beneath this file's own.")
    ] = None
    group: Annotated[
        values.GroupName | None,
        Doc(
            "The group in groups.d whose share the domain joins.",
            f"{NEXT_START} under libvirt, {LIVE} on Xen",
        ),
    ] = None
    strict: Annotated[
        values.Flag | None,
        Doc("Refuse a start while any setting is pending or cannot be enforced. Default: false."),
    ] = None
    on_failure: Annotated[
        values.OnFailure | None,
        Doc("After a rollback: refuse the start (the default), or start without the policy."),
    ] = None
    io: Annotated[Io | None, Doc("The domain's standing against other domains.")] = None
    iothreads: Annotated[IoThreads | None, Doc("QEMU threads that do only disk I/O.")] = None
    hugepages: Annotated[
        values.Hugepages | None,
        Doc(
            "The page size of the guest's memory, reserved at start and freed at stop. Not on Xen.",
            NEXT_START,
        ),
    ] = None
    disks: Annotated[
        dict[str, Disk | None] | None,
        Doc(
            "By guest device name or glob, each disk on its own. CD-ROMs only when named.",
            selector=(values.DiskName, "DISK"),
        ),
    ] = None
    network: Annotated[
        dict[str, Nic | None] | None,
        Doc(
            "By MAC address, position (net0 is the first), bridge or network name, or glob.",
            selector=(values.NicName, "NIC"),
        ),
    ] = None


class Domain(Profile):
    """One policy, in domains.d."""

    match: Annotated[
        Match | None, Doc("The domains that get this policy. Default: the file's name.")
    ] = None


class GroupIo(Section):
    weight: Annotated[
        values.Weight | None,
        Doc("The share of all members together, beside other groups and ungrouped domains.", LIVE),
    ] = None
    limit: Annotated[
        FixedLimit | None,
        Doc("Ceilings for all members together, divided among them by their weights.", LIVE),
    ] = None


class Group(Versioned):
    """A tenant, in groups.d."""

    io: Annotated[GroupIo | None, Doc("The group's standing on a busy disk.")] = None


class CostModel(Section):
    rbps: Annotated[
        values.Measured, Doc("Bytes a second that reads are charged at. Fitted, not the bandwidth.")
    ]
    rseqiops: Annotated[values.Measured, Doc("Small sequential reads a second.")]
    rrandiops: Annotated[values.Measured, Doc("Small random reads a second.")]
    wbps: Annotated[values.Measured, Doc("As rbps, for writes.")]
    wseqiops: Annotated[values.Measured, Doc("Small sequential writes a second.")]
    wrandiops: Annotated[values.Measured, Doc("Small random writes a second.")]


class HostDisk(Section):
    controller: Annotated[
        values.Controller | None,
        Doc(
            "What makes weights hold. dm-band shares by the number of requests, whatever their "
            "size. off never touches the disk's scheduler or controller. Default: auto."
        ),
    ] = None
    latency: Annotated[
        forms.Latency | None,
        Doc("How long nine in ten requests may spend in the disk. Busy guests wait outside it."),
    ] = None
    adaptive: Annotated[
        values.Flag | None,
        Doc("Whether the rate follows a disk that strays from its model. Default: true."),
    ] = None
    model: Annotated[
        CostModel | None,
        Doc("All six figures as calibrate prints them, to reuse on identical disks."),
    ] = None


class Xen(Section):
    configs: Annotated[
        values.Folders | None,
        Doc(
            "Where the guests' xl configs are; each folder's auto subfolder counts too. "
            "With [], none is read or edited. Default: [/etc/xen]."
        ),
    ] = None


class Migration(Section):
    address: Annotated[
        values.Address | None,
        Doc(
            "This host's IP address on the network over which guests' disks and memory arrive. "
            "Default: the one at which ssh has reached it."
        ),
    ] = None


class Host(Versioned):
    """This host's disks, CPUs and habits, in host.yaml."""

    apply: Annotated[
        values.Apply | None,
        Doc("With manual, edited files wait for vm-iopolicy apply. Default: auto."),
    ] = None
    io_cpus: Annotated[Cpus | None, Doc("Where cpus: auto may put iothreads.")] = None
    disks: Annotated[
        dict[str, HostDisk | None] | None,
        Doc("The host's physical disks, by path.", selector=(values.DevicePath, "PATH")),
    ] = None
    xen: Annotated[Xen | None, Doc("Guests that xl starts.")] = None
    migration: Annotated[Migration | None, Doc("Guests that come from other hosts.")] = None


MODELS: dict[str, type[Section]] = {
    layout.DOMAINS: Domain,
    layout.PROFILES: Profile,
    layout.GROUPS: Group,
    layout.HOST: Host,
}


class Key(NamedTuple):
    doc: Doc
    # Under a selector, the type of each member.
    holds: type[Section] | type[forms.Form]
    required: bool


@functools.cache
def keys(section: type[Section]) -> dict[str, Key]:
    found = {}
    for owner in reversed(section.__mro__[: section.__mro__.index(Section)]):
        for field, hint in vars(owner).get("__annotations__", {}).items():
            if typing.get_origin(hint) is not Annotated:
                continue
            declared, doc = typing.get_args(hint)
            holds = _without_none(declared)
            if doc.selector:
                holds = _without_none(typing.get_args(holds)[1])
            found[public_name(field)] = Key(doc, holds, required=holds is declared)
    return found


def routes(section: type[Section]) -> Iterator[tuple[str, Key]]:
    """Every key at any depth, as the manual names it: disks.DISK.limit.iops."""
    for name, key in keys(section).items():
        yield name, key
        if issubclass(key.holds, Section):
            parent = f"{name}.{key.doc.selector[1]}" if key.doc.selector else name
            yield from ((f"{parent}.{route}", inner) for route, inner in routes(key.holds))


def _without_none(hint: typing.Any) -> typing.Any:
    return next(iter(typing.get_args(hint)), hint)
