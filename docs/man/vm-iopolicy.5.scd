vm-iopolicy(5)

# NAME

vm-iopolicy - policy files for the disk I/O of virtual machines

# DESCRIPTION

A policy is a small YAML or JSON file. Every key is optional, and a setting that no file names
is left as it is.

*vm-iopolicy check* validates the files. *vm-iopolicy explain* _DOMAIN_ shows the policy that a
domain gets, with the file and line that set each value.

# FILES

_/etc/vm-iopolicy/host.yaml_
	Settings for this host: its disks, its CPUs and how policies are applied.

_/etc/vm-iopolicy/domains.d/NAME.yaml_
	One policy.

_/etc/vm-iopolicy/profiles.d/NAME.yaml_
	Reusable settings, with the same keys as a domain's file except *match*. It replaces the
	shipped profile with the same name.

_/etc/vm-iopolicy/groups.d/NAME.yaml_
	A tenant's weight and limit. NAME has 1 to 48 letters, digits, underscores and hyphens, and
	starts with a letter or a digit.

_/etc/vm-iopolicy/rules.d/NAME.json_
	A JSON Schema that every resolved policy must satisfy.

_/var/lib/vm-iopolicy/policy/_
	The last valid version of each file, and the compiled policy.

In the subdirectories, you can use the suffix .yml or .json instead of .yaml, in lower or upper
case. Hidden files and files with other suffixes are ignored. A file must be UTF-8, or UTF-16 with
a byte-order mark, and may use any line ending. It can be at most 256 KiB. An empty file sets
nothing.

# VALUES

Words and units can be written in upper or lower case, except that in a rate b means bits and B
means bytes. Keys and names are case-sensitive.

; Start of generated values

*Count*
	5000 = "5000" = 5k = 5\_000. k is a thousand and M a million. Commas and points, as in
	5,000, are refused.

*Bandwidth*
	200MB/s = 200 MB/s = 200mb = 0.2GB/s = 1600Mbit/s. kB, MB and GB are powers of 1000; KiB,
	MiB and GiB of 1024. A bare number is bytes per second. 200M, 200Mb/s and 200mbps are
	refused as unclear. From 1kB/s to 1000TB/s.

*Network rate*
	100Mbit/s = 100mbit = 100Mbps = 12.5MB/s. A bare number is bits per second. 100M and
	100mbps are refused: they may mean bytes. From 8kbit/s to 1Tbit/s.

*Size*
	2M = 2MiB = 2mb = 2048K. Always powers of 1024, and with a unit. Read-ahead is a multiple
	of 4K. From 0 to 1G.

*Duration*
	120 = 120s = 2m = 2 min. Whole seconds; h is hours. From 1s to 4294967295s.

*Latency*
	20ms = 0.02s = 20000us. Always with a unit. From 100us to 60000ms.

*CPUs*
	2-3 = 2,3 = [2, 3] = 1-3,^1. Within braces a comma ends the value, so use a list there.

*Off*
	false = off = no. These work for every key that can be off, and for read\_ahead and
	discard. Their opposites are true, on and yes.

; End of generated values

The implicit conversions of YAML 1.1 do not apply: 010 does not mean eight, and 1:30 does not mean
ninety. Anchors and merge keys work, but tags do not. Put quotes around a glob that starts with \*.
Indent with spaces.

# MATCHING AND PRECEDENCE

A file without *match* applies to the domain that has the file's name. The file's name is never
treated as a glob. In a *match*, globs work as they do in the shell.

A file's own keys take precedence over those of its profile. All the files that match a domain are
then merged into its resolved policy. From the lowest precedence to the highest, a file can match by:

. "\*"
. another glob, where a glob with more literal characters takes precedence
. a name or UUID in a list
. a single name or UUID, or the file's name

Values from *vm-iopolicy override* take precedence over all files. If two files with the same
precedence give one key different values, that is an error.

Within one file, device entries are merged in the same way. For a network interface, its MAC
address takes precedence over its position (net0), and its position over its bridge or network.
The precedence of files comes first, so "\*" in a higher file overrides a named disk in a lower
file. A CD-ROM gets only the settings under its exact name.

*null* removes an inherited key and everything under it. A *limit* replaces the whole inherited
limit and its burst. *limit: {}* enforces that there is no limit.

# KEYS

A key marked "live" takes effect on a running guest. A key marked "next start" is pending until
the guest starts again. A key marked "not applicable" has no meaning on that hypervisor. A key
marked "unenforceable" cannot be enforced there, so a strict policy refuses the start. Where the
value is "rates", the key can contain any of the keys listed under *Rates*.

; Start of generated keys

## Domains and profiles

*match*
	The domains that get this policy. Default: the file's name. Value: a name, glob or UUID, a
	list of them, or {tag: TAG}.

