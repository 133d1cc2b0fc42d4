"""Declares every key of every policy file, with its type and its description.

Validation, the JSON Schemas and the reference are derived from these classes. How a key is enforced
is in runtime/setting_table.py.
"""

import functools
import typing
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.schema import value_forms, values
from vm_iopolicy.policy.schema.pydantic_compat import Section, public_name
from vm_iopolicy.policy.schema.value_forms import Bandwidth, Cpus, Duration, Match, Name, Rate


class Doc(NamedTuple):
    text: str
    # For a mapping whose keys the administrator chooses, such as disks: the type of those keys,
    # and the placeholder that stands for them in the manual.
    selector: tuple[type[Name], str] | None = None


class Rates(Section):
    iops: Annotated[
        values.Iops | None, Doc("Requests per second, for reads and writes together.")
    ] = None
    read_iops: Annotated[values.Iops | None, Doc("Read requests per second.")] = None
    write_iops: Annotated[values.Iops | None, Doc("Write requests per second.")] = None
    bandwidth: Annotated[
        Bandwidth | None, Doc("Bytes per second, for reads and writes together.")
    ] = None
    read_bandwidth: Annotated[Bandwidth | None, Doc("Bytes read per second.")] = None
    write_bandwidth: Annotated[Bandwidth | None, Doc("Bytes written per second.")] = None


class FixedLimit(Rates):
    request_size: Annotated[
        value_forms.RequestSize | None,
        Doc(
            "A larger request counts as several requests of this size. This key needs an IOPS "
            "limit."
        ),
    ] = None


class Limit(FixedLimit):
    per_gib: Annotated[
        Rates | None,
        Doc(
            "Rates for each GiB of the disk's size. The limit's own rates are then the highest "
            "that they can reach."
        ),
    ] = None
    floor: Annotated[Rates | None, Doc("The lowest rates that per_gib gives to a small disk.")] = (
        None
    )


class Burst(Rates):
    for_: Annotated[Duration | None, Doc("How long a burst may last. Default: 1s.")] = None


class Minimum(Section):
    iops: Annotated[values.MinimumIops | None, Doc("Random 4 KiB requests per second.")] = None


class Io(Section):
    weight: Annotated[
        values.Weight | None,
        Doc(
            "The domain's share of a busy disk, relative to other domains. A domain without a "
            "weight counts as 100."
        ),
    ] = None
    class_: Annotated[
        values.IoClass | None,
        Doc(
            "The I/O scheduling class of all the guest's threads, as in ionice. It gives one guest "
            "precedence over another only on a disk that uses mq-deadline without iocost."
        ),
    ] = None
    priority: Annotated[
        values.Priority | None,
        Doc(
            "The priority within the class; 0 is the highest. It does not give one guest "
            "precedence over another."
        ),
    ] = None
    minimum: Annotated[
        Minimum | None,
        Doc(
            "The rate that is reserved for the domain on each physical disk that it uses, however "
            "busy that disk is. A start is refused if the reservations would exceed what the disk "
            "can do."
        ),
    ] = None
    limit: Annotated[
        Limit | None,
        Doc(
            "A limit for all of the domain's disks together. It replaces an inherited limit and "
            "burst."
        ),
    ] = None
    burst: Annotated[
        Burst | None,
        Doc(
            "A burst for io.limit, like a disk's burst. It does not apply when the kernel enforces "
            "io.limit instead of QEMU."
        ),
    ] = None


class IoThreads(Section):
    count: Annotated[
        values.ThreadCount | None,
        Doc("How many iothreads serve the virtio-blk and virtio-scsi disks."),
    ] = None
    cpus: Annotated[
        values.IoThreadCpus | None,
        Doc(
            "The host CPUs on which the iothreads run. auto chooses CPUs on the disk's NUMA node, "
            "and avoids those of pinned vCPUs. emulator takes those of the definition's "
            "emulatorpin. On Xen it pins blkback's threads and the domain's QEMU."
        ),
    ] = None