*version*
	The version of the file format. Value: 1.

*description*
	What the file is for. explain shows it. Value: a text.

*profile*
	The profiles to inherit settings from. A later one takes precedence over an earlier one,
	and this file's own settings over all of them. Value: a profile's name, or a list of them.

*group* (libvirt: next start; Xen: live)
	The group in groups.d that the domain belongs to. Its members share the group's weight and
	limit. Value: a group's name.

*strict*
	Refuse a start while any setting is pending or cannot be enforced. Default: false. Value:
	true or false.

*on\_failure*
	What happens when applying the policy fails and is rolled back: refuse the start (the
	default), or start without the policy. Value: refuse or start.

*io*
	The share and the limits of the domain as a whole.

*io.weight* (live)
	The domain's share of a busy disk, relative to other domains. A domain without a weight
	counts as 100. Value: a whole number from 1 to 10000.

*io.class* (live)
	The I/O scheduling class of all the guest's threads, as in ionice. It gives one guest
	precedence over another only on a disk that uses mq-deadline without iocost. Value:
	realtime, best-effort or idle.

*io.priority* (live)
	The priority within the class; 0 is the highest. It does not give one guest precedence
	over another. Value: a whole number from 0 to 7.

*io.minimum* (live)
	The rate that is reserved for the domain on each physical disk that it uses, however busy
	that disk is. A start is refused if the reservations would exceed what the disk can do.

*io.minimum.iops* (live)
	Random 4 KiB requests per second. Value: a whole number from 1 to 10^15.

*io.limit* (live)
	A limit for all of the domain's disks together. It replaces an inherited limit and burst.
	Value: rates.

*io.limit.request\_size* (live)
	A larger request counts as several requests of this size. This key needs an IOPS limit.
	Value: a size such as 64K.

*io.limit.per\_gib* (live)
	Rates for each GiB of the disk's size. The limit's own rates are then the highest that
	they can reach. Value: rates.

*io.limit.floor* (live)
	The lowest rates that per\_gib gives to a small disk. Value: rates.

*io.burst* (libvirt: live; Xen: not applicable)
	A burst for io.limit, like a disk's burst. It does not apply when the kernel enforces
	io.limit instead of QEMU. Value: rates.

*io.burst.for* (libvirt: live; Xen: not applicable)
	How long a burst may last. Default: 1s. Value: a duration such as 30s.

*iothreads*
	QEMU threads that do only disk I/O.

*iothreads.count* (libvirt: next start; Xen: not applicable)
	How many iothreads serve the virtio-blk and virtio-scsi disks. Value: a whole number from
	1 to 64.

*iothreads.cpus* (live)
	The host CPUs on which the iothreads run. auto chooses CPUs on the disk's NUMA node, and
	avoids those of pinned vCPUs. emulator takes those of the definition's emulatorpin. On Xen
	it pins blkback's threads and the domain's QEMU. Value: auto, emulator or CPUs such as
	2-3,8.

*jobs*
	QEMU's own jobs on the disks: push backups, copies, commits and pulls.

*jobs.bandwidth* (libvirt: live; Xen: not applicable)
	A limit for all of them together, whoever starts them. A job that was started with a lower
	bandwidth keeps that. The client of a pull backup sets its own pace. Value: a bandwidth
	such as 200MB/s.

*hugepages* (libvirt: next start; Xen: not applicable)
	The page size of the guest's memory. The pages are reserved when the guest starts, and
	freed when it stops. Value: 2M, 1G or off.

*disks*
	Settings for each disk, by its device name in the guest or by a glob. A CD-ROM gets
	settings only by its exact name.

*disks.DISK.weight* (live)
	A weight that replaces io.weight on the physical disks that store this disk. Value: a
	whole number from 1 to 10000.

*disks.DISK.cache* (libvirt: next start; Xen: live)
	QEMU's cache mode. none and directsync bypass the host's page cache. On Xen they mean
	direct I/O, and writeback means dom0's page cache. Value: none, directsync, writethrough,
	writeback or unsafe.

*disks.DISK.aio* (libvirt: next start; Xen: not applicable)
	How QEMU submits requests. native needs the cache mode none or directsync. Value: native,
	threads or io\_uring.

*disks.DISK.discard* (next start)
	Whether the guest's discards reach the storage. Value: unmap or ignore.

*disks.DISK.detect\_zeroes* (libvirt: next start; Xen: unenforceable)
	Whether QEMU looks for writes that contain only zeroes. With on, it asks the storage to
	zero the blocks instead of sending the data. With unmap, the storage may also free them;
	that needs discard: unmap. The search costs CPU time. Value: off, on or unmap.

*disks.DISK.queues* (libvirt: next start; Xen: not applicable)
	How many queues a virtio disk or its controller has. auto leaves the number to the
	definition, or to QEMU, which gives one to each vCPU. The queues are spread over all
	iothreads, where QEMU and libvirt can do that. Value: auto or a whole number from 1 to
	1024.

*disks.DISK.on\_error* (libvirt: next start; Xen: unenforceable)
	What QEMU does when the storage fails a request. stop pauses the guest, report gives it
	the error, enospace pauses it only if the storage is full, and ignore loses the request.
	Value: stop, report, enospace or ignore.

*disks.DISK.read\_ahead* (live)
	The host's read-ahead on the disk's block device. Value: 0 or a size such as 128K.

*disks.DISK.backing* (libvirt: checked only; Xen: next start)
	Under libvirt, the kind of storage that the disk must have: phy is a block device, loop is
	a loop device, tap is an image file that QEMU serves, and auto is any of them. On Xen, the
	backend that serves the disk: phy is blkback on a block device, loop is blkback on a loop
	device, tap is QEMU's qdisk, and auto is xl's own choice. On Xen the last three use direct
	I/O. Value: phy, tap, loop or auto.

*disks.DISK.limit* (live)
	A limit for this disk. It replaces an inherited limit and burst; {} means no limit. Value:
	as io.limit.

*disks.DISK.burst* (libvirt: live; Xen: not applicable)
	Higher rates that are allowed for a short time. Each rate needs the same key in the limit.
	Value: as io.burst.

*network*
	Settings for each network interface, by MAC address, position (net0 is the first), bridge
	or network name, or glob.

*network.NIC.egress* (live)
	The highest rate at which the guest may send. Value: a rate such as 100Mbit/s.

*network.NIC.ingress* (live)
	The highest rate at which the guest may receive. Value: a rate such as 100Mbit/s.

*network.NIC.burst* (live)
	How much a quiet guest may send or receive at once, above egress and ingress. Value: a
	size such as 10M.

*network.NIC.peak* (libvirt: live; Xen: unenforceable)
	The highest rate at which the guest receives a burst. Default: 10Gbit/s. Value: a rate
	such as 100Mbit/s.

## Rates

*iops*
	Requests per second, for reads and writes together. Value: a whole number from 1 to 10^15.

*read\_iops*
	Read requests per second. Value: a whole number from 1 to 10^15.

*write\_iops*
	Write requests per second. Value: a whole number from 1 to 10^15.

*bandwidth*
	Bytes per second, for reads and writes together. Value: a bandwidth such as 200MB/s.

*read\_bandwidth*
	Bytes read per second. Value: a bandwidth such as 200MB/s.

*write\_bandwidth*
	Bytes written per second. Value: a bandwidth such as 200MB/s.

## Groups

*version*
	The version of the file format. Value: 1.

*description*
	What the file is for. explain shows it. Value: a text.

*io*
	The share and the limit of the group as a whole.

*io.weight* (live)
	The share of all members together, relative to other groups and to domains without a
	group. Value: a whole number from 1 to 10000.

*io.limit* (live)
	A limit for all members together. It is divided among them by their weights. Value: rates.

*io.limit.request\_size* (live)
	A larger request counts as several requests of this size. This key needs an IOPS limit.
	Value: a size such as 64K.

## The host

*version*
	The version of the file format. Value: 1.

*apply*
	With manual, edited files take effect only when you run vm-iopolicy apply. Default: auto.
	Value: auto or manual.

*steering*
	With off, the service caps no guest to enforce weights, whatever the entries under disks
	and datastores say. Default: auto. Value: auto or off.

*history*
	Whether the service records what vm-iopolicy history shows. Default: true. Value: true or
	false.

*unmatched*
	With ignore, status --check and doctor do not warn of files and device names that match
	nothing. Use it if all hosts get the same files. Default: warn. Value: warn or ignore.

*io\_cpus*
	The CPUs from which iothreads.cpus: auto chooses. Value: CPUs such as 2-3,8.

*disks*
	The host's physical disks, by path.

*disks.PATH.controller*
	The I/O controller that enforces weights. dm-band shares by the number of requests,
	whatever their size. With throttle, the service caps guests while the disk is congested,
	which needs no calibration. off never changes the disk's scheduler or controller. Default:
	auto, which is iocost on a calibrated disk, and else throttle. Value: auto, iocost, bfq,
	dm-band, throttle or off.

*disks.PATH.latency*
	The time that nine in ten requests may spend in the disk. To keep to it, the requests of
	busy guests wait before they reach the disk. Value: a time such as 20ms.

*disks.PATH.adaptive*
	Whether the rate is adjusted when the disk is faster or slower than its model. Default:
	true. Value: true or false.

*disks.PATH.model*
	All six figures as calibrate prints them. Use this to copy a model to identical disks.