class Disk(Section):
    weight: Annotated[
        values.Weight | None,
        Doc("A weight that replaces io.weight on the physical disks that store this disk."),
    ] = None
    cache: Annotated[
        values.Cache | None,
        Doc(
            "QEMU's cache mode. none and directsync bypass the host's page cache. On Xen they mean "
            "direct I/O, and writeback means dom0's page cache."
        ),
    ] = None
    aio: Annotated[
        values.Aio | None,
        Doc("How QEMU submits requests. native needs the cache mode none or directsync."),
    ] = None
    discard: Annotated[
        values.Discard | None, Doc("Whether the guest's discards reach the storage.")
    ] = None
    detect_zeroes: Annotated[
        values.DetectZeroes | None,
        Doc(
            "Whether QEMU looks for writes that contain only zeroes. With on, it asks the "
            "storage to zero the blocks instead of sending the data. With unmap, the storage may "
            "also free them; that needs discard: unmap. The search costs CPU time."
        ),
    ] = None
    queues: Annotated[
        values.Queues | None,
        Doc(
            "How many queues a virtio disk or its controller has. auto leaves the number to the "
            "definition, or to QEMU, which gives one to each vCPU. The queues are spread over all "
            "iothreads, where QEMU and libvirt can do that."
        ),
    ] = None
    on_error: Annotated[
        values.OnError | None,
        Doc(
            "What QEMU does when the storage fails a request. stop pauses the guest, report gives "
            "it the error, enospace pauses it only if the storage is full, and ignore loses the "
            "request."
        ),
    ] = None
    read_ahead: Annotated[
        value_forms.ReadAhead | None, Doc("The host's read-ahead on the disk's block device.")
    ] = None
    backing: Annotated[
        values.Backing | None,
        Doc(
            "Under libvirt, the kind of storage that the disk must have: phy is a block device, "
            "loop is a loop device, tap is an image file that QEMU serves, and auto is any of "
            "them. On Xen, the backend that serves the disk: phy is blkback on a block device, "
            "loop is blkback on a loop device, tap is QEMU's qdisk, and auto is xl's own choice. "
            "On Xen the last three use direct I/O."
        ),
    ] = None
    limit: Annotated[
        Limit | None,
        Doc("A limit for this disk. It replaces an inherited limit and burst; {} means no limit."),
    ] = None
    burst: Annotated[
        Burst | None,
        Doc(
            "Higher rates that are allowed for a short time. Each rate needs the same key in the "
            "limit."
        ),
    ] = None


class Nic(Section):
    egress: Annotated[Rate | None, Doc("The highest rate at which the guest may send.")] = None
    ingress: Annotated[Rate | None, Doc("The highest rate at which the guest may receive.")] = None
    burst: Annotated[
        value_forms.NetworkBurst | None,
        Doc("How much a quiet guest may send or receive at once, above egress and ingress."),
    ] = None
    peak: Annotated[
        Rate | None,
        Doc("The highest rate at which the guest receives a burst. Default: 10Gbit/s."),
    ] = None


class Jobs(Section):
    bandwidth: Annotated[
        Bandwidth | None,
        Doc(
            "A limit for all of them together, whoever starts them. A job that was started with "
            "a lower bandwidth keeps that. The client of a pull backup sets its own pace."
        ),
    ] = None


class Versioned(Section):
    version: Annotated[values.Version | None, Doc("The version of the file format.")] = None


class Described(Versioned):
    description: Annotated[
        values.Description | None, Doc("What the file is for. explain shows it.")
    ] = None


class Profile(Described):
    """Reusable settings, in profiles.d."""

    profile: Annotated[
        values.ProfileNames | None,
        Doc(
            "The profiles to inherit settings from. A later one takes precedence over an earlier "
            "one, and this file's own settings over all of them."
        ),
    ] = None
    group: Annotated[
        values.GroupName | None,
        Doc(
            "The group in groups.d that the domain belongs to. Its members share the group's "
            "weight and limit."
        ),
    ] = None
    strict: Annotated[
        values.Flag | None,
        Doc("Refuse a start while any setting is pending or cannot be enforced. Default: false."),
    ] = None
    on_failure: Annotated[
        values.OnFailure | None,
        Doc(
            "What happens when applying the policy fails and is rolled back: refuse the start (the "
            "default), or start without the policy."
        ),
    ] = None
    io: Annotated[Io | None, Doc("The share and the limits of the domain as a whole.")] = None
    iothreads: Annotated[IoThreads | None, Doc("QEMU threads that do only disk I/O.")] = None
    jobs: Annotated[
        Jobs | None, Doc("QEMU's own jobs on the disks: push backups, copies, commits and pulls.")
    ] = None
    hugepages: Annotated[
        values.Hugepages | None,
        Doc(
            "The page size of the guest's memory. The pages are reserved when the guest starts, "
            "and freed when it stops."
        ),
    ] = None
    disks: Annotated[
        dict[str, Disk | None] | None,
        Doc(
            "Settings for each disk, by its device name in the guest or by a glob. A CD-ROM gets "
            "settings only by its exact name.",
            selector=(values.DiskName, "DISK"),
        ),
    ] = None
    network: Annotated[
        dict[str, Nic | None] | None,
        Doc(
            "Settings for each network interface, by MAC address, position (net0 is the first), "
            "bridge or network name, or glob.",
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
        Doc(
            "The share of all members together, relative to other groups and to domains without a "
            "group."
        ),
    ] = None
    limit: Annotated[
        FixedLimit | None,
        Doc("A limit for all members together. It is divided among them by their weights."),
    ] = None


class Group(Described):
    """A tenant, in groups.d."""

    io: Annotated[GroupIo | None, Doc("The share and the limit of the group as a whole.")] = None


class CostModel(Section):
    rbps: Annotated[
        values.ModelRate,
        Doc(
            "The rate, in bytes per second, at which iocost charges for reads. It is fitted to "
            "measurements, and is not the disk's bandwidth."
        ),
    ]
    rseqiops: Annotated[values.ModelRate, Doc("Small sequential reads per second.")]
    rrandiops: Annotated[values.ModelRate, Doc("Small random reads per second.")]
    wbps: Annotated[values.ModelRate, Doc("The same as rbps, for writes.")]
    wseqiops: Annotated[values.ModelRate, Doc("Small sequential writes per second.")]
    wrandiops: Annotated[values.ModelRate, Doc("Small random writes per second.")]


class HostDisk(Section):
    controller: Annotated[
        values.Controller | None,
        Doc(
            "The I/O controller that enforces weights. dm-band shares by the number of requests, "
            "whatever their size. With throttle, the service caps guests while the disk is "
            "congested, which needs no calibration. off never changes the disk's scheduler or "
            "controller. Default: auto, which is iocost on a calibrated disk, and else throttle."
        ),
    ] = None
    latency: Annotated[
        value_forms.Latency | None,
        Doc(
            "The time that nine in ten requests may spend in the disk. To keep to it, the requests "
            "of busy guests wait before they reach the disk."
        ),
    ] = None
    adaptive: Annotated[
        values.Flag | None,
        Doc(
            "Whether the rate is adjusted when the disk is faster or slower than its model. "
            "Default: true."
        ),
    ] = None
    model: Annotated[
        CostModel | None,
        Doc(
            "All six figures as calibrate prints them. Use this to copy a model to identical disks."
        ),
    ] = None


class Capacity(Section):
    iops: Annotated[values.CapacityIops | None, Doc("Random 4 KiB requests per second.")] = None


class HostDatastore(Section):
    match: Annotated[
        values.DatastoreMatch | None,
        Doc(
            "The paths and URIs that are really one storage system, such as /mnt/vms, "
            "nfs://SERVER or rbd:POOL. Each stands for the whole disk, array, pool or server "
            "beneath it. Default: the datastore that has the entry's name, such as md0."
        ),
    ] = None
    controller: Annotated[
        values.DatastoreController | None,
        Doc(
            "What enforces weights. With throttle, the service caps guests while the datastore is "
            "congested, which works on any storage and needs no calibration. Default: auto, "
            "which is iocost where that works and the disks are calibrated, and otherwise throttle."
        ),
    ] = None
    latency: Annotated[
        value_forms.Latency | None,
        Doc(
            "The latency above which the datastore is congested. Hosts that share it should state "
            "the same. Default: learnt from its latency while it is quiet."
        ),
    ] = None
    capacity: Annotated[Capacity | None, Doc("The rate that minimums may count on.")] = None


class Xen(Section):
    configs: Annotated[
        values.Folders | None,
        Doc(
            "The directories that hold the guests' xl configs. The auto subdirectory of each is "
            "searched too. With [], no config is read or edited. Default: [/etc/xen]."
        ),
    ] = None


class Migration(Section):
    address: Annotated[
        values.Address | None,
        Doc(
            "This host's IP address on the network over which guests' disks and memory arrive. "
            "Default: the address at which ssh reached this host."
        ),
    ] = None


class Host(Versioned):
    """This host's disks, CPUs and other settings, in host.yaml."""

    apply: Annotated[
        values.Apply | None,
        Doc(
            "With manual, edited files take effect only when you run vm-iopolicy apply. Default: "
            "auto."
        ),
    ] = None
    steering: Annotated[
        values.Steering | None,
        Doc(
            "With off, the service caps no guest to enforce weights, whatever the entries under "
            "disks and datastores say. Default: auto."
        ),
    ] = None
    history: Annotated[
        values.Flag | None,
        Doc("Whether the service records what vm-iopolicy history shows. Default: true."),
    ] = None
    unmatched: Annotated[
        values.Unmatched | None,
        Doc(
            "With ignore, status --check and doctor do not warn of files and device names that "
            "match nothing. Use it if all hosts get the same files. Default: warn."
        ),
    ] = None
    io_cpus: Annotated[Cpus | None, Doc("The CPUs from which iothreads.cpus: auto chooses.")] = None
    disks: Annotated[
        dict[str, HostDisk | None] | None,
        Doc("The host's physical disks, by path.", selector=(values.DevicePath, "PATH")),
    ] = None
    datastores: Annotated[
        dict[str, HostDatastore | None] | None,
        Doc(
            "Settings for the storage that guests compete for, under names that you choose. "
            "Datastores are also found without an entry.",
            selector=(values.DatastoreName, "NAME"),
        ),
    ] = None
    xen: Annotated[Xen | None, Doc("Settings for guests that xl starts.")] = None
    migration: Annotated[
        Migration | None, Doc("Settings for guests that migrate to this host.")
    ] = None


MODELS: dict[str, type[Section]] = {
    config_files.DOMAINS: Domain,
    config_files.PROFILES: Profile,
    config_files.GROUPS: Group,
    config_files.HOST: Host,
}


class Key(NamedTuple):
    doc: Doc
    # The type of the value. If the key has a selector, this is the type of each member.
    holds: type[Section] | type[value_forms.Form]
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
    """Yield every key at any depth, with its name in the manual, such as disks.DISK.limit.iops."""
    for name, key in keys(section).items():
        yield name, key
        if issubclass(key.holds, Section):
            parent = f"{name}.{key.doc.selector[1]}" if key.doc.selector else name
            yield from ((f"{parent}.{route}", inner) for route, inner in routes(key.holds))


def _without_none(hint: typing.Any) -> typing.Any:
    return next(iter(typing.get_args(hint)), hint)