*disks.PATH.model.rbps*
	The rate, in bytes per second, at which iocost charges for reads. It is fitted to
	measurements, and is not the disk's bandwidth. Value: a whole number from 1 to 10^15.

*disks.PATH.model.rseqiops*
	Small sequential reads per second. Value: a whole number from 1 to 10^15.

*disks.PATH.model.rrandiops*
	Small random reads per second. Value: a whole number from 1 to 10^15.

*disks.PATH.model.wbps*
	The same as rbps, for writes. Value: a whole number from 1 to 10^15.

*disks.PATH.model.wseqiops*
	Small sequential writes per second. Value: a whole number from 1 to 10^15.

*disks.PATH.model.wrandiops*
	Small random writes per second. Value: a whole number from 1 to 10^15.

*datastores*
	Settings for the storage that guests compete for, under names that you choose. Datastores
	are also found without an entry.

*datastores.NAME.match*
	The paths and URIs that are really one storage system, such as /mnt/vms, nfs://SERVER or
	rbd:POOL. Each stands for the whole disk, array, pool or server beneath it. Default: the
	datastore that has the entry's name, such as md0. Value: an absolute path or a URI, or a
	list of them.

*datastores.NAME.controller*
	What enforces weights. With throttle, the service caps guests while the datastore is
	congested, which works on any storage and needs no calibration. Default: auto, which is
	iocost where that works and the disks are calibrated, and otherwise throttle. Value: auto,
	iocost, throttle or off.

*datastores.NAME.latency*
	The latency above which the datastore is congested. Hosts that share it should state the
	same. Default: learnt from its latency while it is quiet. Value: a time such as 20ms.

*datastores.NAME.capacity*
	The rate that minimums may count on.

*datastores.NAME.capacity.iops*
	Random 4 KiB requests per second. Value: a whole number from 1 to 10^15.

*xen*
	Settings for guests that xl starts.

*xen.configs*
	The directories that hold the guests' xl configs. The auto subdirectory of each is
	searched too. With [], no config is read or edited. Default: [/etc/xen]. Value: a list of
	absolute paths.

*migration*
	Settings for guests that migrate to this host.

*migration.address*
	This host's IP address on the network over which guests' disks and memory arrive. Default:
	the address at which ssh reached this host. Value: an IP address.

; End of generated keys

# PROFILES

The package ships these profiles. Their disk settings apply to every disk.

; Start of generated profiles

*batch*
	io.weight: 25, iothreads.count: 1, cache: none, aio: native, discard: unmap

*database*
	io.weight: 400, iothreads.count: 2, cache: none, aio: native, discard: unmap, read\_ahead:
	0

*general*
	io.weight: 100, iothreads.count: 1, cache: none, aio: native, discard: unmap

*windows*
	io.weight: 100, iothreads.count: 1, cache: none, aio: threads, discard: unmap

; End of generated profiles

# GROUPS

Groups and domains without a group compete as equals, and a group's share is divided among its
members. For example, a group has a weight of 200, its two members have 300 and 100, and a guest
without a group has 200. When all three guests are busy, they get 37.5%, 12.5% and 50%.

# RULES

A rule sees the resolved policy as *vm-iopolicy explain --json* prints it under "policy". Sizes and
bandwidths are in bytes, network rates are in bits a second, and durations are in seconds. CPUs are
a list, and words are in lower case. No rule applies to a domain that no file matches.

A rule's description becomes the hint of the error message. A $ref may point only into the same
file and may not be recursive, so nothing is ever fetched.

# BROKEN FILES

When a file becomes invalid or unreadable, its last valid version stays in use, even after reboots
and upgrades. The same is true of a profile or a group that is deleted while a file still names
it. A file that was never valid blocks only the domain that has the file's name.

An edit or a new file counts as invalid if it would give a domain a conflict, a contradiction or a
broken rule.

In two cases the domain's start is refused instead: when a new rule forbids its policy, and when it
had no policy and its files conflict or lack a key that a rule requires. A running guest is not
stopped.

# WHEN EDITS TAKE EFFECT

By default, the service applies a file when you save it. With *apply: manual* in host.yaml, edits
wait for *vm-iopolicy apply*. A change to the *apply* key itself takes effect immediately, in
either direction.

# EXAMPLE

_/etc/vm-iopolicy/domains.d/db1.yaml_:

```
profile: database
io:
  weight: 300
disks:
  vdb:
    limit: {iops: 5000, write_bandwidth: 200MB/s}
    burst: {iops: 10000, for: 30s}
network:
  "*": {egress: 100Mbit/s}
```

# SEE ALSO

*vm-iopolicy*(8), *ionice*(1), *virsh*(1), *xl.cfg*(5)

_/usr/share/doc/vm-iopolicy/policy.md_ has more detail, including the settings that contradict
each other.
